// The shape of packed weights. In bf16 it is [matrices, panels, steps of k, a step's weights], and
// in the coded formats [matrices, panels, a panel's bytes].
#pragma once

#include "common/coding.h"
#include "cpu/kernels.h"
#include "op.h"

namespace fd {

// From an op's attribute: format, group and phase.
inline Coding coding_of(const std::vector<int>& values) {
  require(values.size() == 3 && values[0] >= 0 && values[0] <= static_cast<int>(Format::kCompact),
          "a weight's format is unknown");
  const Coding coding{static_cast<Format>(values[0]), values[1], values[2]};
  if (!coding.coded()) return coding;
  const bool fp8 = coding.format == Format::kFp8;
  const int longest = fp8 ? 1 << 24 : coding.format == Format::kInt8 ? kMaxInt8Group : kInt4Group;
  require(coding.group >= kCodedDepth && coding.group <= longest &&
              !(coding.group & (coding.group - 1)) && coding.phase >= 0 &&
              coding.phase < coding.group && coding.phase % kCodedDepth == 0,
          "a weight's groups do not suit its format");
  return coding;
}

inline Shape packed_shape(bool on_gpu, int64_t matrices, int64_t n, int64_t k, Coding coding) {
  const int64_t depth = on_gpu ? kGpuDepth : kCpuDepth, panels = round_up(n, kBlock) / kPanel;
  if (coding.compact()) {
    require(!on_gpu && k % (2 * kQuadLines) == 0,
            "a compact weight must be on the CPU, with a multiple of 8 columns");
    return {matrices, panels, compact_lines(k), kLine};
  }
  if (!coding.coded()) return {matrices, panels, ceil_div(k, depth), depth * kPanel};
  require(k <= 1 << 26, "a coded weight has more than 2^26 columns");
  return {matrices, panels, CodedLayout(coding, k).panel_bytes(on_gpu)};
}

inline Bf16* packed_data(const Op& op, const Tensor& tensor, const char* name, int64_t matrices,
                         int64_t n, int64_t k, Coding coding = {}) {
  require(n > 0 && k > 0, "a weight must have at least one row and one column");
  const Shape shape = packed_shape(op.gpu(), matrices, n, k, coding);
  if (coding.coded())
    return reinterpret_cast<Bf16*>(op.data<uint8_t>(tensor, name, {shape[0], shape[1], shape[2]}));
  return op.data<Bf16>(tensor, name, {shape[0], shape[1], shape[2], shape[3]});
}

}  // namespace fd
