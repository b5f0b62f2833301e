// Kernels that do nothing but multiply, or nothing but read: the limits that benchmarks report.
#pragma once

#include "runs.h"

namespace fd::gpu {

struct SpinArithmetic {
  static constexpr int kThreads = 256, kChains = 8;
  using Shared = NoShared;

  int rounds;
  float* sink;

  FD_DEVICE void operator()(Shared&) const {
    Fragment operands[kChains];
    FD_UNROLL
    for (int n = 0; n < kChains * kVectors * 4; ++n) {
      const float value = 1.0f / (1 + thread_index() + n);
      operands[n % kChains].at[n / kChains / 4].words[n / kChains % 4] = round_pair(value, -value);
    }
    Sums sums[kChains] = {};
    FD_ROLLED
    for (int round = 0; round < rounds; ++round) {
      FD_UNROLL
      for (int i = 0; i < kChains; ++i) multiply(sums[i], operands[0], operands[i]);
    }
    FD_UNROLL
    for (int i = 1; i < kChains; ++i) add(sums[0], sums[i]);
    float total = 0;
    FD_UNROLL
    for (int n = 0; n < kLaneRows * kLaneColumns; ++n)
      total += sums[0].at[n / kLaneColumns][n % kLaneColumns];
    if (total == kInfinity) *sink = total;
  }
};

inline void spin_arithmetic(const SpinArgs& a, const Queue& queue) {
  const int blocks = 2 * queue.compute_units,
            waves = blocks * SpinArithmetic::kThreads / queue.wave;
  launch(SpinArithmetic{static_cast<int>(a.rounds), scratch<float>(1, queue)}, blocks,
         SpinArithmetic::kThreads, queue);
  *a.operations =
      2.0 * kTileRows * kTileRows * kTileDepth * SpinArithmetic::kChains * a.rounds * waves;
}

// A thread has kLoads loads in flight.
template <int kLoads>
struct ReadMemory {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  const Vector* data;
  uint32_t* sink;

  FD_DEVICE void operator()(Shared&) const {
    const Vector* first = data + int64_t{block_index()} * kLoads * kThreads + thread_index();
    uint32_t sum = 0;
    FD_UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const Vector vector = load_once(first + i * kThreads);
      sum += (vector.words[0] ^ vector.words[1]) + (vector.words[2] ^ vector.words[3]);
    }
    if (sum == 0x12345679) *sink = sum;
  }
};

inline void read_memory(const ReadArgs& a, const Queue& queue) {
  const auto start = [&](auto kernel, int loads) {
    kernel = {static_cast<const Vector*>(a.data), scratch<uint32_t>(1, queue)};
    launch_each(kernel, a.bytes / sizeof(Vector) / loads, queue);
  };
  a.streams <= 2   ? start(ReadMemory<2>(), 2)
  : a.streams == 4 ? start(ReadMemory<4>(), 4)
                   : start(ReadMemory<8>(), 8);
}

}  // namespace fd::gpu
