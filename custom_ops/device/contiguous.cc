// The kernel that Paddle runs on a strided tensor before it hands it to a custom op or copies it.
#include <climits>
#include <vector>

#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_registry.h"

#include "device/hooks.h"

namespace fd::device {
namespace {

struct Axis {
  int64_t length;
  int64_t from_step;  // in bytes, as is to_step
  int64_t to_step;
};

// Rows of `width` adjacent bytes: one 2D copy covers `rows`, and there is one for each index of
// the `outer` axes.
struct Plan {
  int64_t width;
  Axis rows;
  std::vector<Axis> outer;
};

Plan plan_copies(const common::DDim& lengths, const common::DDim& strides, int64_t element) {
  Plan plan{element, {}, {}};
  std::vector<Axis>& axes = plan.outer;
  int64_t to_step = element;
  for (int i = lengths.size() - 1; i >= 0; --i) {
    const Axis axis{lengths[i], strides[i] * element, to_step};
    to_step *= axis.length;
    if (axis.length == 1) continue;
    if (axes.empty() && axis.from_step == plan.width) {
      plan.width *= axis.length;
    } else if (!axes.empty() && axis.from_step == axes.back().from_step * axes.back().length) {
      axes.back().length *= axis.length;
    } else {
      axes.push_back(axis);
    }
  }
  // HIP takes no pitch below the width, which rules out repeated, overlapping and reversed rows,
  // and none above the device's memPitch.
  auto longest = axes.end();
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    const bool fits =
        axis->from_step >= plan.width && axis->from_step < INT_MAX && axis->to_step < INT_MAX;
    if (fits && (longest == axes.end() || axis->length > longest->length)) longest = axis;
  }
  plan.rows = {1, plan.width, plan.width};
  if (longest != axes.end()) {
    plan.rows = *longest;
    axes.erase(longest);
  }
  return plan;
}

void queue_copies(const Plan& plan, size_t axis, char* to, const char* from, hip::Stream stream) {
  if (axis < plan.outer.size()) {
    const Axis& outer = plan.outer[axis];
    for (int64_t i = 0; i < outer.length; ++i)
      queue_copies(plan, axis + 1, to + i * outer.to_step, from + i * outer.from_step, stream);
  } else if (plan.rows.length == 1) {
    FD_HIP(hipMemcpyAsync, to, from, plan.width, hip::kDeviceToDevice, stream);
  } else {
    FD_HIP(hipMemcpy2DAsync, to, plan.rows.to_step, from, plan.rows.from_step, plan.width,
           plan.rows.length, hip::kDeviceToDevice, stream);
  }
}

}  // namespace

template <class T, class Context>
void contiguous(const Context& context, const phi::DenseTensor& x, phi::DenseTensor* out) {
  const phi::DenseTensorMeta dense(x.dtype(), x.dims(), x.layout());
  out->set_meta(dense);
  void* to = context.Alloc(out, x.dtype());
  if (x.numel() == 0) return;
  const OnDevice on(context.GetPlace().GetDeviceId());
  queue_copies(plan_copies(x.dims(), x.strides(), sizeof(T)), 0, static_cast<char*>(to),
               static_cast<const char*>(x.data()), context.stream());
}

}  // namespace fd::device

PD_REGISTER_PLUGIN_KERNEL(contiguous, rocm, ALL_LAYOUT, fd::device::contiguous, bool, uint8_t,
                          int8_t, int16_t, int32_t, int64_t, float, double, phi::dtype::float16,
                          phi::dtype::bfloat16, phi::dtype::float8_e4m3fn, phi::dtype::float8_e5m2,
                          phi::dtype::complex<float>, phi::dtype::complex<double>) {}
