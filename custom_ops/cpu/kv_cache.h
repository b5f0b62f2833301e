// The KV cache's layout, and the rotary embedding that writes to it.
#pragma once

#include <cmath>

#include "norm.h"
#include "thread_pool.h"

namespace fd::FD_ISA {

// A page is one head's keys, or values, for one group of 16 slots.
FD_INLINE int64_t page_size(const KvCache& cache) {
  return kPanel * cached_head_size(cache.head_dim, false);
}

// The page of values follows the page of keys.
FD_INLINE Bf16* key_page(const KvCache& cache, int64_t slot, int64_t head) {
  return cache.data + (slot / kPanel * cache.kv_heads + head) * 2 * page_size(cache);
}

// As the tile routine reads them: keys as [dim / 2][slot][2], values as
// [dim / 16][slot / 2][16][2].
FD_INLINE size_t key_offset(size_t slot, size_t dim) {
  return dim / 2 * kLine + slot % kPanel * 2 + dim % 2;
}

FD_INLINE size_t value_offset(size_t slot, size_t dim) {
  return dim / kPanel * kPanel * kPanel + slot % kPanel / 2 * kLine + dim % kPanel * 2 + slot % 2;
}

inline void rotary_table(const RotaryTableArgs& a) {
  parallel_for(a.tokens, 8, [&](int64_t token) {
    float* row = a.table + token * 2 * a.half;
    for (int64_t i = 0; i < a.half; ++i) {
      // Rounded to fp32, as the angle was in training.
      const float angle = static_cast<float>(a.positions[token]) * a.frequencies[i];
      const float scale = a.frequencies[i] == 0 ? 1 : a.scale;
      row[i] = std::cos(angle) * scale;
      row[a.half + i] = std::sin(angle) * scale;
    }
  });
}

// The head itself, or in `normed` its RMS norm with the weights of queries or keys.
inline const float* norm_head(const RotaryCacheArgs& a, const float* head, bool is_key,
                              float* normed) {
  if (!a.norms) return head;
  const int64_t dim = a.cache.head_dim;
  rms_norm(head, a.norms + is_key * dim, dim, a.epsilon, nullptr, normed);
  return normed;
}

// Rotates element i of a head with element i + half.
inline void rotate(const float* head, const float* table, int64_t half, Bf16* out) {
  for_vectors(half, [&](int64_t i, int lanes) {
    const Floats x = load(head + i, lanes), y = load(head + half + i, lanes);
    const Floats cos = load(table + i, lanes), sin = load(table + half + i, lanes);
    store(out + i, x * cos - y * sin, lanes);
    store(out + half + i, y * cos + x * sin, lanes);
  });
}

inline void rotary_cache(const RotaryCacheArgs& a) {
  const int64_t dim = a.cache.head_dim, kv_heads = a.cache.kv_heads, sharing = a.heads / kv_heads;
  // Tasks go by head first, which hands a thread the heads that it reads next, in attention.
  const int64_t runs = ceil_div(a.tokens, kPanel);
  parallel_for(kv_heads * runs, [&](int64_t task) {
    const int64_t head = task / runs, first = task % runs * kPanel;
    for (int64_t token = first; token < std::min(a.tokens, first + kPanel); ++token) {
      const int64_t slot = a.slots[token];
      require(slot >= 0 && slot < a.cache.groups * kPanel,
              "rotary_cache: a slot is outside the cache");
      const float* qkv = a.qkv + token * (a.heads + 2 * kv_heads) * dim;
      const float* table = a.table + token * dim;
      // No hardware prefetcher follows a stride of whole tokens.
      const float* later = qkv + 2 * (a.heads + 2 * kv_heads) * dim;
      for (int64_t i = 0; i < dim; i += kPanel) {
        for (int64_t q = head * sharing; q < (head + 1) * sharing; ++q)
          __builtin_prefetch(later + q * dim + i);
        __builtin_prefetch(later + (a.heads + head) * dim + i);
        __builtin_prefetch(later + (a.heads + kv_heads + head) * dim + i);
      }
      float normed[kMaxHeadDim];
      for (int64_t q = head * sharing; q < (head + 1) * sharing; ++q) {
        rotate(norm_head(a, qkv + q * dim, false, normed), table, dim / 2,
               a.queries + (token * a.heads + q) * dim);
      }

      Bf16 key[kMaxHeadDim], value[kMaxHeadDim];
      rotate(norm_head(a, qkv + (a.heads + head) * dim, true, normed), table, dim / 2, key);
      const float* source = qkv + (a.heads + kv_heads + head) * dim;
      for_vectors(dim,
                  [&](int64_t i, int lanes) { store(value + i, load(source + i, lanes), lanes); });
      Bf16* keys = key_page(a.cache, slot, head);
      Bf16* values = keys + page_size(a.cache);
      for (int64_t i = 0; i < dim; i += 2)
        std::memcpy(keys + key_offset(slot, i), key + i, 2 * sizeof(Bf16));
      for (int64_t i = 0; i < dim; ++i) values[value_offset(slot, i)] = value[i];
    }
  });
}

}  // namespace fd::FD_ISA
