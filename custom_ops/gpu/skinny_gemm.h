// The GEMM for up to 16 rows, which is bound by memory. A wave streams one segment of kPanels
// panels from memory straight into the matrix unit: no LDS, and for bf16 no conversion.
#pragma once

#include "coded.h"

namespace fd::gpu {

constexpr int kSkinnyThreads = 512;
constexpr int kSkinnyTiles = 8;  // the most tiles of weights that a wave has in flight

// If kFolds, a workgroup's waves are the segments, and add them up. Else it is one wave.
template <int kPanels, bool kFolds, class Coded = Uncoded>
struct SkinnyGemm : Product {
  static constexpr int kThreads = kFolds ? kSkinnyThreads : kWave;
  static constexpr int kDepth = kSkinnyTiles / most(kPanels, kVectors);

  struct Shared {
    Sums later[kFolds ? kThreads / kWave - 1 : 1][kPanels][kFolds ? kWave : 1];
  };

  FD_DEVICE void operator()(Shared& shared) const {
    const int groups = (panels + kPanels - 1) / kPanels, rest = block_index() / groups;
    const int panel = block_index() % groups * kPanels, lane = lane_index();
    const int segment = kFolds ? wave_index() : rest % segments;
    const Band own = band(kFolds ? rest : rest / segments, kTileRows);
    if (own.count == 0) return;

    Sums tile[1][kPanels] = {}, (&sums)[kPanels] = tile[0];
    if constexpr (kIsCoded<Coded>) {
      sum_coded_segment(own, panel, segment, sums);
    } else {
      sum_segment(own, panel, segment, sums);
    }
    if constexpr (kFolds) {
      FD_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        if (segment > 0) shared.later[segment - 1][p][lane] = sums[p];
      }
      barrier();
      if (segment > 0) return;
      for (int s = 1; s < segments; ++s) {
        FD_UNROLL
        for (int p = 0; p < kPanels; ++p) add(sums[p], shared.later[s - 1][p][lane]);
      }
    }
    write(own, 0, panel, segment, tile);
  }

  FD_DEVICE void sum_segment(const Band& own, int panel, int segment, Sums (&sums)[kPanels]) const {
    const int lane = lane_index(), step = weights.tile_stride(),
              end = tiles_before(own, segment + 1);
    int tile = tiles_before(own, segment);
    const Bf16 *left[kVectors], *right[kPanels][kVectors];
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      left[v] = input(own, left_place(lane, v));
      FD_UNROLL
      for (int p = 0; p < kPanels; ++p)
        right[p][v] = weights.at(own.matrix, panel + p, right_place(lane, v));
    }

    const int whole = aligned ? least(end, k / kTileDepth) : 0;
    FD_ROLLED
    for (; tile + kDepth <= whole; tile += kDepth) {
      Fragment a[kDepth], b[kDepth][kPanels];
      FD_UNROLL
      for (int t = 0; t < kDepth; ++t) {
        FD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          FD_UNROLL
          for (int p = 0; p < kPanels; ++p)
            b[t][p].at[v] =
                load_once(reinterpret_cast<const Vector*>(right[p][v] + (tile + t) * step));
          a[t].at[v] = *reinterpret_cast<const Vector*>(left[v] + (tile + t) * kTileDepth);
        }
      }
      keep_order();
      FD_UNROLL
      for (int t = 0; t < kDepth; ++t) {
        FD_UNROLL
        for (int p = 0; p < kPanels; ++p) multiply(sums[p], a[t], b[t][p]);
      }
    }

    // The last few tiles, or all of them if the operands are not aligned.
    FD_ROLLED
    for (; tile < end; ++tile) {
      Fragment a, b[kPanels];
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int count = k - tile * kTileDepth - left_place(lane, v).group * kGroup;
        a.at[v] = load_vector(left[v] + tile * kTileDepth, count);
        FD_UNROLL
        for (int p = 0; p < kPanels; ++p)
          b[p].at[v] = load_vector(right[p][v] + tile * step, count);
      }
      FD_UNROLL
      for (int p = 0; p < kPanels; ++p) multiply(sums[p], a, b[p]);
    }
  }

  // The same, where a vector of codes spans several tiles.
  FD_DEVICE void sum_coded_segment(const Band& own, int panel, int segment,
                                   Sums (&sums)[kPanels]) const {
    constexpr int kTiles = kSkinnyTiles / kVectors, kSpan = Coded::kSpanTiles,
                  kLoads = kPanels * kVectors;
    const int lane = lane_index(), end = tiles_before(own, segment + 1);
    int tile = tiles_before(own, segment);
    const Bf16* left[kVectors];
    Coded right[kLoads];
    FD_UNROLL
    for (int n = 0; n < kLoads; ++n) {
      const int v = n % kVectors;
      left[v] = input(own, left_place(lane, v));
      right[n] = Coded(weights, own.matrix, panel + n / kVectors, right_place(lane, v));
    }
    const auto add_tile = [&](const Fragment& a, const auto& decode) {
      FD_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        Fragment b;
        FD_UNROLL
        for (int v = 0; v < kVectors; ++v) b.at[v] = decode(p * kVectors + v);
        multiply(sums[p], a, b);
      }
    };

    const int whole = aligned ? least(end, k / kTileDepth) : 0;
    FD_ROLLED
    for (; tile + kTiles <= whole; tile += kTiles) {
      Fragment a[kTiles];
      typename Coded::Span spans[kTiles / kSpan][kLoads];
      typename Coded::Scale scales[kTiles][kLoads];
      FD_UNROLL
      for (Coded& place : right) place.keep_offsets();
      FD_UNROLL
      for (int t = 0; t < kTiles; ++t) {
        FD_UNROLL
        for (int n = 0; n < kLoads; ++n) {
          if (t % kSpan == 0)
            spans[t / kSpan][n] = bits_as<typename Coded::Span>(load_once(right[n].span(tile + t)));
          scales[t][n] = right[n].scale(weights, tile + t);
        }
        FD_UNROLL
        for (int v = 0; v < kVectors; ++v)
          a[t].at[v] = *reinterpret_cast<const Vector*>(left[v] + (tile + t) * kTileDepth);
      }
      keep_order();
      FD_UNROLL
      for (int t = 0; t < kTiles; ++t) {
        add_tile(a[t], [&](int n) {
          return Coded::decode(spans[t / kSpan][n].at[t % kSpan], scales[t][n]);
        });
      }
    }

    FD_ROLLED
    for (; tile < end; ++tile) {
      Fragment a;
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int count = k - tile * kTileDepth - left_place(lane, v).group * kGroup;
        a.at[v] = load_vector(left[v] + tile * kTileDepth, count);
      }
      add_tile(a, [&](int n) {
        return Coded::decode(right[n].codes(tile), right[n].scale(weights, tile));
      });
    }
  }
};

}  // namespace fd::gpu
