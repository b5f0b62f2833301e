// The product with coded weights. A lane holds one output, as in tile.h.
//
// Integer weights meet activations that were rounded to integers, with a scale for each row and
// group: 16 bits for int8, which costs no more multiplications than 8 would, and 8 bits for int4.
// A group's sum is exact, and groups are added in order, so no row's bits depend on another row.
#pragma once

#include "common/coding.h"
#include "simd_fp8.h"
#include "simd_integers.h"
#include "tile.h"

namespace fd::FD_ISA {

// Calls body with a coded format as a compile-time constant.
template <class Body>
FD_INLINE void with_format(Format format, const Body& body) {
  if (format == Format::kInt4) return body(std::integral_constant<Format, Format::kInt4>{});
  if (format == Format::kInt8) return body(std::integral_constant<Format, Format::kInt8>{});
  body(std::integral_constant<Format, Format::kFp8>{});
}

// A row of activations is a record for each group: this, and then its values.
struct InputGroup {
  float scale;
  uint32_t start;  // of the group's sums, which takes the codes' offset out again
};

constexpr int input_bytes(Format format) {
  return format == Format::kInt4 ? 1 : format == Format::kInt8 ? 2 : sizeof(Activation);
}

constexpr bool sums_in_halves(Format format) {
  return format == Format::kInt4 && kByteSumsInHalves;
}

constexpr int64_t input_record(const CodedLayout& layout, int group) {
  return group * sizeof(InputGroup) + int64_t{layout.start(group)} * input_bytes(layout.format);
}

// Writes `count` values, and zeros up to `length`.
template <Format kFormat, class T>
FD_INLINE void encode_inputs(const T* x, int count, int length, char* record) {
  const auto at = [&](int i) __attribute__((always_inline)) {
    return i + kLanes <= count ? load(x + i) : load(x + i, std::max(0, count - i) % kLanes);
  };
  char* values = record + sizeof(InputGroup);
  InputGroup header{kFp8InputScale, 0};
  if constexpr (kFormat == Format::kFp8) {
    for (int i = 0; i < length; i += kLanes)
      store_fp8_inputs(reinterpret_cast<Activation*>(values) + i, at(i));
  } else {
    constexpr float kLargest = kFormat == Format::kInt4 ? 127 : 32767;
    // Compared as integers, so that a NaN wins and reaches the results.
    Ints sizes = (Ints)splat(1e-30f), total{};
    for (int i = 0; i < length; i += kLanes) sizes = maximum(sizes, (Ints)at(i) & INT32_MAX);
    const Floats largest =
        (Floats)across_lanes(sizes, [](Ints a, Ints b) { return maximum(a, b); });
    const Floats inverse = kLargest / largest;
    for (int i = 0; i < length; i += kLanes) {
      const Ints rounded = nearest_integers(at(i) * inverse);
      store_narrow<input_bytes(kFormat)>(values + i * input_bytes(kFormat), rounded);
      total += rounded;
    }
    total = across_lanes(total, [](Ints a, Ints b) { return a + b; });
    const uint32_t start = -code_offset(kFormat) * static_cast<uint32_t>(total[0]);
    header = {largest[0] * (1 / kLargest), sums_in_halves(kFormat) ? start & 0xffff : start};
  }
  std::memcpy(record, &header, sizeof header);
}

template <class T>
void encode_row(const T* x, int64_t k, const CodedLayout& layout, char* row) {
  with_format(layout.format, [&](auto format) {
    for (int group = 0; group < layout.groups; ++group) {
      const int first = layout.start(group);
      const int length = format() == Format::kInt4 ? kInt4Group : layout.start(group + 1) - first;
      encode_inputs<format()>(x + first, std::min<int64_t>(k - first, length), length,
                              row + input_record(layout, group));
    }
  });
}

// A mask and a product take registers too. With 12 sums in AVX2's 16, GCC spills one in the loop.
constexpr int kCodedSums = kAccumulators == 12 ? 10 : kAccumulators;
constexpr int kCodedRows = std::min(kTileRows, kCodedSums / kPanelVectors);

// Some groups of a block's panels, which lie `stream` bytes apart. Meanwhile the bytes from `fetch`
// on are requested, `step` of them for each line of 64 that is multiplied.
struct CodedChunk {
  const char *block, *fetch;
  int64_t stream;
  int first, end, step;
};

template <Format kFormat, int Rows, int Panels>
class CodedTile {
 public:
  // Adds the rows times the chunk's panels from `panel` on to `sums` [Rows, kBlock], which
  // start from zero at the first group.
  FD_INLINE void multiply(const Activation* const* rows, const CodedLayout& layout,
                          const CodedChunk& chunk, int panel, float* sums) {
    stream_ = chunk.stream;
    weights_ = chunk.block + panel * stream_ + layout.record(chunk.first);
    fetch_ = chunk.fetch + panel * stream_;
    input_ = input_record(layout, chunk.first);
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) x_[r] = reinterpret_cast<const char*>(rows[r]);
    const int step = chunk.step;
    if (chunk.first == 0) {
      FD_UNROLL
      for (int i = 0; i < Rows * kVectors; ++i)
        store(sums + panel * kPanel + i / kVectors * kBlock + i % kVectors * kLanes, Floats{});
    }
    for (int group = chunk.first, end = chunk.end; group < end; ++group) {
      const char* scales = weights_;
      const int64_t header = input_;
      FD_UNROLL
      for (int i = 0; i < Rows * kVectors; ++i) {
        const int r = i / kVectors;
        sums_[r][i % kVectors] = (Sum)word(r, header + offsetof(InputGroup, start));
      }
      input_ += sizeof(InputGroup);
      prefetch(step * sizeof(Scale) / 4);
      weights_ += kPanel * sizeof(Scale);
      if constexpr (kFormat == Format::kInt4) {
        FD_UNROLL
        for (int line = 0; line < kInt4Group / kCodes; ++line) add_line(step);
      } else {
        const int length = layout.start(group + 1) - layout.start(group);
        for (const int64_t stop = input_ + length * input_bytes(kFormat); input_ < stop;)
          add_line(step);
      }
      add_scaled(scales, header, sums + panel * kPanel);
    }
  }

 private:
  using Scale = std::conditional_t<kFormat == Format::kFp8, float, Bf16>;
  using Sum = std::conditional_t<kFormat == Format::kFp8, Floats, Words>;
  static constexpr int kVectors = Panels * kPanelVectors, kCodes = word_codes(kFormat);
  // A term is what meets one word of activations.
  static constexpr int kTerms = kCodes * input_bytes(kFormat) / 4;
  static constexpr int kHeld = std::min(kVectors, kAccumulators > 12 ? 4 : 2);

  FD_INLINE Words word(int row, int64_t at) const {
    return Words{} + load_as<uint32_t>(x_[row] + at);
  }

  // A line that a low tile reads once, and at once, need not push anything out of the caches.
  FD_INLINE void prefetch(int bytes) {
    FD_UNROLL
    for (int p = 0; p < Panels; ++p)
      __builtin_prefetch(fetch_ + p * stream_, 0, Rows < 3 && Panels > 1 && kLanes < 16 ? 0 : 3);
    fetch_ += bytes;
  }

  static FD_INLINE Words unpack(Words codes, int term) {
    if (kFormat == Format::kInt4) return codes >> 4 * term & 0x0f0f0f0f;
    if (kFormat == Format::kInt8) return term ? (Words)((Pairs)codes >> 8) : codes & 0x00ff00ff;
    return fp8_term(codes, term);
  }

  FD_INLINE void add_line(int step) {
    prefetch(step);
    FD_UNROLL
    for (int n = 0; n < kTerms * kVectors; n += kHeld) {
      const int term = n / kVectors, first = n % kVectors;
      Words w[kHeld];
      FD_UNROLL
      for (int v = first; v < first + kHeld; ++v) {
        const char* codes = weights_ + v / kPanelVectors * stream_ + v % kPanelVectors * 4 * kLanes;
        w[v - first] = unpack(load_as<Words>(codes), term);
      }
      FD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Words x = word(r, input_ + 4 * term);
        FD_UNROLL
        for (int v = 0; v < kHeld; ++v) {
          Sum& sum = sums_[r][first + v];
          if constexpr (kFormat == Format::kInt4) {
            accumulate_bytes(sum, w[v], x);
          } else if constexpr (kFormat == Format::kInt8) {
            accumulate_pairs(sum, w[v], x);
          } else {
            accumulate_fp8(sum, w[v], x);
          }
        }
      }
      // Loading a value again is cheaper than the spills that keeping it would cause.
      if (Rows > 1 || first + kHeld == kVectors) asm volatile("" ::: "memory");
    }
    weights_ += 4 * kPanel, input_ += 4 * kTerms;
  }

  FD_INLINE void add_scaled(const char* scales, int64_t header, float* sums) const {
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats scale =
          load(reinterpret_cast<const Scale*>(scales + v / kPanelVectors * stream_) +
               v % kPanelVectors * kLanes);
      FD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Words sum = (Words)sums_[r][v];
        if (sums_in_halves(kFormat)) sum = multiply_pairs(sum, Words{} + 0x00010001);
        const Floats real =
            kFormat == Format::kFp8 ? (Floats)sum : __builtin_convertvector((Ints)sum, Floats);
        float* total = sums + r * kBlock + v * kLanes;
        store(total, fma(real * (Floats)word(r, header), scale, load(total)));
      }
    }
  }

  Sum sums_[Rows][kVectors];
  const char *x_[Rows], *weights_, *fetch_;
  int64_t stream_, input_;
};

template <Format kFormat, int Rows>
FD_TIGHT_REGISTERS void multiply_coded_tiles(const Activation* const* rows, CodedLayout layout,
                                             CodedChunk chunk, float* sums) {
  constexpr int kPanels = tile_panels(Rows, kCodedSums);
  layout.format = kFormat;
  for (int panel = 0; panel < kStreams; panel += kPanels)
    CodedTile<kFormat, Rows, kPanels>().multiply(rows, layout, chunk, panel, sums);
}

// As multiply_block in gemm.h, with the same plan for fetching ahead. `lead` and `most` count k.
inline void multiply_coded(const Activation* const* rows, int count, const CodedLayout& layout,
                           const char* block, int64_t stream, float* sums, const char* next,
                           int lead, int most) {
  const int shift = __builtin_ctz(layout.group), groups = ((most - 1) >> shift) + 1;
  const int ahead = std::min(layout.groups, ((lead - 1) >> shift) + 1);
  const bool runs_on = next == block + layout.panel_bytes(false);
  const int turn = layout.groups - (runs_on ? 0 : ahead);
  const int64_t distance = lead < most ? layout.code_bytes(lead) : layout.record(ahead);
  const int step = round_up(ceil_div(4 * kPanel, ceil_div(count, kCodedRows)), 2);
  for (int first = 0, end; first < layout.groups; first = end) {
    end = std::min(first + groups, first < turn ? turn : layout.groups);
    const char* fetch =
        first < turn ? block + layout.record(first) + distance : next + layout.record(first - turn);
    CodedChunk chunk{block, fetch, stream, first, end, step};
    const int64_t share = (layout.record(end) - layout.record(first)) * step / (4 * kPanel);
    RowTiles<kCodedRows>(count).each([&](int row, int height) {
      with_format(layout.format, [&](auto format) {
        with_rows<kCodedRows>(height, [&](auto constant) {
          multiply_coded_tiles<format(), constant()>(rows + row, layout, chunk,
                                                     sums + row * kBlock);
        });
      });
      chunk.fetch += share;
    });
  }
}

}  // namespace fd::FD_ISA
