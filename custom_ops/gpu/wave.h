// The primitives that GPU kernels are written on. Each of three bodies supplies them: AMD, NVIDIA,
// and the host emulation in tests/standin.
//
// A kernel is a struct of its arguments, with kThreads (the most that it is launched with), a type
// Shared (its LDS), and a call operator. Grids and workgroups have one dimension.
//
// The matrix unit multiplies two tiles of 16 rows and 32 values of k: sums[i][j] += left[i] .
// right[j]. A tile is 64 vectors, each a row's group of 8 values, and a lane holds kVectors of
// them, at left_place and right_place. Of the sums it holds kLaneRows rows, those of its left
// vectors, and in each kLaneColumns consecutive columns from first_column. Operands are bf16 as
// they lie in memory, so a layout differs only in these few functions.
#pragma once

#include <cmath>
#include <stdexcept>
#include <string>

#include "common/kernels.h"

namespace fd::gpu {

constexpr int kTileRows = kPanel, kTileDepth = kGpuDepth, kGroup = 8, kTileVectors = 64;

struct alignas(16) Vector {
  uint32_t words[4];
};

struct Place {
  int row, group;
};

struct NoShared {};

}  // namespace fd::gpu

#if defined(__HIP__)
#include "wave_amd.h"
#elif defined(__CUDACC__)
#include "wave_nvidia.h"
#else
#include "wave_host.h"
#endif

namespace fd::gpu {

constexpr float kInfinity = __builtin_inff(), kLog2E = 1.44269504f;
constexpr int kMaxWaves = 32;  // in a workgroup

template <class T>
constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T most(T a, T b) {
  return a < b ? b : a;
}

// The same bytes as another type.
template <class To, class From>
FD_DEVICE To bits_as(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof(To));
  return result;
}

FD_DEVICE int lane_index() { return thread_index() % kWave; }
FD_DEVICE int wave_index() { return same_in_wave(thread_index() / kWave); }
FD_DEVICE int block_waves() { return block_threads() / kWave; }
FD_DEVICE int64_t grid_thread() {
  return int64_t{block_index()} * block_threads() + thread_index();
}

// The value in another lane. All lanes of the wave must call it together.
template <class T>
FD_DEVICE T shuffle(T value, int lane) {
  struct Words {
    uint32_t at[sizeof(T) / 4];
  } words = bits_as<Words>(value);
  FD_UNROLL
  for (uint32_t& word : words.at) word = shuffle_word(word, lane);
  return bits_as<T>(words);
}

struct Add {
  template <class T>
  FD_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  FD_DEVICE T operator()(T a, T b) const {
    return most(a, b);
  }
};

// Combines the lanes whose indices differ in the bits of kLanes. Each of them gets the result.
template <int kLanes = kWave - 1, class T, class Op>
FD_DEVICE T reduce_lanes(T value, Op op) {
  FD_UNROLL
  for (int bit = 1; bit < kWave; bit *= 2) {
    if (kLanes & bit) value = op(value, shuffle(value, lane_index() ^ bit));
  }
  return value;
}

// Combines all threads of the workgroup, its waves in order. Each thread gets the result.
template <class T, class Op>
FD_DEVICE T reduce_block(T value, Op op, T (&shared)[kMaxWaves]) {
  value = reduce_lanes(value, op);
  if (lane_index() == 0) shared[wave_index()] = value;
  barrier();
  value = shared[0];
  for (int wave = 1; wave < block_waves(); ++wave) value = op(value, shared[wave]);
  barrier();
  return value;
}

template <class K>
void launch(const K& kernel, int64_t blocks, int threads, const Queue& queue) {
  if (blocks * threads >= int64_t{1} << 31) throw std::invalid_argument("an input is too large");
  if (blocks == 0) return;
  if (const char* error = enqueue(kernel, blocks, threads, queue.stream))
    throw std::runtime_error(std::string("a GPU kernel could not be launched: ") + error);
}

// One thread for each of `count` items, and a few past the end.
template <class K>
void launch_each(const K& kernel, int64_t count, const Queue& queue) {
  launch(kernel, ceil_div(count, K::kThreads), K::kThreads, queue);
}

template <class T>
T* scratch(int64_t count, const Queue& queue) {
  return static_cast<T*>(queue.scratch(count * sizeof(T)));
}

}  // namespace fd::gpu
