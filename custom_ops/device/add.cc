// The kernel with which Paddle accumulates gradients. There it does not fall back by way of the
// host, but would run the CPU's kernel on device memory, so this one makes the trip for it.
#include <memory>

#include "paddle/phi/api/include/api.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_registry.h"
#include "paddle/phi/core/tensor_utils.h"

namespace fd::device {
namespace {

paddle::Tensor on_host(const phi::DenseTensor& x) {
  paddle::Tensor tensor(std::make_shared<phi::DenseTensor>(x));
  return tensor.contiguous().copy_to(phi::CPUPlace(), /*blocking=*/true);
}

}  // namespace

template <class T, class Context>
void add(const Context& context, const phi::DenseTensor& x, const phi::DenseTensor& y,
         phi::DenseTensor* out) {
  if (x.numel() == 0 || y.numel() == 0) return void(context.Alloc(out, out->dtype()));
  const paddle::Tensor sum = paddle::experimental::add(on_host(x), on_host(y));
  phi::Copy(context, static_cast<const phi::DenseTensor&>(*sum.impl()), context.GetPlace(),
            /*blocking=*/true, out);
}

}  // namespace fd::device

// The types that have gradients and that Paddle can add on the CPU.
PD_REGISTER_PLUGIN_KERNEL(add, rocm, ALL_LAYOUT, fd::device::add, float, double,
                          phi::dtype::complex<float>, phi::dtype::complex<double>) {}
