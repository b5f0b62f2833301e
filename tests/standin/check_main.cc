// custom_ops/check over a library of emulated kernels, which run as they are launched.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>

#include "check/trial.h"

extern "C" int standin_launch(void*, void (*run)(const void*), const void* payload, size_t) {
  run(payload);
  return 0;
}

extern "C" int check_library(const char* path, int wave) {
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return std::puts(dlerror()), 2;
  const auto kernels =
      reinterpret_cast<decltype(&fd_gpu_kernels)>(dlsym(library, "fd_gpu_kernels"));
  const fd::check::Device device{
      kernels(),
      fd::kGpuDepth,
      wave,
      304,
      std::malloc,
      std::free,
      [](void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }};
  return fd::check::check_kernels(device, false) > 0;
}
