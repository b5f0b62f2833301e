// One wave's share of attention: 16 queries of one sequence that share a KV head, over keys that
// it reads from the cache straight into the matrix unit, 32 at a time with a running softmax.
#pragma once

#include "kv_cache.h"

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

// For heads of up to kDims. Rows count (token, query head) pairs.
template <int kDims>
class AttentionUnit {
 public:
  // The pieces of the output that fit the registers at once.
  static constexpr int kPieces = kDims == 64 || (kDims == 256 && kWave == 32) ? 1 : 2;

  int context = 0;             // the keys that any of the rows sees
  int output_rows[kLaneRows];  // token * heads + head, or -1 past the sequence's end

  FD_DEVICE AttentionUnit(const AttentionArgs& args, int sequence, int first_row, int end_row,
                          int kv_head)
      : a_(args), kv_head_(kv_head) {
    const int lane = lane_index(),
              sharing = static_cast<int>(a_.heads) / static_cast<int>(a_.cache.kv_heads);
    const int begin = most(0, a_.table_starts[sequence]);
    const int64_t blocks = least<int64_t>(a_.table_starts[sequence + 1], a_.table_size) - begin;
    const int capacity = least<int64_t>(most<int64_t>(0, blocks) * a_.block_size, 1 << 30);
    table_ = a_.block_ids + begin;
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Place place = left_place(lane, v);
      const int row = least(first_row + place.row, end_row - 1), token = row / sharing;
      const int output = token * a_.heads + kv_head * sharing + row % sharing;
      const Bf16* query = a_.queries + output * a_.cache.head_dim + place.group * kGroup;
      // One test for all the loads, so that they are in flight together.
      if (a_.cache.head_dim == kDims && is_aligned<Vector>(a_.queries)) {
        FD_UNROLL
        for (int t = 0; t < kDims / kTileDepth; ++t)
          queries_[t].at[v] = *reinterpret_cast<const Vector*>(query + t * kTileDepth);
      } else {
        FD_UNROLL
        for (int t = 0; t < kDims / kTileDepth; ++t)
          queries_[t].at[v] = load_vector(
              query + t * kTileDepth, a_.cache.head_dim - t * kTileDepth - place.group * kGroup);
      }
      if (v < kLaneRows) {
        output_rows[v] = row == first_row + place.row ? output : -1;
        lengths_[v] = least(a_.positions[token], capacity - 1) + 1;
        context = most(context, lengths_[v]);
      }
    }
    context = same_in_wave(reduce_lanes(context, Max()));
  }

  FD_DEVICE Attended<kPieces> attend(int partition, int first_dim) const {
    auto state = Attended<kPieces>::nothing();
    const int end = least(context, (partition + 1) * kPartition);
    Slot next = find_slot(partition * kPartition);
    FD_ROLLED
    for (int begin = partition * kPartition; begin < end; begin += kTileDepth) {
      const uint32_t rows = cache_row(next);
      next = find_slot(begin + kTileDepth);  // a step ahead, so that nothing waits for the table
      Sums scores[2] = {score(rows, 0), score(rows, 1)};
      const Fragment weights = soften(scores, begin, state);
      // The keys of each group that the lane holds.
      uint32_t own[kVectors / kLaneRows][kGroup];
      FD_UNROLL
      for (int n = 0; n < kVectors / kLaneRows * kGroup; ++n)
        own[n / kGroup][n % kGroup] =
            shuffle(rows, right_place(lane_index(), n / kGroup).group * kGroup + n % kGroup);
      FD_UNROLL
      for (int p = 0; p < kPieces; ++p) add_values(weights, own, first_dim, p, state.values[p]);
    }
    FD_UNROLL
    for (float& total : state.total) total = reduce_lanes<kRowLanes>(total, Add());
    return state;
  }

 private:
  // Which of 32 keys is a column of the two tiles of scores. In this order a lane's scores are
  // its own part of the next product's left tile.
  static constexpr int key_of(int tile, int column) {
    return kLaneColumns == 4 ? column / 4 * 8 + 4 * tile + column % 4 : 16 * tile + column;
  }

  struct Slot {
    uint32_t block, offset;
  };

  // That of key begin + lane. Keys past the context repeat its last, which unlike theirs is
  // written.
  FD_DEVICE Slot find_slot(int begin) const {
    const uint32_t position = least(begin + lane_index() % kTileDepth, context - 1),
                   size = a_.block_size;
    return {static_cast<uint32_t>(table_[position / size]), position % size};
  }

  FD_DEVICE uint32_t cache_row(Slot slot) const {
    const uint32_t index = slot.block * static_cast<uint32_t>(a_.block_size) + slot.offset;
    return key_row(a_.cache, least<uint32_t>(index, a_.cache.groups * kPanel - 1), kv_head_);
  }

  template <class Wide>
  FD_DEVICE Wide read(uint32_t row, int dim, int further) const {
    return *reinterpret_cast<const Wide*>(a_.cache.data + dim + uint64_t{row} * kDims + further);
  }

  FD_DEVICE Sums score(uint32_t rows, int tile) const {
    Fragment keys[kDims / kTileDepth];
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Place place = right_place(lane_index(), v);
      const uint32_t row = shuffle(rows, key_of(tile, place.row));
      FD_UNROLL
      for (int t = 0; t < kDims / kTileDepth; ++t)
        keys[t].at[v] = read<Vector>(row, place.group * kGroup, t * kTileDepth);
    }
    Sums sums{};
    FD_UNROLL
    for (int t = 0; t < kDims / kTileDepth; ++t) multiply(sums, queries_[t], keys[t]);
    return sums;
  }

  // Turns scores into weights, and rescales the state to their maximum. For a row that sees none
  // of these keys the weights are 0 and the factor is 1, so its neighbours do not change its bits.
  FD_DEVICE Fragment soften(Sums (&scores)[2], int begin, Attended<kPieces>& state) const {
    constexpr int kOwn = 2 * kLaneColumns;
    Floats<kLaneRows * kOwn> weights;
    FD_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      float* own = weights.at + i * kOwn;
      float top = state.top[i];
      FD_UNROLL
      for (int n = 0; n < kOwn; ++n) {
        const int tile = n / kLaneColumns, c = n % kLaneColumns;
        const bool visible = begin + key_of(tile, first_column(lane_index())) + c < lengths_[i];
        own[n] = visible ? scores[tile].at[i][c] * (a_.scale * kLog2E) : -kInfinity;
        top = fmaxf(top, own[n]);
      }
      top = reduce_lanes<kRowLanes>(top, Max());
      const float factor = fast_exp2(state.top[i] - top);
      state.top[i] = top;
      state.total[i] *= factor;
      FD_UNROLL
      for (int n = 0; n < kOwn; ++n) state.total[i] += own[n] = fast_exp2(own[n] - top);
      FD_UNROLL
      for (int n = 0; n < 4 * kPieces; ++n) {
        FD_UNROLL
        for (float& value : state.values[n / 4][n % 4].at[i]) value *= factor;
      }
    }
    return bits_as<Fragment>(round_pairs(weights));
  }

  // A lane reads four dimensions of its eight keys, and transposes them into four vectors.
  FD_DEVICE void add_values(const Fragment& weights, const uint32_t (*rows)[kGroup], int first_dim,
                            int piece, Sums (&values)[4]) const {
    Fragment columns[4];
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Place place = right_place(lane_index(), v);
      Run<uint32_t, 2> pairs[kGroup];
      FD_UNROLL
      for (int key = 0; key < kGroup; ++key) {
        pairs[key] = read<Run<uint32_t, 2>>(rows[v / kLaneRows][key], first_dim + 4 * place.row,
                                            kPanel * kDims + piece * kPiece);
      }
      FD_UNROLL
      for (int n = 0; n < kGroup; ++n) {
        const uint32_t even = pairs[n / 2 * 2].at[n % 2], odd = pairs[n / 2 * 2 + 1].at[n % 2];
        columns[n % 2 * 2].at[v].words[n / 2] = low_halves(even, odd);
        columns[n % 2 * 2 + 1].at[v].words[n / 2] = high_halves(even, odd);
      }
    }
    FD_UNROLL
    for (int e = 0; e < 4; ++e) multiply(values[e], weights, columns[e]);
  }

  const AttentionArgs& a_;
  const int32_t* table_;
  int kv_head_, lengths_[kLaneRows];
  Fragment queries_[kDims / kTileDepth];
};

}  // namespace fd::gpu
