#include "gpu.h"

#include <dlfcn.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <stdexcept>

namespace fd {
namespace {

std::mutex mutex;
std::string library_path;

const Kernels* load_kernels() {
  if (access(library_path.c_str(), F_OK) != 0) {
    throw std::invalid_argument(
        "fastdeploy_rocm was built without its ROCm kernels; install it again where ROCm's "
        "compiler is");
  }
  void* library = dlopen(library_path.c_str(), RTLD_NOW);
  void* table = library ? dlsym(library, "fd_gpu_kernels") : nullptr;
  if (!table)
    throw std::invalid_argument(std::string("the ROCm kernels do not load: ") + dlerror());
  return reinterpret_cast<const Kernels* (*)()>(table)();
}

Gpu open_gpu(int device) {
  Gpu gpu;
  const hip::Error error = hip::describe(device, &gpu);
  gpu.kernels = load_kernels();
  check(error);
  const std::string built = gpu.kernels->isa;
  if ((" " + built + " ").find(" " + gpu.arch + " ") == std::string::npos)
    throw std::invalid_argument("the GPU is a " + gpu.arch + ", and the kernels were built for " +
                                built);
  return gpu;
}

}  // namespace

void set_gpu_library(const std::string& path) {
  const std::lock_guard<std::mutex> lock(mutex);
  library_path = path;
}

const Gpu& use_gpu(int device) {
  static auto& opened = *new std::map<int, Gpu>;
  const std::lock_guard<std::mutex> lock(mutex);
  if (!opened.count(device)) opened[device] = open_gpu(device);
  check(hip::api()->hipSetDevice(device));
  return opened[device];
}

void check(hip::Error error) {
  if (error == hip::kSuccess) return;
  hip::api()->hipGetLastError();  // or a later call would report it again
  if (error == hip::kOutOfMemory) throw std::bad_alloc();
  throw std::runtime_error(std::string("HIP failed: ") + hip::api()->hipGetErrorString(error));
}

}  // namespace fd
