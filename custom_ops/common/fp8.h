// Rows as OCP e4m3 with one scale for each group of columns. The conversions are in integers, so
// they give the same bytes on every device, whatever FP8 its hardware has.
#pragma once

#include "kernels.h"

namespace fd {

constexpr float kLargestE4m3 = 448, kLeastAmax = 1e-4f;

struct QuantizeArgs {
  const Bf16* x;       // [rows, hidden]
  uint8_t* values;     // [rows, hidden]
  float* scales;       // [rows, groups()]; or null, and instead:
  uint8_t* exponents;  // [rows, padded_groups()]: the scales' biased exponents
  int64_t rows, hidden, group;
  bool power_of_two;  // scales are rounded up to one

  constexpr int64_t groups() const { return ceil_div(hidden, group); }
  constexpr int64_t padded_groups() const { return exponents ? round_up(groups(), 4) : groups(); }
};

struct DequantizeArgs {
  const uint8_t* values;
  const float* scales;
  Bf16* out;
  int64_t rows, hidden, group;
};

// These two take and give a float's bits.
constexpr uint32_t next_power_of_two(uint32_t bits) { return (bits + 0x7fffff) & 0x7f800000; }

constexpr uint8_t to_e4m3(uint32_t bits) {
  const uint32_t size = bits & 0x7fffffff, exponent = size >> 23;
  const bool normal = exponent > 120;
  const uint32_t wide = normal ? size - (120 << 23) : (size & 0x7fffff) | 0x800000;
  const uint32_t shift = normal ? 20 : exponent > 115 ? 141 - exponent : 26;
  const uint32_t code = (wide + (1u << (shift - 1)) - 1 + (wide >> shift & 1)) >> shift;
  return (bits >> 31 << 7) | (size > 0x7f800000 ? 0x7f : code < 0x7e ? code : 0x7e);
}

constexpr float from_e4m3(uint8_t code) {
  const int exponent = code >> 3 & 15, fraction = code & 7;
  const float size = (exponent ? (8 + fraction) << exponent : 2 * fraction) * 0x1p-10f;
  return (code & 0x7f) == 0x7f ? __builtin_nanf("") : code >> 7 ? -size : size;
}

}  // namespace fd
