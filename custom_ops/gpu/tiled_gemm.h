// The GEMM for many rows, dense or grouped. A workgroup takes kRowTiles x 16 rows by kPanels x 16
// outputs, and moves both operands through LDS a tile of k at a time, ahead of the arithmetic.
#pragma once

#include <type_traits>

#include "tiled_loader.h"

namespace fd::gpu {

constexpr int kTiledPanels = 8;  // for kTiledThreads; twice the threads take twice as many
constexpr int kTiledBands = 8;   // that run side by side, and share each weight in the L2 cache

template <int kRowTiles, int kPanels, class Coded = Uncoded>
struct TiledGemm : Product {
  static constexpr int kThreads = kTiledThreads * kPanels / kTiledPanels, kWaves = kThreads / kWave;
  static constexpr int kWavesDown = kIsRadeon || kRowTiles == 8 ? 2 : 1;
  static constexpr int kWavesAcross = kWaves / kWavesDown;
  // A wave's share, in tiles. An even number across keeps gate and up together.
  static constexpr int kDown = kRowTiles / kWavesDown, kAcross = kPanels / kWavesAcross;
  // The finished segments' total waits in LDS where a second set of sums would not fit registers.
  static constexpr int kSums = kDown * kAcross;
  static constexpr bool kTotalInShared = kSums * kLaneRows * kLaneColumns > 64;

  // Radeon's waves cover for each other's waits, and have no registers to read ahead with.
  static constexpr bool kReadsAhead = !kIsRadeon;

  // Direct copies have as many stages as leave room for eight waves.
  static constexpr int kStages = !kCopiesDirectly ? 2 : kRowTiles == 8 && kPanels == 8 ? 3 : 4;
  static constexpr bool kUsesSlots = kIsCoded<Coded> || !kCopiesDirectly;
  static constexpr int kSlots = kUsesSlots && (kWave == 64 || kRowTiles == 4) ? 2 : 1;
  using Loader = TiledLoader<kRowTiles, kPanels, Coded, kThreads, kStages, kSlots>;

  struct Totals {
    Sums totals[kSums][kThreads];
  };

  struct Shared : std::conditional_t<kTotalInShared, Totals, NoShared> {
    typename Loader::Stage stages[kStages];
  };

  constexpr int side_by_side() const { return least(kTiledBands, band_count); }
  constexpr int column_blocks() const { return ceil_div(panels, kPanels); }

  constexpr int64_t blocks() const {
    return round_up(band_count, side_by_side()) * column_blocks() * (partials ? segments : 1);
  }

  // Gives each die a run of neighbouring workgroups in place of every kDies-th one.
  static FD_DEVICE int neighbourly_index() {
    constexpr int kRun = 64, kWindow = kDies * kRun;
    const int index = block_index(), first = index / kWindow * kWindow;
    return first + kWindow > grid_blocks() ? index
                                           : first + index % kDies * kRun + index % kWindow / kDies;
  }

  FD_DEVICE void operator()(Shared& shared) const {
    const int index = neighbourly_index(), split = partials ? segments : 1;
    const int across = index / side_by_side(), rest = across / column_blocks();
    const int panel = across % column_blocks() * kPanels, first_segment = rest % split;
    const int band_index = rest / split * side_by_side() + index % side_by_side();
    if (band_index >= band_count) return;
    const Band own = band(band_index, kRowTiles * kTileRows);
    if (own.count == 0) return;

    const int down = wave_index() / kWavesAcross * kDown,
              right = wave_index() % kWavesAcross * kAcross;
    Sums sums[kDown][kAcross] = {};
    if (own.matrix >= 0 && k > 0) {
      const int end = tiles_before(own, partials ? first_segment + 1 : segments);
      sum_tiles(shared, own, panel, down, right, tiles_before(own, first_segment), end, sums);
    }
    write(own, down * kTileRows, panel + right, first_segment, sums);
  }

  FD_DEVICE void sum_tiles(Shared& shared, const Band& own, int panel, int down, int right,
                           int tile, int end, Sums (&sums)[kDown][kAcross]) const {
    Loader loader(*this, own, panel, tile, end, shared.stages);
    int stage = 0;
    const auto left_tile = [&](int i) { return read(shared.stages[stage].left[down + i], false); };
    const auto right_tile = [&](int j) {
      return read(shared.stages[stage].right[right + j], true);
    };
    Fragment next, weights[kAcross];
    const auto read_first = [&](int slot) {
      loader.open(tile, stage, slot);
      next = left_tile(0);
      FD_UNROLL
      for (int j = 0; j < kAcross; ++j) weights[j] = right_tile(j);
    };
    if (kReadsAhead) read_first(0);

    // Each fragment is read while those before it are multiplied, across the barrier too.
    const auto add_tile = [&](int slot) {
      if (!kReadsAhead) read_first(slot);
      FD_UNROLL
      for (int i = 0; i < kDown; ++i) {
        const Fragment left = next;
        if (i == kDown - 1) {
          ++tile, stage = kStages == kSlots      ? (slot + 1) % kSlots
                          : stage + 1 == kStages ? 0
                                                 : stage + 1;
          if (kReadsAhead) loader.open(tile, stage, (slot + 1) % kSlots);
        }
        if (kReadsAhead || i < kDown - 1) next = left_tile((i + 1) % kDown);
        FD_UNROLL
        for (int j = 0; j < kAcross; ++j) {
          multiply(sums[i][j], left, weights[j]);
          if (kReadsAhead && i == kDown - 1) weights[j] = right_tile(j);
        }
      }
    };

    Sums totals[kSums] = {};
    const auto with_totals = [&](const auto& visit) {
      FD_UNROLL
      for (int n = 0; n < kSums; ++n) {
        Sums& sum = sums[n / kAcross][n % kAcross];
        if constexpr (kTotalInShared) {
          visit(sum, shared.totals[n][thread_index()]);
        } else {
          visit(sum, totals[n]);
        }
      }
    };
    for (bool first = true;; first = false) {
      // Only the last segment can be odd, and the tile after it is zeros.
      const int stop = least(end, tile + segment_tiles);
      FD_ROLLED
      do {
        add_tile(0);
        if (kSlots == 2) add_tile(1);
      } while (tile < stop);
      if (!first) with_totals([](Sums& sum, Sums total) { add(sum, total); });
      if (tile >= end) break;
      with_totals([](Sums& sum, Sums& total) { total = sum, sum = Sums{}; });
    }
    Copy::await_batches<0>();
  }

  static FD_DEVICE Fragment read(const Vector (&tile)[kTileVectors], bool is_right) {
    const int lane = lane_index();
    Fragment fragment;
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      fragment.at[v] = tile[shared_index(is_right ? right_place(lane, v) : left_place(lane, v))];
    return fragment;
  }
};

}  // namespace fd::gpu
