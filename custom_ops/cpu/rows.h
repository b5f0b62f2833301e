// Kernels that treat each token on its own: embedding, norm and row selection.
#pragma once

#include "gemm.h"
#include "norm.h"

namespace fd::FD_ISA {

inline void embedding(const EmbeddingArgs& a) {
  parallel_for(a.tokens, 2, [&](int64_t token) {
    const int64_t id = a.row_of(token);
    if (id < 0 || id >= a.vocab) {
      require(a.first_id >= 0, "embedding: a token id is outside the vocabulary");
      return void(std::fill_n(a.out + token * a.hidden, a.hidden, 0));
    }
    const PackedLayout layout(a.vocab, a.hidden, a.coding);
    const Bf16* panel = a.packed + layout.panel_offset(id / kPanel);
    if (a.coding.coded()) {
      return decode_row(reinterpret_cast<const char*>(panel), id % kPanel, a.hidden,
                        {a.coding, a.hidden}, a.scale, a.out + token * a.hidden);
    }
    const auto copy_column = [&](const Bf16* lines, int64_t first, int64_t count) {
      for (int64_t i = 0; i < count; ++i) {
        a.out[token * a.hidden + first + i] =
            to_float(lines[i / 2 * kLine + id % kPanel * 2 + i % 2]) * a.scale;
      }
    };
    if (!a.coding.compact()) return copy_column(panel, 0, a.hidden);
    const Bf16* spare = a.packed + layout.spare_offset(id / kPanel);
    for (int64_t line = 0; line < a.hidden / 2; line += kQuadLines) {
      const int64_t record = line / kRecordLines;
      alignas(64) Bf16 plain[kQuadLines * kLine];
      read_quad(panel + record * kRecordSize, spare + record * kRecordQuads * kLine,
                line % kRecordLines / kQuadLines, plain);
      copy_column(plain, 2 * line, 2 * kQuadLines);
    }
  });
}

inline void add_rms_norm(const NormArgs& a) {
  parallel_for(a.tokens, 8, [&](int64_t token) {
    const int64_t row = token * a.hidden;
    for_vectors(a.hidden, [&](int64_t i, int lanes) {
      Floats value = load(a.residual + row + i, lanes);
      if (a.delta) value = fma(load(a.delta + row + i, lanes), splat(a.delta_scale), value);
      store(a.residual_out + row + i, value, lanes);
    });
    rms_norm(a.residual_out + row, a.weight, a.hidden, a.epsilon, a.out + row,
             a.out_fp32 ? a.out_fp32 + row : nullptr);
  });
}

inline void take_rows(const TakeRowsArgs& a) {
  parallel_for(a.count, 64, [&](int64_t i) {
    require(a.rows[i] >= 0 && a.rows[i] < a.source_rows, "take_rows: a row is out of range");
    std::memcpy(a.out + i * a.row_bytes, a.source + a.rows[i] * a.row_bytes, a.row_bytes);
  });
}

}  // namespace fd::FD_ISA
