// The shape of packed weights: [matrices, panels, steps of k, a step's weights].
#pragma once

#include "op.h"

namespace fd {

inline Shape packed_shape(const Op& op, int64_t matrices, int64_t n, int64_t k) {
  const int depth = op.gpu() ? kGpuDepth : kCpuDepth;
  return {matrices, round_up(n, kBlock) / kPanel, ceil_div(k, depth), depth * kPanel};
}

inline Bf16* packed_data(const Op& op, const Tensor& tensor, const char* name, int64_t matrices,
                         int64_t n, int64_t k) {
  require(n > 0 && k > 0, "a weight must have at least one row and one column");
  const Shape shape = packed_shape(op, matrices, n, k);
  return op.data<Bf16>(tensor, name, {shape[0], shape[1], shape[2], shape[3]});
}

}  // namespace fd
