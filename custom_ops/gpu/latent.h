// What surrounds latent attention: the rotary embedding that fills its cache, and each head's
// product.
#pragma once

#include "common/latent.h"
#include "gemm.h"
#include "kv_cache.h"

namespace fd::gpu {

// A wave takes one head of a token, or its latent. A token whose slot is -1 is not stored.
struct LatentCache : LatentCacheArgs {
  static constexpr int kThreads = 256, kRun = 4;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int index = block_index() * block_waves() + wave_index(), per_token = heads + 1;
    const int64_t token = index / per_token, head = index % per_token;
    if (token >= tokens) return;
    const int first = lane_index() * kRun, step = kWave * kRun;
    if (head < heads) {
      const int64_t row = token * heads + head;
      const float* query = queries + row * (plain_dim + rope_dim);
      for (int i = first; i < plain_dim; i += step)
        store<true>(plain + row * plain_dim + i, load<kRun, true>(query + i, kRun), kRun);
      return turn(token, query + plain_dim, turned + row * rope_dim);
    }

    const int slot = slots[token];
    if (slot < 0 || slot >= slot_count) return;
    const float* latent = compressed + token * (latent_dim + rope_dim);
    Bf16* stored = cache + slot * (latent_dim + rope_dim);
    float squares = 0;
    for (int i = first; i < latent_dim; i += step) {
      const auto values = load<kRun, true>(latent + i, kRun);
      FD_UNROLL
      for (float value : values.at) squares = fmaf(value, value, squares);
    }
    const float scale = 1 / sqrtf(reduce_lanes(squares, Add()) / latent_dim + epsilon);
    for (int i = first; i < latent_dim; i += step) {
      auto values = load<kRun, true>(latent + i, kRun);
      const auto weights = load<kRun>(weight + i, kRun);
      FD_UNROLL
      for (int j = 0; j < kRun; ++j) values.at[j] = values.at[j] * scale * weights.at[j];
      store<true>(stored + i, values, kRun);
    }
    turn(token, latent + latent_dim, stored + latent_dim);
  }

  FD_DEVICE void turn(int64_t token, const float* from, Bf16* to) const {
    const int i = lane_index() * kRun, half = rope_dim / 2;
    if (i >= half) return;
    auto x = load<kRun, true>(from + i, kRun), y = load<kRun, true>(from + half + i, kRun);
    const float* cosines = table + token * rope_dim + i;
    rotate(x, y, load<kRun, true>(cosines, kRun), load<kRun, true>(cosines + half, kRun));
    store<true>(to + i, x, kRun);
    store<true>(to + half + i, y, kRun);
  }
};

inline void latent_cache(const LatentCacheArgs& a, const Queue& queue) {
  launch_each(LatentCache{a}, a.tokens * (a.heads + 1) * queue.wave, queue);
}

inline void head_linear(const HeadLinearArgs& a, const Queue& queue) {
  Product product{a.x,
                  a.k,
                  dimension(a.tokens * a.heads),
                  dimension(ceil_div(a.n, kPanel)),
                  dimension(a.k),
                  Weights::packed(a.weight, a.n, a.k),
                  {a.out, nullptr, dimension(a.n), 1, true, false, false}};
  product.heads = a.heads;
  launch_product(product, band_height(a.tokens, is_aligned(product)), queue);
}

}  // namespace fd::gpu
