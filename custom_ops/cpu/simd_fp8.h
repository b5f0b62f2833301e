// The exact product of e4m3 codes and bf16 inputs. A term is what one instruction takes of a word
// of four codes: two of them with the bf16 dot product, and otherwise one.
#pragma once

#include "common/coding.h"
#include "simd.h"

namespace fd::FD_ISA {

#ifdef FD_BF16_DOT

constexpr float kFp8InputScale = 1;

// The first term is the even codes, so of four inputs the middle two change places.
FD_INLINE void store_fp8_inputs(Bf16* target, Floats inputs) {
  store_exact(target, _mm512_maskz_permute_ps(0xffff, inputs, _MM_SHUFFLE(3, 1, 2, 0)));
}

// The dot product would take a subnormal for zero, so the codes get bf16's exponent bias. For each
// of the subnormal ones, the table instead adds what makes it normal.
FD_INLINE Words fp8_term(Words codes, int term) {
  alignas(64) static constexpr Bf16 kBiases[32] = {0,      0x3af0, 0x3b60, 0x3b90, 0x3bc0,
                                                   0x3bd0, 0x3be0, 0x3bf0, 0x3c00};
  const __m512i sizes = _mm512_min_epu8((__m512i)(codes & 0x7f7f7f7f), _mm512_set1_epi8(8));
  const __m512i biases = _mm512_permutexvar_epi16(term ? _mm512_srli_epi16(sizes, 8) : sizes,
                                                  load_as<__m512i>(kBiases));
  const __m512i moved = _mm512_srai_epi16((__m512i)(term ? codes : codes << 8), 4);
  return ((Words)moved & 0x87f087f0) + (Words)biases;
}

FD_INLINE void accumulate_fp8(Floats& sum, Words term, Words inputs) {
  accumulate_dot(sum, term, inputs);
}

#else

// On the inputs and again on the sum, this makes up the codes' factor of 2^-120, and keeps products
// normal.
constexpr float kFp8InputScale = 0x1p60f;

FD_INLINE void store_fp8_inputs(float* target, Floats inputs) {
  store(target, inputs * kFp8InputScale);
}

FD_INLINE Words fp8_term(Words codes, int term) {
  return (Words)((Ints)(codes << (24 - 8 * term)) >> 4) & kE4m3Bits;
}

FD_INLINE void accumulate_fp8(Floats& sum, Words term, Words inputs) {
  accumulate(sum, (Floats)term, (Floats)inputs);
}

#endif

}  // namespace fd::FD_ISA
