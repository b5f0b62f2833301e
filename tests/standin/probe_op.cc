// Custom ops that show what the plugin gives an op, and reach the hooks that Python cannot.
#include <cstring>

#include "device/hip.h"
#include "paddle/extension.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/backends/device_manager.h"

namespace {

using paddle::Tensor;

size_t bytes_of(const Tensor& x) { return x.numel() * phi::SizeOf(x.dtype()); }

// The bytes at x.data(), copied on x.stream().
std::vector<Tensor> copy(const Tensor& x) {
  Tensor out = paddle::empty(x.shape(), x.dtype(), x.place());
  PD_CHECK(fd::hip::api()->hipMemcpyAsync(out.data(), x.data(), bytes_of(x),
                                          fd::hip::kDeviceToDevice,
                                          x.stream()) == fd::hip::kSuccess);
  return {out};
}

// x on the host, by way of pinned memory and a stream callback.
std::vector<Tensor> download(const Tensor& x) {
  Tensor out = paddle::empty(x.shape(), x.dtype(), phi::CPUPlace());
  auto* context =
      static_cast<phi::CustomContext*>(phi::DeviceContextPool::Instance().Get(x.place()));
  phi::Device* device = phi::DeviceManager::GetDeviceWithPlace(x.place());
  void* pinned = device->MemoryAllocateHost(bytes_of(x));
  device->MemoryCopyD2H(pinned, x.data(), bytes_of(x), context->GetStream().get());
  context->AddStreamCallback([&] { std::memcpy(out.data(), pinned, bytes_of(x)); });
  context->WaitStreamCallback();
  device->MemoryDeallocateHost(pinned, bytes_of(x));
  return {out};
}

}  // namespace

PD_BUILD_OP(probe_copy).Inputs({"x"}).Outputs({"out"}).SetKernelFn(PD_KERNEL(copy));
PD_BUILD_OP(probe_download).Inputs({"x"}).Outputs({"out"}).SetKernelFn(PD_KERNEL(download));
