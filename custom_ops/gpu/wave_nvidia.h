// The wave primitives on NVIDIA GPUs from sm_80, where the kernels can be checked on real silicon.
// wave_amd.h and matrix_amd.h say what each of them means.
#pragma once

#include <cuda_runtime.h>

#define FD_DEVICE __device__ __forceinline__
#define FD_UNROLL _Pragma("unroll")
#define FD_ROLLED _Pragma("unroll 1")
#define FD_PRAGMA(text) _Pragma(#text)
#define FD_UNROLL_BY(count) FD_PRAGMA(unroll count)

namespace fd::gpu {

constexpr int kWave = 32, kDies = 1;
constexpr int kVectors = 2, kLaneRows = 2, kLaneColumns = 4, kRowLanes = 3;
constexpr int kTiledThreads = 128;
constexpr bool kIsRadeon = false, kRoundsPairs = true, kCopiesDirectly = true;

FD_DEVICE int thread_index() { return threadIdx.x; }
FD_DEVICE int block_threads() { return blockDim.x; }
FD_DEVICE int block_index() { return blockIdx.x; }
FD_DEVICE int grid_blocks() { return gridDim.x; }
FD_DEVICE void barrier() { __syncthreads(); }
FD_DEVICE int same_in_wave(int value) { return value; }
FD_DEVICE uint32_t shuffle_word(uint32_t word, int lane) { return __shfl_sync(~0u, word, lane); }
FD_DEVICE int atomic_add(int* at, int value) { return atomicAdd(at, value); }
FD_DEVICE void atomic_max(int* at, int value) { atomicMax(at, value); }

FD_DEVICE void atomic_add(int64_t* at, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(at), value);
}

FD_DEVICE uint32_t load_acquire(const uint32_t* at) {
  uint32_t value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}

FD_DEVICE void store_release(uint32_t* at, uint32_t value) {
  asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(at), "r"(value) : "memory");
}

constexpr int kPausesPerSecond = 2'000'000;
FD_DEVICE void pause() { __nanosleep(500); }

FD_DEVICE int64_t steady_ticks() {
  int64_t ticks;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ticks));
  return ticks;
}

FD_DEVICE void fail() { __trap(); }

FD_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FD_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FD_DEVICE float half_at(uint32_t word, int i) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(word >> 16 * i)));
  return value;
}

FD_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(set));
  return word;
}

FD_DEVICE uint32_t low_halves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
FD_DEVICE uint32_t high_halves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }

FD_DEVICE Vector load_once(const Vector* at) {
  Vector v;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.words[0]), "=r"(v.words[1]), "=r"(v.words[2]), "=r"(v.words[3])
               : "l"(at));
  return v;
}

// A branch that is never taken: the assembler moves loads across anything less.
FD_DEVICE void keep_order() {
  while (gridDim.z != 1) __nanosleep(0);
}

FD_DEVICE void wait_for(int& value) { asm volatile("" : "+r"(value)); }
FD_DEVICE void wait_for(float&) {}

struct Fragment {
  Vector at[kVectors];
};

struct alignas(16) Sums {
  float at[kLaneRows][kLaneColumns];
};

constexpr Place left_place(int lane, int v) { return {lane / 4 + 8 * v, lane % 4}; }
constexpr Place right_place(int lane, int v) {
  return {lane / 8 * 4 + 2 * v + lane / 4 % 2, lane % 4};
}
constexpr int first_column(int lane) { return lane % 4 * kLaneColumns; }
constexpr int packed_index(Place place) { return place.row * 4 + place.group; }
constexpr Place packed_place(int index) { return {index / 4, index % 4}; }
constexpr int shared_index(Place place) { return place.group * 16 + (place.row ^ 2 * place.group); }

FD_DEVICE void multiply(Sums& sums, const Fragment& left, const Fragment& right) {
  // The instruction wants these words in another order. Multiplying by a 1 that the assembler
  // cannot see makes it move them once for each fragment, and not for each use.
  Fragment a;
  FD_UNROLL
  for (int n = 0; n < 8; ++n) a.at[n / 4].words[n % 4] = left.at[n / 4].words[n % 4] * gridDim.y;
  FD_UNROLL
  for (int w = 0; w < 4; w += 2) {
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
          "{%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums.at[0][2 * v]), "+f"(sums.at[0][2 * v + 1]), "+f"(sums.at[1][2 * v]),
            "+f"(sums.at[1][2 * v + 1])
          : "r"(a.at[0].words[w]), "r"(a.at[1].words[w]), "r"(a.at[0].words[w + 1]),
            "r"(a.at[1].words[w + 1]), "r"(right.at[v].words[w]), "r"(right.at[v].words[w + 1]));
    }
  }
}

struct Copy {
  FD_DEVICE void start(Vector* to, const Bf16* from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(
                     static_cast<uint32_t>(__cvta_generic_to_shared(to))),
                 "l"(from));
  }

  static FD_DEVICE void end_batch() { asm volatile("cp.async.commit_group;"); }

  FD_DEVICE void finish(Vector*) const {}

  template <int kLeft>
  static FD_DEVICE void await_batches() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
  }
};

template <class K>
__global__ __launch_bounds__(K::kThreads, 1) void run(const __grid_constant__ K kernel) {
  extern __shared__ Vector memory[];
  kernel(*reinterpret_cast<typename K::Shared*>(memory));
}

template <class K>
const char* enqueue(K kernel, int blocks, int threads, void* stream) {
  constexpr int kBytes = sizeof(typename K::Shared);
  void* arguments[] = {&kernel};
  cudaError_t error =
      cudaFuncSetAttribute(run<K>, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  if (error == cudaSuccess) {
    error = cudaLaunchKernel(reinterpret_cast<const void*>(run<K>), blocks, threads, arguments,
                             kBytes, static_cast<cudaStream_t>(stream));
  }
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace fd::gpu
