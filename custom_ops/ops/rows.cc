// Residual addition with RMS norm, and row selection.
#include "op.h"

namespace fd {
namespace {

Tensors add_rms_norm(const Tensor& residual, const OptionalTensor& delta, const Tensor& weight,
                     float delta_scale, float epsilon, bool keep_fp32) {
  const Op op(residual);
  const int64_t tokens = size(residual, 0), hidden = size(residual, 1);
  const auto sum = op.output<float>({tokens, hidden}),
             out_fp32 = op.output<float>({keep_fp32 ? tokens : 0, hidden});
  const auto out = op.output<Bf16>({tokens, hidden});
  op.launch(&Kernels::add_rms_norm, {op.data<float>(residual, "residual", {tokens, hidden}),
                                     op.data<Bf16>(delta, "delta", {tokens, hidden}),
                                     op.data<float>(weight, "weight", {hidden}), sum.data, out.data,
                                     out_fp32.data, tokens, hidden, delta_scale, epsilon});
  return {sum.tensor, out.tensor, out_fp32.tensor};
}

Tensors take_rows(const Tensor& x, const Tensor& rows) {
  const Op op(x);
  Shape shape = x.shape();
  int64_t row_bytes = phi::SizeOf(x.dtype());
  for (size_t axis = 1; axis < shape.size(); ++axis) row_bytes *= shape[axis];
  const int64_t source_rows = size(x, 0), count = shape[0] = size(rows, 0);
  const Tensor out = op.empty(x.dtype(), shape);
  op.launch(&Kernels::take_rows,
            {static_cast<const char*>(op.address(x)), op.data<int32_t>(rows, "rows", {count}),
             static_cast<char*>(op.address(out)), source_rows, count, row_bytes});
  return {out};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_add_rms_norm)
    .Inputs({"residual", paddle::Optional("delta"), "weight"})
    .Attrs({"delta_scale: float", "epsilon: float", "keep_fp32: bool"})
    .Outputs({"sum", "out", "out_fp32"})
    .SetKernelFn(PD_KERNEL(fd::add_rms_norm));

PD_BUILD_OP(fd_take_rows)
    .Inputs({"x", "rows"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::take_rows));
