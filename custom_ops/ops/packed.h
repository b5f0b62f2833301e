// The shape of packed weights: [matrices, blocks of outputs, pairs of k, 2 kBlock].
#pragma once

#include "op.h"

namespace fd {

inline Shape packed_shape(int64_t matrices, int64_t n, int64_t k) {
  return {matrices, ceil_div(n, kBlock), ceil_div(k, 2), 2 * kBlock};
}

inline Bf16* packed_data(const Tensor& tensor, const char* name, int64_t matrices, int64_t n, int64_t k) {
  require(n > 0 && k > 0, "a weight must have at least one row and one column");
  return data<Bf16>(tensor, name, {matrices, ceil_div(n, kBlock), ceil_div(k, 2), 2 * kBlock});
}

}  // namespace fd
