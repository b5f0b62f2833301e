// Residual addition with RMS norm, and row selection.
#include "op.h"

namespace fd {
namespace {

Tensors add_rms_norm(const Tensor& residual, const OptionalTensor& delta, const Tensor& weight,
                     float delta_scale, float epsilon, bool keep_fp32) {
  const int64_t tokens = size(residual, 0), hidden = size(residual, 1);
  const Output<float> sum({tokens, hidden}), out_fp32({keep_fp32 ? tokens : 0, hidden});
  const Output<Bf16> out({tokens, hidden});
  launch(&Kernels::add_rms_norm,
         {data<float>(residual, "residual", {tokens, hidden}),
          data<Bf16>(delta, "delta", {tokens, hidden}), data<float>(weight, "weight", {hidden}),
          sum.data, out.data, out_fp32.data, tokens, hidden, delta_scale, epsilon});
  return {sum.tensor, out.tensor, out_fp32.tensor};
}

Tensors take_rows(const Tensor& x, const Tensor& rows) {
  Shape shape = x.shape();
  int64_t row_bytes = phi::SizeOf(x.dtype());
  for (size_t axis = 1; axis < shape.size(); ++axis) row_bytes *= shape[axis];
  const int64_t source_rows = size(x, 0), count = shape[0] = size(rows, 0);
  const Tensor out = new_output(x.dtype(), shape);
  launch(&Kernels::take_rows,
         {static_cast<const char*>(address(x)), data<int32_t>(rows, "rows", {count}),
          static_cast<char*>(address(out)), source_rows, count, row_bytes});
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
