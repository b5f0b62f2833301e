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

  CodedPlace() = default;

  // Rows past the last repeat it.
  FD_DEVICE CodedPlace(const Weights& weights, int matrix, int panel, Place place) {
    const int row = least(panel * kPanel + place.row, weights.rows - 1);
    codes_ = reinterpret_cast<const Vector*>(weights.panel_of(matrix, row)) +
             packed_index({row % kPanel, place.group});
    to_scale_ =
        row % kPanel * sizeof(Scale) - packed_index({row % kPanel, place.group}) * sizeof(Vector);
  }

  FD_DEVICE const Vector* span(int tile) const { return codes_ + tile / kSpanTiles * kTileVectors; }

  FD_DEVICE Codes codes(int tile) const {
    return reinterpret_cast<const Codes*>(span(tile))[tile % kSpanTiles];
  }

  FD_DEVICE Scale scale(const Weights& weights, int tile) const {
    const int group = weights.coding.group_of(tile * kTileDepth);
    const int offset =
        weights.scales + group * kPanel * static_cast<int>(sizeof(Scale)) + to_scale_;
    return *reinterpret_cast<const Scale*>(reinterpret_cast<const char*>(codes_) + offset);
  }

  static FD_DEVICE Floats<kGroup> values(Codes codes, Scale scale) {
    constexpr int kCodes = word_codes(kFormat);
    Floats<kGroup> values;
    FD_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const uint32_t word = codes.at[i / kCodes];
      if constexpr (kFormat == Format::kFp8) {
        values.at[i] = code_value(kFormat, word, i % kCodes) * scale;
      } else {
        values.at[i] = fmaf(code_at(kFormat, word, i % kCodes), to_float(scale),
                            -code_offset(kFormat) * to_float(scale));
      }
    }
    return values;
  }

  // Ties round away from zero: to even would cost more than the rest, before gfx950.
  static FD_DEVICE Vector decode(Codes codes, Scale scale) {
    const auto bits = bits_as<Run<uint32_t, kGroup>>(values(codes, scale));
    Vector vector;
    FD_UNROLL
    for (int i = 0; i < 4; ++i)
      vector.words[i] = high_halves(bits.at[2 * i] + 0x8000, bits.at[2 * i + 1] + 0x8000);
    return vector;
  }

 private:
  const Vector* codes_;
  int to_scale_;
};

// What kernels take as their format. scripts/fd_check knows these names.
struct Uncoded {};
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

// A thread's copies of tiles to LDS, as in Copies. They wait in registers as codes.
template <class Coded, int kCount>
struct CodedCopies {
  Coded places[kCount];
  typename Coded::Codes codes[kCount];
  typename Coded::Scale scales[kCount];
  Vector* to;
  int tile;

  // The copies of the next tile, kTiledThreads vectors apart.
  FD_DEVICE void start(const Weights& weights, Vector* first) {
    FD_UNROLL
    for (int i = 0; i < kCount; ++i)
      codes[i] = places[i].codes(tile), scales[i] = places[i].scale(weights, tile);
    to = first, ++tile;
    if (kTiledStages > 2) write();  // as there are registers for one batch alone
  }

  FD_DEVICE void finish() const {
    if (kTiledStages == 2) write();
  }

  FD_DEVICE void write() const {
    FD_UNROLL
    for (int i = 0; i < kCount; ++i) to[i * kTiledThreads] = Coded::decode(codes[i], scales[i]);
  }
};

template <int kCount>
struct CodedCopies<Uncoded, kCount> {
  FD_DEVICE void finish() const {}
};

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
