// The RMS norm of one row.
#pragma once

#include <cmath>

#include "simd.h"

namespace fd::FD_ISA {

// Either output may be null.
inline void rms_norm(const float* x, const float* weight, int64_t size, float epsilon, Bf16* out,
                     float* out_fp32) {
  Floats squares{};
  for_vectors(size, [&](int64_t i, int lanes) {
    squares = fma(load(x + i, lanes), load(x + i, lanes), squares);
  });
  const float scale = 1 / std::sqrt(sum_lanes(squares) / size + epsilon);
  for_vectors(size, [&](int64_t i, int lanes) {
    const Floats value = load(x + i, lanes) * scale * load(weight + i, lanes);
    if (out) store(out + i, value, lanes);
    if (out_fp32) store(out_fp32 + i, value, lanes);
  });
}

}  // namespace fd::FD_ISA
