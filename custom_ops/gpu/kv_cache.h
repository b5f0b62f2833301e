// The KV cache's layout, and the rotary embedding that writes to it.
//
// A page is 16 slots' rows. With values stored by row too, every block size is read at full width,
// and attention transposes them in registers.
#pragma once

#include "runs.h"

namespace fd::gpu {

constexpr int cache_row_size(const KvCache& cache) {
  return cached_head_size(cache.head_dim, true);
}

// The row of a slot's key. That of its value is kPanel further on.
constexpr uint32_t key_row(const KvCache& cache, uint32_t slot, int head) {
  return (slot / kPanel * static_cast<uint32_t>(cache.kv_heads) + head) * 2 * kPanel +
         slot % kPanel;
}

inline void require_indexable(const KvCache& cache) {
  if (cache.groups * cache.kv_heads * 2 * kPanel > UINT32_MAX)
    throw std::invalid_argument("a layer's KV cache has more than 2^32 rows");
}

struct RotaryTable : RotaryTableArgs {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int64_t token = grid_thread() / half, i = grid_thread() % half;
    if (token >= tokens) return;
    // Rounded to fp32, as the angle was in training.
    const float angle = static_cast<float>(positions[token]) * frequencies[i];
    const float length = frequencies[i] == 0 ? 1 : scale;
    table[token * 2 * half + i] = cosf(angle) * length;
    table[token * 2 * half + half + i] = sinf(angle) * length;
  }
};

inline void rotary_table(const RotaryTableArgs& a, const Queue& queue) {
  launch_each(RotaryTable{a}, a.tokens * a.half, queue);
}

template <int kRun>
FD_DEVICE void rotate(Floats<kRun>& x, Floats<kRun>& y, const Floats<kRun>& cos,
                      const Floats<kRun>& sin) {
  FD_UNROLL
  for (int j = 0; j < kRun; ++j) {
    const float turned = x.at[j] * cos.at[j] - y.at[j] * sin.at[j];
    y.at[j] = y.at[j] * cos.at[j] + x.at[j] * sin.at[j];
    x.at[j] = turned;
  }
}

// A thread takes a run from each half of a head. A token whose slot is -1 is not stored.
struct RotaryCache : RotaryCacheArgs {
  static constexpr int kThreads = 128, kRun = 4;
  using Shared = NoShared;

  constexpr int all_heads() const { return heads + 2 * cache.kv_heads; }

  // A power of two, so that a head lies within one wave.
  constexpr int threads_per_head() const {
    static_assert(kMaxHeadDim / 2 / kRun <= 32);
    int threads = 1;
    while (threads * kRun < cache.head_dim / 2) threads *= 2;
    return threads;
  }

  // The inverse RMS of a head. All lanes of the wave must call it together.
  FD_DEVICE float norm_scale(const Floats<kRun>& x, const Floats<kRun>& y) const {
    float squares = 0;
    FD_UNROLL
    for (int j = 0; j < kRun; ++j)
      squares = fmaf(x.at[j], x.at[j], fmaf(y.at[j], y.at[j], squares));
    for (int bit = 1; bit < threads_per_head(); bit *= 2)
      squares += shuffle(squares, lane_index() ^ bit);
    return 1 / sqrtf(squares / cache.head_dim + epsilon);
  }

  FD_DEVICE void operator()(Shared&) const {
    has_whole_runs(cache.head_dim, qkv, table, norms, queries, cache.data) ? compute<true>()
                                                                           : compute<false>();
  }

  template <bool kWhole>
  FD_DEVICE void compute() const {
    const int thread = grid_thread(), row = thread / threads_per_head();
    const int64_t token = row / all_heads(), dim = cache.head_dim, half = dim / 2;
    const int head = row % all_heads(), i = thread % threads_per_head() * kRun, count = half - i;
    const bool has_run = token < tokens && count > 0;
    Floats<kRun> x{}, y{};
    if (has_run) {
      x = load<kRun, kWhole>(qkv + row * dim + i, count);
      y = load<kRun, kWhole>(qkv + row * dim + half + i, count);
    }
    const float scale = norms ? norm_scale(x, y) : 1;
    if (!has_run) return;
    const bool is_value = head >= heads + cache.kv_heads;
    if (!is_value) {
      const auto cos = load<kRun, kWhole>(table + token * dim + i, count);
      const auto sin = load<kRun, kWhole>(table + token * dim + half + i, count);
      if (norms) {
        const float* weights = norms + (head < heads ? 0 : dim) + i;
        const auto of_x = load<kRun, kWhole>(weights, count),
                   of_y = load<kRun, kWhole>(weights + half, count);
        FD_UNROLL
        for (int j = 0; j < kRun; ++j) {
          x.at[j] = x.at[j] * scale * of_x.at[j];
          y.at[j] = y.at[j] * scale * of_y.at[j];
        }
      }
      rotate(x, y, cos, sin);
    }
    Bf16* to = queries + (token * heads + head) * dim;
    if (head >= heads) {
      const int slot = slots[token], kv_head = head - heads - (is_value ? cache.kv_heads : 0);
      if (slot < 0 || slot >= cache.groups * kPanel) return;
      to = cache.data +
           int64_t{key_row(cache, slot, kv_head) + (is_value ? kPanel : 0)} * cache_row_size(cache);
    }
    store<kWhole>(to + i, x, count);
    store<kWhole>(to + half + i, y, count);
  }
};

inline void rotary_cache(const RotaryCacheArgs& a, const Queue& queue) {
  require_indexable(a.cache);
  const RotaryCache kernel{a};
  launch_each(kernel, a.tokens * kernel.all_heads() * kernel.threads_per_head(), queue);
}

}  // namespace fd::gpu
