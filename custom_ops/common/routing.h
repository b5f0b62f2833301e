// The rules of routing that CPUs and GPUs share. Being constexpr lets device code call them.
#pragma once

#include <cfloat>

#include "kernels.h"

namespace fd {

// Experts are chosen by key. NaN ranks last but above kExcluded, so the ids are distinct and in
// range whatever the logits.
constexpr float kWorstKey = -FLT_MAX, kExcluded = -__builtin_inff();

constexpr float key_of(float biased_score) {
  return biased_score > kWorstKey ? biased_score : kWorstKey;
}

struct BestTwo {
  float first = kExcluded, second = kExcluded;

  constexpr void add(float key) {
    const float lower = key < first ? key : first;
    first = key < first ? first : key;
    second = lower < second ? second : lower;
  }

  // The key of a group with these as its best, or kExcluded if it has no finite one.
  constexpr float group_key(Scoring scoring) const {
    if (scoring == Scoring::kSoftmax) return first;
    const float sum = second == kExcluded ? first : first + second;
    return second != kWorstKey && sum > kWorstKey && sum <= FLT_MAX ? sum : kExcluded;
  }
};

struct Standing {
  int ahead = 0, finite = 0;  // groups that beat this one, and that have a key at all
};

constexpr Standing standing_of(int group, const float* group_keys, int groups) {
  Standing standing;
  for (int other = 0; other < groups; ++other) {
    standing.ahead += (group_keys[other] > group_keys[group]) |
                      ((group_keys[other] == group_keys[group]) & (other < group));
    standing.finite += group_keys[other] != kExcluded;
  }
  return standing;
}

// `total` is the sum of the scores of the token's picks.
constexpr float weight_of(float score, float total, const TopkSelectArgs& a) {
  if (a.scoring != Scoring::kSoftmax) total += 1e-20f;
  return (a.normalize && total != 0 ? score / total : score) * a.scale;
}

// An expert's slots take its picks in turn, so the split is even within a call and across calls.
// `count` adds 1 to a counter and returns what it held.
template <class Count>
constexpr int slot_of(int expert, const Replicas& replicas, const Count& count) {
  const int32_t* slots = replicas.slots + expert * replicas.width;
  const int32_t listed = replicas.counts[expert], first = slots[0];
  if (listed < 1 || first < 0) return -1;
  const uint32_t turn = count(replicas.picks + expert);
  const uint32_t usable = listed < replicas.width ? listed : replicas.width;
  const int32_t slot = usable == 1 ? first : slots[turn % usable];
  return slot < 0 ? first : slot;
}

// Writes one pick. An expert of -1 is none.
template <class Count>
constexpr void write_pick(const TopkSelectArgs& a, int64_t token, int pick, int expert,
                          float weight, const Count& count) {
  const int id = expert >= 0 && a.replicas.slots ? slot_of(expert, a.replicas, count) : expert;
  a.ids[token * a.top_k + pick] = id;
  a.weights[token * a.top_k + pick] = id < 0 ? 0 : weight;
  if (a.spread && id >= 0) a.spread[token * a.experts + expert] = weight;
}

}  // namespace fd
