// Runs of consecutive values: one wide access where alignment and length allow, else one by one.
// kWhole promises that they do. Loads that need no test each can be in flight together.
#pragma once

#include "wave.h"

namespace fd::gpu {

template <class T, int kCount>
struct alignas(least<size_t>(16, kCount * sizeof(T))) Run {
  T at[kCount];
};

template <int kCount>
using Floats = Run<float, kCount>;

template <class Wide>
FD_DEVICE bool is_aligned(const void* at) {
  return reinterpret_cast<uintptr_t>(at) % alignof(Wide) == 0;
}

// Whether rows of this length, from each of these addresses, consist of whole, aligned runs.
template <class... T>
FD_DEVICE bool has_whole_runs(int64_t length, const T*... arrays) {
  return length % kGroup == 0 && (is_aligned<Vector>(arrays) && ...);
}

FD_DEVICE float to_float(Bf16 value) { return bits_as<float>(uint32_t{value} << 16); }

// Only the first `count` values exist. The others read as zeros.
template <int kCount, bool kWhole = false, class T>
FD_DEVICE Run<T, kCount> load_run(const T* from, int64_t count) {
  using Wide = Run<T, kCount>;
  Wide run;
  if (kWhole || (count >= kCount && is_aligned<Wide>(from))) {
    run = *reinterpret_cast<const Wide*>(from);
  } else {
    FD_UNROLL
    for (int i = 0; i < kCount; ++i) run.at[i] = i < count ? from[i] : T{};
  }
  return run;
}

template <bool kWhole = false, class T, int kCount>
FD_DEVICE void store_run(T* to, const Run<T, kCount>& run, int64_t count) {
  using Wide = Run<T, kCount>;
  if (kWhole || (count >= kCount && is_aligned<Wide>(to))) {
    *reinterpret_cast<Wide*>(to) = run;
  } else {
    FD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i] = run.at[i];
    }
  }
}

FD_DEVICE Vector load_vector(const Bf16* from, int64_t count) {
  return bits_as<Vector>(load_run<kGroup>(from, count));
}

template <int kCount, bool kWhole = false>
FD_DEVICE Floats<kCount> load(const float* from, int64_t count) {
  return load_run<kCount, kWhole>(from, count);
}

template <int kCount, bool kWhole = false>
FD_DEVICE Floats<kCount> load(const Bf16* from, int64_t count) {
  const auto run = load_run<kCount, kWhole>(from, count);
  Floats<kCount> values;
  FD_UNROLL
  for (int i = 0; i < kCount; ++i) values.at[i] = to_float(run.at[i]);
  return values;
}

template <int kCount>
FD_DEVICE Run<uint32_t, kCount / 2> round_pairs(const Floats<kCount>& values) {
  Run<uint32_t, kCount / 2> pairs;
  FD_UNROLL
  for (int i = 0; i < kCount / 2; ++i)
    pairs.at[i] = round_pair(values.at[2 * i], values.at[2 * i + 1]);
  return pairs;
}

// For the operands of hot loops. Where no instruction rounds, ties go away from zero: to even would
// cost three times as much.
template <int kCount>
FD_DEVICE Run<uint32_t, kCount / 2> round_operands(const Floats<kCount>& values) {
  if (kRoundsPairs) return round_pairs(values);
  const auto bits = bits_as<Run<uint32_t, kCount>>(values);
  Run<uint32_t, kCount / 2> pairs;
  FD_UNROLL
  for (int i = 0; i < kCount / 2; ++i)
    pairs.at[i] = high_halves(bits.at[2 * i] + 0x8000, bits.at[2 * i + 1] + 0x8000);
  return pairs;
}

template <bool kWhole = false, int kCount>
FD_DEVICE void store(float* to, const Floats<kCount>& values, int64_t count) {
  store_run<kWhole>(to, values, count);
}

template <bool kWhole = false, int kCount>
FD_DEVICE void store(Bf16* to, const Floats<kCount>& values, int64_t count) {
  store_run<kWhole>(to, bits_as<Run<Bf16, kCount>>(round_pairs(values)), count);
}

FD_DEVICE void add(Sums& total, const Sums& later) {
  FD_UNROLL
  for (int i = 0; i < kLaneRows; ++i) {
    FD_UNROLL
    for (int j = 0; j < kLaneColumns; ++j) total.at[i][j] += later.at[i][j];
  }
}

}  // namespace fd::gpu
