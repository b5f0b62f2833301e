// Loops that do nothing but arithmetic, or nothing but read: the limits that benchmarks report.
#pragma once

#include "simd.h"
#include "thread_pool.h"

namespace fd::FD_ISA {

// Makes a value count as used.
FD_INLINE void keep(Floats value) {
  volatile float sink = sum_lanes(value);
  (void)sink;
}

inline void spin_arithmetic(const SpinArgs& a) {
  const int64_t rounds = a.rounds;
  const int tasks = 64 * num_threads();
  parallel_for(tasks, [&](int64_t task) {
    const Floats factor = splat(1.0f / (2 + task));
    Floats sums[kAccumulators];
    FD_UNROLL
    for (int i = 0; i < kAccumulators; ++i) sums[i] = splat(i);
    for (int64_t round = 0; round < rounds; ++round) {
#ifdef FD_BF16_DOT
      FD_UNROLL
      for (Floats& sum : sums) accumulate_dot(sum, (Words)factor, (Words)factor);
#else
      FD_UNROLL for (Floats& sum : sums) sum = fma(sum, factor, factor);
#endif
    }
    FD_UNROLL
    for (Floats sum : sums) keep(sum);
  });
  const int products = kLanes * sizeof(float) / sizeof(Activation);
  *a.operations = 2.0 * products * kAccumulators * rounds * tasks;
}

inline void read_memory(const ReadArgs& a) {
  constexpr int64_t kTask = (1 << 20) / sizeof(float), kStep = 4 * kLanes;
  parallel_for(a.bytes / sizeof(float) / kTask, [&](int64_t task) {
    const float* begin = static_cast<const float*>(a.data) + task * kTask;
    const int64_t length = kTask / a.streams;
    Words sums[4] = {};
    for (int64_t i = 0; i < length; i += kStep) {
      for (const float* at = begin + i; at < begin + kTask; at += length) {
        FD_UNROLL
        for (int v = 0; v < 4; ++v) sums[v] |= load_as<Words>(at + v * kLanes);
      }
    }
    keep((Floats)(sums[0] | sums[1] | sums[2] | sums[3]));
  });
}

}  // namespace fd::FD_ISA
