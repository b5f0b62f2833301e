// The GEMM for many rows, dense or grouped. A workgroup takes kRowTiles x 16 rows by 128 outputs,
// and moves both operands through LDS a tile of k at a time, ahead of the arithmetic.
#pragma once

#include <type_traits>

#include "coded.h"

namespace fd::gpu {

constexpr int kTiledPanels = 8;
constexpr int kTiledBands = 8;  // that run side by side, and share each weight in the L2 cache

template <int kRowTiles, class Coded = Uncoded>
struct TiledGemm : Product {
  static constexpr int kThreads = kTiledThreads, kWaves = kThreads / kWave;
  static constexpr int kWavesDown = kWaves == 8 || kRowTiles == 8 ? 2 : 1;
  static constexpr int kWavesAcross = kWaves / kWavesDown;
  // A wave's share, in tiles. An even number across keeps gate and up together.
  static constexpr int kDown = kRowTiles / kWavesDown, kAcross = kTiledPanels / kWavesAcross;
  static constexpr int kLeftCopies = kRowTiles * kTileVectors / kThreads;
  static constexpr int kRightCopies = kTiledPanels * kTileVectors / kThreads;
  // The finished segments' total waits in LDS where a second set of sums would not fit registers.
  static constexpr int kSums = kDown * kAcross;
  static constexpr bool kTotalInShared = kSums * kLaneRows * kLaneColumns > 64;

  // Radeon's eight waves cover for each other's waits, and have no registers to read ahead with.
  static constexpr bool kReadsAhead = kWaves < 8;

  struct Stage {
    Vector left[kRowTiles][kTileVectors], right[kTiledPanels][kTileVectors];
  };

  struct Totals {
    Sums totals[kSums][kThreads];
  };

  struct Shared : std::conditional_t<kTotalInShared, Totals, NoShared> {
    Stage stages[kTiledStages];
  };

  // A thread's share of the copies.
  struct Loader {
    static constexpr int kTileStep = kThreads / kTileVectors;  // from one copy to the next
    const Bf16 *left[kLeftCopies], *right[kRightCopies];
    Place left_at, right_at;
    int first, step, rest;  // the last counts the values of k that are still to come
    Copies<kLeftCopies + (kIsCoded<Coded> ? 0 : kRightCopies)> copies;
    CodedCopies<Coded, kRightCopies> coded;

    FD_DEVICE Loader(const Product& p, const Band& band, int panel, int tile)
        : left_at{thread_index() % kTileVectors / 4, thread_index() % 4},
          right_at(packed_place(thread_index() % kTileVectors)),
          first(thread_index() / kTileVectors),
          step(p.weights.tile_stride()),
          rest(p.k - tile * kTileDepth) {
      FD_UNROLL
      for (int i = 0; i < kLeftCopies; ++i) {
        const int row = (first + i * kTileStep) * kTileRows + left_at.row;
        left[i] = p.input(band, {row, left_at.group}) + tile * kTileDepth;
      }
      FD_UNROLL
      for (int i = 0; i < kRightCopies; ++i) {
        const int own = panel + first + i * kTileStep;
        if constexpr (kIsCoded<Coded>) {
          coded.places[i] = Coded(p.weights, band.matrix, own, right_at), coded.tile = tile;
        } else {
          right[i] = p.weights.at(band.matrix, own, right_at) + tile * step;
        }
      }
    }

    FD_DEVICE void start_next(const Weights& weights, Stage& stage) {
      if (rest >= kTileDepth) {
        start(stage, true, true);
      } else {
        start(stage, left_at.group * kGroup < rest, right_at.group * kGroup < rest);
      }
      rest -= kTileDepth;
      FD_UNROLL
      for (const Bf16*& at : left) at += kTileDepth;
      if constexpr (kIsCoded<Coded>) {
        coded.start(weights, &stage.right[first][shared_index(right_at)]);
      } else {
        FD_UNROLL
        for (const Bf16*& at : right) at += step;
      }
    }

    FD_DEVICE void start(Stage& stage, bool has_left, bool has_right) {
      Vector* to = &stage.left[first][shared_index(left_at)];
      FD_UNROLL
      for (int i = 0; i < kLeftCopies; ++i)
        copies.start(i, to + i * kThreads, reinterpret_cast<const Vector*>(left[i]), has_left);
      if (kIsCoded<Coded>) return;
      to = &stage.right[first][shared_index(right_at)];
      FD_UNROLL
      for (int i = 0; i < kRightCopies; ++i)
        copies.start(kLeftCopies + i, to + i * kThreads, reinterpret_cast<const Vector*>(right[i]),
                     has_right);
    }
  };

  constexpr int side_by_side() const { return least(kTiledBands, band_count); }
  constexpr int column_blocks() const { return ceil_div(panels, kTiledPanels); }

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
    const int panel = across % column_blocks() * kTiledPanels, first_segment = rest % split;
    const int band_index = rest / split * side_by_side() + index % side_by_side();
    if (band_index >= band_count) return;
    const Band own = band(band_index, kRowTiles * kTileRows);
    if (own.count == 0) return;

    const int down = wave_index() / kWavesAcross * kDown,
              right = wave_index() % kWavesAcross * kAcross;
    const int end = tiles_before(own, partials ? first_segment + 1 : segments);
    int tile = tiles_before(own, first_segment), stage = 0;
    Loader loader(*this, own, panel, tile);
    const auto fetch = [&](int ahead, int into) {
      if (tile + ahead < end) loader.start_next(weights, shared.stages[into]);
      loader.copies.end_batch();
    };
    FD_UNROLL
    for (int ahead = 0; ahead < kTiledStages - 1; ++ahead) fetch(ahead, ahead);

    // Makes `tile` readable, and starts to refill the stage of the tile before it.
    const auto open_stage = [&] {
      if (tile >= end) return;
      loader.copies.finish();
      loader.coded.finish();
      barrier();
      fetch(kTiledStages - 1, (stage == 0 ? kTiledStages : stage) - 1);
    };
    const auto left_tile = [&](int i) { return read(shared.stages[stage].left[down + i], false); };
    const auto right_tile = [&](int j) {
      return read(shared.stages[stage].right[right + j], true);
    };
    Fragment next, weights[kAcross];
    const auto read_first = [&] {
      open_stage();
      next = left_tile(0);
      FD_UNROLL
      for (int j = 0; j < kAcross; ++j) weights[j] = right_tile(j);
    };
    if (kReadsAhead) read_first();

    Sums sums[kDown][kAcross] = {};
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
      FD_ROLLED
      for (const int stop = least(end, tile + segment_tiles); tile < stop;) {
        if (!kReadsAhead) read_first();
        // Each fragment is read while those before it are multiplied, across the barrier too.
        FD_UNROLL
        for (int i = 0; i < kDown; ++i) {
          const Fragment left = next;
          if (i == kDown - 1) {
            ++tile, stage = stage + 1 == kTiledStages ? 0 : stage + 1;
            if (kReadsAhead) open_stage();
          }
          if (kReadsAhead || i < kDown - 1) next = left_tile((i + 1) % kDown);
          FD_UNROLL
          for (int j = 0; j < kAcross; ++j) {
            multiply(sums[i][j], left, weights[j]);
            if (kReadsAhead && i == kDown - 1) weights[j] = right_tile(j);
          }
        }
      }
      if (!first) with_totals([](Sums& sum, Sums total) { add(sum, total); });
      if (tile >= end) break;
      with_totals([](Sums& sum, Sums& total) { total = sum, sum = Sums{}; });
    }

    write(own, down * kTileRows, panel + right, first_segment, sums);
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
