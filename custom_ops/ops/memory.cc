// Long-lived tensors, and uploads that do not make the host wait.
#include <cstring>

#include "op.h"

namespace fd {
namespace {

// The dtype is that of `example`.
Tensors new_zeros(const Tensor& like, const Tensor& example, const Shape& shape) {
  return {Op(like).zeros(example.dtype(), shape)};
}

// Host bytes from which the GPU can copy by itself.
Tensors new_pinned(const Tensor& like, int64_t bytes) {
  require(Op(like).gpu() && bytes > 0, "pinned memory needs a GPU and a size");
  void* memory = nullptr;
  translating_errors(
      [&] { check(hip::api()->hipHostMalloc(&memory, bytes, hip::kHostMallocPortable)); });
  return {tensor_over({memory, [](void* at) { hip::api()->hipHostFree(at); }}, DataType::UINT8,
                      {bytes})};
}

// Copies the first `bytes` of a CPU tensor to an offset in another tensor. A GPU may read a pinned
// source at any time until it is next waited for.
void upload(Tensor& to, const Tensor& from, int64_t offset, int64_t bytes) {
  const Op op(to);
  const auto capacity = [](const Tensor& tensor) -> int64_t {
    return tensor.numel() * phi::SizeOf(tensor.dtype());
  };
  require(from.is_cpu() && offset >= 0 && bytes >= 0 && bytes <= capacity(from) &&
              bytes <= capacity(to) - offset,
          "the bytes to upload do not fit");
  if (bytes == 0) return;
  char* target = static_cast<char*>(op.address(to)) + offset;
  if (!op.gpu()) return void(std::memcpy(target, from.data(), bytes));
  translating_errors([&] {
    check(hip::api()->hipMemcpyAsync(target, from.data(), bytes, hip::kHostToDevice, op.stream()));
  });
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_new_zeros)
    .Inputs({"like", "example"})
    .Attrs({"shape: std::vector<int64_t>"})
    .Outputs({"zeros"})
    .SetKernelFn(PD_KERNEL(fd::new_zeros));

PD_BUILD_OP(fd_new_pinned)
    .Inputs({"like"})
    .Attrs({"bytes: int64_t"})
    .Outputs({"pinned"})
    .SetKernelFn(PD_KERNEL(fd::new_pinned));

PD_BUILD_OP(fd_upload)
    .Inputs({"to", "from"})
    .Attrs({"offset: int64_t", "bytes: int64_t"})
    .Outputs({"to_out"})
    .SetInplaceMap({{"to", "to_out"}})
    .SetKernelFn(PD_KERNEL(fd::upload));
