#include <cstdio>

#include "device/hooks.h"
#include "device/raise.h"

namespace fd::device {
namespace {

std::string take_error(const char* call, hip::Error error) {
  forget_error();
  return std::string(call) + " failed: " + runtime().hipGetErrorString(error) + " (HIP error " +
         std::to_string(error) + ")";
}

}  // namespace

void fail(const std::string& message) { raise(common::ErrorCode::EXTERNAL, message); }

const hip::Api& runtime() {
  const hip::Api* api = hip::api();
  if (!api) fail(std::string("there is no HIP runtime: ") + hip::load_error());
  return *api;
}

C_Status check(const char* call, hip::Error error) {
  if (error == hip::kSuccess) return C_SUCCESS;
  if (error == hip::kOutOfMemory)
    raise(common::ErrorCode::RESOURCE_EXHAUSTED, take_error(call, error));
  fail(take_error(call, error));
}

C_Status warn(const char* call, hip::Error error) {
  // At exit the runtime may go first, and takes everything with it.
  if (error != hip::kSuccess && error != hip::kDeinitialized)
    std::fprintf(stderr, "fastdeploy_rocm: %s\n", take_error(call, error).c_str());
  return C_SUCCESS;
}

}  // namespace fd::device
