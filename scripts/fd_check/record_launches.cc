// Calls a launcher of the HIP-compiled kernels over a runtime that runs nothing, and prints each
// launch as "symbol workgroups threads". Launchers never read device memory, so there is none.
//
//   record_launches WAVE COMPUTE_UNITS linear M N K
//   record_launches WAVE COMPUTE_UNITS experts TOKENS TOP_K EXPERTS HIDDEN WIDTH
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <map>
#include <string>

#include "common/kernels.h"

namespace {

// Kernels are registered before this file's globals are constructed.
std::map<const void*, std::string>& symbols() {
  static std::map<const void*, std::string> all;
  return all;
}

unsigned volume(dim3 size) { return size.x * size.y * size.z; }

template <class T>
T* aligned_address() {
  return reinterpret_cast<T*>(1 << 20);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const fd::Kernels* fd_gpu_kernels();

void** __hipRegisterFatBinary(const void*) { return aligned_address<void*>(); }
void __hipUnregisterFatBinary(void**) {}

void __hipRegisterFunction(void**, const void* function, char*, const char* symbol, unsigned, void*,
                           void*, void*, void*, int*) {
  symbols()[function] = symbol;
}

hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t*) {
  return hipErrorNotSupported;
}

const char* hipGetErrorString(hipError_t) { return "the recording runtime refused"; }

hipError_t hipLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t,
                           hipStream_t) {
  std::printf("%s %u %u\n", symbols().at(function).c_str(), volume(grid), volume(block));
  return hipSuccess;
}
}
#pragma GCC visibility pop

int main(int, char** arguments) {
  const auto next = [&] { return std::stoi(*++arguments); };
  fd::Queue queue;
  queue.wave = next(), queue.compute_units = next();
  queue.scratch = [](size_t) { return aligned_address<void>(); };
  fd::Bf16* const data = aligned_address<fd::Bf16>();

  if (*++arguments == std::string("linear")) {
    fd::LinearArgs a{};
    a.x = a.weight = data, a.out = data;
    a.m = next(), a.n = next(), a.k = next();
    a.x_stride = a.k, a.weight_stride = -1, a.scale = 1;
    fd_gpu_kernels()->linear(a, queue);
  } else {
    fd::ExpertFfnArgs a{};
    a.x = a.gate_up = a.down = a.out = data;
    a.ids = a.experts_read = aligned_address<int64_t>();
    a.tokens = next(), a.top_k = next(), a.experts = next(), a.hidden = next(), a.width = next();
    fd_gpu_kernels()->expert_ffn(a, queue);
  }
}
