// Multi-head latent attention in its absorbed form, on the partitions of attention.h.
//
// The cache holds plain rows, each both a key and a value. A unit packs them on their way to the
// tiles, once in either direction for all of its heads.
#pragma once

#include "attention.h"
#include "common/latent.h"

namespace fd::FD_ISA {

inline void latent_cache(const LatentCacheArgs& a) {
  parallel_for(a.tokens, 4, [&](int64_t token) {
    const int64_t slot = a.slots[token], row_size = a.latent_dim + a.rope_dim;
    require(slot >= 0 && slot < a.slot_count, "latent_cache: a slot is outside the cache");
    const float* table = a.table + token * a.rope_dim;
    for (int64_t row = token * a.heads; row < (token + 1) * a.heads; ++row) {
      const float* query = a.queries + row * (a.plain_dim + a.rope_dim);
      for_vectors(a.plain_dim, [&](int64_t i, int lanes) {
        store(a.plain + row * a.plain_dim + i, load(query + i, lanes), lanes);
      });
      rotate(query + a.plain_dim, table, a.rope_dim / 2, a.turned + row * a.rope_dim);
    }

    const float* latent = a.compressed + token * row_size;
    Bf16* stored = a.cache + slot * row_size;
    rms_norm(latent, a.weight, a.latent_dim, a.epsilon, stored, nullptr);
    rotate(latent + a.latent_dim, table, a.rope_dim / 2, stored + a.latent_dim);
  });
}

class LatentUnit : public UnitRows<kMaxLatent, kMaxRope> {
 public:
  LatentUnit(const LatentAttentionArgs& args, const AttentionUnit& unit)
      : UnitRows(args, unit), row_size_(args.row_size()) {
    for (int r = 0; r < unit.rows; ++r) {
      widen(args.turned + (unit.first_row + r) * args.rope_dim, args.rope_dim,
            queries_[r] + args.cache.head_dim);
    }
  }

  void attend(int partition, Part* out) const {
    const int begin = partition * kPartition, count = std::min(kPartition, unit_.context - begin);
    const Bf16* keys[kPartition + 1];
    for (int i = 0; i < count; ++i) keys[i] = row_at(begin + i);
    alignas(64) static constexpr Bf16 kNothing[kMaxLatent] = {};
    keys[count] = kNothing;  // the partner of an odd last value

    alignas(64) float scores[kUnitRows][kPartition], sums[kUnitRows][kBlock];
    alignas(64) Bf16 lines[kStreams * panel_size(kMaxLatent + kMaxRope)];
    for (int first = 0; first < count; first += kBlock) {
      pack_keys(keys + first, count - first, lines);
      const int next = begin + first + kBlock;
      multiply_chunk(queries_, unit_.rows, {lines, panel_size(row_size_), 0, row_size_ / 2},
                     sums[0], next < unit_.context ? row_at(next) : lines);
      for (int r = 0; r < unit_.rows; ++r) std::copy_n(sums[r], kBlock, scores[r] + first);
    }

    alignas(64) Activation weights[kUnitRows][kPartition + kPanel];
    const Activation* rows[kUnitRows];
    for (int r = 0; r < unit_.rows; ++r) {
      weigh(scores[r], visible(r, partition), count, a_.scale, weights[r], out[r]);
      rows[r] = weights[r];
    }

    for (int64_t dim = 0; dim < a_.cache.head_dim; dim += kBlock) {
      pack_values(keys, count, dim, lines);
      multiply_chunk(rows, unit_.rows, {lines, kValuePanel, 0, ceil_div(count, 2)}, sums[0], lines);
      for (int r = 0; r < unit_.rows; ++r) std::copy_n(sums[r], kBlock, out[r].values + dim);
    }
  }

 private:
  // One line more than needed keeps the panels out of each other's cache sets.
  static constexpr int kValuePanel = panel_size(kPartition) + kLine;

  const Bf16* row_at(int position) const {
    return a_.cache.data + slot_of(a_, unit_, position) * row_size_;
  }

  // A block of keys as panels, with zeros for those past `count`.
  void pack_keys(const Bf16* const* keys, int count, Bf16* lines) const {
    for (int first = 0; first < kBlock; first += kPanel, lines += panel_size(row_size_)) {
      const int rows = std::min(kPanel, count - first);
      if (rows <= 0) {
        std::fill_n(lines, panel_size(row_size_), 0);
        continue;
      }
      bool in_place = rows == kPanel;
      for (int i = 1; in_place && i < rows; ++i)
        in_place = keys[first + i] == keys[first] + i * row_size_;
      alignas(64) Bf16 gathered[kPanel * (kMaxLatent + kMaxRope)];
      for (int i = 0; !in_place && i < kPanel; ++i)
        std::copy_n(keys[first + std::min(i, rows - 1)], row_size_, gathered + i * row_size_);
      pack_panel(in_place ? keys[first] : gathered, row_size_, kPanel, row_size_, lines);
    }
  }

  // A block of the values' dimensions as panels. Past the last it repeats some, for nobody.
  void pack_values(const Bf16* const* keys, int count, int64_t dim, Bf16* lines) const {
    const auto pack_up_to = [&](int last) __attribute__((always_inline)) {
      for (int key = 0; key < count; key += 2) {
        const Bf16 *even = keys[key] + dim, *odd = keys[key + 1] + dim;
        FD_UNROLL
        for (int i = 0; i < kBlock; i += kLatentStep) {
          interleave(even + std::min(i, last), odd + std::min(i, last),
                     lines + i / kPanel * kValuePanel + key * kPanel + i % kPanel * 2);
        }
      }
    };
    const int left = a_.cache.head_dim - dim;
    left >= kBlock ? pack_up_to(kBlock) : pack_up_to(left - kLatentStep);
  }

  int64_t row_size_;
};

inline void latent_attention(const LatentAttentionArgs& a) { attend_units<LatentUnit>(a); }

inline void head_linear(const HeadLinearArgs& a) {
  const PackedLayout layout(a.n, a.k);
  const int64_t bands = ceil_div(a.tokens, kUnitRows);
  parallel_for(a.heads * bands, [&](int64_t task) {
    const int64_t head = task / bands, first = task % bands * kUnitRows;
    const int count = std::min<int64_t>(kUnitRows, a.tokens - first);
    alignas(64) Activation x[kUnitRows][kMaxLatent + kLine];
    const Activation* rows[kUnitRows];
    for (int r = 0; r < count; ++r) {
      widen(a.x + ((first + r) * a.heads + head) * a.k, a.k, x[r]);
      rows[r] = x[r];
    }
    for (int64_t column = 0; column < a.n; column += kBlock) {
      alignas(64) float sums[kUnitRows][kBlock];
      const Bf16* matrix = a.weight + head * layout.matrix;
      const Bf16* block = matrix + column / kBlock * layout.panel;
      multiply_block(rows, count, layout, matrix, column / kBlock, sums[0],
                     column + kBlock < a.n ? block + layout.panel : matrix + layout.matrix);
      for (int r = 0; r < count; ++r) {
        Bf16* out = a.out + ((first + r) * a.heads + head) * a.n + column;
        for_vectors(std::min<int64_t>(kBlock, a.n - column),
                    [&](int64_t i, int lanes) { store(out + i, load(sums[r] + i), lanes); });
      }
    }
  });
}

}  // namespace fd::FD_ISA
