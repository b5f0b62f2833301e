// The shape of packed weights: [matrices, panels, pairs of k, kLine].
#pragma once

#include "op.h"

namespace fd {

inline Shape packed_shape(int64_t matrices, int64_t n, int64_t k) {
  return {matrices, round_up(n, kBlock) / kPanel, ceil_div(k, 2), kLine};
}

inline Bf16* packed_data(const Tensor& tensor, const char* name, int64_t matrices, int64_t n,
                         int64_t k) {
  require(n > 0 && k > 0, "a weight must have at least one row and one column");
  const Shape shape = packed_shape(matrices, n, k);
  return data<Bf16>(tensor, name, {shape[0], shape[1], shape[2], shape[3]});
}

}  // namespace fd
