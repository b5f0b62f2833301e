// How every attention kernel shares out queries and keys, and joins its results.
//
// The context is cut at multiples of kPartition, and partitions merge in order. When there are too
// few queries to fill the GPU, waves take a partition each and a second kernel merges them. The
// host does not know the contexts' lengths, so it provides a number of parts: should a context
// have more partitions than that, its first part is the merge of the earliest ones. Every way
// gives the same bits.
#pragma once

#include "attention_steps.h"
#include "kv_cache.h"

namespace fd::gpu {

constexpr int64_t kPartialBytes = 512 << 10;  // for each compute unit

struct AttentionPlan : AttentionArgs {
  int width;                  // of a row's values, in whole pieces
  int parts = 1, spread = 1;  // the second is the number of waves that share a unit's parts
  // If parts > 1: [rows][parts][part_size()], and the number that each row uses.
  float* partials = nullptr;
  int* used = nullptr;

  // The values, then the maximum and the total.
  constexpr int part_size() const { return width + 4; }
  constexpr int sharing() const {
    return static_cast<int>(heads) / static_cast<int>(cache.kv_heads);
  }

  // A sequence's first unit of `height` rows. This leaves gaps, and needs no pass over the
  // sequences.
  constexpr int first_unit(int sequence, int first_token, int height) const {
    return first_token * sharing() / height + sequence;
  }

  constexpr int units(int height = kTileRows) const {
    return first_unit(sequences, tokens, height);
  }

  // Shares a unit's parts among up to `most_spread` workers, if the memory for them allows.
  void split(int64_t most_spread, const Queue& queue) {
    const int64_t rows = tokens * heads, part_bytes = rows * part_size() * sizeof(float);
    const int64_t most_parts = least(ceil_div(table_size * block_size, kPartition),
                                     kPartialBytes * queue.compute_units / part_bytes);
    if (least(most_parts, most_spread) <= 1) return;
    parts = most_parts, spread = least(most_parts, most_spread);
    partials = scratch<float>(parts * rows * part_size(), queue);
    used = scratch<int>(rows, queue);
  }

  // A unit's first row, and the end of its sequence's.
  struct UnitRows {
    int sequence, first, end;
  };

  FD_DEVICE UnitRows rows_of(int unit, int height) const {
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_unit(middle, query_starts[middle], height) <= unit ? low : high) = middle;
    }
    const int begin = query_starts[low];
    return {low, begin * sharing() + (unit - first_unit(low, begin, height)) * height,
            least<int>(query_starts[low + 1], tokens) * sharing()};
  }

  FD_DEVICE float* partial(int64_t row, int part) const {
    return partials + (row * parts + part) * part_size();
  }

  FD_DEVICE void write(int64_t row, int dim, Floats<4> values, float total) const {
    const float scale = total == 0 ? 0 : 1 / total;  // a sequence without blocks gives zeros
    FD_UNROLL
    for (float& value : values.at) value *= scale;
    store(out + row * cache.head_dim + dim, values, cache.head_dim - dim);
  }

  template <int kPieces>
  FD_DEVICE void finish(const Attended<kPieces>& merged, int i, int row, int first_dim, int part,
                        int count) const {
    const int column = first_column(lane_index());
    FD_UNROLL
    for (int n = 0; n < kPieces * kLaneColumns; ++n) {
      const int p = n / kLaneColumns, c = n % kLaneColumns,
                dim = first_dim + p * kPiece + 4 * (column + c);
      Floats<4> values;
      FD_UNROLL
      for (int e = 0; e < 4; ++e) values.at[e] = merged.values[p][e].at[i][c];
      if (partials) {
        *reinterpret_cast<Floats<4>*>(partial(row, part) + dim) = values;
      } else {
        write(row, dim, values, merged.total[i]);
      }
    }
    if (!partials || first_dim + column > 0) return;
    *reinterpret_cast<Floats<2>*>(partial(row, part) + width) = {merged.top[i], merged.total[i]};
    if (part == 0) used[row] = count;
  }
};

// A thread takes four dimensions of a row.
struct MergeParts : AttentionPlan {
  static constexpr int kThreads = 64;
  using Shared = NoShared;

  constexpr int threads_per_row() const { return width / 4; }

  FD_DEVICE void operator()(Shared&) const {
    const int thread = grid_thread(), row = thread / threads_per_row(),
              dim = thread % threads_per_row() * 4;
    if (row >= tokens * heads) return;
    const int count = least(used[row], parts);
    float top = kNoScore, total = 0;
    Floats<4> values{};
    FD_UNROLL_BY(8)
    for (int part = 0; part < count; ++part) {
      const auto later = *reinterpret_cast<const Floats<4>*>(partial(row, part) + dim);
      const auto softmax = *reinterpret_cast<const Floats<2>*>(partial(row, part) + width);
      const Rescale rescale(top, softmax.at[0]);
      top = rescale.top;
      total = rescale(total, softmax.at[1]);
      FD_UNROLL
      for (int e = 0; e < 4; ++e) values.at[e] = rescale(values.at[e], later.at[e]);
    }
    write(row, dim, values, total);
  }
};

inline void merge_parts(const AttentionPlan& plan, const Queue& queue) {
  const MergeParts merge{plan};
  if (plan.partials) launch_each(merge, plan.tokens * plan.heads * merge.threads_per_row(), queue);
}

// Throws if there are queries that no kernel could serve.
inline bool has_queries(const AttentionArgs& a) {
  require_indexable(a.cache);
  const int64_t rows = a.tokens * a.heads;
  if (rows == 0) return false;
  if (rows > 1 << 30 || a.sequences == 0 || a.cache.groups == 0 || a.block_size > 1 << 30)
    throw std::invalid_argument("attention: the queries do not fit the sequences or the cache");
  return true;
}

}  // namespace fd::gpu
