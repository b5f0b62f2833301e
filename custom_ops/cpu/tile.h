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

// `count` rows in tiles of nearly equal height, as low ones are slow.
template <int Rows = kTileRows>
struct RowTiles {
  int tiles, height, higher;

  explicit RowTiles(unsigned count)
      : tiles((count + Rows - 1) / Rows),
        height(tiles > 1 ? count / tiles : count),
        higher(count - height * tiles) {}

  // Calls body(first row, rows) for each tile.
  template <class Body>
  FD_INLINE void each(const Body& body) const {
    for (int tile = 0; tile < tiles; ++tile)
      body(tile * height + std::min(tile, higher), height + (tile < higher));
  }
};

// The same place in panels that lie `stride` elements apart. For wide tiles it hides its value from
// the compiler, which would give each panel a register of its own, and spill.
class Streams {
 public:
  Streams(const Bf16* first, int64_t stride)
      : at_(reinterpret_cast<const char*>(first)), one_(stride * sizeof(Bf16)), three_(3 * one_) {}

  FD_INLINE const Bf16* operator[](int panel) const {
    return reinterpret_cast<const Bf16*>(at_ + (panel == 3 ? three_ : panel * one_));
  }

  FD_INLINE Streams from(int panel) const { return at((*this)[panel]); }

  FD_INLINE Streams at(const Bf16* first) const {
    Streams moved = *this;
    moved.at_ = reinterpret_cast<const char*>(first);
    return moved;
  }

  FD_INLINE void move(int64_t bytes) {
    at_ += bytes;
    if (kLanes == 16) asm("" : "+r"(at_));
  }

 private:
  const char* at_;
  int64_t one_, three_;
};

// The lines of a block that are requested ahead of a tile that waits for memory. Zen 5 needs far
// more in flight than Zen 3, which is best served just in time.
constexpr int kLinesAhead = kLanes == 16 ? 128 : 20;

// What a tile requests while it works: for each line that it reads, the one at `next`, which then
// moves by `step` bytes. Tiles that pass over the same lines can thus share out the fetching.
struct Prefetch {
  Streams next;
  int64_t step;

  static constexpr int64_t share(int tiles) { return ceil_div(kLine * sizeof(Bf16), tiles); }

  // What a high tile requests is needed much later, and would only crowd the L1 cache.
  template <int Rows, int Panels>
  FD_INLINE void request() {
    FD_UNROLL
    for (int p = 0; p < Panels; ++p)
      __builtin_prefetch(next[p], 0, Rows > 4 && Panels == 4 ? 2 : 3);
    next.move(step);
  }
};

template <int Rows, int Panels>
class Tile {
 public:
  FD_INLINE void clear() {
    FD_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) sums_[i / kVectors][i % kVectors] = Floats{};
  }

  // From zero, or from `sums` [Rows, kBlock].
  FD_INLINE void start(const float* sums, bool from_zero) {
    if (from_zero) return clear();
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums_[r][v] = load(sums + r * kBlock + v * kLanes);
    }
  }

  FD_INLINE void store_to(float* target, int64_t stride) const {
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) store(target + r * stride + v * kLanes, sums_[r][v]);
    }
  }

  // Adds rows[r][k, k + 2 pairs) times the first `pairs` lines of each panel. fetch(pair) is called
  // before each line.
  template <class Fetch>
  FD_INLINE void multiply(const Activation* const* rows, int64_t k,
                          const Bf16* const (&panels)[Panels], int64_t pairs, const Fetch& fetch) {
    const Activation* x[Rows];
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) x[r] = rows[r] + k;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      fetch(pair);
      add_line(x, pair, [&](int p, int at) __attribute__((always_inline)) {
        return load_as<Words>(panels[p] + pair * kLine + at);
      });
    }
  }

  // Adds a pair of each row times a line of each panel, whose vectors are line(panel, offset).
  template <class Line>
  FD_INLINE void add_line(const Activation* const (&x)[Rows], int64_t pair, const Line& line) {
    const auto weights = [&](int v) __attribute__((always_inline)) {
      return line(v / kPanelVectors, v % kPanelVectors * 2 * kLanes);
    };
#ifdef FD_BF16_DOT
    Words w[kVectors];
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) w[v] = weights(v);
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Words both = Words{} + load_as<uint32_t>(x[r] + 2 * pair);
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) accumulate_dot(sums_[r][v], both, w[v]);
    }
#else
    add_term(x, 2 * pair,
             [&](int v) __attribute__((always_inline)) { return (Floats)(weights(v) << 16); });
    add_term(x, 2 * pair + 1, [&](int v) __attribute__((always_inline)) {
      return (Floats)(weights(v) & 0xffff0000);
    });
#endif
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
