// Weight packing, and the ops that read one weight matrix.
#include "packed.h"

namespace fd {
namespace {

// Rows that lie `stride` apart in contiguous storage. Paddle would copy a strided input.
const Bf16* strided_rows(const Op& op, const Tensor& storage, int64_t rows, int64_t k,
                         int64_t stride) {
  require(rows > 0 && k > 0 && stride >= 0 && (rows - 1) * stride + k <= storage.numel(),
          "a matrix's rows do not fit its storage");
  require(storage.dtype() == DataType::BFLOAT16, "a matrix must be bfloat16");
  return static_cast<Bf16*>(op.address(storage));
}

Tensors new_packed(const Tensor& like, int64_t matrices, int64_t n, int64_t k) {
  const Op op(like);
  return {op.zeros(DataType::BFLOAT16, packed_shape(op, matrices, n, k))};
}

void pack(Tensor& packed, const Tensor& storage, int64_t rows, int64_t k, int64_t stride,
          int64_t matrix, int64_t first_panel, int64_t panel_step) {
  const Op op(packed);
  const int64_t panels = size(packed, 1), n = panels * kPanel;
  require(matrix >= 0 && matrix < size(packed, 0) && first_panel >= 0 && panel_step > 0 &&
              first_panel + (ceil_div(rows, kPanel) - 1) * panel_step < panels,
          "the rows do not fit the packed weight");
  op.launch(&Kernels::pack, {strided_rows(op, storage, rows, k, stride),
                             packed_data(op, packed, "packed", kAny, n, k), rows, k, stride, n,
                             matrix, first_panel, panel_step});
}

// Fills in the bias and the output, and launches.
Tensors multiply(const Op& op, LinearArgs args, const OptionalTensor& bias) {
  args.fp32_bias = !bias || bias->dtype() != DataType::BFLOAT16;
  args.bias = args.fp32_bias ? static_cast<void*>(op.data<float>(bias, "bias", {args.n}))
                             : op.data<Bf16>(bias, "bias", {args.n});
  const Tensor out =
      op.empty(args.fp32_out ? DataType::FLOAT32 : DataType::BFLOAT16, {args.m, args.n});
  args.out = op.address(out);
  op.launch(&Kernels::linear, args);
  return {out};
}

Tensors linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t n,
               float scale, bool fp32_out) {
  const Op op(x);
  const int64_t m = size(x, 0), k = size(x, 1);
  return multiply(op,
                  {op.data<Bf16>(x, "x", {m, k}), packed_data(op, weight, "weight", 1, n, k),
                   nullptr, nullptr, m, n, k, k, -1, scale, true, fp32_out},
                  bias);
}

// The weight is packed if its stride is negative.
Tensors skinny_gemm(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t m,
                    int64_t n, int64_t k, int64_t x_stride, int64_t weight_stride) {
  const Op op(x);
  const Bf16* weights = weight_stride < 0 ? packed_data(op, weight, "weight", 1, n, k)
                                          : strided_rows(op, weight, n, k, weight_stride);
  return multiply(op,
                  {strided_rows(op, x, m, k, x_stride), weights, nullptr, nullptr, m, n, k,
                   x_stride, weight_stride, 1, true, false},
                  bias);
}

Tensors embedding(const Tensor& ids, const Tensor& table, int64_t vocab, int64_t hidden,
                  float scale, int64_t first_id) {
  const Op op(ids);
  const int64_t tokens = size(ids, 0);
  const auto out = op.output<float>({tokens, hidden});
  op.launch(&Kernels::embedding, {op.data<int32_t>(ids, "ids", {tokens}),
                                  packed_data(op, table, "table", 1, vocab, hidden), out.data,
                                  tokens, vocab, hidden, scale, first_id});
  return {out.tensor};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_new_packed)
    .Inputs({"like"})
    .Attrs({"matrices: int64_t", "n: int64_t", "k: int64_t"})
    .Outputs({"packed"})
    .SetKernelFn(PD_KERNEL(fd::new_packed));

PD_BUILD_OP(fd_pack)
    .Inputs({"packed", "storage"})
    .Attrs({"rows: int64_t", "k: int64_t", "stride: int64_t", "matrix: int64_t",
            "first_panel: int64_t", "panel_step: int64_t"})
    .Outputs({"packed_out"})
    .SetInplaceMap({{"packed", "packed_out"}})
    .SetKernelFn(PD_KERNEL(fd::pack));

PD_BUILD_OP(fd_linear)
    .Inputs({"x", "weight", paddle::Optional("bias")})
    .Attrs({"n: int64_t", "scale: float", "fp32_out: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::linear));

PD_BUILD_OP(fd_skinny_gemm)
    .Inputs({"x", "weight", paddle::Optional("bias")})
    .Attrs({"m: int64_t", "n: int64_t", "k: int64_t", "x_stride: int64_t",
            "weight_stride: int64_t"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::skinny_gemm));

PD_BUILD_OP(fd_embedding)
    .Inputs({"ids", "table"})
    .Attrs({"vocab: int64_t", "hidden: int64_t", "scale: float", "first_id: int64_t"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::embedding));
