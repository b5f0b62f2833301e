// What both kinds of attention do with 32 keys: find them, weigh them, and add up their values.
#pragma once

#include "runs.h"

namespace fd::gpu {

constexpr int kPartition = 256;
constexpr int kPiece = 64;          // dimensions of the values that are loaded together
constexpr float kNoScore = -1e30f;  // finite, so that a row which has seen no key gives no NaN

// The factors that bring two softmaxes, in powers of two, to their common maximum.
struct Rescale {
  float top, own, later;

  FD_DEVICE Rescale(float own_top, float later_top)
      : top(fmaxf(own_top, later_top)),
        own(fast_exp2(own_top - top)),
        later(fast_exp2(later_top - top)) {}

  FD_DEVICE float operator()(float own_value, float later_value) const {
    return fmaf(later_value, later, own_value * own);
  }
};

// The attention of a lane's rows over some keys, not yet normalised. Column c of values[p][e] is
// dimension 64 p + 4 c + e.
template <int kPieces>
struct Attended {
  float top[kLaneRows], total[kLaneRows];
  Sums values[kPieces][4];

  static FD_DEVICE Attended nothing() {
    Attended empty{};
    FD_UNROLL
    for (float& each : empty.top) each = kNoScore;
    return empty;
  }

  FD_DEVICE void rescale(int i, float factor) {
    FD_UNROLL
    for (int n = 0; n < 4 * kPieces; ++n) {
      FD_UNROLL
      for (float& value : values[n / 4][n % 4].at[i]) value *= factor;
    }
  }

  FD_DEVICE void merge(const Attended& later) {
    FD_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const Rescale rescale(top[i], later.top[i]);
      top[i] = rescale.top;
      total[i] = rescale(total[i], later.total[i]);
      FD_UNROLL
      for (int n = 0; n < 4 * kPieces; ++n) {
        FD_UNROLL
        for (int c = 0; c < kLaneColumns; ++c) {
          float& value = values[n / 4][n % 4].at[i][c];
          value = rescale(value, later.values[n / 4][n % 4].at[i][c]);
        }
      }
    }
  }
};

// A sequence's blocks. Whatever the indices, it stays within the table and the cache.
class BlockTable {
 public:
  struct Slot {
    int block;
    uint32_t offset;
  };

  FD_DEVICE BlockTable(const AttentionArgs& args, int sequence) : a_(args) {
    const int begin = most(0, a_.table_starts[sequence]);
    const int64_t blocks = least<int64_t>(a_.table_starts[sequence + 1], a_.table_size) - begin;
    capacity_ = least<int64_t>(most<int64_t>(0, blocks) * a_.block_size, 1 << 30);
    ids_ = a_.block_ids + begin;
  }

  // The keys that a query at this position sees.
  FD_DEVICE int length(int position) const { return least(position, capacity_ - 1) + 1; }

  // Keys past the context repeat its last, which unlike theirs is written.
  FD_DEVICE Slot find(int key, int context) const {
    const uint32_t position = least(key, context - 1), size = a_.block_size;
    return {ids_[position / size], position % size};
  }

  // Apart from find, so that the wait for the table can come later.
  FD_DEVICE uint32_t index(Slot slot) const {
    return least<uint32_t>(slot.block * static_cast<uint32_t>(a_.block_size) + slot.offset,
                           a_.cache.groups * kPanel - 1);
  }

 private:
  const AttentionArgs& a_;
  const int32_t* ids_;
  int capacity_;
};

// Which of 32 keys is a column of the two tiles of scores. In this order a lane's scores are its
// own part of the next product's left tile.
constexpr int score_key(int tile, int column) {
  return kLaneColumns == 4 ? column / 4 * 8 + 4 * tile + column % 4 : 16 * tile + column;
}

// The inverse, as 16 tile + column.
constexpr int score_column_of(int key) {
  return kLaneColumns == 4 ? key / 4 % 2 * 16 + key / 8 * 4 + key % 4 : key;
}

// Turns the scores of the keys from `begin` on into weights, and calls rescale(row, factor) to
// bring earlier values to their maximum. For a row that sees none of these keys the weights are 0
// and the factor is 1, so its neighbours do not change its bits.
template <class Rescaler>
FD_DEVICE Fragment soften(const Sums (&scores)[2], int begin, const int (&lengths)[kLaneRows],
                          float scale, float (&tops)[kLaneRows], float (&totals)[kLaneRows],
                          const Rescaler& rescale) {
  constexpr int kOwn = 2 * kLaneColumns;
  Floats<kLaneRows * kOwn> weights;
  FD_UNROLL
  for (int i = 0; i < kLaneRows; ++i) {
    float* own = weights.at + i * kOwn;
    float top = tops[i];
    FD_UNROLL
    for (int n = 0; n < kOwn; ++n) {
      const int tile = n / kLaneColumns, c = n % kLaneColumns;
      const bool visible = begin + score_key(tile, first_column(lane_index())) + c < lengths[i];
      own[n] = visible ? scores[tile].at[i][c] * (scale * kLog2E) : -kInfinity;
      top = fmaxf(top, own[n]);
    }
    top = reduce_lanes<kRowLanes>(top, Max());
    const float factor = fast_exp2(tops[i] - top);
    tops[i] = top;
    totals[i] *= factor;
    FD_UNROLL
    for (int n = 0; n < kOwn; ++n) totals[i] += own[n] = fast_exp2(own[n] - top);
    rescale(i, factor);
  }
  return bits_as<Fragment>(round_operands(weights));
}

using FourValues = Run<uint32_t, 2>;

// A lane reads four dimensions of its eight keys, and transposes them into vector v of four tiles.
template <class Read>
FD_DEVICE void transpose_values(int v, Fragment (&columns)[4], const Read& read) {
  FourValues pairs[kGroup];
  FD_UNROLL
  for (int key = 0; key < kGroup; ++key) pairs[key] = read(key);
  FD_UNROLL
  for (int n = 0; n < kGroup; ++n) {
    const uint32_t even = pairs[n / 2 * 2].at[n % 2], odd = pairs[n / 2 * 2 + 1].at[n % 2];
    columns[n % 2 * 2].at[v].words[n / 2] = low_halves(even, odd);
    columns[n % 2 * 2 + 1].at[v].words[n / 2] = high_halves(even, odd);
  }
}

}  // namespace fd::gpu
