// Vector primitives. Only the simd*.h files name an instruction.
//
// Everything is compiled with -ffp-contract=off and fuses only where fma() says so, so a value's
// bits never depend on which copy of an inlined or unrolled loop computed it.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

#define FD_INLINE inline __attribute__((always_inline))
#define FD_UNROLL _Pragma("GCC unroll 32")

// For loops that need all 16 of AVX2's registers, which GCC's default allocator does not manage.
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__clang__)
#define FD_TIGHT_REGISTERS __attribute__((noinline, optimize("ira-algorithm=priority")))
#else
#define FD_TIGHT_REGISTERS __attribute__((noinline))
#endif

namespace fd::FD_ISA {

// kAccumulators is how many vector registers a tile may fill with sums.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 20;
#else
constexpr int kLanes = 4, kAccumulators = 8;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

FD_INLINE void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

FD_INLINE Floats splat(float value) { return value - Floats{}; }

FD_INLINE Ints lane_indices() {
  Ints indices{};
  FD_UNROLL
  for (int i = 0; i < kLanes; ++i) indices[i] = i;
  return indices;
}

FD_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum += a * b, in the sum's own register and in source order. Left to itself, GCC spills sums.
FD_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// Has a value computed by this point, where GCC would put that off until its use.
FD_INLINE void keep_place([[maybe_unused]] Floats& value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value));
#endif
}

// Activation is how the left side of a matrix product is held. Its values are always bf16; without
// a bf16 instruction they are widened once, ahead of the product.
#if defined(__AVX512BF16__)
#define FD_BF16_DOT 1
using Activation = Bf16;
FD_INLINE void accumulate_dot(Floats& sum, Words a, Words b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}
#else
using Activation = float;
#endif

// Reads `count` elements; the other lanes are zero.
template <class Vector, class T>
FD_INLINE Vector load_as(const T* source, int count = sizeof(Vector) / sizeof(T)) {
  Vector vector{};
  std::memcpy(&vector, source, count * sizeof(T));
  return vector;
}

FD_INLINE Floats load(const float* source, int count = kLanes) {
  return load_as<Floats>(source, count);
}

// GCC would widen, and narrow, a vector in halves.
FD_INLINE Floats load(const Bf16* source, int count = kLanes) {
  const Halves halves = load_as<Halves>(source, count);
#if defined(__AVX512F__)
  return (Floats)((Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves) << 16);
#elif defined(__AVX2__)
  return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Floats)(__builtin_convertvector(halves, Words) << 16);
#endif
}

FD_INLINE float to_float(Bf16 value) {
  const uint32_t bits = uint32_t{value} << 16;
  return load_as<float>(&bits);
}

// To the nearest bf16, ties to even.
FD_INLINE Floats round_to_bf16(Floats value) {
  const Words bits = (Words)value;
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return value == value ? (Floats)rounded : splat(std::numeric_limits<float>::quiet_NaN());
}

FD_INLINE void store(float* target, Floats value, int count = kLanes) {
  std::memcpy(target, &value, count * sizeof(float));
}

FD_INLINE void store_words(Bf16* target, Words pairs) { std::memcpy(target, &pairs, sizeof pairs); }

// For values that are bf16 already.
FD_INLINE void store_exact(float* target, Floats value, int count = kLanes) {
  store(target, value, count);
}

FD_INLINE void store_exact(Bf16* target, Floats value, int count = kLanes) {
  const Words words = (Words)value >> 16;
#if defined(__AVX512F__)
  const auto halves = _mm512_maskz_cvtepi32_epi16(0xffff, (__m512i)words);
#elif defined(__AVX2__)
  const auto halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                       _mm256_extracti128_si256((__m256i)words, 1));
#else
  const auto halves = __builtin_convertvector(words, Halves);
#endif
  std::memcpy(target, &halves, count * sizeof(Bf16));
}

// The bf16 instruction takes a subnormal for zero, as the dot product that reads it would.
FD_INLINE void store(Bf16* target, Floats value, int count = kLanes) {
#ifdef FD_BF16_DOT
  const auto halves = _mm512_cvtneps_pbh(value);
  std::memcpy(target, &halves, count * sizeof(Bf16));
#else
  store_exact(target, round_to_bf16(value), count);
#endif
}

// Rounds to bf16 and stores it as an Activation. Returns what it stored.
FD_INLINE Floats store_activation(Activation* target, Floats value) {
#ifdef FD_BF16_DOT
  store(target, value);
#else
  store(target, round_to_bf16(value));
#endif
  return load(target);
}

// Calls body(offset, lanes) over `size` elements; `lanes` is a constant in all but the last call.
template <class Body>
__attribute__((flatten)) FD_INLINE void for_vectors(int64_t size, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) body(i, kLanes);
  if (i < size) body(i, static_cast<int>(size - i) % kLanes);
}

FD_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

template <int Bit, class Vector, int... Lane>
FD_INLINE Vector swap_lanes(Vector vector, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(vector, vector, (Lane ^ Bit)...);
#else
  return __builtin_shuffle(vector, Ints{(Lane ^ Bit)...});
#endif
}

// Combines all lanes, and gives each of them the result.
template <int Bit = kLanes / 2, class Vector, class Combine>
FD_INLINE Vector across_lanes(Vector vector, const Combine& combine) {
  vector = combine(vector, swap_lanes<Bit>(vector, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (Bit > 1) return across_lanes<Bit / 2>(vector, combine);
  return vector;
}

FD_INLINE float sum_lanes(Floats vector) {
  return across_lanes(vector, [](Floats a, Floats b) { return a + b; })[0];
}

FD_INLINE float max_lane(Floats vector) {
  return across_lanes(vector, [](Floats a, Floats b) { return maximum(a, b); })[0];
}

// In place. Relative error under 3e-7 for x <= 88. Exactly 1 at 0, and exactly 0 below -87. The
// vectors go in step, as one alone is a chain too long for the CPU to overlap with the next.
template <int kCount>
FD_INLINE void exp(Floats (&x)[kCount]) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, with the exponent's bias.
  const Floats magic = splat(12582912.0f + 127);
  Floats shifted[kCount], r[kCount], series[kCount];
  FD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    shifted[i] = fma(x[i], splat(1.44269504f), magic);
    const Floats n = shifted[i] - magic;
    r[i] = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x[i]));
    series[i] = splat(1.0f / 720);
  }
  FD_UNROLL
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    FD_UNROLL
    for (int i = 0; i < kCount; ++i) series[i] = fma(series[i], r[i], splat(term));
    FD_UNROLL
    for (Floats& each : series) keep_place(each);
  }
  FD_UNROLL
  for (int i = 0; i < kCount; ++i)
    x[i] = x[i] < -87.0f ? Floats{} : series[i] * (Floats)((Words)shifted[i] << 23);
}

FD_INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  exp(one);
  return one[0];
}

// Within each four lanes, takes Run lanes of `a` and of `b` in turn, from lane First on.
template <int Run, int First, int... Lane>
FD_INLINE Words zip(Words a, Words b, std::integer_sequence<int, Lane...>) {
  constexpr auto source = [](int i) {
    return i / 4 * 4 + First + (Run == 1 ? i % 4 / 2 : i % 2) + i / Run % 2 * kLanes;
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{source(Lane)...});
#endif
}

// Writes 8 pairs, each a value of `a` and then one of `b`.
FD_INLINE void interleave(const Bf16* a, const Bf16* b, Bf16* pairs) {
  using Eight = uint16_t __attribute__((vector_size(16)));
  const Eight x = load_as<Eight>(a), y = load_as<Eight>(b);
#if defined(__clang__)
  const Eight both[2] = {__builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11),
                         __builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15)};
#else
  const Eight both[2] = {__builtin_shuffle(x, y, Eight{0, 8, 1, 9, 2, 10, 3, 11}),
                         __builtin_shuffle(x, y, Eight{4, 12, 5, 13, 6, 14, 7, 15})};
#endif
  std::memcpy(pairs, &both[0], sizeof(Eight));
  std::memcpy(pairs + 8, &both[1], sizeof(Eight));
}

// Reads 4 pairs from each of kLanes rows, and returns pair i of all the rows in pairs[i].
FD_INLINE void load_transposed(const Bf16* source, int64_t stride, Words (&pairs)[4]) {
  // Row 4 q + i goes into quarter q of m[i]. Shuffles within quarters then do the rest.
  Words m[4];
  FD_UNROLL
  for (int i = 0; i < 4; ++i) {
#if defined(__AVX2__)
    const auto quarter = [&](int q) { return load_as<__m128i>(source + (4 * q + i) * stride); };
#endif
#if defined(__AVX512F__)
    __m512i all = _mm512_inserti32x4(_mm512_castsi128_si512(quarter(0)), quarter(1), 1);
    m[i] = (Words)_mm512_inserti32x4(_mm512_inserti32x4(all, quarter(2), 2), quarter(3), 3);
#elif defined(__AVX2__)
    m[i] = (Words)_mm256_set_m128i(quarter(1), quarter(0));
#else
    m[i] = load_as<Words>(source + i * stride);
#endif
  }
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  const Words a = zip<1, 0>(m[0], m[1], lanes), b = zip<1, 2>(m[0], m[1], lanes);
  const Words c = zip<1, 0>(m[2], m[3], lanes), d = zip<1, 2>(m[2], m[3], lanes);
  pairs[0] = zip<2, 0>(a, c, lanes);
  pairs[1] = zip<2, 2>(a, c, lanes);
  pairs[2] = zip<2, 0>(b, d, lanes);
  pairs[3] = zip<2, 2>(b, d, lanes);
}

}  // namespace fd::FD_ISA
