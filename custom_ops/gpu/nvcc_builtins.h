// Must come before the headers in common/. nvcc takes a call of __builtin_ctz from a constexpr
// function for unreachable, and drops the device code around it without a warning.
#pragma once

#ifdef __CUDA_ARCH__
namespace fd::gpu {

constexpr int trailing_zeros(unsigned value) {
  const unsigned bit = value & -value;
  return 16 * !(bit & 0x0000ffff) + 8 * !(bit & 0x00ff00ff) + 4 * !(bit & 0x0f0f0f0f) +
         2 * !(bit & 0x33333333) + !(bit & 0x55555555);
}

}  // namespace fd::gpu

#define __builtin_ctz ::fd::gpu::trailing_zeros
#endif
