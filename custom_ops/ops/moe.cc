// The expert FFN and the combine.
#include "packed.h"

namespace fd {
namespace {

Tensors expert_ffn(const Tensor& x, const OptionalTensor& ids, const Tensor& gate_up,
                   const Tensor& down, const Tensor& experts_read, int64_t width, int64_t sparsity,
                   const std::vector<int>& gate_up_format, const std::vector<int>& down_format) {
  const Op op(x);
  const Coding first = coding_of(gate_up_format), second = coding_of(down_format);
  const int64_t tokens = size(x, 0), hidden = size(x, 1), experts = size(down, 0),
                top_k = ids ? size(*ids, 1) : 1;
  const auto out = op.output<Bf16>({tokens * top_k, hidden});
  op.launch(
      &Kernels::expert_ffn,
      {op.data<Bf16>(x, "x", {tokens, hidden}), op.data<int64_t>(ids, "ids", {tokens, top_k}),
       packed_data(op, gate_up, "gate_up", experts, 2 * round_up(width, kPanel), hidden, first),
       packed_data(op, down, "down", experts, hidden, width, second), out.data,
       op.data<int64_t>(experts_read, "experts_read", {1}), tokens, top_k, experts, hidden, width,
       sparsity, first, second});
  return {out.tensor};
}

// With no `part_ids` there is one part.
Tensors combine(const Tensor& rows, const Tensor& ids, const Tensor& weights,
                const OptionalTensor& into, int part_ids, int part_rows) {
  const Op op(rows);
  const int64_t tokens = size(ids, 0), top_k = size(ids, 1), hidden = size(rows, 1);
  const Tensor out = into ? *into : op.empty(DataType::BFLOAT16, {tokens, hidden});
  CombineArgs args{op.data<Bf16>(rows, "rows", {part_ids > 0 ? kAny : tokens * top_k, hidden}),
                   op.data<int64_t>(ids, "ids", {tokens, top_k}),
                   op.data<float>(weights, "weights", {tokens, top_k}),
                   op.data<Bf16>(out, "out", {tokens, hidden}),
                   tokens,
                   top_k,
                   hidden};
  if (part_ids > 0) args.part_ids = part_ids, args.part_rows = part_rows;
  args.row_count = size(rows, 0);
  if (!args.rows) args.rows = args.out;  // a GPU loads a row for every pick, and then masks it
  op.launch(&Kernels::combine, args);
  return {out};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_expert_ffn)
    .Inputs({"x", paddle::Optional("ids"), "gate_up", "down", "experts_read"})
    .Attrs({"width: int64_t", "sparsity: int64_t", "gate_up_format: std::vector<int>",
            "down_format: std::vector<int>"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::expert_ffn));

PD_BUILD_OP(fd_combine)
    .Inputs({"rows", "ids", "weights", paddle::Optional("into")})
    .Attrs({"part_ids: int", "part_rows: int"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::combine));
