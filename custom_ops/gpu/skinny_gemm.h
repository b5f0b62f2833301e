// The GEMM for up to 16 rows, which is bound by memory. A wave streams one segment of kPanels
// panels from memory straight into the matrix unit: no LDS, no conversion.
#pragma once

#include "product.h"

namespace fd::gpu {

constexpr int kSkinnyThreads = 512;
constexpr int kSkinnyTiles = 8;  // the most tiles of weights that a wave has in flight

// If kFolds, a workgroup's waves are the segments, and add them up. Else it is one wave.
template <int kPanels, bool kFolds>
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
    sum_segment(own, panel, segment, sums);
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
};

}  // namespace fd::gpu
