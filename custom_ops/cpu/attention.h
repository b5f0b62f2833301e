// Causal attention over the paged cache, for prefill and decode alike.
//
// The context is cut at multiples of kPartition. A partition's softmax uses its own maximum, and
// partitions merge in order, so a query's bits depend on neither its neighbours nor the block size
// nor the thread that took a partition.
#pragma once

#include <vector>

#include "gemm.h"
#include "kv_cache.h"

namespace fd::FD_ISA {

constexpr int kPartition = 256, kPartitionPages = kPartition / kPanel;
constexpr int kUnitRows = 8 * kTileRows;

// Up to kUnitRows queries of one sequence that share a KV head. Rows count (token, query head).
struct AttentionUnit {
  int64_t sequence, kv_head, first_row;
  int rows, context;
};

// One query's attention over some keys, not yet normalised.
struct Partial {
  float top, total;
  alignas(64) float values[kMaxHeadDim];

  void merge(const Partial& later, int64_t dim) {
    const float new_top = std::max(top, later.top);
    const float own = std::exp(top - new_top), other = std::exp(later.top - new_top);
    top = new_top;
    total = total * own + later.total * other;
    for (int64_t i = 0; i < dim; i += kLanes)
      store(values + i, load(values + i) * own + load(later.values + i) * other);
  }
};

// The pages of one partition, in place where the slots allow and gathered where they do not.
class PartitionPages {
 public:
  const Bf16* keys[kPartitionPages];
  const Bf16* values[kPartitionPages];

  PartitionPages(const AttentionArgs& a, const AttentionUnit& unit, int begin) {
    const int32_t* table = a.block_ids + a.table_starts[unit.sequence];
    const uint32_t block_size = a.block_size;
    const auto slot_of = [&](uint32_t position) {
      return int64_t{table[position / block_size]} * block_size + position % block_size;
    };
    const int64_t size = page_size(a.cache);
    for (int page = 0; page < kPartitionPages && begin + page * kPanel < unit.context; ++page) {
      const int first = begin + page * kPanel, count = std::min(kPanel, unit.context - first);
      const int64_t slot = slot_of(first);
      bool in_place = slot % kPanel == 0;
      for (int i = 1; in_place && block_size % kPanel != 0 && i < count; ++i)
        in_place = slot_of(first + i) == slot + i;

      Bf16* own = gathered_ + page * 2 * size;
      keys[page] = in_place ? key_page(a.cache, slot, unit.kv_head) : own;
      values[page] = keys[page] + size;
      if (!in_place) {
        std::fill_n(own, 2 * size, 0);
        for (int i = 0; i < count; ++i) gather(a.cache, slot_of(first + i), unit.kv_head, i, own);
      } else if (count % 2) {
        // The last value's partner is stale, and a weight of zero would not cancel a NaN there.
        std::copy_n(values[page], size, own);
        for (int64_t dim = 0; dim < size / kPanel; ++dim) own[value_offset(count, dim)] = 0;
        values[page] = own;
      }
    }
  }

 private:
  static void gather(const KvCache& cache, int64_t slot, int64_t head, int target, Bf16* pages) {
    const Bf16* source = key_page(cache, slot, head);
    const int64_t size = page_size(cache);
    for (int64_t dim = 0; dim < cache.head_dim; dim += 2) {
      std::memcpy(pages + key_offset(target, dim), source + key_offset(slot, dim),
                  2 * sizeof(Bf16));
    }
    for (int64_t dim = 0; dim < cache.head_dim; ++dim) {
      pages[size + value_offset(target, dim)] = source[size + value_offset(slot, dim)];
    }
  }

  alignas(64) Bf16 gathered_[2 * kPartition * kMaxHeadDim];
};

// Turns the first `visible` scores into weights, and the rest up to `count` into zeros.
inline void weigh(float* scores, int visible, int count, float scale, Activation* weights,
                  Partial& partial) {
  const int end = round_up(count, kPanel);
  std::fill(scores + visible, scores + end, -kInfinity);
  Floats top = splat(-kInfinity), total{};
  for (int i = 0; i < end; i += kLanes) top = maximum(top, load(scores + i));
  const float best = visible ? max_lane(top) : 0;
  for (int i = 0; i < end; i += kLanes) {
    const Floats weight = round_to_bf16(exp((load(scores + i) - best) * scale));
    store_exact(weights + i, weight);
    total += weight;
  }
  partial.top = best * scale;
  partial.total = sum_lanes(total);
}

// Attends `Rows` queries, of which query r sees the partition's first visible[r] keys.
template <int Rows>
__attribute__((noinline)) void attend_tile(const AttentionArgs& a, const PartitionPages& pages,
                                           const Activation* const* queries, const int* visible,
                                           Partial* out) {
  constexpr int kPanels = tile_panels(Rows);
  const int count = *std::max_element(visible, visible + Rows), used = ceil_div(count, kPanel);
  const int64_t dim = a.cache.head_dim, dim_panels = ceil_div(dim, kPanel);
  // Keys fetch their page's values, which follow them.
  const Prefetch values_ahead{page_size(a.cache) * int64_t{sizeof(Bf16)}, 0};
  Tile<Rows, kPanels> tile;
  const Bf16* panels[kPanels];

  // A tile that reaches past the last page or panel repeats it, into columns that nobody reads.
  alignas(64) float scores[Rows][kPartition];
  for (int page = 0; page < used; page += kPanels) {
    FD_UNROLL
    for (int p = 0; p < kPanels; ++p) panels[p] = pages.keys[std::min(page + p, used - 1)];
    tile.clear();
    tile.multiply(queries, 0, panels, dim / 2, values_ahead);
    tile.store_to(scores[0] + page * kPanel, kPartition);
  }

  alignas(64) Activation weights[Rows][kPartition];
  const Activation* rows[Rows];
  for (int r = 0; r < Rows; ++r) {
    weigh(scores[r], visible[r], count, a.scale, weights[r], out[r]);
    rows[r] = weights[r];
  }

  for (int64_t panel = 0; panel < dim_panels; panel += kPanels) {
    tile.clear();
    for (int page = 0; page < used; ++page) {
      FD_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        panels[p] = pages.values[page] + std::min(panel + p, dim_panels - 1) * kPanel * kPanel;
      }
      const int pairs = ceil_div(std::min(kPanel, count - page * kPanel), 2);
      tile.multiply(rows, page * kPanel, panels, pairs, {});
    }
    tile.store_to(out->values + panel * kPanel, sizeof(Partial) / sizeof(float));
  }
}

// A unit's queries, and the steps that take them from partitions to the output.
class UnitAttention {
 public:
  UnitAttention(const AttentionArgs& args, const AttentionUnit& unit) : a_(args), unit_(unit) {
    const int64_t dim = a_.cache.head_dim, sharing = a_.heads / a_.cache.kv_heads;
    for (int r = 0; r < unit.rows; ++r) {
      const int64_t token = (unit.first_row + r) / sharing;
      offsets_[r] =
          (token * a_.heads + unit.kv_head * sharing + (unit.first_row + r) % sharing) * dim;
      lengths_[r] = a_.positions[token] + 1;
      Activation* query = storage_ + r * round_up(dim, kPanel);
      for_vectors(dim, [&](int64_t i, int lanes) {
        store_exact(query + i, load(a_.queries + offsets_[r] + i, lanes));
      });
      queries_[r] = query;
    }
  }

  void attend(int partition, Partial* out) const {
    const PartitionPages pages(a_, unit_, partition * kPartition);
    int visible[kUnitRows];
    for (int r = 0; r < unit_.rows; ++r)
      visible[r] = std::clamp(lengths_[r] - partition * kPartition, 0, kPartition);
    for_row_tiles(unit_.rows, [&](int first, int height) {
      with_rows(height, [&](auto constant) {
        attend_tile<constant()>(a_, pages, queries_ + first, visible + first, out + first);
      });
    });
  }

  void merge(int partition, const Partial* partials, Partial* merged) const {
    for (int r = 0; r < unit_.rows; ++r) {
      if (lengths_[r] > partition * kPartition) merged[r].merge(partials[r], a_.cache.head_dim);
    }
  }

  void write(const Partial* merged) const {
    for (int r = 0; r < unit_.rows; ++r) {
      const float scale = 1 / merged[r].total;
      for_vectors(a_.cache.head_dim, [&](int64_t i, int lanes) {
        store(a_.out + offsets_[r] + i, load(merged[r].values + i) * scale, lanes);
      });
    }
  }

 private:
  const AttentionArgs& a_;
  const AttentionUnit& unit_;
  int64_t offsets_[kUnitRows];
  int lengths_[kUnitRows];
  const Activation* queries_[kUnitRows];
  alignas(64) Activation storage_[kUnitRows * kMaxHeadDim];
};

// Checks the batch's indices and lists its units, head by head so that threads get equal work.
inline std::vector<AttentionUnit> attention_units(const AttentionArgs& a) {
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
    for (int64_t row = a.query_starts[s] * sharing; row < end; row += kUnitRows) {
      AttentionUnit unit{s, 0, row, static_cast<int>(std::min<int64_t>(kUnitRows, end - row)), 0};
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
inline void attend_by_partition(const AttentionArgs& a, const std::vector<AttentionUnit>& units,
                                int partitions, int rows) {
  const Scratch<Partial> partials(units.size() * partitions * rows);
  parallel_for(units.size() * partitions, [&](int64_t task) {
    const AttentionUnit& unit = units[task / partitions];
    const int partition = task % partitions;
    if (partition * kPartition < unit.context)
      UnitAttention(a, unit).attend(partition, &partials[task * rows]);
  });
  parallel_for(units.size(), [&](int64_t i) {
    const UnitAttention unit(a, units[i]);
    Partial* merged = &partials[i * partitions * rows];
    for (int partition = 1; partition < partitions; ++partition)
      unit.merge(partition, merged + partition * rows, merged);
    unit.write(merged);
  });
}

inline void attention(const AttentionArgs& a) {
  const std::vector<AttentionUnit> units = attention_units(a);
  int context = 0, rows = 0;
  for (const AttentionUnit& unit : units) {
    context = std::max(context, unit.context);
    rows = std::max(rows, unit.rows);
  }
  if (context > kPartition && static_cast<int64_t>(units.size()) < 4 * (num_threads() - 1)) {
    return attend_by_partition(a, units, ceil_div(context, kPartition), rows);
  }
  parallel_for(units.size(), [&](int64_t i) {
    const UnitAttention unit(a, units[i]);
    Partial merged[kUnitRows], partials[kUnitRows];
    unit.attend(0, merged);
    for (int partition = 1; partition * kPartition < units[i].context; ++partition) {
      unit.attend(partition, partials);
      unit.merge(partition, partials, merged);
    }
    unit.write(merged);
  });
}

}  // namespace fd::FD_ISA
