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

Tensors new_packed(const Tensor& like, int64_t matrices, int64_t n, int64_t k,
                   const std::vector<int>& format) {
  const Op op(like);
  const Coding coding = coding_of(format);
  return {op.zeros(coding.coded() ? DataType::UINT8 : DataType::BFLOAT16,
                   packed_shape(op.gpu(), matrices, n, k, coding))};
}

void pack(Tensor& packed, const Tensor& storage, const OptionalTensor& scales, int64_t rows,
          int64_t k, int64_t stride, int64_t matrix, int64_t first_panel, int64_t panel_step,
          const std::vector<int>& format) {
  const Op op(packed);
  const Coding coding = coding_of(format);
  const int64_t panels = size(packed, 1), n = panels * kPanel;
  require(matrix >= 0 && matrix < size(packed, 0) && first_panel >= 0 && panel_step > 0 &&
              first_panel + (ceil_div(rows, kPanel) - 1) * panel_step < panels,
          "the rows do not fit the packed weight");
  PackArgs args{nullptr,    packed_data(op, packed, "packed", kAny, n, k, coding),
                rows,       k,
                stride,     n,
                matrix,     first_panel,
                panel_step, coding};
  if (coding.coded() && op.gpu()) {
    const Shape shape = packed_shape(false, 1, rows, k, coding);
    args.source =
        reinterpret_cast<Bf16*>(op.data<uint8_t>(storage, "rows", {1, shape[1], shape[2]}));
  } else if (coding.format == Format::kFp8) {
    require(scales.is_initialized(), "FP8 rows need their scales");
    args.source = reinterpret_cast<Bf16*>(op.data<uint8_t>(storage, "rows", {rows, k}));
    args.scales = op.data<float>(scales, "scales", {rows, CodedLayout(coding, k).groups});
  } else {
    args.source = strided_rows(op, storage, rows, k, stride);
  }
  op.launch(&Kernels::pack, args);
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
               float scale, bool fp32_out, const std::vector<int>& format) {
  const Op op(x);
  const Coding coding = coding_of(format);
  const int64_t m = size(x, 0), k = size(x, 1);
  return multiply(
      op,
      {op.data<Bf16>(x, "x", {m, k}), packed_data(op, weight, "weight", 1, n, k, coding), nullptr,
       nullptr, m, n, k, k, -1, scale, true, fp32_out, coding},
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
                  float scale, int64_t first_id, const std::vector<int>& format) {
  const Op op(ids);
  const Coding coding = coding_of(format);
  const int64_t tokens = size(ids, 0);
  const auto out = op.output<float>({tokens, hidden});
  op.launch(&Kernels::embedding, {op.data<int32_t>(ids, "ids", {tokens}),
                                  packed_data(op, table, "table", 1, vocab, hidden, coding),
                                  out.data, tokens, vocab, hidden, scale, first_id, coding});
  return {out.tensor};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_new_packed)
    .Inputs({"like"})
    .Attrs({"matrices: int64_t", "n: int64_t", "k: int64_t", "format: std::vector<int>"})
    .Outputs({"packed"})
    .SetKernelFn(PD_KERNEL(fd::new_packed));

PD_BUILD_OP(fd_pack)
    .Inputs({"packed", "storage", paddle::Optional("scales")})
    .Attrs({"rows: int64_t", "k: int64_t", "stride: int64_t", "matrix: int64_t",
            "first_panel: int64_t", "panel_step: int64_t", "format: std::vector<int>"})
    .Outputs({"packed_out"})
    .SetInplaceMap({{"packed", "packed_out"}})
    .SetKernelFn(PD_KERNEL(fd::pack));

PD_BUILD_OP(fd_linear)
    .Inputs({"x", "weight", paddle::Optional("bias")})
    .Attrs({"n: int64_t", "scale: float", "fp32_out: bool", "format: std::vector<int>"})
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
    .Attrs({"vocab: int64_t", "hidden: int64_t", "scale: float", "first_id: int64_t",
            "format: std::vector<int>"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(fd::embedding));
