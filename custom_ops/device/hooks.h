// What the plugin's hooks share. Paddle calls them as C++ functions but reports only the number
// that they return, so they throw instead, with the failed call's name and HIP's message.
#pragma once

#include <string>

#include "device/hip.h"
#include "paddle/phi/backends/device_ext.h"

namespace fd::device {

void add_memory_hooks(C_DeviceInterface* hooks);
void add_stream_hooks(C_DeviceInterface* hooks);
void add_graph_hooks(C_DeviceInterface* hooks);
void add_collective_hooks(C_DeviceInterface* hooks);

// Reaches Python as OSError.
[[noreturn]] void fail(const std::string& message);

// Throws where there is no runtime.
const hip::Api& runtime();

// Throws unless `error` is success; running out of memory reaches Python as MemoryError.
C_Status check(const char* call, hip::Error error);

// For hooks that Paddle calls from destructors, where a throw would end the process.
C_Status warn(const char* call, hip::Error error);

// HIP keeps a failure until it is asked for, and the next kernel launch would take the blame.
inline void forget_error() { runtime().hipGetLastError(); }

#define FD_HIP(call, ...) ::fd::device::check(#call, ::fd::device::runtime().call(__VA_ARGS__))
#define FD_HIP_OR_WARN(call, ...) \
  ::fd::device::warn(#call, ::fd::device::runtime().call(__VA_ARGS__))

// HIP's current device is per thread, and Paddle calls hooks from threads that never set it.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    FD_HIP(hipGetDevice, &before_);
    switched_ = device != before_;
    if (switched_) FD_HIP(hipSetDevice, device);
  }
  ~OnDevice() {
    if (switched_) FD_HIP_OR_WARN(hipSetDevice, before_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int before_ = 0;
  bool switched_ = false;
};

// Lets this thread allocate and free while a graph is being captured, which Paddle's pool does.
class RelaxedCapture {
 public:
  RelaxedCapture() { FD_HIP_OR_WARN(hipThreadExchangeStreamCaptureMode, &mode_); }
  ~RelaxedCapture() { FD_HIP_OR_WARN(hipThreadExchangeStreamCaptureMode, &mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  hip::CaptureMode mode_ = hip::kCaptureRelaxed;
};

}  // namespace fd::device
