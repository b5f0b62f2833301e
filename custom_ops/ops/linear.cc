// Weight packing, and the ops that read one weight matrix.
#include "packed.h"

namespace fd {
namespace {

// Rows that lie `stride` apart in flat storage. Paddle would copy a strided input.
const Bf16* strided_rows(const Tensor& storage, int64_t rows, int64_t k, int64_t stride) {
  require(rows > 0 && k > 0 && stride >= 0 && (rows - 1) * stride + k <= storage.numel(),
          "the weight's rows do not fit its storage");
  return data<Bf16>(storage, "weight", {kAny});
}

// Paddle needs an input to know the device, so `like` stands for it.
Tensors new_packed(const Tensor& /*like*/, int64_t matrices, int64_t n, int64_t k) {
  return {new_zeros(DataType::BFLOAT16, packed_shape(matrices, n, k))};
}

void pack(Tensor& packed, const Tensor& storage, int64_t rows, int64_t k, int64_t stride,
          int64_t matrix, int64_t first_panel, int64_t panel_step) {
  const int64_t panels = size(packed, 1), n = panels * kPanel;
  require(matrix >= 0 && matrix < size(packed, 0) && first_panel >= 0 && panel_step > 0 &&
              first_panel + (ceil_div(rows, kPanel) - 1) * panel_step < panels,
          "the rows do not fit the packed weight");
  launch(&Kernels::pack,
         {strided_rows(storage, rows, k, stride), packed_data(packed, "packed", kAny, n, k), rows,
          k, stride, n, matrix, first_panel, panel_step});
}

Tensors linear(const Tensor& x, const Tensor& weight, const OptionalTensor& bias, int64_t n,
               int64_t weight_stride, float scale, bool fp32_out) {
  const int64_t m = size(x, 0), k = size(x, 1);
  const Bf16* weights = weight_stride < 0 ? packed_data(weight, "weight", 1, n, k)
                                          : strided_rows(weight, n, k, weight_stride);
  const Tensor out = new_output(fp32_out ? DataType::FLOAT32 : DataType::BFLOAT16, {m, n});
  launch(&Kernels::linear, {data<Bf16>(x, "x", {m, k}), weights, data<float>(bias, "bias", {n}),
                            address(out), m, n, k, weight_stride, scale, fp32_out});
  return {out};
}

Tensors embedding(const Tensor& ids, const Tensor& table, int64_t vocab, int64_t hidden,
                  float scale) {
  const int64_t tokens = size(ids, 0);
  const Output<float> out({tokens, hidden});
  launch(&Kernels::embedding,
         {data<int32_t>(ids, "ids", {tokens}), packed_data(table, "table", 1, vocab, hidden),
          out.data, tokens, vocab, hidden, scale});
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
    .Attrs({"n: int64_t", "weight_stride: int64_t", "scale: float", "fp32_out: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::linear));

PD_BUILD_OP(fd_embedding)
    .Inputs({"ids", "table"})
    .Attrs({"vocab: int64_t", "hidden: int64_t", "scale: float"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::embedding));
