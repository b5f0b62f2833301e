// Allocation and copies.
#include "device/hooks.h"

namespace fd::device {
namespace {

// Paddle's pool cuts blocks at multiples of this, so every tensor is aligned as hipMalloc's are.
constexpr size_t kAlignment = 256;

C_Status allocate(C_Device device, void** address, size_t bytes) {
  const OnDevice on(device->id);
  const RelaxedCapture relaxed;
  const hip::Error error = runtime().hipMalloc(address, bytes);
  if (error != hip::kOutOfMemory) return check("hipMalloc", error);
  // Given null, Paddle empties its cache and tries again before it raises MemoryError.
  forget_error();
  *address = nullptr;
  return C_SUCCESS;
}

C_Status deallocate(C_Device, void* address, size_t) {
  const RelaxedCapture relaxed;
  return FD_HIP_OR_WARN(hipFree, address);
}

C_Status allocate_pinned(C_Device device, void** address, size_t bytes) {
  const OnDevice on(device->id);
  const RelaxedCapture relaxed;
  return FD_HIP(hipHostMalloc, address, bytes, hip::kHostMallocPortable);
}

C_Status deallocate_pinned(C_Device, void* address, size_t) {
  const RelaxedCapture relaxed;
  return FD_HIP_OR_WARN(hipHostFree, address);
}

C_Status memory_stats(C_Device device, size_t* total, size_t* free) {
  const OnDevice on(device->id);
  return FD_HIP(hipMemGetInfo, free, total);
}

C_Status min_chunk_size(C_Device, size_t* bytes) {
  *bytes = kAlignment;
  return C_SUCCESS;
}

template <hip::CopyKind kind>
C_Status queue_copy(C_Device device, C_Stream stream, void* to, const void* from, size_t bytes) {
  const OnDevice on(device->id);
  return FD_HIP(hipMemcpyAsync, to, from, bytes, kind, stream);
}

// Paddle has waited for its current stream by now. hipMemcpy would not do: between two device
// buffers it returns early, and our streams do not wait for the null stream that it uses.
template <hip::CopyKind kind>
C_Status copy(C_Device device, void* to, const void* from, size_t bytes) {
  const OnDevice on(device->id);
  FD_HIP(hipMemcpyAsync, to, from, bytes, kind, nullptr);
  return FD_HIP(hipStreamSynchronize, nullptr);
}

// Paddle waits for the source's stream only, but queued work on the other device may still use the
// block that its pool has just handed out again. For that reason there is no asynchronous form.
C_Status copy_between_devices(C_Device to_device, C_Device from_device, void* to, const void* from,
                              size_t bytes) {
  const OnDevice on(to_device->id);
  FD_HIP(hipDeviceSynchronize);
  FD_HIP(hipMemcpyPeerAsync, to, to_device->id, from, from_device->id, bytes, nullptr);
  return FD_HIP(hipStreamSynchronize, nullptr);
}

}  // namespace

void add_memory_hooks(C_DeviceInterface* hooks) {
  hooks->device_memory_allocate = allocate;
  hooks->device_memory_deallocate = deallocate;
  hooks->host_memory_allocate = allocate_pinned;
  hooks->host_memory_deallocate = deallocate_pinned;
  hooks->device_memory_stats = memory_stats;
  hooks->device_min_chunk_size = min_chunk_size;
  hooks->memory_copy_h2d = copy<hip::kHostToDevice>;
  hooks->memory_copy_d2h = copy<hip::kDeviceToHost>;
  hooks->memory_copy_d2d = copy<hip::kDeviceToDevice>;
  hooks->memory_copy_p2p = copy_between_devices;
  hooks->async_memory_copy_h2d = queue_copy<hip::kHostToDevice>;
  hooks->async_memory_copy_d2h = queue_copy<hip::kDeviceToHost>;
  hooks->async_memory_copy_d2d = queue_copy<hip::kDeviceToDevice>;
}

}  // namespace fd::device
