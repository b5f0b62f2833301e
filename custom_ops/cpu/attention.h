// Causal attention over the paged cache of keys and values, for prefill and decode alike.
#pragma once

#include "attention_units.h"
#include "kv_cache.h"

namespace fd::FD_ISA {

constexpr int kPartitionPages = kPartition / kPanel;
using HeadRows = UnitRows<kMaxHeadDim>;

// The pages of one partition, in place where the slots allow and gathered where they do not.
class PartitionPages {
 public:
  const Bf16* keys[kPartitionPages];
  const Bf16* values[kPartitionPages];
  // The same pages of the next partition, for fetching ahead. Without one they are these again.
  const Bf16* next_keys[kPartitionPages];

  PartitionPages(const AttentionArgs& a, const AttentionUnit& unit, int begin) {
    const int64_t size = page_size(a.cache);
    for (int page = 0; page < kPartitionPages && begin + page * kPanel < unit.context; ++page) {
      const int first = begin + page * kPanel, count = std::min(kPanel, unit.context - first);
      const int64_t slot = slot_of(a, unit, first);
      bool in_place = slot % kPanel == 0;
      for (int i = 1; in_place && a.block_size % kPanel != 0 && i < count; ++i)
        in_place = slot_of(a, unit, first + i) == slot + i;

      Bf16* own = gathered_ + page * 2 * size;
      keys[page] = in_place ? key_page(a.cache, slot, unit.kv_head) : own;
      values[page] = keys[page] + size;
      const int next = first + kPartition;
      next_keys[page] = next < unit.context
                            ? key_page(a.cache, slot_of(a, unit, next), unit.kv_head)
                            : keys[page];
      if (!in_place) {
        std::fill_n(own, 2 * size, 0);
        for (int i = 0; i < count; ++i)
          gather(a.cache, slot_of(a, unit, first + i), unit.kv_head, i, own);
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

// Attends `Rows` queries, of which query r sees the partition's first visible[r] keys.
//
// If kLeads, the tile waits for memory: its keys fetch their values, and those the next partition's
// keys. Otherwise it fetches the `share`-th eighth of the next partition.
template <int Rows, bool kLeads>
__attribute__((noinline)) void attend_tile(const AttentionArgs& a, const PartitionPages& pages,
                                           const Activation* const* queries, const int* visible,
                                           HeadRows::Part* out, int share) {
  constexpr int kPanels = tile_panels(Rows);
  const int count = *std::max_element(visible, visible + Rows), used = ceil_div(count, kPanel);
  const int64_t dim = a.cache.head_dim, dim_panels = ceil_div(dim, kPanel),
                size = page_size(a.cache);
  Tile<Rows, kPanels> tile;
  const Bf16* panels[kPanels];

  // A tile that reaches past the last page or panel repeats it, into columns that nobody reads.
  alignas(64) float scores[Rows][kPartition];
  for (int page = 0; page < used; page += kPanels) {
    FD_UNROLL
    for (int p = 0; p < kPanels; ++p) panels[p] = pages.keys[std::min(page + p, used - 1)];
    tile.clear();
    tile.multiply(queries, 0, panels, dim / 2, [&](int64_t pair) __attribute__((always_inline)) {
      FD_UNROLL
      for (int p = 0; p < kLeads * kPanels; ++p)
        __builtin_prefetch(panels[p] + size + pair * kLine);
    });
    tile.store_to(scores[0] + page * kPanel, kPartition);
  }

  alignas(64) Activation weights[Rows][kPartition];
  const Activation* rows[Rows];
  for (int r = 0; r < Rows; ++r) {
    weigh(scores[r], visible[r], count, a.scale, weights[r], out[r]);
    rows[r] = weights[r];
  }

  constexpr int kValues = kPanel * kPanel;  // of a panel in a page
  for (int64_t panel = 0; panel < dim_panels; panel += kPanels) {
    tile.clear();
    for (int page = 0; page < used; ++page) {
      FD_UNROLL
      for (int p = 0; p < kPanels; ++p)
        panels[p] = pages.values[page] + std::min(panel + p, dim_panels - 1) * kValues;
      const Bf16* ahead =
          pages.next_keys[page] + (kLeads ? panel * kValues : (share * size + panel * kValues) / 4);
      const int pairs = ceil_div(std::min(kPanel, count - page * kPanel), 2);
      tile.multiply(rows, page * kPanel, panels, pairs,
                    [&](int64_t pair) __attribute__((always_inline)) {
                      if (!kLeads)
                        return __builtin_prefetch(ahead + pair * kPanels * kLine / 4, 0, 2);
                      FD_UNROLL
                      for (int p = 0; p < kPanels; ++p)
                        __builtin_prefetch(ahead + p * kValues + pair * kLine);
                    });
    }
    tile.store_to(out->values + panel * kPanel, sizeof(*out) / sizeof(float));
  }
}

class HeadUnit : public HeadRows {
 public:
  using HeadRows::HeadRows;

  void attend(int partition, Part* out) const {
    const PartitionPages pages(a_, unit_, partition * kPartition);
    int seen[kUnitRows];
    for (int r = 0; r < unit_.rows; ++r) seen[r] = visible(r, partition);
    const RowTiles<> rows(unit_.rows);
    int index = 0;
    rows.each([&](int first, int height) {
      with_rows(height, [&](auto constant) {
        const bool leads = first == 0 && rows.tiles < kUnitTiles;
        (leads ? attend_tile<constant(), true>
               : attend_tile<constant(), false>)(a_, pages, queries_ + first, seen + first,
                                                 out + first, index++);
      });
    });
  }
};

inline void attention(const AttentionArgs& a) { attend_units<HeadUnit>(a); }

}  // namespace fd::FD_ISA
