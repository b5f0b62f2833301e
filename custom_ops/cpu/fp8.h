// Between bf16 rows and scaled FP8.
#pragma once

#include <array>

#include "common/fp8.h"
#include "simd.h"
#include "thread_pool.h"

namespace fd::FD_ISA {

inline void quantize(const QuantizeArgs& a) {
  parallel_for(a.rows * a.padded_groups(), 64, [&](int64_t index) {
    const int64_t row = index / a.padded_groups(), column = index % a.padded_groups() * a.group;
    const int64_t first = row * a.hidden + column, size = std::min(a.group, a.hidden - column);
    Floats largest = splat(kLeastAmax);
    for_vectors(std::max<int64_t>(0, size), [&](int64_t i, int lanes) {
      const Floats x = load(a.x + first + i, lanes);
      largest = maximum(maximum(x, -x), largest);
    });
    uint32_t bits = __builtin_bit_cast(uint32_t, max_lane(largest) / kLargestE4m3);
    if (a.power_of_two) bits = next_power_of_two(bits);
    const float scale = __builtin_bit_cast(float, bits), inverse = 1 / scale;
    for (int64_t i = first; i < first + size; ++i)
      a.values[i] = to_e4m3(__builtin_bit_cast(uint32_t, to_float(a.x[i]) * inverse));
    a.scales ? void(a.scales[index] = scale) : void(a.exponents[index] = size > 0 ? bits >> 23 : 0);
  });
}

inline void dequantize(const DequantizeArgs& a) {
  static constexpr auto kValues = [] {
    std::array<float, 256> values{};
    for (int code = 0; code < 256; ++code) values[code] = from_e4m3(code);
    return values;
  }();
  const int64_t groups = ceil_div(a.hidden, a.group);
  parallel_for(a.rows * groups, 64, [&](int64_t index) {
    const int64_t column = index % groups * a.group, first = index / groups * a.hidden + column;
    for_vectors(std::min(a.group, a.hidden - column), [&](int64_t i, int lanes) {
      Floats values{};
      for (int lane = 0; lane < lanes; ++lane) values[lane] = kValues[a.values[first + i + lane]];
      store(a.out + first + i, values * a.scales[index], lanes);
    });
  });
}

}  // namespace fd::FD_ISA
