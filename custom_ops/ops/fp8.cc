// Between bf16 rows and scaled FP8.
#include "common/fp8.h"

#include "op.h"

namespace fd {
namespace {

Tensors quantize(const Tensor& x, int64_t group, bool power_of_two, bool packed) {
  const Op op(x);
  require(group >= 1, "a group of columns must not be empty");
  const int64_t rows = size(x, 0), hidden = size(x, 1), groups = ceil_div(hidden, group);
  const Tensor values = op.empty(DataType::FLOAT8_E4M3FN, {rows, hidden});
  const Tensor scales = packed ? op.empty(DataType::INT32, {rows, ceil_div(groups, 4)})
                               : op.empty(DataType::FLOAT32, {rows, groups});
  void* at = op.address(scales);
  op.launch(
      &Kernels::quantize,
      {op.data<Bf16>(x, "x", {rows, hidden}), static_cast<uint8_t*>(op.address(values)),
       packed ? nullptr : static_cast<float*>(at), packed ? static_cast<uint8_t*>(at) : nullptr,
       rows, hidden, group, power_of_two || packed});
  return {values, scales};
}

Tensors dequantize(const Tensor& values, const Tensor& scales, int64_t group) {
  const Op op(values);
  require(group >= 1 && values.dtype() == DataType::FLOAT8_E4M3FN && values.dims().size() == 2,
          "the values must be a float8_e4m3fn matrix, and a group of columns not empty");
  const int64_t rows = size(values, 0), hidden = size(values, 1);
  const auto out = op.output<Bf16>({rows, hidden});
  op.launch(&Kernels::dequantize,
            {static_cast<const uint8_t*>(op.address(values)),
             op.data<float>(scales, "scales", {rows, ceil_div(hidden, group)}), out.data, rows,
             hidden, group});
  return {out.tensor};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_quantize)
    .Inputs({"x"})
    .Attrs({"group: int64_t", "power_of_two: bool", "packed: bool"})
    .Outputs({"values", "scales"})
    .SetKernelFn(PD_KERNEL(fd::quantize));

PD_BUILD_OP(fd_dequantize)
    .Inputs({"values", "scales"})
    .Attrs({"group: int64_t"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::dequantize));
