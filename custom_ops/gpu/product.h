// What the skinny and the tiled GEMM share: operands, the split of k, and the writing of results.
//
// k is cut into segments by the weight's shape alone. A segment is summed tile by tile from zero,
// and segments are added in order. That fixes a row's bits, whichever kernel computes it and
// whether its segments meet in one wave, in LDS or in memory.
#pragma once

#include "common/coding.h"
#include "runs.h"

namespace fd::gpu {

// Up to a kernel's height of rows that meet one matrix. Matrix -1 is all zeros.
struct Band {
  int matrix, first, count;
};

// Matrices [n, k], packed as [panel][tile][vector] or as plain rows. Strides count elements.
struct Weights {
  const Bf16* data;
  int64_t matrix_stride, panel_stride, row_stride;  // the last is negative if packed
  int rows;
  Coding coding = {};
  int scales = 0;  // where they start in a coded panel, in bytes

  static constexpr Weights packed(const Bf16* data, int64_t n, int64_t k, Coding coding = {}) {
    const int rows = round_up(n, kBlock);
    const int64_t panel = kPanel * round_up(k, kTileDepth);
    if (!coding.coded()) return {data, rows / kPanel * panel, panel, -1, rows};
    const CodedLayout codes(coding, k);
    const int64_t size = codes.panel_bytes(true) / 2;
    return {
        data, rows / kPanel * size, size, -1, rows, coding, static_cast<int>(codes.gpu_scales())};
  }

  static constexpr Weights plain(const Bf16* data, int64_t n, int64_t stride) {
    return {data, 0, kPanel * stride, stride, static_cast<int>(n)};
  }

  constexpr int tile_stride() const { return row_stride < 0 ? kTileVectors * kGroup : kTileDepth; }

  constexpr const Bf16* panel_of(int matrix, int row) const {
    return data + matrix * matrix_stride + row / kPanel * panel_stride;
  }

  // A vector of a panel's first tile. Rows past the last repeat it.
  constexpr const Bf16* at(int matrix, int panel, Place place) const {
    const int row = least(panel * kPanel + place.row, rows - 1);
    const Bf16* first = panel_of(matrix, row);
    return row_stride < 0 ? first + packed_index({row % kPanel, place.group}) * kGroup
                          : first + row % kPanel * row_stride + place.group * kGroup;
  }
};

struct Result {
  void* data;
  const void* bias;
  int columns;
  float scale;
  bool fp32_bias, fp32_out;
  bool gated;  // panels alternate between gate and up, and a pair gives silu(gate) * up

  template <int kCount>
  FD_DEVICE Floats<kCount> bias_at(int column) const {
    if (!bias) return {};
    return fp32_bias ? load<kCount>(static_cast<const float*>(bias) + column, columns - column)
                     : load<kCount>(static_cast<const Bf16*>(bias) + column, columns - column);
  }

  // A row's sums, and their biases, from the same column of consecutive panels. A gated product
  // has an even number of them.
  template <int kPanels, int kCount>
  FD_DEVICE void write(int64_t row, int panel, int column, Floats<kCount> (&sums)[kPanels],
                       const Floats<kCount> (&biases)[kPanels]) const {
    if (gated) {
      FD_UNROLL
      for (int p = 0; p + 1 < kPanels; p += 2) {
        FD_UNROLL
        for (int i = 0; i < kCount; ++i)
          sums[p].at[i] =
              sums[p].at[i] / (1 + fast_exp2(-kLog2E * sums[p].at[i])) * sums[p + 1].at[i];
        const int first = (panel + p) / 2 * kPanel + column;
        store(static_cast<Bf16*>(data) + row * columns + first, sums[p], columns - first);
      }
      return;
    }
    FD_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      FD_UNROLL
      for (int i = 0; i < kCount; ++i) sums[p].at[i] = fmaf(sums[p].at[i], scale, biases[p].at[i]);
      const int first = (panel + p) * kPanel + column;
      fp32_out ? store(static_cast<float*>(data) + row * columns + first, sums[p], columns - first)
               : store(static_cast<Bf16*>(data) + row * columns + first, sums[p], columns - first);
    }
  }
};

struct Product {
  const Bf16* x;
  int64_t x_stride;
  int rows, panels, k;
  Weights weights;
  Result result;

  // Both null for a dense product. Else a band's rows are picks[first...], and a pick's input is
  // row pick / picks_per_input of x.
  const Band* bands = nullptr;
  const int* picks = nullptr;
  int band_count = 0, picks_per_input = 1;
  int heads = 1;  // without bands, row i meets matrix i % heads

  bool aligned = false;  // every vector of both operands is whole and on a 16-byte boundary
  int segments = 0, segment_tiles = 0;
  // If set, a workgroup takes one segment and leaves its sums here, [segments][rows][columns()].
  float* partials = nullptr;

  constexpr int columns() const { return round_up(panels, 2) * kPanel; }

  // What a workgroup computes, if each takes `height` rows.
  FD_DEVICE Band band(int index, int height) const {
    if (bands) return bands[index];
    if (heads == 1) return {0, index * height, least(height, rows - index * height)};
    const int first = index / heads * height;
    return {index % heads, first, least(height, rows / heads - first)};
  }

  // Rows past the band's last repeat it.
  FD_DEVICE int output_row(const Band& band, int i) const {
    const int row = band.first + least(i, band.count - 1);
    return picks ? picks[row] : row * heads + band.matrix;
  }

  FD_DEVICE const Bf16* input(const Band& band, Place place) const {
    return x + output_row(band, place.row) / picks_per_input * x_stride + place.group * kGroup;
  }

  // The end of the tiles of the segments before `segment`.
  FD_DEVICE int tiles_before(const Band& band, int segment) const {
    return band.matrix < 0 ? 0 : least(segment * segment_tiles, (k + kTileDepth - 1) / kTileDepth);
  }

  // Writes a wave's tiles of sums. All loads come first, since AMD GPUs can wait for a load only
  // by waiting for the stores before it too.
  template <int kDown, int kPanels>
  FD_DEVICE void write(const Band& band, int first_row, int panel, int segment,
                       const Sums (&sums)[kDown][kPanels]) const {
    using Values = Floats<kLaneColumns>;
    const int lane = lane_index(), column = first_column(lane);
    const auto band_row = [&](int n) {
      return first_row + n / kLaneRows * kTileRows + left_place(lane, n % kLaneRows).row;
    };
    int own_rows[kDown * kLaneRows];
    Values biases[kPanels];
    FD_UNROLL
    for (int n = 0; n < kDown * kLaneRows; ++n) own_rows[n] = output_row(band, band_row(n));
    FD_UNROLL
    for (int p = 0; p < kPanels; ++p)
      biases[p] = result.bias_at<kLaneColumns>((panel + p) * kPanel + column);
    FD_UNROLL
    for (int& row : own_rows) wait_for(row);

    FD_UNROLL
    for (int n = 0; n < kDown * kLaneRows; ++n) {
      if (band_row(n) >= band.count) continue;
      Values values[kPanels];
      FD_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        values[p] = bits_as<Values>(sums[n / kLaneRows][p].at[n % kLaneRows]);
        if (partials && panel + p < panels)
          *reinterpret_cast<Values*>(partial(segment, own_rows[n]) + (panel + p) * kPanel +
                                     column) = values[p];
      }
      if (!partials) result.write(own_rows[n], panel, column, values, biases);
    }
  }

  FD_DEVICE float* partial(int segment, int64_t row) const {
    return partials + (int64_t{segment} * rows + row) * columns();
  }
};

// Adds up the segments that met in memory. A thread takes four columns of two panels.
struct SumSegments : Product {
  static constexpr int kThreads = 128, kColumns = 4;
  using Shared = NoShared;

  constexpr int threads_per_row() const { return columns() / (2 * kColumns); }

  FD_DEVICE void operator()(Shared&) const {
    const int thread = grid_thread(), row = thread / threads_per_row();
    if (row >= rows) return;
    const int first = thread % threads_per_row() * kColumns;
    const int panel = first / kPanel * 2, column = first % kPanel;
    Floats<kColumns> totals[2] = {};
    FD_UNROLL_BY(8)
    for (int segment = 0; segment < segments; ++segment) {
      FD_UNROLL
      for (int p = 0; p < 2; ++p) {
        const auto sums = *reinterpret_cast<const Floats<kColumns>*>(
            partial(segment, row) + least(panel + p, panels - 1) * kPanel + column);
        FD_UNROLL
        for (int i = 0; i < kColumns; ++i) totals[p].at[i] += sums.at[i];
      }
    }
    const Floats<kColumns> biases[2] = {result.bias_at<kColumns>(panel * kPanel + column),
                                        result.bias_at<kColumns>((panel + 1) * kPanel + column)};
    result.write(row, panel, column, totals, biases);
  }
};

}  // namespace fd::gpu
