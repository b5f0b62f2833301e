// Devices, errors and call counts.
#include <cstdio>
#include <string>
#include <utility>

#include "hip_state.h"

namespace standin {
namespace {

auto& mutex = immortal<std::recursive_mutex>();
auto& counts = immortal<std::map<std::string, long, std::less<>>>();
Error device_fault = kSuccess;
thread_local Error last_error = kSuccess;
thread_local int thread_device = 0;

int device_count() {
  static const int count = setting("STANDIN_DEVICES", 1);
  return count;
}

}  // namespace

Call::Call(const char* function) : lock_(mutex) { ++counts[function]; }

Error Call::operator()(Error error) const {
  if (error != kSuccess) last_error = error;
  return error;
}

long setting(const char* variable, long otherwise) {
  const char* text = std::getenv(variable);
  return text ? std::stol(text) : otherwise;
}

bool is_device(int device) { return 0 <= device && device < device_count(); }

int current_device() {
  ++counts["device " + std::to_string(thread_device)];
  return thread_device;
}

void count_wait() { ++counts["waits"]; }

Error fault() { return device_fault; }

}  // namespace standin

using namespace standin;

long standin_count(const char* function) {
  const std::lock_guard lock(mutex);
  const auto found = counts.find(function);
  return found == counts.end() ? 0 : found->second;
}

void standin_fault(const char* reason) {
  const Call call(__func__);
  std::fprintf(stderr, "stand-in device fault: %s\n", reason);
  device_fault = kLaunchFailure;
}

const char* hipGetErrorString(Error error) {
  const Call call(__func__);
  switch (error) {
#define STANDIN_CASE(name, text) \
  case name:                     \
    return text
    STANDIN_CASE(kSuccess, "no error");
    STANDIN_CASE(kInvalidValue, "invalid argument");
    STANDIN_CASE(kOutOfMemory, "out of memory");
    STANDIN_CASE(kInvalidPitch, "invalid pitch argument");
    STANDIN_CASE(kNoDevice, "no ROCm-capable device is detected");
    STANDIN_CASE(kInvalidDevice, "invalid device ordinal");
    STANDIN_CASE(kInvalidContext, "invalid device context");
    STANDIN_CASE(kInvalidHandle, "invalid resource handle");
    STANDIN_CASE(kIllegalState, "not allowed in the present state");
    STANDIN_CASE(kNotReady, "device not ready");
    STANDIN_CASE(kLaunchFailure, "unspecified launch failure");
    STANDIN_CASE(kCaptureUnsupported, "operation not permitted when stream is capturing");
    STANDIN_CASE(kCaptureInvalidated, "an earlier error broke the capture");
    STANDIN_CASE(kCaptureUnmatched, "the capture began on another stream");
    STANDIN_CASE(kCaptureUnjoined, "capturing stream has unjoined work");
    STANDIN_CASE(kCaptureIsolation, "a capture cannot depend on work outside it");
    STANDIN_CASE(kCapturedEvent, "the event was recorded in a capture");
    STANDIN_CASE(kCaptureWrongThread, "the capture began on another thread");
    default:
      return "unknown error";
  }
}

Error hipGetLastError() {
  const Call call(__func__);
  return std::exchange(last_error, kSuccess);
}

Error hipGetDeviceCount(int* count) {
  const Call call(__func__);
  *count = device_count();
  return call(*count ? kSuccess : kNoDevice);
}

Error hipSetDevice(int device) {
  const Call call(__func__);
  if (!is_device(device)) return call(device_count() ? kInvalidDevice : kNoDevice);
  thread_device = device;
  return kSuccess;
}

Error hipGetDevice(int* device) {
  const Call call(__func__);
  if (!device_count()) return call(kNoDevice);
  *device = thread_device;
  return kSuccess;
}

Error hipGetDevicePropertiesR0600(Properties* properties, int device) {
  const Call call(__func__);
  if (!is_device(device)) return call(kInvalidDevice);
  const char* chosen = std::getenv("STANDIN_ARCH");
  const std::string arch = chosen ? chosen : "gfx942";
  const bool cdna = arch == "gfx90a" || arch == "gfx942" || arch == "gfx950";
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "Stand-in %s", arch.c_str());
  std::snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s%s", arch.c_str(),
                cdna ? ":sramecc+:xnack-" : "");
  properties->warpSize = cdna ? 64 : 32;
  properties->multiProcessorCount = setting("STANDIN_COMPUTE_UNITS", 8);
  return kSuccess;
}
