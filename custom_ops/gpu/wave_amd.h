// The wave primitives on AMD GPUs.
#pragma once

#include <hip/hip_runtime.h>

#define FD_DEVICE __device__ inline __attribute__((always_inline))
#define FD_UNROLL _Pragma("unroll")
#define FD_ROLLED _Pragma("nounroll")
#define FD_PRAGMA(text) _Pragma(#text)
#define FD_UNROLL_BY(count) FD_PRAGMA(unroll count)

namespace fd::gpu {

using Bf16x8 = __bf16 __attribute__((vector_size(16)));
using Words4 = uint32_t __attribute__((vector_size(16)));

FD_DEVICE int thread_index() { return threadIdx.x; }
FD_DEVICE int block_threads() { return blockDim.x; }
FD_DEVICE int block_index() { return blockIdx.x; }
FD_DEVICE int grid_blocks() { return gridDim.x; }
FD_DEVICE void barrier() { __syncthreads(); }

// Tells the compiler that a value may live in a scalar register.
FD_DEVICE int same_in_wave(int value) { return __builtin_amdgcn_readfirstlane(value); }

FD_DEVICE uint32_t shuffle_word(uint32_t word, int lane) {
  return __builtin_amdgcn_ds_bpermute(4 * lane, word);
}

#ifdef __GFX11__
// The vector of lane ^ 16.
FD_DEVICE Vector other_half(Vector vector) {
  for (uint32_t& word : vector.words)
    word = __builtin_amdgcn_permlanex16(word, word, 0x76543210, 0xfedcba98, false, false);
  return vector;
}
#endif

FD_DEVICE int atomic_add(int* at, int value) { return atomicAdd(at, value); }
FD_DEVICE void atomic_max(int* at, int value) { atomicMax(at, value); }

FD_DEVICE void atomic_add(int64_t* at, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(at), value);
}

// For flags that other GPUs write and read.
FD_DEVICE uint32_t load_acquire(const uint32_t* at) {
  return __hip_atomic_load(at, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

FD_DEVICE void store_release(uint32_t* at, uint32_t value) {
  __hip_atomic_store(at, value, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_SYSTEM);
}

// About 1,024 cycles, so that at any clock rate this many last a second or more.
constexpr int kPausesPerSecond = 3'000'000;
FD_DEVICE void pause() { __builtin_amdgcn_s_sleep(16); }

// Of a constant rate, which differs between GPUs.
FD_DEVICE int64_t steady_ticks() { return wall_clock64(); }

// Ends the process's use of the GPU with an error.
FD_DEVICE void fail() { __builtin_trap(); }

FD_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }

FD_DEVICE uint32_t low_halves(uint32_t a, uint32_t b) {
  return __builtin_amdgcn_perm(b, a, 0x05040100);
}
FD_DEVICE uint32_t high_halves(uint32_t a, uint32_t b) {
  return __builtin_amdgcn_perm(b, a, 0x07060302);
}

FD_DEVICE uint32_t round_pair(float low, float high) {
#if __clang_major__ >= 19
  using Pair = __bf16 __attribute__((vector_size(4)));
  return __builtin_bit_cast(uint32_t, Pair{static_cast<__bf16>(low), static_cast<__bf16>(high)});
#else
  // The conversion truncates in these compilers, which ROCm ships up to 6.3.
  const auto round = [](float x) -> uint32_t {
    const auto bits = __builtin_bit_cast(uint32_t, x);
    return x != x ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
  };
  return high_halves(round(low), round(high));
#endif
}

// One of a word's two fp16 values. A multiply-add takes it as it is.
FD_DEVICE float half_at(uint32_t word, int i) {
  using Halves = _Float16 __attribute__((vector_size(4)));
  return __builtin_bit_cast(Halves, word)[i];
}

// In one instruction, which the compiler does not use if it sees two constants.
FD_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t set) {
  asm("" : "+v"(set));
  return (word & mask) | set;
}

// For memory that is read once, and should not push the activations out of the caches.
FD_DEVICE Vector load_once(const Vector* at) {
  return __builtin_bit_cast(Vector,
                            __builtin_nontemporal_load(reinterpret_cast<const Words4*>(at)));
}

// Keeps the compiler from moving instructions across, as it would move loads down to their use.
FD_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Waits here for a value that is being loaded.
template <class Word>
FD_DEVICE void wait_for(Word& value) {
  asm volatile("" : "+v"(value));
}

template <class K>
__global__ __launch_bounds__(K::kThreads)
    __attribute__((amdgpu_waves_per_eu(2))) void run(const K kernel) {
  __shared__ typename K::Shared shared;
  kernel(shared);
}

template <class K>
const char* enqueue(K kernel, int blocks, int threads, void* stream) {
  void* arguments[] = {&kernel};
  const hipError_t error = hipLaunchKernel(reinterpret_cast<const void*>(run<K>), blocks, threads,
                                           arguments, 0, static_cast<hipStream_t>(stream));
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
}

}  // namespace fd::gpu

#include "matrix_amd.h"
