// A value and its index as one integer, so that the best is the largest and ties go to the lower
// index.
#pragma once

#include "wave.h"

namespace fd::gpu {

using Rank = uint64_t;  // never zero, and never all ones

FD_DEVICE Rank rank_of(float value, int index) {
  const auto bits = bits_as<uint32_t>(value + 0.0f);  // -0 becomes 0
  return Rank{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | ~static_cast<uint32_t>(index);
}

FD_DEVICE int index_of(Rank rank) { return ~static_cast<uint32_t>(rank); }

}  // namespace fd::gpu
