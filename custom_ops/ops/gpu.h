// The GPUs that ops can run on, and the library of their kernels.
#pragma once

#include <string>

#include "common/kernels.h"
#include "device/hip.h"

namespace fd {

struct Gpu : hip::Description {
  const Kernels* kernels;
};

// The library is loaded when a GPU is first used, since it needs the HIP runtime.
void set_gpu_library(const std::string& path);

// Makes a device the thread's current one. Throws std::invalid_argument, with the reason, if the
// kernels cannot run on it.
const Gpu& use_gpu(int device);

// Throws std::bad_alloc or std::runtime_error unless a HIP call succeeded.
void check(hip::Error error);

}  // namespace fd
