// Routing, the expert FFN and the combine.
#include "packed.h"

namespace fd {
namespace {

Tensors router(const Tensor& x, const Tensor& weight) {
  const Op op(x);
  const int64_t tokens = size(x, 0), hidden = size(x, 1), experts = size(weight, 0);
  const auto logits = op.output<float>({tokens, experts});
  op.launch(&Kernels::router, {op.data<float>(x, "x", {tokens, hidden}),
                               op.data<float>(weight, "weight", {experts, hidden}), logits.data,
                               tokens, hidden, experts});
  return {logits.tensor};
}

Tensors topk_select(const Tensor& logits, const OptionalTensor& bias, int64_t top_k,
                    bool normalize) {
  const Op op(logits);
  const int64_t tokens = size(logits, 0), experts = size(logits, 1);
  require(top_k >= 1 && top_k <= experts, "moe_topk must lie between 1 and the number of experts");
  const auto ids = op.output<int64_t>({tokens, top_k});
  const auto weights = op.output<float>({tokens, top_k});
  op.launch(&Kernels::topk_select, {op.data<float>(logits, "gating_logits", {tokens, experts}),
                                    op.data<float>(bias, "bias", {experts}), ids.data, weights.data,
                                    tokens, experts, top_k, normalize});
  return {ids.tensor, weights.tensor};
}

Tensors expert_ffn(const Tensor& x, const OptionalTensor& ids, const Tensor& gate_up,
                   const Tensor& down, const Tensor& experts_read, int64_t width) {
  const Op op(x);
  const int64_t tokens = size(x, 0), hidden = size(x, 1), experts = size(down, 0),
                top_k = ids ? size(*ids, 1) : 1;
  const auto out = op.output<Bf16>({tokens * top_k, hidden});
  op.launch(
      &Kernels::expert_ffn,
      {op.data<Bf16>(x, "x", {tokens, hidden}), op.data<int64_t>(ids, "ids", {tokens, top_k}),
       packed_data(op, gate_up, "gate_up", experts, 2 * round_up(width, kPanel), hidden),
       packed_data(op, down, "down", experts, hidden, width), out.data,
       op.data<int64_t>(experts_read, "experts_read", {1}), tokens, top_k, experts, hidden, width});
  return {out.tensor};
}

Tensors combine(const Tensor& rows, const Tensor& ids, const Tensor& weights) {
  const Op op(rows);
  const int64_t tokens = size(ids, 0), top_k = size(ids, 1), hidden = size(rows, 1);
  const auto out = op.output<Bf16>({tokens, hidden});
  op.launch(&Kernels::combine,
            {op.data<Bf16>(rows, "rows", {tokens * top_k, hidden}),
             op.data<int64_t>(ids, "ids", {tokens, top_k}),
             op.data<float>(weights, "weights", {tokens, top_k}), out.data, tokens, top_k, hidden});
  return {out.tensor};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_router)
    .Inputs({"x", "weight"})
    .Outputs({"logits"})
    .SetKernelFn(PD_KERNEL(fd::router));

PD_BUILD_OP(fd_topk_select)
    .Inputs({"logits", paddle::Optional("bias")})
    .Attrs({"top_k: int64_t", "normalize: bool"})
    .Outputs({"ids", "weights"})
    .SetKernelFn(PD_KERNEL(fd::topk_select));

PD_BUILD_OP(fd_expert_ffn)
    .Inputs({"x", paddle::Optional("ids"), "gate_up", "down", "experts_read"})
    .Attrs({"width: int64_t"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::expert_ffn));

PD_BUILD_OP(fd_combine)
    .Inputs({"rows", "ids", "weights"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::combine));
