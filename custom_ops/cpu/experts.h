// The grouped expert FFN, and the weighted sum of its rows.
#pragma once

#include <optional>
#include <vector>

#include "gemm.h"

namespace fd::FD_ISA {

// The picks (token * top_k + rank) sorted by expert, and cut into bands of one task's height.
struct PicksByExpert {
  struct Band {
    int64_t expert, first;
    int count;
  };
  std::vector<int64_t> picks;
  std::vector<Band> bands;
  int64_t experts = 0;  // that have a pick

  explicit PicksByExpert(const ExpertFfnArgs& a) {
    const int64_t total = a.tokens * a.top_k;
    const auto expert_of = [&](int64_t pick) { return a.ids ? a.ids[pick] : 0; };
    std::vector<int64_t> starts(a.experts + 1);
    for (int64_t pick = 0; pick < total; ++pick) {
      const int64_t expert = expert_of(pick);
      require(expert >= -1 && expert < a.experts, "expert_ffn: an expert id is out of range");
      if (expert >= 0) ++starts[expert + 1];
    }
    for (int64_t expert = 0; expert < a.experts; ++expert) {
      const int64_t count = starts[expert + 1], end = starts[expert + 1] += starts[expert];
      if (count == 0) continue;
      ++experts;
      const int64_t height = band_rows(count);
      for (int64_t first = starts[expert]; first < end; first += height) {
        bands.push_back({expert, first, static_cast<int>(std::min(height, end - first))});
      }
    }
    picks.resize(starts.back());
    for (int64_t pick = 0; pick < total; ++pick) {
      if (expert_of(pick) >= 0) picks[starts[expert_of(pick)]++] = pick;
    }
  }
};

// Multiplies each band by its expert's [outputs, k] matrix. input(i) is the row of the i-th sorted
// pick, and output(i, column, sums) receives kBlock of its results.
template <class Input, class Output>
void multiply_grouped(const PicksByExpert& sorted, const Bf16* weights, int64_t outputs, int64_t k,
                      Coding coding, const Input& input, const Output& output) {
  const PackedLayout layout(outputs, k, coding);
  const int64_t blocks = layout.blocks, tasks = sorted.bands.size() * blocks;
  const auto matrix_of = [&](int64_t task) {
    return weights + sorted.bands[task / blocks].expert * layout.matrix;
  };
  parallel_for(tasks, [&](int64_t task) {
    const PicksByExpert::Band& band = sorted.bands[task / blocks];
    const Activation* rows[kTaskRows];
    for (int r = 0; r < band.count; ++r) rows[r] = input(band.first + r);
    alignas(64) float sums[kTaskRows * kBlock];
    const int64_t next = std::min(task + 1, tasks - 1);
    multiply_block(rows, band.count, layout, matrix_of(task), task % blocks, sums,
                   matrix_of(next) + next % blocks * layout.panel);
    for (int r = 0; r < band.count; ++r)
      output(band.first + r, task % blocks * kBlock, sums + r * kBlock);
  });
}

FD_INLINE Floats silu(Floats x) { return x / (1.0f + exp(-maximum(x, splat(-88.0f)))); }

inline void expert_ffn(const ExpertFfnArgs& a) {
  const PicksByExpert sorted(a);
  if (a.ids) __atomic_fetch_add(a.experts_read, sorted.experts, __ATOMIC_RELAXED);
  const Activations x(a.x, a.tokens, a.hidden, a.hidden, a.gate_up_coding),
      inner(sorted.picks.size(), a.width);

  multiply_grouped(
      sorted, a.gate_up, 2 * round_up(a.width, kPanel), a.hidden, a.gate_up_coding,
      [&](int64_t i) { return x.row(sorted.picks[i] / a.top_k); },
      [&](int64_t i, int64_t column, const float* sums) {
        for (int j = 0; j < kBlock / 2; j += kLanes) {
          const float* gate = sums + j / kPanel * 2 * kPanel + j % kPanel;
          store_activation(inner.row(i) + column / 2 + j, silu(load(gate)) * load(gate + kPanel));
        }
      });

  std::optional<Activations> coded;
  if (a.down_coding.coded())
    coded.emplace(inner.row(0), sorted.picks.size(), a.width, inner.stride(), a.down_coding);
  multiply_grouped(
      sorted, a.down, a.hidden, a.width, a.down_coding,
      [&](int64_t i) { return (coded ? *coded : inner).row(i); },
      [&](int64_t i, int64_t column, const float* sums) {
        Bf16* out = a.out + sorted.picks[i] * a.hidden + column;
        for_vectors(std::min<int64_t>(kBlock, a.hidden - column),
                    [&](int64_t j, int lanes) { store(out + j, load(sums + j), lanes); });
      });

  for (int64_t pick = 0; a.ids && !a.sparsity && pick < a.tokens * a.top_k; ++pick) {
    if (a.ids[pick] < 0) std::fill_n(a.out + pick * a.hidden, a.hidden, 0);
  }
}

inline void combine(const CombineArgs& a) {
  parallel_for(a.tokens, 4, [&](int64_t token) {
    struct Term {
      const Bf16* row;
      float weight;
    };
    thread_local std::vector<Term> kept;
    std::vector<Term>& terms = kept;
    terms.clear();
    for (int64_t pick = token * a.top_k; pick < (token + 1) * a.top_k; ++pick) {
      if (a.row_of(pick) >= 0)
        terms.push_back({a.rows + a.row_of(pick) * a.hidden, a.weights[pick]});
    }
    const Term *first = terms.data(), *end = first + terms.size();
    const int64_t next_token = a.top_k * a.hidden;
    for_vectors(a.hidden, [&](int64_t i, int lanes) {
      Floats sum{};
      for (const Term* term = first; term != end; ++term) {
        __builtin_prefetch(term->row + next_token + i);
        sum = fma(splat(term->weight), load(term->row + i, lanes), sum);
      }
      store(a.out + token * a.hidden + i, sum, lanes);
    });
  });
}

}  // namespace fd::FD_ISA
