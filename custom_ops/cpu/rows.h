// Kernels that treat each token on its own: embedding, norm and row selection.
#pragma once

#include <cmath>

#include "gemm.h"

namespace fd::FD_ISA {

inline void embedding(const EmbeddingArgs& a) {
  parallel_for(a.tokens, 2, [&](int64_t token) {
    const int64_t id = a.row_of(token);
    if (id < 0 || id >= a.vocab) {
      require(a.first_id >= 0, "embedding: a token id is outside the vocabulary");
      return void(std::fill_n(a.out + token * a.hidden, a.hidden, 0));
    }
    const Bf16* panel =
        a.packed + PackedLayout(a.vocab, a.hidden, a.coding).panel_offset(id / kPanel);
    if (a.coding.coded()) {
      return decode_row(reinterpret_cast<const char*>(panel), id % kPanel, a.hidden,
                        {a.coding, a.hidden}, a.scale, a.out + token * a.hidden);
    }
    const Bf16* column = panel + id % kPanel * 2;
    for (int64_t i = 0; i < a.hidden; ++i) {
      a.out[token * a.hidden + i] = to_float(column[i / 2 * kLine + i % 2]) * a.scale;
    }
  });
}

inline void add_rms_norm(const NormArgs& a) {
  parallel_for(a.tokens, 8, [&](int64_t token) {
    const int64_t row = token * a.hidden;
    Floats squares{};
    for_vectors(a.hidden, [&](int64_t i, int lanes) {
      Floats value = load(a.residual + row + i, lanes);
      if (a.delta) value = fma(load(a.delta + row + i, lanes), splat(a.delta_scale), value);
      store(a.residual_out + row + i, value, lanes);
      squares = fma(value, value, squares);
    });
    const float scale = 1 / std::sqrt(sum_lanes(squares) / a.hidden + a.epsilon);
    for_vectors(a.hidden, [&](int64_t i, int lanes) {
      const Floats value =
          load(a.residual_out + row + i, lanes) * scale * load(a.weight + i, lanes);
      store(a.out + row + i, value, lanes);
      if (a.out_fp32) store(a.out_fp32 + row + i, value, lanes);
    });
  });
}

inline void take_rows(const TakeRowsArgs& a) {
  parallel_for(a.count, 64, [&](int64_t i) {
    require(a.rows[i] >= 0 && a.rows[i] < a.source_rows, "take_rows: a row is out of range");
    std::memcpy(a.out + i * a.row_bytes, a.source + a.rows[i] * a.row_bytes, a.row_bytes);
  });
}

}  // namespace fd::FD_ISA
