// bf16 weights in 12 bits, without loss, so that a product bound by memory reads a quarter less.
//
// A record holds up to kRecordLines lines of a panel. Nearly all of its weights lie within 16
// binades of the largest, and so keep their sign, their mantissa and 4 bits of exponent above the
// record's base. That frees 4 bits in each weight of three lines, and those hold the fourth line of
// the quad. The header lists the weights that are smaller still. A record with too many of them is
// raw: its three lines are plain, and the fourth is in the matrix's spare part.
#pragma once

#include "common/coding.h"
#include "simd_integers.h"
#include "tile.h"

namespace fd::FD_ISA {

constexpr int kQuadSize = (kQuadLines - 1) * kLine, kRecordQuads = kRecordLines / kQuadLines;
constexpr int kRecordSize = kLine + kRecordQuads * kQuadSize;

// All zeros stand for a record of zeros.
struct RecordHeader {
  static constexpr int kEscapes = 13;
  static constexpr uint32_t kRaw = ~0u;
  static constexpr uint16_t kUnused = 0xffff;

  uint64_t irregular;  // a bit for each quad that has an escape, or is raw
  uint32_t base;       // in both halves
  struct {
    uint16_t index;  // into the record's plain lines
    Bf16 value;
  } escapes[kEscapes];
};
static_assert(sizeof(RecordHeader) == kLine * sizeof(Bf16));

// The bits of a pair of codes that each of the three lines lends its spare bits to.
constexpr uint32_t kCodeBits = 0x87ff87ff, kSpareBits = ~kCodeBits;
constexpr uint32_t kFromFirst = kSpareBits >> 4, kFromSecond = kSpareBits >> 8;

// `lines` is a multiple of kQuadLines. The fourth lines always go to `spare`, so that the memory
// that a model takes does not depend on its values.
inline void write_record(const Bf16* plain, int lines, Bf16* record, Bf16* spare) {
  Pairs largest{};
  for (int i = 0; i < lines * kLine; i += 2 * kLanes) {
    const Pairs size = load_as<Pairs>(plain + i) & 0x7fff;
    largest = size > largest ? size : largest;
  }
  int exponent = 15;
  for (int i = 0; i < 2 * kLanes; ++i) exponent = std::max(exponent, largest[i] >> 7);
  const uint16_t base = (exponent - 15) << 7;

  RecordHeader header{0, base * 0x10001u, {}};
  for (auto& escape : header.escapes) escape.index = header.kUnused;
  int escapes = 0;
  for (int quad = 0; quad < lines / kQuadLines; ++quad) {
    const Bf16* from = plain + quad * kQuadLines * kLine;
    Bf16* to = record + kLine + quad * kQuadSize;
    std::copy_n(from + kQuadSize, kLine, spare + quad * kLine);
    Ints small{};
    for (int i = 0; i < kLine; i += 2 * kLanes) {
      Words codes[kQuadLines];
      FD_UNROLL
      for (int line = 0; line < kQuadLines; ++line) {
        const Pairs values = load_as<Pairs>(from + line * kLine + i);
        const auto is_small = (values & 0x7fff) < base;
        small |= (Ints)is_small;
        codes[line] = (Words)((values - base) & ~(Pairs)is_small);
      }
      const Words last = codes[3];
      const Words lent[] = {last << 4, last << 8, last >> 4 | last << 28};
      FD_UNROLL
      for (int line = 0; line < 3; ++line)
        store_words(to + line * kLine + i, codes[line] | (lent[line] & kSpareBits));
    }
    if (!across_lanes(small, [](Ints a, Ints b) { return a | b; })[0]) continue;
    header.irregular |= uint64_t{1} << quad;
    for (int i = 0; i < kQuadLines * kLine && escapes <= header.kEscapes; ++i) {
      if ((from[i] & 0x7fff) < base && escapes++ < header.kEscapes)
        header.escapes[escapes - 1] = {static_cast<uint16_t>(from + i - plain), from[i]};
    }
  }
  if (escapes > header.kEscapes) {
    header.irregular = ~uint64_t{0}, header.base = header.kRaw;
    for (int quad = 0; quad < lines / kQuadLines; ++quad)
      std::copy_n(plain + quad * kQuadLines * kLine, kQuadSize, record + kLine + quad * kQuadSize);
  }
  std::memcpy(record, &header, sizeof header);
}

FD_INLINE const RecordHeader& header_of(const Bf16* record) {
  return *reinterpret_cast<const RecordHeader*>(record);
}

// A vector of one of a quad's lines, but for escapes.
FD_INLINE Words widen_codes(const Bf16* quad, int line, uint32_t base) {
  if (line < 3) return (load_as<Words>(quad + line * kLine) & kCodeBits) + base;
  const Words first = load_as<Words>(quad) >> 4, second = load_as<Words>(quad + kLine) >> 8;
  const Words third = load_as<Words>(quad + 2 * kLine);
  return ((first & kFromFirst) | (second & kFromSecond) |
          ((third << 4 | third >> 28) & (kCodeBits ^ kFromFirst ^ kFromSecond))) +
         base;
}

// Any quad of a record, as plain lines.
FD_INLINE void read_quad(const Bf16* record, const Bf16* spare, int quad, Bf16* plain) {
  const RecordHeader& header = header_of(record);
  const Bf16* codes = record + kLine + quad * kQuadSize;
  const bool is_raw = header.base == header.kRaw;
  FD_UNROLL
  for (int i = 0; i < kQuadLines * kLine; i += 2 * kLanes) {
    const Bf16* raw = i < kQuadSize ? codes + i : spare + quad * kLine + i % kLine;
    store_words(plain + i, is_raw ? load_as<Words>(raw)
                                  : widen_codes(codes + i % kLine, i / kLine, header.base));
  }
  if (is_raw || !(header.irregular >> quad & 1)) return;
  for (const auto& escape : header.escapes) {
    const unsigned at = escape.index - quad * kQuadLines * kLine;
    if (at < kQuadLines * kLine) plain[at] = escape.value;
  }
}

// The same record of each of a block's panels. It starts at input `k`.
struct Records {
  Streams first, spare;
  int64_t k;
  int quads;
};

// Where a tile leaves a record's panels for the tiles after it. One line more than needed keeps
// them out of each other's cache sets.
constexpr int kKeptPanel = (kRecordLines + 1) * kLine;
// Widening takes some registers.
constexpr int kCompactRows = kTileRows - 1;

// As multiply_tiles in gemm.h, for a block's only tile, or with kKeeps for the first of several.
// That one leaves the plain lines in `kept`. Either fetches its share from `next` on.
template <int Rows, bool kKeeps>
FD_TIGHT_REGISTERS void multiply_records(const Activation* const* rows, const Records& records,
                                         float* sums, const Bf16* next, int64_t step, Bf16* kept) {
  constexpr int kPanels = tile_panels(Rows);
  for (int first = 0; first < kStreams; first += kPanels) {
    Streams codes = records.first.from(first);
    Prefetch prefetch{codes.at(next).from(first), kKeeps ? step : Prefetch::share(1)};
    uint64_t irregular = 0;
    uint32_t bases[kPanels];
    FD_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      irregular |= header_of(codes[p]).irregular;
      bases[p] = header_of(codes[p]).base;
    }
    asm("" : : "r"(bases) : "memory");  // where they take no registers
    prefetch.request<Rows, kPanels>();
    codes.move(sizeof(RecordHeader));
    const Activation* x[Rows];
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) x[r] = rows[r] + records.k;
    Tile<Rows, kPanels> tile;
    tile.start(sums + first * kPanel, records.k == 0);

    Bf16* keep = kept + first * kKeptPanel;
    for (int64_t pair = 0, end = records.quads * kQuadLines; pair < end; pair += kQuadLines) {
      asm("" : "+r"(pair));
      const auto add_quad = [&](const auto& vector_at) __attribute__((always_inline)) {
        FD_UNROLL
        for (int line = 0; line < kQuadLines; ++line) {
          if (line < 3) prefetch.request<Rows, kPanels>();
          tile.add_line(x, pair + line, [&](int p, int at) __attribute__((always_inline)) {
            const Words vector = vector_at(p, line, at);
            if (kKeeps) store_words(keep + p * kKeptPanel + line * kLine + at, vector);
            return vector;
          });
          asm volatile("" ::: "memory");  // or the compiler keeps the codes, and spills sums
        }
      };
      if (__builtin_expect(irregular & 1, 0)) {
        alignas(64) Bf16 plain[kPanels][kQuadLines * kLine];
        for (int p = 0; p < kPanels; ++p)
          read_quad(records.first[first + p], records.spare[first + p], pair / kQuadLines,
                    plain[p]);
        add_quad([&](int p, int line, int at) __attribute__((always_inline)) {
          return load_as<Words>(plain[p] + line * kLine + at);
        });
      } else {
        add_quad([&](int p, int line, int at) __attribute__((always_inline)) {
          return widen_codes(codes[p] + at, line, bases[p]);
        });
      }
      irregular >>= 1, codes.move(kQuadSize * sizeof(Bf16));
      if (kKeeps) keep += kQuadLines * kLine;
    }
    tile.store_to(sums + first * kPanel, kBlock);
  }
}

}  // namespace fd::FD_ISA
