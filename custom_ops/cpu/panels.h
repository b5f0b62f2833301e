// Makes a panel of packed weights from rows: bf16 as it is, or as codes and scales.
#pragma once

#include "coded_tile.h"
#include "compact.h"

namespace fd::FD_ISA {

// Writes `k` columns of up to 16 rows as one panel.
inline void pack_panel(const Bf16* source, int64_t stride, int64_t rows, int64_t k, Bf16* panel) {
  for (int first = 0; first < kPanel; first += kLanes) {
    int64_t done = 0;
    for (; first + kLanes <= rows && done + 8 <= k; done += 8) {
      // The next rows, a quarter of them for each quarter of a line.
      FD_UNROLL
      for (int i = 0; i < kLanes / 4; ++i) {
        __builtin_prefetch(source + (first + kLanes + 4 * i + done / 8 % 4) * stride + done);
      }
      Words pairs[4];
      load_transposed(source + first * stride + done, stride, pairs);
      FD_UNROLL
      for (int i = 0; i < 4; ++i) {
        std::memcpy(panel + (done / 2 + i) * kLine + 2 * first, &pairs[i], sizeof(Words));
      }
    }
    for (int row = first; row < first + kLanes; ++row) {
      for (int64_t i = done; i < round_up(k, 2); ++i) {
        panel[i / 2 * kLine + 2 * row + i % 2] = row < rows && i < k ? source[row * stride + i] : 0;
      }
    }
  }
}

inline void compact_panel(const Bf16* source, int64_t stride, int64_t rows, int64_t k, Bf16* panel,
                          Bf16* spare) {
  alignas(64) Bf16 plain[kRecordLines * kLine];
  for (int64_t line = 0; line < k / 2; line += kRecordLines, panel += kRecordSize) {
    const int lines = std::min<int64_t>(kRecordLines, k / 2 - line);
    pack_panel(source + 2 * line, stride, rows, 2 * lines, plain);
    write_record(plain, lines, panel, spare + line / kQuadLines * kLine);
  }
}

// Rounds a group of weights to integers, with a lane for each output. Nothing is fused, so that
// all instruction sets choose the same codes.
template <Format kFormat>
class Rounding {
 public:
  // `pairs` is some lanes of a bf16 panel.
  Rounding(const Bf16* pairs, int length) : length_(length) {
    for (int i = 0; i < length; i += 2) {
      const Words both = load_as<Words>(pairs + i / 2 * kLine);
      values_[i] = (Floats)(both << 16), values_[i + 1] = (Floats)(both & 0xffff0000);
    }
  }

  void write(Bf16* scales, char* words) const {
    const Floats scale = round_to_bf16(choose_scale()), inverse = inverse_of(scale);
    store_exact(scales, scale);
    for (int first = 0; first < length_; first += kCodes, words += 4 * kPanel) {
      Words word{};
      FD_UNROLL
      for (int i = 0; i < kCodes; ++i) {
        const Ints code = nearest_integers(level(values_[first + i], inverse)) + kOffset;
        word |= (Words)code << code_shift(kFormat, i);
      }
      std::memcpy(words, &word, sizeof word);
    }
  }

 private:
  static constexpr int kOffset = code_offset(kFormat), kCodes = word_codes(kFormat);

  static FD_INLINE Floats inverse_of(Floats scale) {
    return maximum(scale, -scale) > 1e-36f ? 1 / scale : Floats{};
  }

  static FD_INLINE Floats level(Floats value, Floats inverse) {
    return minimum(maximum(value * inverse, splat(-kOffset)), splat(kOffset - 1));
  }

  // The sign puts the largest weight on the side that has one level more. At 4 bits, a few scales
  // near that one are tried.
  Floats choose_scale() const {
    Floats high{}, low{}, faults{};
    for (int i = 0; i < length_; ++i) {
      high = maximum(high, values_[i]), low = minimum(low, values_[i]);
      faults += values_[i] * 0;
    }
    const Floats largest = (high > -low ? high : low) + faults;
    Floats best = largest / splat(-kOffset), least = splat(kInfinity);
    if (kFormat == Format::kInt8) return best;
    for (float levels : {8.f, 7.f, 7.35f, 7.7f, 8.3f, 8.6f}) {
      const Floats scale = round_to_bf16(largest / -levels), inverse = inverse_of(scale);
      Floats squares[2] = {};
      FD_UNROLL
      for (int i = 0; i < kInt4Group; ++i) {
        const Floats error = nearest(level(values_[i], inverse)) - values_[i] * inverse;
        squares[i % 2] += error * error;
      }
      const Floats error = (squares[0] + squares[1]) * scale * scale;
      best = error < least ? scale : best, least = minimum(error, least);
    }
    return best;
  }

  Floats values_[kMaxInt8Group];
  int length_;
};

template <Format kFormat>
void encode_panel(const Bf16* source, int64_t stride, int64_t rows, int64_t k,
                  const CodedLayout& layout, char* panel) {
  alignas(64) Bf16 lines[kMaxInt8Group * kPanel];
  for (int group = 0; group < layout.groups; ++group) {
    const int first = layout.start(group), length = layout.start(group + 1) - first;
    const int count = std::min<int64_t>(length, k - first);
    std::fill(lines + count / 2 * kLine, lines + length * kPanel, 0);
    pack_panel(source + first, stride, rows, count, lines);
    char* record = panel + layout.record(group);
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Rounding<kFormat>(lines + 2 * lane, length)
          .write(reinterpret_cast<Bf16*>(record) + lane,
                 record + layout.group_scale_bytes() + 4 * lane);
    }
  }
}

// e4m3 codes [rows, k] and their scales [rows, groups]. A NaN moves from a code to its scale.
inline void copy_panel(const uint8_t* codes, const float* scales, int64_t rows, int64_t k,
                       const CodedLayout& layout, char* panel) {
  for (int group = 0; group < layout.groups; ++group) {
    const int first = layout.start(group), end = layout.start(group + 1);
    for (int row = 0; row < kPanel; ++row) {
      const int known = row < rows ? k : 0;
      char* to = panel + layout.cpu_word(row, first);
      uint32_t nans = 0;
      for (int i = first; i < end; i += 4, to += 4 * kPanel) {
        const uint8_t* from = codes + row * k + i;
        const uint32_t word = i + 4 <= known ? load_as<uint32_t>(from)
                                             : load_as<uint32_t>(from, std::max(0, known - i) % 4);
        nans |= (word & 0x7f7f7f7f) + 0x01010101;
        std::memcpy(to, &word, 4);
      }
      const float scale = nans & 0x80808080 ? __builtin_nanf("")
                          : known           ? scales[row * layout.groups + group]
                                            : 0;
      std::memcpy(panel + layout.record(group) + 4 * row, &scale, 4);
    }
  }
}

// The first `k` weights of a row of a coded panel, times `factor`.
inline void decode_row(const char* panel, int row, int64_t k, const CodedLayout& layout,
                       float factor, float* out) {
  with_format(layout.format, [&](auto format) {
    constexpr int kCodes = word_codes(format());
    for (int group = 0; group < layout.groups; ++group) {
      const char* own = panel + layout.record(group) + row * scale_bytes(format());
      const float scale =
          format() == Format::kFp8 ? load_as<float>(own) : to_float(load_as<Bf16>(own));
      const int first = layout.start(group);
      const char* words = panel + layout.cpu_word(row, first);
      for (int i = 0; i < std::min<int64_t>(k, layout.start(group + 1)) - first; ++i) {
        const uint32_t word = load_as<uint32_t>(words + i / kCodes * 4 * kPanel);
        out[first + i] = code_value(format(), word, i % kCodes) * scale * factor;
      }
    }
  });
}

}  // namespace fd::FD_ISA
