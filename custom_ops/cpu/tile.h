// The register tile behind every matrix product: linear layers, experts and attention.
//
// A lane holds one output and adds its terms in the order of k. A tile's shape therefore decides
// how fast an output is computed and never what its bits are.
#pragma once

#include <algorithm>
#include <type_traits>

#include "simd.h"

namespace fd::FD_ISA {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kTileRows = std::min(6, kAccumulators / kPanelVectors);

// The widest tile, in panels, whose sums fit the registers.
constexpr int tile_panels(int rows, int sums = kAccumulators) {
  const int fit = sums / (rows * kPanelVectors);
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

// Calls body with `rows`, from 1 to kTileRows, as a compile-time constant.
template <int Rows = kTileRows, class Body>
FD_INLINE void with_rows(int rows, const Body& body) {
  if (rows == Rows) {
    body(std::integral_constant<int, Rows>{});
  } else if constexpr (Rows > 1) {
    with_rows<Rows - 1>(rows, body);
  }
}

// Calls body(first, rows) over `count` rows in tiles of nearly equal height, as low ones are slow.
template <int Rows = kTileRows, class Body>
FD_INLINE void for_row_tiles(int count, const Body& body) {
  for (int first = 0, tiles = ceil_div(count, Rows); tiles > 0; --tiles) {
    const int rows = ceil_div(count - first, tiles);
    body(first, rows);
    first += rows;
  }
}

// For each line that a tile multiplies it requests the one `ahead` bytes on, and moves `ahead` by
// `drift`. Several tiles that pass over the same lines can thus share out the fetching of the next.
struct Prefetch {
  int64_t ahead, drift;
};

template <int Rows, int Panels>
class Tile {
 public:
  FD_INLINE void clear() {
    FD_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) sums_[i / kVectors][i % kVectors] = Floats{};
  }

  FD_INLINE void load_from(const float* source, int64_t stride) {
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums_[r][v] = load(source + r * stride + v * kLanes);
    }
  }

  FD_INLINE void store_to(float* target, int64_t stride) const {
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) store(target + r * stride + v * kLanes, sums_[r][v]);
    }
  }

  // Adds rows[r][k, k + 2 pairs) times the first `pairs` lines of each panel.
  FD_INLINE void multiply(const Activation* const* rows, int64_t k,
                          const Bf16* const (&panels)[Panels], int64_t pairs, Prefetch prefetch) {
    const Activation* x[Rows];
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) x[r] = rows[r] + k;
    for (int64_t pair = 0; pair < pairs; ++pair, prefetch.ahead += prefetch.drift) {
      FD_UNROLL
      for (int p = 0; p < Panels; ++p) {
        __builtin_prefetch(reinterpret_cast<const char*>(panels[p] + pair * kLine) +
                           prefetch.ahead);
      }
      const auto weights = [&](int v) __attribute__((always_inline)) {
        return load_as<Words>(panels[v / kPanelVectors] + pair * kLine +
                              v % kPanelVectors * 2 * kLanes);
      };
#ifdef FD_BF16_DOT
      Words w[kVectors];
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) w[v] = weights(v);
      FD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words both = Words{} + load_as<uint32_t>(x[r] + 2 * pair);
        FD_UNROLL
        for (int v = 0; v < kVectors; ++v) sums_[r][v] = dot_pairs(both, w[v], sums_[r][v]);
      }
#else
      add_term(x, 2 * pair,
               [&](int v) __attribute__((always_inline)) { return (Floats)(weights(v) << 16); });
      add_term(x, 2 * pair + 1, [&](int v) __attribute__((always_inline)) {
        return (Floats)(weights(v) & 0xffff0000);
      });
#endif
    }
  }

 private:
  static constexpr int kVectors = Panels * kPanelVectors;

  // Widens as many weights as the registers beside the sums can hold, and streams the rows past.
  template <class Weights>
  FD_INLINE void add_term(const float* const (&x)[Rows], int64_t k, const Weights& weights) {
    constexpr int kHeld = std::min(kVectors, kAccumulators > 12 ? 4 : 2);
    FD_UNROLL
    for (int first = 0; first < kVectors; first += kHeld) {
      Floats w[kHeld];
      FD_UNROLL
      for (int v = 0; v < kHeld; ++v) w[v] = weights(first + v);
      FD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Floats value = splat(x[r][k]);
        FD_UNROLL
        for (int v = 0; v < kHeld; ++v) accumulate(sums_[r][first + v], value, w[v]);
      }
      // Loading a value again is cheaper than the spills that keeping it would cause.
      asm volatile("" ::: "memory");
    }
  }

  Floats sums_[Rows][kVectors];
};

}  // namespace fd::FD_ISA
