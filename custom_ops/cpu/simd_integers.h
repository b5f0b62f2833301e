// The vector primitives that coded weights need.
#pragma once

#include <type_traits>

#include "simd.h"

namespace fd::FD_ISA {

using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));

// Each lane's two signed 16-bit products, added.
FD_INLINE Words multiply_pairs(Words a, Words b) {
#if defined(__AVX512F__)
  return (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__SSE2__) && !defined(__AVX2__)
  return (Words)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__AVX2__)
  return (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  return (Words)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16)) +
         (Words)(((Ints)a >> 16) * ((Ints)b >> 16));
#endif
}

FD_INLINE void accumulate_pairs(Words& sum, Words a, Words b) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  Words products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(a), "v"(b));
#else
  sum += multiply_pairs(a, b);
#endif
}

#if defined(__AVX512VNNI__)
constexpr bool kByteSumsInHalves = false;
#else
constexpr bool kByteSumsInHalves = true;
#endif

// Adds the bytes of `a`, below 128, times the signed ones of `b`: four to each lane of `sum`, or if
// kByteSumsInHalves two to each of its 16-bit halves.
FD_INLINE void accumulate_bytes(Words& sum, Words a, Words b) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  Words products;
  asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(a), "v"(b));
#else
  using Signed = int16_t __attribute__((vector_size(sizeof(Pairs))));
  const Pairs low = (Pairs)((Signed)((Pairs)b << 8) >> 8), high = (Pairs)((Signed)b >> 8);
  sum = (Words)((Pairs)sum + ((Pairs)a & 0xff) * low + ((Pairs)a >> 8) * high);
#endif
}

// Stores integers that fit kBytes, 1 or 2.
template <int kBytes>
FD_INLINE void store_narrow(char* target, Ints values) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  __m128i narrow = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                                   _mm256_extracti128_si256((__m256i)values, 1));
  if (kBytes == 1) narrow = _mm_packs_epi16(narrow, narrow);
  std::memcpy(target, &narrow, kBytes * kLanes);
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const auto narrow =
      __builtin_convertvector(values, std::conditional_t<kBytes == 1, Bytes, Halves>);
  std::memcpy(target, &narrow, sizeof narrow);
#endif
}

// Adding this rounds a value below 2^22 to an integer, ties to even, and leaves it in the low bits.
constexpr float kRounder = 12582912.0f;
FD_INLINE Floats nearest(Floats value) { return value + kRounder - kRounder; }
FD_INLINE Ints nearest_integers(Floats value) {
  return (Ints)((Words)(value + kRounder) - (Words)splat(kRounder));
}

FD_INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }
FD_INLINE Ints maximum(Ints a, Ints b) { return a > b ? a : b; }

}  // namespace fd::FD_ISA
