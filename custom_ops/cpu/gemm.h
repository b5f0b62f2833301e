// Weight packing and the dense matrix product, skinny and large alike.
#pragma once

#include "buffers.h"
#include "compact.h"
#include "panels.h"
#include "thread_pool.h"

namespace fd::FD_ISA {

constexpr int kTaskRows = 32 * kTileRows;  // rows that one task multiplies by one block

// The pairs of k that many rows share at a time: a block of them stays in any L2 cache.
constexpr int kChunk = 512;

constexpr int64_t panel_size(int64_t k) { return ceil_div(k, 2) * kLine; }

// Where things lie in packed [n, k] matrices, in units of two bytes. A compact matrix ends with
// its panels' spare parts, in the same order.
struct PackedLayout {
  int64_t k;
  Coding coding;
  int64_t blocks, spare, panel, stream, matrix;

  PackedLayout(int64_t n, int64_t k, Coding coding = {})
      : k(k),
        coding(coding),
        blocks(ceil_div(n, kBlock)),
        spare(coding.compact() ? panel_size(k) / kQuadLines : 0),
        panel(coding.coded()     ? CodedLayout(coding, k).panel_bytes(false) / 2
              : coding.compact() ? compact_lines(k) * kLine - spare
                                 : panel_size(k)),
        stream(blocks * panel),
        matrix(kStreams * blocks * (panel + spare)) {}

  int64_t order(int64_t index) const { return cpu_panel_order(index, blocks * kBlock); }
  int64_t panel_offset(int64_t index) const { return order(index) * panel; }
  int64_t spare_offset(int64_t index) const { return kStreams * stream + order(index) * spare; }
};

// The height of the fewest equal bands, of whole tiles, that cover `rows` > 0.
constexpr int64_t band_rows(int64_t rows) {
  return round_up(ceil_div(rows, ceil_div(rows, kTaskRows)), kTileRows);
}

// On the calling thread alone, so that a loader's threads can each read and pack their own tensors.
inline void pack(const PackArgs& a) {
  const PackedLayout layout(a.n, a.k, a.coding);
  for (int64_t i = 0; i * kPanel < a.rows; ++i) {
    const int64_t index = a.first_panel + i * a.panel_step;
    Bf16* matrix = a.packed + a.matrix * layout.matrix;
    Bf16* panel = matrix + layout.panel_offset(index);
    const int64_t first = i * kPanel, rows = a.rows - first;
    if (a.coding.compact()) {
      compact_panel(a.source + first * a.stride, a.stride, rows, a.k, panel,
                    matrix + layout.spare_offset(index));
      continue;
    }
    if (!a.coding.coded()) {
      pack_panel(a.source + first * a.stride, a.stride, rows, a.k, panel);
      continue;
    }
    const CodedLayout codes(a.coding, a.k);
    char* bytes = reinterpret_cast<char*>(panel);
    with_format(a.coding.format, [&](auto format) {
      if constexpr (format() == Format::kFp8) {
        copy_panel(reinterpret_cast<const uint8_t*>(a.source) + first * a.k,
                   a.scales + first * codes.groups, rows, a.k, codes, bytes);
      } else {
        encode_panel<format()>(a.source + first * a.stride, a.stride, rows, a.k, codes, bytes);
      }
    });
  }
}

// Rows in the form that tiles read: zero-padded to whole pairs, or as coded weights need them.
class Activations {
 public:
  // One line more than needed keeps rows of a power-of-two length out of each other's cache sets.
  Activations(int64_t rows, int64_t k, Coding coding = {})
      : stride_(round_up(length(k, coding), 32) + 64 / sizeof(Activation)), data_(rows * stride_) {}

  template <class T>
  Activations(const T* x, int64_t rows, int64_t k, int64_t stride, Coding coding)
      : Activations(rows, k, coding) {
    parallel_for(rows, coding.coded() ? 4 : 16, [&](int64_t r) {
      if (coding.coded())
        return encode_row(x + r * stride, k, {coding, k}, reinterpret_cast<char*>(row(r)));
      for_vectors(k, [&](int64_t i, int lanes) {
        store_exact(row(r) + i, load(x + r * stride + i, lanes));
      });
    });
  }

  int64_t stride() const { return stride_; }
  Activation* row(int64_t index) const { return data_.data() + index * stride_; }

 private:
  static int64_t length(int64_t k, Coding coding) {
    if (!coding.coded()) return k;
    const CodedLayout layout(coding, k);
    return input_record(layout, layout.groups) / sizeof(Activation);
  }

  int64_t stride_;
  Scratch<Activation> data_;
};

// The same `pairs` lines of a block's panels, which lie `stride` elements apart, from input `k` on.
struct Chunk {
  const Bf16* lines;
  int64_t stride, k, pairs;
};

// One row of tiles, which moves `prefetch` on by its share.
template <int Rows>
FD_TIGHT_REGISTERS void multiply_tiles(const Activation* const* rows, const Chunk& chunk,
                                       float* sums, Prefetch& prefetch) {
  constexpr int kPanels = tile_panels(Rows);
  for (int first = 0; first < kStreams; first += kPanels) {
    const Bf16* panels[kPanels];
    FD_UNROLL
    for (int p = 0; p < kPanels; ++p) panels[p] = chunk.lines + (first + p) * chunk.stride;
    Tile<Rows, kPanels> tile;
    tile.start(sums + first * kPanel, chunk.k == 0);
    Prefetch own{prefetch.next.from(first), prefetch.step};
    tile.multiply(rows, chunk.k, panels, chunk.pairs,
                  [&](int64_t) __attribute__((always_inline)) { own.request<Rows, kPanels>(); });
    tile.store_to(sums + first * kPanel, kBlock);
  }
  prefetch.next.move(prefetch.step * chunk.pairs);
}

// Adds the rows times a chunk to `sums` [count, kBlock], which start from zero at k = 0.
inline void multiply_chunk(const Activation* const* rows, int count, const Chunk& chunk,
                           float* sums, Prefetch& prefetch) {
  RowTiles<>(count).each([&](int first, int height) {
    with_rows(height, [&](auto constant) {
      multiply_tiles<constant()>(rows + first, chunk, sums + first * kBlock, prefetch);
    });
  });
}

// The same, fetching a chunk of that shape from `next`.
inline void multiply_chunk(const Activation* const* rows, int count, const Chunk& chunk,
                           float* sums, const Bf16* next) {
  Prefetch prefetch{{next, chunk.stride}, Prefetch::share(ceil_div(count, kTileRows))};
  multiply_chunk(rows, count, chunk, sums, prefetch);
}

// How many lines ahead the prefetch runs. A single tile that spans several panels waits for memory.
// Otherwise the arithmetic hides the fetch of a whole chunk.
constexpr int64_t prefetch_lead(int rows, int sums = kAccumulators) {
  const int panels = tile_panels(rows, sums);
  return rows <= kTileRows && panels > 1 ? kLinesAhead / panels : kChunk;
}

// The first tile widens a record, and leaves it for the others.
inline void multiply_compact(const Activation* const* rows, int count, const PackedLayout& layout,
                             const Bf16* block, const Bf16* spare, float* sums, const Bf16* next) {
  alignas(64) Bf16 kept[kStreams * kKeptPanel];
  const int tiles = 1 + ceil_div(std::max(0, count - kCompactRows), kTileRows);
  const int widening = std::min<int>(kCompactRows, ceil_div(count, tiles));
  const int64_t quads = layout.k / 2 / kQuadLines, step = Prefetch::share(tiles);
  const int64_t lead =
      std::min<int64_t>(layout.panel, tiles == 1 ? kLinesAhead / kStreams * kLine : kRecordSize);
  for (int64_t quad = 0, offset = 0; quad < quads; quad += kRecordQuads, offset += kRecordSize) {
    const Records records{{block + offset, layout.stream},
                          {spare + quad * kLine, layout.blocks * layout.spare},
                          2 * kQuadLines * quad,
                          static_cast<int>(std::min<int64_t>(kRecordQuads, quads - quad))};
    const int64_t at = offset + lead;
    Streams ahead = records.first.at(at < layout.panel ? block + at : next + (at - layout.panel));
    with_rows<kCompactRows>(widening, [&](auto height) {
      (tiles == 1 ? multiply_records<height(), false>
                  : multiply_records<height(), true>)(rows, records, sums, ahead[0], step, kept);
    });
    if (tiles == 1) continue;
    ahead.move(step * 3 * records.quads);
    Prefetch prefetch{ahead, ceil_div(3 * step, kQuadLines)};
    multiply_chunk(rows + widening, count - widening,
                   {kept, kKeptPanel, records.k, records.quads * kQuadLines},
                   sums + widening * kBlock, prefetch);
  }
}

// sums [count, kBlock] = rows times a matrix's `index`-th block. `next` is the block likely to
// follow.
inline void multiply_block(const Activation* const* rows, int count, const PackedLayout& layout,
                           const Bf16* matrix, int64_t index, float* sums, const Bf16* next) {
  const int64_t k = layout.k, stream = layout.stream;
  const Coding coding = layout.coding;
  const Bf16* block = matrix + index * layout.panel;
  if (coding.compact()) {
    return multiply_compact(rows, count, layout, block,
                            matrix + layout.spare_offset(index * kStreams), sums, next);
  }
  if (coding.coded()) {
    const int codes = word_codes(coding.format);
    return multiply_coded(rows, count, {coding, k}, reinterpret_cast<const char*>(block),
                          2 * stream, sums, reinterpret_cast<const char*>(next),
                          std::min<int>(2 * kChunk, prefetch_lead(count, kCodedSums) * codes),
                          2 * kChunk);
  }
  const int64_t pairs = ceil_div(k, 2), lead = std::min(pairs, prefetch_lead(count)),
                turn = pairs - lead;
  for (int64_t pair = 0, length; pair < pairs; pair += length) {
    length = std::min<int64_t>(kChunk, (pair < turn ? turn : pairs) - pair);
    const Bf16* ahead = pair < turn ? block + (pair + lead) * kLine : next + (pair - turn) * kLine;
    multiply_chunk(rows, count, {block + pair * kLine, stream, 2 * pair, length}, sums, ahead);
  }
}

// The same for `outputs` plain rows of weights, packed a chunk at a time on their way to the tiles.
inline void multiply_unpacked(const Activation* const* rows, int count, int64_t k,
                              const Bf16* weight, int64_t stride, int64_t outputs, float* sums) {
  alignas(64) Bf16 lines[kStreams * kChunk * kLine];
  for (int64_t done = 0; done < k; done += 2 * kChunk) {
    const int64_t length = std::min<int64_t>(2 * kChunk, k - done);
    for (int first = 0; first < kBlock; first += kPanel) {
      pack_panel(weight + first * stride + done, stride, outputs - first, length,
                 lines + first / kPanel * panel_size(length));
    }
    multiply_chunk(rows, count, {lines, panel_size(length), done, ceil_div(length, 2)}, sums,
                   lines);
  }
}

inline void linear(const LinearArgs& a) {
  if (a.m == 0) return;
  const Activations x(a.x, a.m, a.k, a.x_stride, a.coding);
  const PackedLayout layout(a.n, a.k, a.coding);
  const int64_t blocks = layout.blocks, height = band_rows(a.m);
  parallel_for(ceil_div(a.m, height) * blocks, [&](int64_t task) {
    const int64_t first = task / blocks * height, column = task % blocks * kBlock;
    const int count = std::min(height, a.m - first),
              outputs = std::min<int64_t>(kBlock, a.n - column);
    const Activation* rows[kTaskRows];
    for (int r = 0; r < count; ++r) rows[r] = x.row(first + r);

    alignas(64) float sums[kTaskRows * kBlock];
    if (a.weight_stride < 0) {
      const int64_t index = task % blocks;
      multiply_block(rows, count, layout, a.weight, index, sums,
                     a.weight + (index + 1) * layout.panel);
    } else {
      multiply_unpacked(rows, count, a.k, a.weight + column * a.weight_stride, a.weight_stride,
                        outputs, sums);
    }

    const auto write = [&](auto* out) {
      for (int r = 0; r < count; ++r) {
        for_vectors(outputs, [&](int64_t i, int lanes) {
          Floats value = load(sums + r * kBlock + i) * a.scale;
          if (a.bias) {
            value += a.fp32_bias ? load(static_cast<const float*>(a.bias) + column + i, lanes)
                                 : load(static_cast<const Bf16*>(a.bias) + column + i, lanes);
          }
          store(out + (first + r) * a.n + column + i, value, lanes);
        });
      }
    };
    a.fp32_out ? write(static_cast<float*>(a.out)) : write(static_cast<Bf16*>(a.out));
  });
}

}  // namespace fd::FD_ISA
