// One wave's share of attention: 16 queries of one sequence that share a KV head, over keys that
// it reads from the cache straight into the matrix unit, 32 at a time with a running softmax.
#pragma once

#include "attention_steps.h"
#include "kv_cache.h"

namespace fd::gpu {

// For heads of up to kDims. Rows count (token, query head) pairs.
template <int kDims>
class AttentionUnit {
 public:
  // The pieces of the output that fit the registers at once.
  static constexpr int kPieces = kDims == 64 || (kDims == 256 && kWave == 32) ? 1 : 2;

  int context = 0;             // the keys that any of the rows sees
  int output_rows[kLaneRows];  // token * heads + head, or -1 past the sequence's end

  // A tile of 16 keys.
  struct Keys {
    Fragment at[kDims / kTileDepth];
  };

  FD_DEVICE AttentionUnit(const AttentionArgs& args, int sequence, int first_row, int end_row,
                          int kv_head)
      : a_(args), table_(args, sequence), kv_head_(kv_head) {
    const int lane = lane_index(),
              sharing = static_cast<int>(a_.heads) / static_cast<int>(a_.cache.kv_heads);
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
        lengths_[v] = length_of(token);
        context = most(context, lengths_[v]);
      }
    }
    context = same_in_wave(reduce_lanes(context, Max()));
  }

  FD_DEVICE int length_of(int token) const { return table_.length(a_.positions[token]); }

  // Each lane looks up one of the 32 keys from `begin` on.
  FD_DEVICE BlockTable::Slot find(int begin, int end) const {
    return table_.find(begin + lane_index() % kTileDepth, end);
  }

  FD_DEVICE uint32_t row_at(BlockTable::Slot slot) const {
    return key_row(a_.cache, table_.index(slot), kv_head_);
  }

  template <class Wide>
  FD_DEVICE Wide read(uint32_t row, int dim, int further) const {
    return *reinterpret_cast<const Wide*>(a_.cache.data + dim + uint64_t{row} * kDims + further);
  }

  FD_DEVICE Sums score(const Keys& keys) const {
    Sums sums{};
    FD_UNROLL
    for (int t = 0; t < kDims / kTileDepth; ++t) multiply(sums, queries_[t], keys.at[t]);
    return sums;
  }

  // The weights of the 32 keys from `begin` on. It brings `state` to their maximum.
  FD_DEVICE Fragment weigh(const Sums (&scores)[2], int begin, Attended<kPieces>& state) const {
    return soften(scores, begin, lengths_, a_.scale, state.top, state.total,
                  [&](int i, float factor) { state.rescale(i, factor); });
  }

  FD_DEVICE Attended<kPieces> attend(int partition, int first_dim) const {
    auto state = Attended<kPieces>::nothing();
    const int end = least(context, (partition + 1) * kPartition);
    // The table is read ahead of the keys, so that nothing waits for it.
    int begin = partition * kPartition;
    const BlockTable::Slot first = find(begin, end);
    BlockTable::Slot next = find(begin + kTileDepth, end);
    uint32_t rows = row_at(first);
    Keys keys[2];
    const auto start_keys = [&](uint32_t from) {
      keys[0] = load_keys(from, 0);
      if (kHoldsKeys) keys[1] = load_keys(from, 1);
      keep_order();
    };
    Values values[kPieces];
    const auto start_values = [&] {
      const ValueRows own = value_rows(rows);
      FD_UNROLL
      for (int p = 0; p < kPieces; ++p) values[p] = load_values(own, first_dim, p);
      keep_order();
    };
    if (kOverlaps) start_keys(rows);
    wait_for(next.block);  // or the compiler moves the table's loads to where they are used
    FD_ROLLED
    for (; begin < end; begin += kTileDepth) {
      const uint32_t next_rows = row_at(next);
      next = find(begin + 2 * kTileDepth, end);
      kOverlaps ? start_values() : start_keys(rows);
      const Sums scores[2] = {score(keys[0]), score(kHoldsKeys ? keys[1] : load_keys(rows, 1))};
      kOverlaps ? start_keys(next_rows) : start_values();
      const Fragment weights = weigh(scores, begin, state);
      FD_UNROLL
      for (int p = 0; p < kPieces; ++p) add_values(weights, values[p], state.values[p]);
      rows = next_rows;
    }
    FD_UNROLL
    for (float& total : state.total) total = reduce_lanes<kRowLanes>(total, Add());
    return state;
  }

 private:
  // Whether the registers hold all 32 keys, and whether they hold the values too. Then each is in
  // flight while the other is multiplied.
  static constexpr bool kHoldsKeys = kDims <= 4 * kWave, kOverlaps = kDims <= 128 && kWave == 64;

  // Those of the keys of each group that the lane holds.
  struct ValueRows {
    uint32_t at[kVectors / kLaneRows][kGroup];
  };

  struct Values {
    FourValues at[kVectors][kGroup];
  };

  FD_DEVICE Keys load_keys(uint32_t rows, int tile) const {
    Keys keys;
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Place place = right_place(lane_index(), v);
      const uint32_t row = shuffle(rows, score_key(tile, place.row));
      FD_UNROLL
      for (int t = 0; t < kDims / kTileDepth; ++t)
        keys.at[t].at[v] = read<Vector>(row, place.group * kGroup, t * kTileDepth);
    }
    return keys;
  }

  static FD_DEVICE ValueRows value_rows(uint32_t rows) {
    ValueRows own;
    FD_UNROLL
    for (int n = 0; n < kVectors / kLaneRows * kGroup; ++n)
      own.at[n / kGroup][n % kGroup] =
          shuffle(rows, right_place(lane_index(), n / kGroup).group * kGroup + n % kGroup);
    return own;
  }

  FD_DEVICE Values load_values(const ValueRows& rows, int first_dim, int piece) const {
    Values values;
    FD_UNROLL
    for (int n = 0; n < kVectors * kGroup; ++n) {
      const int v = n / kGroup, key = n % kGroup;
      values.at[v][key] = read<FourValues>(rows.at[v / kLaneRows][key],
                                           first_dim + 4 * right_place(lane_index(), v).row,
                                           kPanel * kDims + piece * kPiece);
    }
    return values;
  }

  static FD_DEVICE void add_values(const Fragment& weights, const Values& loaded,
                                   Sums (&values)[4]) {
    Fragment columns[4];
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v)
      transpose_values(v, columns, [&](int key) { return loaded.at[v][key]; });
    FD_UNROLL
    for (int e = 0; e < 4; ++e) multiply(values[e], weights, columns[e]);
  }

  const AttentionArgs& a_;
  BlockTable table_;
  int kv_head_, lengths_[kLaneRows];
  Fragment queries_[kDims / kTileDepth];
};

}  // namespace fd::gpu
