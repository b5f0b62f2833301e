// Latent attention and the products for each head.
#pragma once

#include "cases.h"
#include "common/latent.h"

namespace fd::check {

// In a cache full of NaN.
inline void latent(Trial& t, int length, int heads, int dim, int rope, int block_size) {
  const Sequences s(t, length, block_size);
  const int64_t rows = s.tokens * heads, slots = s.groups * kPanel, width = heads * dim;
  Bf16 *queries = t.blank<Bf16>(rows * dim), *turned = t.blank<Bf16>(rows * rope);
  const KvCache cache{t.blank<Bf16>(slots * (dim + rope)), s.groups, 1, dim};
  t.run(&Kernels::latent_cache,
        {t.put(t.normal<float>(rows * (dim + rope))),
         t.put(t.normal<float>(s.tokens * (dim + rope), 3)), t.put(t.normal<float>(dim, 0.7f)),
         t.put(t.normal<float>(s.tokens * rope, 0.7f)), t.put(s.slots), queries, turned, cache.data,
         s.tokens, heads, dim, dim, rope, slots, 0.5f});
  t.output("plain", queries, rows * dim);
  t.output("turned", turned, rows * rope, kBf16Step, 1e-5);

  const auto attend = [&](int first, const std::vector<int32_t>& bounds) {
    Bf16* out = t.blank<Bf16>(bounds.back() * width);
    t.run(
        &Kernels::latent_attention,
        {{queries + first * width, t.put(s.positions) + first, t.put(bounds), t.put(s.table_starts),
          t.put(s.table), out, cache, bounds.back(), heads, static_cast<int64_t>(bounds.size()) - 1,
          s.blocks, block_size, 2 / std::sqrt(1.0f * dim + rope)},
         turned + first * heads * rope,
         rope});
    return out;
  };
  const Bf16* all = attend(0, s.starts);
  t.output("attended", all, rows * dim, kBf16Step, 0.015);
  // One compute unit splits 63 rows, but has room for four parts only.
  for (int count : {1, 7, 63 / heads}) {
    if (count > 0 && count <= length)
      t.same_bits("for a chunk of " + std::to_string(count), attend(length - count, {0, count}),
                  all + (length - count) * width, count * width);
  }
}

inline void heads(Trial& t, int tokens, int count, int n, int k) {
  Bf16* packed = new_packed(t, count, n, k);
  for (int head = 0; head < count; ++head)
    t.run(&Kernels::pack,
          {with_margins(t, n, k, 0, 1 / std::sqrt(k)), packed, n, k, k, n, head, 0, 1});
  const Bf16* x = with_margins(t, tokens * count, k, 0, 1);
  const auto first_tokens = [&](int first) {
    Bf16* out = t.blank<Bf16>(first * count * n);
    t.run(&Kernels::head_linear, {x, packed, out, first, count, n, k});
    return out;
  };
  const Bf16* all = first_tokens(tokens);
  t.output("products", all, tokens * count * n, kBf16Step, 1e-4);
  for (int first : {1, tokens / 2})
    t.same_bits("for fewer tokens", first_tokens(first), all, first * count * n);
}

}  // namespace fd::check
