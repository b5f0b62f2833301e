// The rules of sampling that CPUs and GPUs share. Being constexpr lets device code call them.
#pragma once

#include <cfloat>

#include "kernels.h"

namespace fd {

// SplitMix64's output function.
constexpr uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// In [0, 1).
constexpr double uniform(uint64_t seed, uint64_t position, uint64_t attempt) {
  return (scramble(scramble(scramble(seed) + position) + attempt) >> 11) * 0x1p-53;
}

// The logit of an id that occurs in the prompt, or `count` times in the output.
constexpr float penalized(float logit, int32_t count, const SampleReals& reals) {
  logit = logit > 0 ? logit / reals.repetition_penalty : logit * reals.repetition_penalty;
  if (count > 0) logit -= reals.presence_penalty + reals.frequency_penalty * count;
  return logit > FLT_MAX ? FLT_MAX : logit;
}

constexpr bool is_greedy(const SampleReals& reals, const SampleIntegers& integers) {
  const float coldness = 1 / reals.temperature;
  return !(coldness > 0 && coldness <= FLT_MAX) || !(reals.top_p > 0) || integers.top_k == 1;
}

constexpr bool lists_fit(const SampleIntegers& lists, int64_t size) {
  return 0 <= lists.prompt && lists.prompt <= lists.output && lists.output <= lists.banned &&
         lists.banned <= lists.end && lists.end <= size;
}

}  // namespace fd
