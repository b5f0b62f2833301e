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
        lengths_[v] = table_.length(a_.positions[token]);
        context = most(context, lengths_[v]);
      }
    }
    context = same_in_wave(reduce_lanes(context, Max()));
  }

  FD_DEVICE Attended<kPieces> attend(int partition, int first_dim) const {
    auto state = Attended<kPieces>::nothing();
    const int end = least(context, (partition + 1) * kPartition);
    BlockTable::Slot next = find_slot(partition * kPartition);
    FD_ROLLED
    for (int begin = partition * kPartition; begin < end; begin += kTileDepth) {
      const uint32_t rows = key_row(a_.cache, table_.index(next), kv_head_);
      next = find_slot(begin + kTileDepth);  // a step ahead, so that nothing waits for the table
      Sums scores[2] = {score(rows, 0), score(rows, 1)};
      const Fragment weights = soften(scores, begin, lengths_, a_.scale, state.top, state.total,
                                      [&](int i, float factor) { state.rescale(i, factor); });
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
  // That of key begin + lane.
  FD_DEVICE BlockTable::Slot find_slot(int begin) const {
    return table_.find(begin + lane_index() % kTileDepth, context);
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
      const uint32_t row = shuffle(rows, score_key(tile, place.row));
      FD_UNROLL
      for (int t = 0; t < kDims / kTileDepth; ++t)
        keys[t].at[v] = read<Vector>(row, place.group * kGroup, t * kTileDepth);
    }
    Sums sums{};
    FD_UNROLL
    for (int t = 0; t < kDims / kTileDepth; ++t) multiply(sums, queries_[t], keys[t]);
    return sums;
  }

  FD_DEVICE void add_values(const Fragment& weights, const uint32_t (*rows)[kGroup], int first_dim,
                            int piece, Sums (&values)[4]) const {
    Fragment columns[4];
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Place place = right_place(lane_index(), v);
      transpose_values(v, columns, [&](int key) {
        return read<FourValues>(rows[v / kLaneRows][key], first_dim + 4 * place.row,
                                kPanel * kDims + piece * kPiece);
      });
    }
    FD_UNROLL
    for (int e = 0; e < 4; ++e) multiply(values[e], weights, columns[e]);
  }

  const AttentionArgs& a_;
  BlockTable table_;
  int kv_head_, lengths_[kLaneRows];
  Fragment queries_[kDims / kTileDepth];
};

}  // namespace fd::gpu
