// The arguments of multi-head latent attention, in which all heads share one row for each token.
#pragma once

#include "kernels.h"

namespace fd {

// Both sizes are multiples of kLatentStep, so that a GPU reads whole vectors.
constexpr int kMaxLatent = 512, kMaxRope = 64, kLatentStep = 8;

struct LatentCacheArgs {
  const float* queries;     // [tokens, heads, plain_dim + rope_dim]
  const float* compressed;  // [tokens, latent_dim + rope_dim]
  const float* weight;      // [latent_dim], of the norm
  const float* table;       // [tokens, rope_dim]
  const int32_t* slots;     // [tokens]
  Bf16* plain;              // [tokens, heads, plain_dim]
  Bf16* turned;             // [tokens, heads, rope_dim]
  Bf16* cache;              // [slot_count, latent_dim + rope_dim]
  int64_t tokens, heads, plain_dim, latent_dim, rope_dim, slot_count;
  float epsilon;
};

// The cache has one KV head, of the latent's size, and its data are LatentCacheArgs::cache. A
// slot's whole row is its key, and the row's latent is its value.
struct LatentAttentionArgs : AttentionArgs {
  const Bf16* turned;  // [tokens, heads, rope_dim]: the rest of each query
  int64_t rope_dim;

  constexpr int64_t row_size() const { return cache.head_dim + rope_dim; }
};

struct HeadLinearArgs {
  const Bf16* x;       // [tokens, heads, k], with k up to kMaxLatent
  const Bf16* weight;  // per head, packed
  Bf16* out;           // [tokens, heads, n]
  int64_t tokens, heads, n, k;
};

}  // namespace fd
