// Kernels that treat each token on its own, a workgroup each: embedding, norm and row selection.
#pragma once

#include "coded.h"

namespace fd::gpu {

constexpr int kRowThreads = 1024;

// It follows the length of a row alone, since it sets the order of a norm's sum.
inline int row_threads(int64_t items, const Queue& queue) {
  return least<int64_t>(kRowThreads, round_up(most<int64_t>(1, items), queue.wave));
}

template <class Coded>
struct Embedding : EmbeddingArgs {
  static constexpr int kThreads = kRowThreads;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int64_t token = block_index();
    const int id = row_of(token);
    const Weights table = Weights::packed(packed, vocab, hidden, coding);
    for (int i = thread_index() * kGroup; i < hidden; i += block_threads() * kGroup) {
      Floats<kGroup> values{};
      if (id >= 0 && id < vocab) {
        const Place place{id % kPanel, i % kTileDepth / kGroup};
        const int tile = i / kTileDepth;
        if constexpr (kIsCoded<Coded>) {
          const Coded own(table, 0, id / kPanel, place);
          values = Coded::values(own.codes(tile), own.scale(table, tile));
        } else {
          values =
              load<kGroup>(table.at(0, id / kPanel, place) + tile * table.tile_stride(), kGroup);
        }
      }
      FD_UNROLL
      for (float& value : values.at) value *= scale;
      store(out + token * hidden + i, values, hidden - i);
    }
  }
};

inline void embedding(const EmbeddingArgs& a, const Queue& queue) {
  with_format(a.coding.format, [&](auto format) {
    launch(Embedding<decltype(format)>{a}, a.tokens, row_threads(ceil_div(a.hidden, kGroup), queue),
           queue);
  });
}

struct AddRmsNorm : NormArgs {
  static constexpr int kThreads = kRowThreads;

  struct Shared {
    float waves[kMaxWaves];
  };

  FD_DEVICE void operator()(Shared& shared) const {
    has_whole_runs(hidden, residual, delta, weight, residual_out, out, out_fp32)
        ? compute<true>(shared)
        : compute<false>(shared);
  }

  template <bool kWhole>
  FD_DEVICE void compute(Shared& shared) const {
    const int64_t row = block_index() * hidden;
    const int first = thread_index() * kGroup, step = block_threads() * kGroup;
    float squares = 0;
    Floats<kGroup> kept{}, weights{};  // all that a thread has, up to a hidden size of 8192
    for (int i = first; i < hidden; i += step) {
      if (i == first) weights = load<kGroup, kWhole>(weight + i, hidden - i);
      auto values = load<kGroup, kWhole>(residual + row + i, hidden - i);
      if (delta) {
        const auto added = load<kGroup, kWhole>(delta + row + i, hidden - i);
        FD_UNROLL
        for (int j = 0; j < kGroup; ++j)
          values.at[j] = fmaf(added.at[j], delta_scale, values.at[j]);
      }
      store<kWhole>(residual_out + row + i, values, hidden - i);
      FD_UNROLL
      for (float value : values.at) squares = fmaf(value, value, squares);
      if (i == first) kept = values;
    }
    const float scale = 1 / sqrtf(reduce_block(squares, Add(), shared.waves) / hidden + epsilon);
    for (int i = first; i < hidden; i += step) {
      if (i != first) {
        kept = load<kGroup, kWhole>(residual_out + row + i, hidden - i);
        weights = load<kGroup, kWhole>(weight + i, hidden - i);
      }
      FD_UNROLL
      for (int j = 0; j < kGroup; ++j) kept.at[j] = kept.at[j] * scale * weights.at[j];
      store<kWhole>(out + row + i, kept, hidden - i);
      if (out_fp32) store<kWhole>(out_fp32 + row + i, kept, hidden - i);
    }
  }
};

inline void add_rms_norm(const NormArgs& a, const Queue& queue) {
  launch(AddRmsNorm{a}, a.tokens, row_threads(ceil_div(a.hidden, kGroup), queue), queue);
}

struct TakeRows : TakeRowsArgs {
  static constexpr int kThreads = kRowThreads, kBytes = sizeof(Vector);
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int64_t row = rows[block_index()];
    const bool exists = row >= 0 && row < source_rows;
    for (int64_t i = thread_index() * kBytes; i < row_bytes; i += block_threads() * kBytes) {
      store_run(out + block_index() * row_bytes + i,
                load_run<kBytes>(source + row * row_bytes + i, exists ? row_bytes - i : 0),
                row_bytes - i);
    }
  }
};

inline void take_rows(const TakeRowsArgs& a, const Queue& queue) {
  launch(TakeRows{a}, a.count, row_threads(ceil_div(a.row_bytes, TakeRows::kBytes), queue), queue);
}

}  // namespace fd::gpu
