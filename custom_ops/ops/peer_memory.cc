// GPU memory that other processes on this host write into. It lies outside Paddle's pool, because
// HIP exports only whole allocations.
#include <cstring>

#include "op.h"

namespace fd {
namespace {

constexpr int64_t kHandleBytes = sizeof(hip::IpcHandle);

// A tensor may be dropped while a graph is being captured, or at exit after the runtime has gone.
Tensor owning(void* memory, hip::Error (*release)(void*), int64_t bytes, const Tensor& like) {
  const auto drop = [release](void* at) {
    hip::CaptureMode mode = hip::kCaptureRelaxed;
    hip::api()->hipThreadExchangeStreamCaptureMode(&mode);
    if (release(at) != hip::kSuccess) hip::api()->hipGetLastError();
    hip::api()->hipThreadExchangeStreamCaptureMode(&mode);
  };
  return tensor_over({memory, drop}, DataType::UINT8, {bytes}, like.place());
}

// Of the kinds in which a running kernel sees a peer's writes, the best that the GPU has.
void* allocate_coherent(int64_t bytes) {
  void* memory = nullptr;
  if (hip::api()->hipExtMallocWithFlags(&memory, bytes, hip::kMallocUncached) != hip::kSuccess) {
    hip::api()->hipGetLastError();
    check(hip::api()->hipExtMallocWithFlags(&memory, bytes, hip::kMallocFineGrained));
  }
  return memory;
}

// Zeroed memory, and its handle on the CPU.
Tensors share_memory(const Tensor& like, int64_t bytes) {
  const Op op(like);
  require(op.gpu() && bytes > 0, "memory to share needs a GPU and a size");
  const auto handle = std::make_shared<hip::IpcHandle>();
  Tensor memory;
  translating_errors([&] {
    void* base = allocate_coherent(bytes);
    memory = owning(base, hip::api()->hipFree, bytes, like);
    check(hip::api()->hipIpcGetMemHandle(handle.get(), base));
    // A peer may write as soon as it has the handle, and late zeros would erase that.
    check(hip::api()->hipMemsetAsync(base, 0, bytes, op.stream()));
    check(hip::api()->hipStreamSynchronize(op.stream()));
  });
  return {memory, tensor_over(handle, DataType::UINT8, {kHandleBytes})};
}

Tensors open_memory(const Tensor& like, const Tensor& handle, int64_t bytes) {
  require(Op(like).gpu() && bytes > 0, "a peer's memory needs a GPU and a size");
  require(handle.is_cpu() && handle.dtype() == DataType::UINT8 && handle.numel() == kHandleBytes,
          "the handle is not one of HIP's");
  hip::IpcHandle theirs;
  std::memcpy(&theirs, handle.data(), sizeof theirs);
  void* base = nullptr;
  translating_errors(
      [&] { check(hip::api()->hipIpcOpenMemHandle(&base, theirs, hip::kIpcLazyPeerAccess)); });
  return {owning(base, hip::api()->hipIpcCloseMemHandle, bytes, like)};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_share_memory)
    .Inputs({"like"})
    .Attrs({"bytes: int64_t"})
    .Outputs({"memory", "handle"})
    .SetKernelFn(PD_KERNEL(fd::share_memory));

PD_BUILD_OP(fd_open_memory)
    .Inputs({"like", "handle"})
    .Attrs({"bytes: int64_t"})
    .Outputs({"memory"})
    .SetKernelFn(PD_KERNEL(fd::open_memory));
