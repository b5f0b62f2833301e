// Router logits and the choice of experts, all in fp32.
#pragma once

#include <cmath>
#include <numeric>

#include "buffers.h"
#include "common/routing.h"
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

inline void sigmoid(const float* logits, int64_t size, float* out) {
  for_vectors(size, [&](int64_t i, int lanes) {
    const Floats x = load(logits + i, lanes), small = exp(x < 0.0f ? x : -x);
    store(out + i, (x < 0.0f ? small : splat(1)) / (1.0f + small), lanes);
  });
}

inline void score_experts(const TopkSelectArgs& a, int64_t token, float* scores, float* keys) {
  const float* row = a.logits + token * a.experts;
  if (a.scoring == Scoring::kGiven) {
    std::copy_n(row, a.experts, scores);
    std::transform(a.bias + token * a.experts, a.bias + (token + 1) * a.experts, keys, key_of);
    return;
  }
  (a.scoring == Scoring::kSoftmax ? softmax : sigmoid)(row, a.experts, scores);
  for (int64_t e = 0; e < a.experts; ++e) keys[e] = key_of(scores[e] + (a.bias ? a.bias[e] : 0));
}

// Excludes the experts outside the best groups. False if too few groups are finite.
inline bool keep_best_groups(const TopkSelectArgs& a, float* keys) {
  if (a.scoring == Scoring::kSoftmax && a.groups == a.kept_groups) return true;
  const int64_t size = a.experts / a.groups;
  float group_keys[kMaxExpertGroups];
  for (int group = 0; group < a.groups; ++group) {
    BestTwo best;
    for (int64_t i = 0; i < size; ++i) best.add(keys[group * size + i]);
    group_keys[group] = best.group_key(a.scoring);
  }
  for (int group = 0; group < a.groups; ++group) {
    const Standing standing = standing_of(group, group_keys, a.groups);
    if (standing.finite < a.kept_groups) return false;
    if (standing.ahead >= a.kept_groups) std::fill_n(keys + group * size, size, kExcluded);
  }
  return true;
}

// No key is NaN.
inline int first_largest(const float* keys, int count) {
  Floats best = splat(-kInfinity), places{};
  for_vectors(count, [&](int i, int lanes) {
    const Floats own = load(keys + i, lanes);
    const Ints wins = (own > best) & (lane_indices() < lanes);
    best = wins ? own : best;
    places = wins ? __builtin_convertvector(lane_indices() + i, Floats) : places;
  });
  return -max_lane(best == max_lane(best) ? -places : splat(-kInfinity));
}

// Leaves a token's experts and their weights in its rows of the results.
inline void choose_experts(const TopkSelectArgs& a, int64_t token, float* scores, float* keys) {
  int64_t* ids = a.ids + token * a.top_k;
  float* weights = a.weights + token * a.top_k;
  if (a.live && a.live[token] < 0) {
    std::fill_n(ids, a.top_k, -1);
    std::fill_n(weights, a.top_k, 0);
    return;
  }
  score_experts(a, token, scores, keys);
  if (!keep_best_groups(a, keys)) {
    std::iota(ids, ids + a.top_k, 0);
    std::fill_n(weights, a.top_k, 1.0f / a.top_k);
    return;
  }
  float total = 0;
  for (int64_t pick = 0; pick < a.top_k; ++pick) {
    ids[pick] = first_largest(keys, a.experts);
    keys[ids[pick]] = kExcluded;
    total += scores[ids[pick]];
  }
  for (int64_t pick = 0; pick < a.top_k; ++pick)
    weights[pick] = weight_of(scores[ids[pick]], total, a);
}

inline void topk_select(const TopkSelectArgs& a) {
  const Scratch<float> scratch(2 * a.tokens * a.experts);
  parallel_for(a.tokens, 8, [&](int64_t token) {
    float* scores = &scratch[2 * token * a.experts];
    choose_experts(a, token, scores, scores + a.experts);
    if (a.spread) std::fill_n(a.spread + token * a.experts, a.experts, 0);
  });
  // In token order, so that the slots do not depend on the threads. Counters wrap, as on a GPU.
  const auto count = [](int32_t* picks) { return (*reinterpret_cast<uint32_t*>(picks))++; };
  for (int64_t token = 0, i = 0; token < a.tokens; ++token) {
    for (int pick = 0; pick < a.top_k; ++pick, ++i)
      write_pick(a, token, pick, a.ids[i], a.weights[i], count);
  }
}

}  // namespace fd::FD_ISA
