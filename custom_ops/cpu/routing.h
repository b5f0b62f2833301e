// Router logits and the choice of experts, all in fp32.
#pragma once

#include <cmath>

#include "buffers.h"
#include "simd.h"
#include "thread_pool.h"

namespace fd::FD_ISA {

inline void router(const RouterArgs& a) {
  constexpr int kExperts = 8, kTokens = 16;  // a task's share
  const int64_t groups = ceil_div(a.experts, kExperts);
  parallel_for(ceil_div(a.tokens, kTokens) * groups, [&](int64_t task) {
    const int64_t first_token = task / groups * kTokens, first = task % groups * kExperts;
    const float* weights[kExperts];
    for (int e = 0; e < kExperts; ++e)
      weights[e] = a.weight + std::min(first + e, a.experts - 1) * a.hidden;
    for (int64_t token = first_token; token < std::min(a.tokens, first_token + kTokens); ++token) {
      Floats sums[kExperts] = {};
      for_vectors(a.hidden, [&](int64_t i, int lanes) {
        const Floats x = load(a.x + token * a.hidden + i, lanes);
        FD_UNROLL
        for (int e = 0; e < kExperts; ++e) sums[e] = fma(x, load(weights[e] + i, lanes), sums[e]);
      });
      FD_UNROLL
      for (int e = 0; e < kExperts; ++e) {
        if (first + e < a.experts) a.logits[token * a.experts + first + e] = sum_lanes(sums[e]);
      }
    }
  });
}

inline void softmax(const float* logits, int64_t size, float* out) {
  const float top = *std::max_element(logits, logits + size);
  for_vectors(size, [&](int64_t i, int lanes) {
    store(out + i, exp(load(logits + i, lanes) - top), lanes);
  });
  float total = 0;
  for (int64_t i = 0; i < size; ++i) total += out[i];
  for (int64_t i = 0; i < size; ++i) out[i] /= total;
}

// Writes the indices of the `count` best scores, best first and ties to the lower index. NaN ranks
// last, so the indices are distinct and in range whatever the scores. Overwrites the scores.
inline void select_best(float* scores, int64_t size, int64_t count, int64_t* indices) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  for (int64_t i = 0; i < size; ++i) scores[i] = scores[i] > kLowest ? scores[i] : kLowest;
  for (int64_t pick = 0; pick < count; ++pick) {
    indices[pick] = std::max_element(scores, scores + size) - scores;
    scores[indices[pick]] = -kInfinity;
  }
}

inline void topk_select(const TopkSelectArgs& a) {
  const Scratch<float> scratch(2 * a.tokens * a.experts);
  parallel_for(a.tokens, 8, [&](int64_t token) {
    float* probabilities = &scratch[2 * token * a.experts];
    float* scores = probabilities + a.experts;
    softmax(a.logits + token * a.experts, a.experts, probabilities);
    for (int64_t e = 0; e < a.experts; ++e) scores[e] = probabilities[e] + (a.bias ? a.bias[e] : 0);

    int64_t* ids = a.ids + token * a.top_k;
    select_best(scores, a.experts, a.top_k, ids);
    float total = 0;
    for (int64_t pick = 0; pick < a.top_k; ++pick) total += probabilities[ids[pick]];
    const float divisor = a.normalize && total != 0 ? total : 1;
    for (int64_t pick = 0; pick < a.top_k; ++pick) {
      a.weights[token * a.top_k + pick] = probabilities[ids[pick]] / divisor;
    }
  });
}

}  // namespace fd::FD_ISA
