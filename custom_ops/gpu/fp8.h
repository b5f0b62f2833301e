// Between bf16 rows and scaled FP8.
#pragma once

#include "common/fp8.h"
#include "runs.h"

namespace fd::gpu {

// A wave takes a group.
struct Quantize : QuantizeArgs {
  static constexpr int kThreads = kWave;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int index = block_index(), per_row = padded_groups(), column = index % per_row * group;
    const int size = least(group, hidden - column);
    const int64_t first = index / per_row * hidden + column;
    float largest = kLeastAmax;
    for (int i = lane_index(); i < size; i += kWave)
      largest = most(largest, fabsf(to_float(x[first + i])));
    uint32_t bits = bits_as<uint32_t>(reduce_lanes(largest, Max()) / kLargestE4m3);
    if (power_of_two) bits = next_power_of_two(bits);
    const float scale = bits_as<float>(bits), inverse = 1 / scale;
    for (int i = lane_index(); i < size; i += kWave)
      values[first + i] = to_e4m3(bits_as<uint32_t>(to_float(x[first + i]) * inverse));
    if (lane_index() != 0) return;
    scales ? void(scales[index] = scale) : void(exponents[index] = size > 0 ? bits >> 23 : 0);
  }
};

inline void quantize(const QuantizeArgs& a, const Queue& queue) {
  launch(Quantize{a}, a.rows * a.padded_groups(), queue.wave, queue);
}

// A thread takes eight columns.
struct Dequantize : DequantizeArgs {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  constexpr int threads_per_row() const { return ceil_div(hidden, kGroup); }

  FD_DEVICE void operator()(Shared&) const {
    const int thread = grid_thread(), row = thread / threads_per_row(), width = group;
    const int column = thread % threads_per_row() * kGroup, last = hidden - 1;
    if (row >= rows) return;
    const auto codes = load_run<kGroup>(values + row * hidden + column, hidden - column);
    const float* own_scales = scales + row * int64_t{last / width + 1};
    Floats<kGroup> wide;
    FD_UNROLL
    for (int i = 0; i < kGroup; ++i)
      wide.at[i] = from_e4m3(codes.at[i]) * own_scales[least(column + i, last) / width];
    store(out + row * hidden + column, wide, hidden - column);
  }
};

inline void dequantize(const DequantizeArgs& a, const Queue& queue) {
  const Dequantize kernel{a};
  launch_each(kernel, a.rows * kernel.threads_per_row(), queue);
}

}  // namespace fd::gpu
