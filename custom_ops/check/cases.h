// Each op on seeded inputs of a given shape, with the same-bits rules that apply to it.
#pragma once

#include <algorithm>
#include <numeric>

#include "trial.h"

namespace fd::check {

constexpr double kBf16Step = 0x1p-7;

inline Bf16* new_packed(Trial& t, int64_t matrices, int64_t n, int64_t k) {
  return t.put(std::vector<Bf16>(matrices * round_up(n, kBlock) * round_up(k, t.device.depth)));
}

// Rows that start `margin` into their storage and lie that much further apart, with NaN between.
inline const Bf16* with_margins(Trial& t, int64_t rows, int64_t k, int margin, float scale) {
  std::vector<Bf16> storage = t.normal<Bf16>(rows * (k + margin), scale);
  for (int64_t row = 0; row < rows; ++row)
    std::fill_n(&storage[row * (k + margin)], margin, 0xffff);
  return t.put(storage) + margin;
}

inline void linear(Trial& t, int m, int n, int k, int margin, int biased) {
  const Bf16* x = with_margins(t, m, k, margin, 1);
  const Bf16* weight = with_margins(t, n, k, margin, 1 / std::sqrt(k));
  Bf16* packed = new_packed(t, 1, n, k);
  t.run(&Kernels::pack, {weight, packed, n, k, k + margin, n, 0, 0, 1});
  const float* bias = biased ? t.put(t.normal<float>(n)) : nullptr;
  const auto last_rows = [&](int rows, bool plain) {
    float* out = t.blank<float>(rows * n);
    t.run(&Kernels::linear, {x + (m - rows) * (k + margin), plain ? weight : packed, bias, out,
                             rows, n, k, k + margin, plain ? k + margin : -1, 0.75f, true, true});
    return out;
  };
  const float* all = last_rows(m, false);
  t.output("sums", all, m * n, 0, 1e-4);
  t.same_bits("from a plain weight", last_rows(m, true), all, m * n);
  for (int rows : {1, 16, 17}) {
    if (rows < m)
      t.same_bits("for " + std::to_string(rows) + " rows", last_rows(rows, false),
                  all + (m - rows) * n, rows * n);
  }
  Bf16* rounded = t.blank<Bf16>(m * n);
  t.run(&Kernels::linear, {x, packed, biased ? t.put(t.normal<Bf16>(n)) : nullptr, rounded, m, n, k,
                           k + margin, -1, 1, false, false});
  t.output("bf16", rounded, m * n, kBf16Step, 1e-4);

  float* embedded = t.blank<float>(m * k);
  t.run(&Kernels::embedding, {t.put(t.uniform<int32_t>(m, 0, n)), packed, embedded, m, n, k, 3});
  t.output("embedding", embedded, m * k);
}

// With no experts, it is a dense FFN.
inline void experts(Trial& t, int tokens, int count, int top_k, int hidden, int width) {
  const int matrices = std::max(1, count), n = 2 * round_up(width, kPanel), picks = tokens * top_k;
  Bf16 *gate_up = new_packed(t, matrices, n, hidden),
       *down = new_packed(t, matrices, hidden, width);
  for (int e = 0; e < matrices; ++e) {
    for (int half : {0, 1})
      t.run(&Kernels::pack, {with_margins(t, width, hidden, 0, 1 / std::sqrt(hidden)), gate_up,
                             width, hidden, hidden, n, e, half, 2});
    t.run(&Kernels::pack, {with_margins(t, hidden, width, 0, 1 / std::sqrt(width)), down, hidden,
                           width, width, hidden, e, 0, 1});
  }
  const Bf16* x = with_margins(t, tokens, hidden, 0, 1);
  const int64_t* ids = count ? t.put(t.uniform<int64_t>(picks, -1, count)) : nullptr;
  int64_t* read = t.put<int64_t>({0});
  const auto first_tokens = [&](int first) {
    Bf16* out = t.blank<Bf16>(first * top_k * hidden);
    t.run(&Kernels::expert_ffn,
          {x, ids, gate_up, down, out, read, first, top_k, matrices, hidden, width});
    return out;
  };
  const Bf16* rows = first_tokens(tokens);
  t.output("rows", rows, picks * hidden, kBf16Step, 0.02);
  t.same_bits("for one token", first_tokens(1), rows, top_k * hidden);
  t.output("experts read", read, 1);
  if (!count) return;
  Bf16* combined = t.blank<Bf16>(tokens * hidden);
  t.run(&Kernels::combine, {with_margins(t, picks, hidden, 0, 1), ids,
                            t.put(t.normal<float>(picks)), combined, tokens, top_k, hidden});
  t.output("combined", combined, tokens * hidden, kBf16Step, 1e-5);
}

inline void rows(Trial& t, int tokens, int hidden, int adds) {
  const int size = tokens * hidden;
  float *sum = t.blank<float>(size), *exact = t.blank<float>(size);
  Bf16 *rounded = t.blank<Bf16>(size), *taken = t.blank<Bf16>(size);
  const Bf16* delta = t.put(t.normal<Bf16>(size));
  t.run(&Kernels::add_rms_norm,
        {t.put(t.normal<float>(size)), adds ? delta : nullptr, t.put(t.normal<float>(hidden)), sum,
         rounded, adds ? exact : nullptr, tokens, hidden, 0.3f, 1e-2f});
  t.output("sum", sum, size, 0, 1e-6);
  t.output("bf16", rounded, size, kBf16Step, 1e-5);
  if (adds) t.output("fp32", exact, size, 1e-5, 1e-5);
  t.run(&Kernels::take_rows,
        {reinterpret_cast<const char*>(delta), t.put(t.uniform<int32_t>(tokens, 0, tokens)),
         reinterpret_cast<char*>(taken), tokens, tokens, 2 * hidden});
  t.output("taken", taken, size);
}

inline void routing(Trial& t, int tokens, int hidden, int count, int top_k) {
  const float *x = t.put(t.normal<float>(tokens * hidden)),
              *weight = t.put(t.normal<float>(count * hidden, 1 / std::sqrt(hidden)));
  float *logits = t.blank<float>(tokens * count), *alone = t.blank<float>(count);
  t.run(&Kernels::router, {x, weight, logits, tokens, hidden, count});
  t.run(&Kernels::router, {x, weight, alone, 1, hidden, count});
  t.output("logits", logits, tokens * count, 0, 1e-5);
  t.same_bits("for one token", alone, logits, count);

  int64_t* ids = t.blank<int64_t>(tokens * top_k);
  float* weights = t.blank<float>(tokens * top_k);
  // Few distinct values, so that ties are common.
  t.run(&Kernels::topk_select, {t.put(t.uniform<float>(tokens * count, -3, 3)),
                                top_k % 2 ? t.put(t.uniform<float>(count, -1, 1)) : nullptr, ids,
                                weights, tokens, count, top_k, tokens % 2 == 1});
  t.output("ids", ids, tokens * top_k);
  t.output("weights", weights, tokens * top_k, 1e-5);
}

// With padding rows, and with up to `width` slots for an expert unless that is 0.
inline void grouped_routing(Trial& t, int tokens, int count, int groups, int kept, int top_k,
                            int width) {
  const int size = tokens * count, picks = tokens * top_k;
  const int32_t* live = t.put(t.uniform<int32_t>(tokens, -1, 5));
  std::vector<int32_t> slots(count * width);
  std::iota(slots.begin(), slots.end(), 0);
  for (Scoring scoring : {Scoring::kSoftmax, Scoring::kSigmoid, Scoring::kGiven}) {
    // Few distinct values, so that ties are common and rounding decides nothing.
    float* logits = t.put(t.uniform<float>(size, 1, 4));
    const bool given = scoring == Scoring::kGiven, softmax = scoring == Scoring::kSoftmax;
    const float* bias =
        t.put(given ? t.uniform<float>(size, -40, 9) : std::vector<float>(count, -2));
    TopkSelectArgs a{logits,
                     softmax ? nullptr : bias,
                     t.blank<int64_t>(picks),
                     t.blank<float>(picks),
                     tokens,
                     count,
                     top_k,
                     tokens % 2 == 1,
                     2.5f,
                     scoring,
                     groups,
                     kept,
                     live,
                     softmax ? nullptr
                     : given ? logits
                             : t.blank<float>(size)};
    if (width)
      a.replicas = {t.put(slots), t.put(t.uniform<int32_t>(count, -1, width + 2)),
                    t.put(t.uniform<int32_t>(count, -5, 5)), width};
    t.run(&Kernels::topk_select, a);
    t.output("weights", a.weights, picks, 1e-5);
    if (a.spread) t.output("spread", a.spread, size, 1e-5);
    if (!width) {
      t.output("ids", a.ids, picks);
      continue;
    }
    // Tokens take their turns at an expert's slots in no fixed order.
    std::vector<int64_t> ids = t.get(a.ids, picks), experts;
    for (int64_t id : ids) experts.push_back(id < 0 ? id : id / width);
    std::sort(ids.begin(), ids.end());
    t.output("experts", t.put(experts), picks);
    t.output("sorted slots", t.put(ids), picks);
    t.output("counters", a.replicas.picks, count);
  }
}

// Sequences of `length`, 1 and 19 tokens, in scattered blocks.
struct Sequences {
  std::vector<int32_t> positions, slots, starts{0}, table_starts{0}, table;
  int64_t tokens, blocks, groups;

  Sequences(Trial& t, int length, int block_size)
      : table(ceil_div(length, block_size) + 1 + ceil_div(19, block_size)) {
    std::iota(table.begin(), table.end(), 0);
    std::shuffle(table.begin(), table.end(), t.random);
    for (int size : {length, 1, 19}) {
      for (int p = 0; p < size; ++p) {
        positions.push_back(p);
        slots.push_back(table[table_starts.back() + p / block_size] * block_size + p % block_size);
      }
      starts.push_back(positions.size());
      table_starts.push_back(table_starts.back() + ceil_div(size, block_size));
    }
    tokens = positions.size(), blocks = table.size(),
    groups = ceil_div(blocks * block_size, kPanel);
  }
};

// In a cache full of NaN.
inline void attention(Trial& t, int length, int kv_heads, int sharing, int dim, int block_size) {
  const int heads = kv_heads * sharing, width = heads * dim,
            qkv_width = (heads + 2 * kv_heads) * dim;
  const Sequences s(t, length, block_size);
  const int64_t tokens = s.tokens, groups = s.groups;
  const int padded = cached_head_size(dim, t.device.depth == kGpuDepth);
  const std::vector<Bf16> empty(groups * kv_heads * 2 * kPanel * padded, dim < padded ? 0 : 0xffff);
  const KvCache cache{t.put(empty), groups, kv_heads, dim};
  float* angles = t.blank<float>(tokens * dim);
  Bf16* queries = t.blank<Bf16>(tokens * width);
  t.run(&Kernels::rotary_table,
        {t.put(s.positions), t.put(t.normal<float>(dim / 2)), angles, tokens, dim / 2});
  // Shapes with shared KV heads check the norms, and the others their absence.
  const float* norms = heads > kv_heads ? t.put(t.normal<float>(2 * dim)) : nullptr;
  t.run(&Kernels::rotary_cache, {t.put(t.normal<float>(tokens * qkv_width)), angles, t.put(s.slots),
                                 queries, cache, tokens, heads, norms, 0.01f});
  t.output("angles", angles, tokens * dim, 0, 1e-6);
  t.output("queries", queries, tokens * width, kBf16Step, 1e-5);

  const auto attend = [&](int first, const std::vector<int32_t>& bounds) {
    Bf16* out = t.blank<Bf16>(bounds.back() * width);
    t.run(&Kernels::attention, {queries + first * width, t.put(s.positions) + first, t.put(bounds),
                                t.put(s.table_starts), t.put(s.table), out, cache, bounds.back(),
                                heads, static_cast<int64_t>(bounds.size()) - 1, s.blocks,
                                block_size, 2 / std::sqrt(1.0f * dim)});
    return out;
  };
  const Bf16* all = attend(0, s.starts);
  t.output("attended", all, tokens * width, kBf16Step, 0.015);
  for (int count : {1, 7, 120 / heads}) {
    for (int first : {length - count, length / 2}) {
      if (count > 0 && first >= 0 && first + count <= length)
        t.same_bits("for a chunk of " + std::to_string(count), attend(first, {0, count}),
                    all + first * width, count * width);
    }
  }
}

inline void sampling(Trial& t, int count, int vocab, int top) {
  // Multiples of 1/4 make ties, and a steep tail keeps rounding from moving a draw.
  std::vector<float> values = t.normal<float>(count * vocab, 24);
  for (float& value : values) value = std::round(value) / 4;
  const float* logits = t.put(values);
  std::vector<SampleReals> reals;
  std::vector<SampleIntegers> integers;
  const auto one_of = [&](auto... choices) {
    return std::vector{choices...}[t.random() % sizeof...(choices)];
  };
  for (int r = 0; r < count; ++r) {
    reals.push_back({one_of(0.f, 0.7f, 1.f, 2.f), one_of(1.f, 0.9f, 0.37f), one_of(0.f, 0.f, 0.05f),
                     one_of(1.f, 2.f), one_of(0.f, 0.5f), one_of(0.f, -0.25f)});
    const int lists = r % 2;
    integers.push_back({r, 5, one_of(0, 0, 2, 40), 0, 30 * lists, 90 * lists, 93 * lists});
  }
  int32_t* ids = t.blank<int32_t>(count);
  t.run(&Kernels::sample, {logits, t.put(reals), t.put(integers),
                           t.put(t.uniform<int32_t>(93, 0, vocab)), ids, count, vocab, 93});
  t.output("ids", ids, count);

  std::vector<int32_t> starts(count + 1), allowed(count * ceil_div(vocab, 32));
  std::iota(starts.begin(), starts.end(), 0);
  for (int32_t& word : allowed) word = t.random();
  float* adjusted = t.blank<float>(count * vocab);
  t.run(&Kernels::adjust,
        {logits, t.put(allowed), t.put(starts), t.put(t.uniform<int32_t>(count, 0, vocab)),
         t.put(t.normal<float>(count)), adjusted, count, vocab, count});
  t.output("adjusted", adjusted, count * vocab);

  int32_t *best = t.blank<int32_t>(count * (1 + top)), *ranks = t.blank<int32_t>(count);
  float* logprobs = t.blank<float>(count * (1 + top));
  t.run(&Kernels::logprobs, {logits, t.put(t.uniform<int32_t>(count, 0, vocab)), best, logprobs,
                             ranks, count, vocab, top});
  t.output("best", best, count * (1 + top));
  t.output("ranks", ranks, count);
  t.output("logprobs", logprobs, count * (1 + top), 0, 1e-5);
}

}  // namespace fd::check
