// Weights as codes of 8 or 4 bits, with a scale for each output and group of k.
//
// An output's codes come in 32-bit words. On the CPU a panel is a record for each group: 16 scales,
// then lines of one word for each output. On a GPU it is spans of 64 vectors, in which a lane finds
// its 8 codes for several tiles of k, and then the scales as [group][16].
#pragma once

#include "kernels.h"

namespace fd {

// Coded weights are padded with zeros to a multiple of this, and groups are multiples of it.
constexpr int kCodedDepth = kGpuDepth;
// Longer groups would overflow the CPU's integer sums.
constexpr int kMaxInt8Group = 256, kInt4Group = 32;

constexpr int code_bits(Format format) { return format == Format::kInt4 ? 4 : 8; }
constexpr int word_codes(Format format) { return 32 / code_bits(format); }
// Integers are stored plus this.
constexpr int code_offset(Format format) { return 1 << (code_bits(format) - 1); }
// FP8 keeps a checkpoint's fp32 scales, and the others have bf16 ones.
constexpr int scale_bytes(Format format) { return format == Format::kFp8 ? 4 : 2; }

// The lowest bit of a word's i-th code. One mask then leaves neighbours, as dot products take them.
constexpr int code_shift(Format format, int i) {
  return format == Format::kInt4   ? i % 4 * 8 + i / 4 * 4
         : format == Format::kInt8 ? i % 2 * 16 + i / 2 * 8
                                   : i * 8;
}

constexpr uint32_t code_at(Format format, uint32_t word, int i) {
  return word >> code_shift(format, i) & ((1 << code_bits(format)) - 1);
}

// An e4m3 code's bits, moved into a float's, are 2^-120 times its value, subnormals included.
constexpr uint32_t kE4m3Bits = 0x87f00000;

// A word's i-th weight before its scale. No FP8 instruction is used, as gfx942's mean other values.
constexpr float code_value(Format format, uint32_t word, int i) {
  if (format != Format::kFp8)
    return static_cast<float>(code_at(format, word, i)) - code_offset(format);
  const uint32_t bits = static_cast<int32_t>(code_at(format, word, i) << 24) >> 4 & kE4m3Bits;
  return __builtin_bit_cast(float, bits) * 0x1p120f;
}

// The position of a panel in a CPU's matrix of `n` rows: cpu/kernels.h says why.
constexpr int64_t cpu_panel_order(int64_t panel, int64_t n) {
  return panel % (kBlock / kPanel) * ceil_div(n, kBlock) + panel / (kBlock / kPanel);
}

// Where things lie in a panel, in bytes.
struct CodedLayout : Coding {
  int depth, groups;

  constexpr CodedLayout(Coding coding, int64_t k)
      : Coding(coding), depth(round_up(k, kCodedDepth)), groups(group_of(depth - 1) + 1) {}

  // The first k of a group, up to `groups`.
  constexpr int start(int index) const {
    return index == 0 ? 0 : index == groups ? depth : index * group - phase;
  }

  constexpr int64_t code_bytes(int64_t k) const { return k * code_bits(format) * (kPanel / 8); }
  constexpr int group_scale_bytes() const { return kPanel * scale_bytes(format); }

  constexpr int64_t record(int index) const {
    return int64_t{index} * group_scale_bytes() + code_bytes(start(index));
  }

  // The word that holds a row's code for `k`.
  constexpr int64_t cpu_word(int row, int k) const {
    return (group_of(k) + 1) * int64_t{group_scale_bytes()} +
           (k / word_codes(format) * int64_t{kPanel} + row) * 4;
  }

  constexpr int64_t gpu_scales() const { return round_up(code_bytes(depth), 1024); }

  constexpr int64_t panel_bytes(bool on_gpu) const {
    return on_gpu ? gpu_scales() + int64_t{groups} * group_scale_bytes() : record(groups);
  }
};

}  // namespace fd
