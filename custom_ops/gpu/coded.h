// Coded weights on their way to the matrix unit. Each is multiplied by its scale and rounded to
// bf16 in registers, the same in every kernel, and the sums are then those of a bf16 weight.
#pragma once

#include <type_traits>

#include "product.h"

namespace fd::gpu {

// One lane's place in a panel, through all tiles of k.
template <Format kFormat>
class CodedPlace {
 public:
  using Scale = std::conditional_t<kFormat == Format::kFp8, float, Bf16>;
  static constexpr int kWords = kGroup / word_codes(kFormat), kSpanTiles = 4 / kWords;
  using Codes = Run<uint32_t, kWords>;  // of a tile
  using Span = Run<Codes, kSpanTiles>;

  struct Loaded {
    Codes codes;
    Scale scale;
  };

  CodedPlace() = default;

  // Panels past the last repeat it.
  FD_DEVICE CodedPlace(const Weights& weights, int matrix, int panel, Place place)
      : panel_(reinterpret_cast<const char*>(
            weights.panel_of(matrix, least(panel * kPanel, weights.rows - kPanel)))),
        to_codes_(packed_index(place) * sizeof(Vector)),
        to_scale_(place.row * sizeof(Scale)) {}

  // In a loop, keeps the compiler from turning them into a 64-bit address for each lane and load.
  FD_DEVICE void keep_offsets() {
    if (kWave == 64) wait_for(to_codes_), wait_for(to_scale_);
  }

  FD_DEVICE const Vector* span(int tile) const { return at<Vector>(span_start(tile), to_codes_); }

  FD_DEVICE Codes codes(int tile) const {
    return *at<Codes>(span_start(tile) + static_cast<uint32_t>(tile) % kSpanTiles * sizeof(Codes),
                      to_codes_);
  }

  FD_DEVICE Scale scale(const Weights& weights, int tile) const {
    const int group = kFormat == Format::kInt4 ? tile : weights.coding.group_of(tile * kTileDepth);
    return *at<Scale>(weights.scales + group * kPanel * sizeof(Scale), to_scale_);
  }

  // A mask makes two codes at once into fp16 values, which need no conversion to be multiplied.
  static FD_DEVICE Floats<kGroup> values(Codes codes, Scale scale) {
    constexpr int kCodes = word_codes(kFormat);
    Floats<kGroup> values;
    FD_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const uint32_t word = codes.at[i / kCodes];
      const int half = code_shift(kFormat, i % kCodes) / 16,
                shift = code_shift(kFormat, i % kCodes) % 16;
      if constexpr (kFormat == Format::kFp8) {
        // 2^-8 times the codes' values, subnormals included.
        const uint32_t high = word << (8 - shift);
        const uint32_t pair = (high & 0x80008000) | (high >> 1 & 0x3f803f80);
        values.at[i] = fmaf(half_at(pair, half), 256 * scale, 0.0f);
      } else {
        // A code becomes the units of a number from `base` on.
        const int low = shift % 8, base = 1024 >> low;
        const uint32_t mask = ((1 << code_bits(kFormat)) - 1) << low, base_bits = (25 - low) << 10;
        const uint32_t pair =
            mask_and_set(word >> (shift - low), mask * 0x10001, base_bits * 0x10001);
        values.at[i] = fmaf(half_at(pair, half), to_float(scale),
                            -(base + code_offset(kFormat)) * to_float(scale));
      }
    }
    return values;
  }

  static FD_DEVICE Vector decode(Codes codes, Scale scale) {
    return bits_as<Vector>(round_operands(values(codes, scale)));
  }

 private:
  static FD_DEVICE uint32_t span_start(uint32_t tile) {
    return tile / kSpanTiles * kTileVectors * sizeof(Vector);
  }

  // The first offset is the whole wave's, so that only scalar registers change from tile to tile.
  template <class T>
  FD_DEVICE const T* at(uint32_t common, uint32_t own) const {
    return reinterpret_cast<const T*>(panel_ + common + own);
  }

  const char* panel_;
  int to_codes_, to_scale_;
};

// What kernels take as their format. scripts/fd_check knows these names.
struct Uncoded {
  struct Loaded {};
};
struct CodedInt8 : CodedPlace<Format::kInt8> {
  using CodedPlace::CodedPlace;
};
struct CodedInt4 : CodedPlace<Format::kInt4> {
  using CodedPlace::CodedPlace;
};
struct CodedFp8 : CodedPlace<Format::kFp8> {
  using CodedPlace::CodedPlace;
};

template <class Coded>
constexpr bool kIsCoded = !std::is_same_v<Coded, Uncoded>;

template <class Body>
void with_format(Format format, const Body& body) {
  format == Format::kInt8   ? body(CodedInt8{})
  : format == Format::kInt4 ? body(CodedInt4{})
  : format == Format::kFp8  ? body(CodedFp8{})
                            : body(Uncoded{});
}

// Rearranges the panels that the CPU packed. A thread moves one vector, and the scales of its
// tiles.
struct PackCodes : PackArgs {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  constexpr int64_t panel_vectors() const {
    return CodedLayout(coding, k).gpu_scales() / sizeof(Vector);
  }

  FD_DEVICE void operator()(Shared&) const {
    const int panel = grid_thread() / panel_vectors(), index = grid_thread() % panel_vectors();
    if (panel * kPanel >= rows) return;
    const CodedLayout codes(coding, k);
    const Weights layout = Weights::packed(packed, n, k, coding);
    const Bf16* from = source + cpu_panel_order(panel, rows) * (codes.panel_bytes(false) / 2);
    Bf16* to = packed + matrix * layout.matrix_stride +
               (first_panel + panel * panel_step) * layout.panel_stride;
    const Place place = packed_place(index % kTileVectors);
    const int each = word_codes(coding.format), words = kGroup / each;
    const int halves = scale_bytes(coding.format) / 2;
    Vector vector{};
    FD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int first = (index / kTileVectors * 4 + i) / words * kTileDepth + place.group * kGroup +
                        i % words * each;
      if (first >= codes.depth) continue;
      vector.words[i] =
          *reinterpret_cast<const uint32_t*>(from + codes.cpu_word(place.row, first) / 2);
      const int group = coding.group_of(first);
      for (int half = 0; first == codes.start(group) && half < halves; ++half) {
        const int at = place.row * halves + half;
        to[layout.scales / 2 + group * kPanel * halves + at] = from[codes.record(group) / 2 + at];
      }
    }
    reinterpret_cast<Vector*>(to)[index] = vector;
  }
};

}  // namespace fd::gpu
