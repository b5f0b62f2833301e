// The entry point of the `rocm` device, and the hooks that find and select GPUs.
#include <cstdlib>
#include <numeric>

#include "device/hooks.h"

// From the glog inside Paddle, whose header the wheel lacks.
namespace fLI {
extern int FLAGS_minloglevel;
}

namespace fd::device {
namespace {

int device_count() {
  int count = 0;
  if (!hip::api()) return 0;
  if (runtime().hipGetDeviceCount(&count) == hip::kSuccess) return count;
  forget_error();
  return 0;
}

C_Status get_device_count(size_t* count) {
  *count = device_count();
  return C_SUCCESS;
}

C_Status get_device_list(size_t* devices) {
  std::iota(devices, devices + device_count(), 0);
  return C_SUCCESS;
}

C_Status set_device(C_Device device) { return FD_HIP(hipSetDevice, device->id); }

C_Status get_device(C_Device device) { return FD_HIP(hipGetDevice, &device->id); }

C_Status synchronize_device(C_Device device) {
  const OnDevice on(device->id);
  return FD_HIP(hipDeviceSynchronize);
}

// Paddle reports each step of loading a plugin on stderr, in every program that imports it. Two of
// those lines come before we are loaded; only GLOG_minloglevel=1 in the environment stops them.
void hide_paddle_notices() {
  for (const char* choice : {"GLOG_minloglevel", "GLOG_v", "GLOG_vmodule"})
    if (std::getenv(choice)) return;
  fLI::FLAGS_minloglevel = 1;
}

}  // namespace
}  // namespace fd::device

extern "C" [[gnu::visibility("default")]] void InitPlugin(CustomRuntimeParams* params) {
  using namespace fd::device;
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  hide_paddle_notices();
  params->device_type = const_cast<char*>("rocm");
  params->sub_device_type = const_cast<char*>("hip");

  C_DeviceInterface* hooks = params->interface;
  hooks->get_device_count = get_device_count;
  hooks->get_device_list = get_device_list;
  hooks->set_device = set_device;
  hooks->get_device = get_device;
  hooks->synchronize_device = synchronize_device;
  add_memory_hooks(hooks);
  add_stream_hooks(hooks);
  add_graph_hooks(hooks);
  add_collective_hooks(hooks);
}
