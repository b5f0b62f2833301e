// The kernel with which Paddle clears gradients. There it does not fall back by way of the host,
// but would run the CPU's kernel on device memory.
#include <algorithm>

#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_registry.h"

#include "device/hooks.h"

namespace fd::device {
namespace {

// Reads no host memory once it has returned, so it need not wait and a graph can capture it.
void queue_fill(char* to, size_t bytes, const char* element, size_t width, hip::Stream stream) {
  if (std::equal(element + 1, element + width, element)) {
    FD_HIP(hipMemsetAsync, to, static_cast<unsigned char>(*element), bytes, stream);
    return;
  }
  for (size_t i = 0; i < width; ++i)
    FD_HIP(hipMemsetAsync, to + i, static_cast<unsigned char>(element[i]), 1, stream);
  for (size_t done = width; done < bytes; done *= 2) {
    FD_HIP(hipMemcpyAsync, to + done, to, std::min(done, bytes - done), hip::kDeviceToDevice,
           stream);
  }
}

}  // namespace

template <class T, class Context>
void full(const Context& context, const phi::IntArray& shape, const phi::Scalar& value,
          phi::DataType, phi::DenseTensor* out) {
  out->Resize(common::make_ddim(shape.GetData()));
  void* to = context.Alloc(out, phi::CppTypeToDataType<T>::Type());
  if (out->numel() == 0) return;
  const T element = value.to<T>();
  const OnDevice on(context.GetPlace().GetDeviceId());
  queue_fill(static_cast<char*>(to), out->numel() * sizeof(T),
             reinterpret_cast<const char*>(&element), sizeof(T), context.stream());
}

}  // namespace fd::device

PD_REGISTER_PLUGIN_KERNEL(full, rocm, ALL_LAYOUT, fd::device::full, bool, uint8_t, int8_t, int16_t,
                          int32_t, int64_t, float, double, phi::dtype::float16,
                          phi::dtype::bfloat16, phi::dtype::complex<float>,
                          phi::dtype::complex<double>) {}
