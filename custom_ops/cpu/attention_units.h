// How either kind of attention is cut into tasks, and how their results are joined.
//
// The context is cut at multiples of kPartition. A partition's softmax uses its own maximum, and
// partitions merge in order, so a query's bits depend on neither its neighbours nor the block size
// nor the thread that took a partition.
#pragma once

#include <cmath>
#include <vector>

#include "gemm.h"

namespace fd::FD_ISA {

constexpr int kPartition = 256;
constexpr int kUnitTiles = 8, kUnitRows = kUnitTiles * kTileRows, kLeastRows = 8;

// Up to kUnitRows queries of one sequence that share a KV head. Rows count (token, query head).
struct AttentionUnit {
  int64_t sequence, kv_head, first_row;
  int rows, context;
};

FD_INLINE int64_t slot_of(const AttentionArgs& a, const AttentionUnit& unit, uint32_t position) {
  const uint32_t size = a.block_size;
  return int64_t{a.block_ids[a.table_starts[unit.sequence] + position / size]} * size +
         position % size;
}

// Also writes zeros up to the end of a vector.
inline void widen(const Bf16* values, int64_t count, Activation* out) {
  for_vectors(count, [&](int64_t i, int lanes) { store_exact(out + i, load(values + i, lanes)); });
}

// One query's attention over some keys, not yet normalised.
template <int kDims>
struct Partial {
  float top, total;
  alignas(64) float values[kDims];

  void merge(const Partial& later, int64_t dim) {
    const float new_top = std::max(top, later.top);
    const float lower = std::exp(-std::abs(top - later.top));
    const float own = top < later.top ? lower : 1, other = top < later.top ? 1 : lower;
    top = new_top;
    total = total * own + later.total * other;
    for (int64_t i = 0; i < dim; i += kLanes)
      store(values + i, load(values + i) * own + load(later.values + i) * other);
  }
};

// Turns the first `visible` scores into weights, and the rest up to `count` into zeros.
template <int kDims>
void weigh(float* scores, int visible, int count, float scale, Activation* weights,
           Partial<kDims>& partial) {
  const int end = round_up(count, kPanel);
  std::fill(scores + visible, scores + end, -kInfinity);
  Floats top = splat(-kInfinity), total{};
  for (int i = 0; i < end; i += kLanes) top = maximum(top, load(scores + i));
  const float best = visible ? max_lane(top) : 0;
  int done = 0;
  const auto weigh_runs = [&](auto vectors) __attribute__((always_inline)) {
    constexpr int kRun = decltype(vectors)::value;
    for (; done + kRun * kLanes <= end; done += kRun * kLanes) {
      Floats run[kRun];
      FD_UNROLL
      for (int v = 0; v < kRun; ++v) run[v] = (load(scores + done + v * kLanes) - best) * scale;
      exp(run);
      FD_UNROLL
      for (int v = 0; v < kRun; ++v) total += store_activation(weights + done + v * kLanes, run[v]);
    }
  };
  weigh_runs(std::integral_constant<int, kLanes == 16 ? 4 : 2>{});
  weigh_runs(std::integral_constant<int, 1>{});
  partial.top = best * scale;
  partial.total = sum_lanes(total);
}

// A unit's queries, and the steps that take them from partitions to the output. A subclass adds
// attend(partition, parts), and may lengthen the queries by kMore.
template <int kDims, int kMore = 0>
class UnitRows {
 public:
  using Part = Partial<kDims>;

  UnitRows(const AttentionArgs& args, const AttentionUnit& unit) : a_(args), unit_(unit) {
    const int64_t dim = a_.cache.head_dim, sharing = a_.heads / a_.cache.kv_heads;
    for (int r = 0; r < unit.rows; ++r) {
      const int64_t token = (unit.first_row + r) / sharing;
      offsets_[r] =
          (token * a_.heads + unit.kv_head * sharing + (unit.first_row + r) % sharing) * dim;
      lengths_[r] = a_.positions[token] + 1;
      queries_[r] = storage_ + r * (round_up(dim, kPanel) + kMore);
      widen(a_.queries + offsets_[r], dim, queries_[r]);
    }
  }

  void merge(int partition, const Part* partials, Part* merged) const {
    for (int r = 0; r < unit_.rows; ++r) {
      if (lengths_[r] > partition * kPartition) merged[r].merge(partials[r], a_.cache.head_dim);
    }
  }

  void write(const Part* merged) const {
    for (int r = 0; r < unit_.rows; ++r) {
      const float scale = 1 / merged[r].total;
      for_vectors(a_.cache.head_dim, [&](int64_t i, int lanes) {
        store(a_.out + offsets_[r] + i, load(merged[r].values + i) * scale, lanes);
      });
    }
  }

 protected:
  // How many of a partition's keys a query sees.
  int visible(int row, int partition) const {
    return std::clamp(lengths_[row] - partition * kPartition, 0, kPartition);
  }

  const AttentionArgs& a_;
  const AttentionUnit& unit_;
  Activation* queries_[kUnitRows];

 private:
  int64_t offsets_[kUnitRows];
  int lengths_[kUnitRows];
  alignas(64) Activation storage_[kUnitRows * (kDims + kMore)];
};

// Checks the batch's indices and lists its units, head by head so that threads get equal work.
inline std::vector<AttentionUnit> attention_units(const AttentionArgs& a, int height) {
  const int64_t sharing = a.heads / a.cache.kv_heads,
                blocks = a.cache.groups * kPanel / a.block_size;
  require(a.query_starts[0] == 0 && a.query_starts[a.sequences] == a.tokens &&
              a.table_starts[0] >= 0 &&
              std::is_sorted(a.query_starts, a.query_starts + a.sequences + 1) &&
              std::is_sorted(a.table_starts, a.table_starts + a.sequences + 1) &&
              a.table_starts[a.sequences] <= a.table_size,
          "attention: the sequences' starts do not fit the tokens and block ids");
  for (int64_t i = 0; i < a.table_starts[a.sequences]; ++i) {
    require(a.block_ids[i] >= 0 && a.block_ids[i] < blocks,
            "attention: a block id is outside the cache");
  }
  std::vector<AttentionUnit> units;
  for (int64_t s = 0; s < a.sequences; ++s) {
    const int64_t capacity = (a.table_starts[s + 1] - a.table_starts[s]) * a.block_size;
    const int64_t end = a.query_starts[s + 1] * sharing;
    for (int64_t row = a.query_starts[s] * sharing; row < end; row += height) {
      AttentionUnit unit{s, 0, row, static_cast<int>(std::min<int64_t>(height, end - row)), 0};
      for (int64_t token = row / sharing; token <= (row + unit.rows - 1) / sharing; ++token) {
        require(a.positions[token] >= 0 && a.positions[token] < capacity,
                "attention: a position has no block");
        unit.context = std::max(unit.context, a.positions[token] + 1);
      }
      units.push_back(unit);
    }
  }
  const size_t per_head = units.size();
  units.resize(per_head * a.cache.kv_heads);
  for (size_t i = per_head; i < units.size(); ++i) {
    units[i] = units[i - per_head];
    ++units[i].kv_head;
  }
  return units;
}

// For too few units to occupy the threads: each partition is a task, and merging is a second pass.
template <class Unit, class Args>
void attend_by_partition(const Args& a, const std::vector<AttentionUnit>& units, int partitions,
                         int rows) {
  const Scratch<typename Unit::Part> partials(units.size() * partitions * rows);
  parallel_for(units.size() * partitions, [&](int64_t task) {
    const AttentionUnit& unit = units[task / partitions];
    const int partition = task % partitions;
    if (partition * kPartition < unit.context)
      Unit(a, unit).attend(partition, &partials[task * rows]);
  });
  parallel_for(units.size(), [&](int64_t i) {
    const Unit unit(a, units[i]);
    auto* merged = &partials[i * partitions * rows];
    for (int partition = 1; partition < partitions; ++partition)
      unit.merge(partition, merged + partition * rows, merged);
    unit.write(merged);
  });
}

template <class Unit, class Args>
void attend_units(const Args& a) {
  std::vector<AttentionUnit> units = attention_units(a, kUnitRows);
  int context = 0, rows = 0;
  for (const AttentionUnit& unit : units) {
    context = std::max(context, unit.context);
    rows = std::max(rows, unit.rows);
  }
  // Threads that no partition would reach take a share of the rows, although each reads all keys.
  const int64_t tasks = units.size() * ceil_div(context, kPartition);
  if (rows >= 2 * kLeastRows && 2 * tasks <= num_threads()) {
    rows = ceil_div(rows, std::min<int64_t>(rows / kLeastRows, num_threads() / tasks));
    units = attention_units(a, rows);
  }
  if (context > kPartition && static_cast<int64_t>(units.size()) < 4 * (num_threads() - 1)) {
    return attend_by_partition<Unit>(a, units, ceil_div(context, kPartition), rows);
  }
  parallel_for(units.size(), [&](int64_t i) {
    const Unit unit(a, units[i]);
    typename Unit::Part merged[kUnitRows], partials[kUnitRows];
    unit.attend(0, merged);
    for (int partition = 1; partition * kPartition < units[i].context; ++partition) {
      unit.attend(partition, partials);
      unit.merge(partition, partials, merged);
    }
    unit.write(merged);
  });
}

}  // namespace fd::FD_ISA
