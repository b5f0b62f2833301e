// Router logits and the choice of experts, all in fp32.
#pragma once

#include <cfloat>

#include "ranking.h"
#include "rows.h"

namespace fd::gpu {

constexpr int kRouterThreads = 256, kRouterRun = 4;

// A workgroup takes kSide tokens by kSide experts, and its threads share out the hidden size in
// the same way whatever kSide is.
template <int kSide>
struct Router : RouterArgs {
  static constexpr int kThreads = kRouterThreads, kLogits = kSide * kSide;

  struct Shared {
    float waves[kThreads / kWave][kLogits];
  };

  FD_DEVICE void operator()(Shared& shared) const {
    has_whole_runs(hidden, x, weight) ? compute<true>(shared) : compute<false>(shared);
  }

  template <bool kWhole>
  FD_DEVICE void compute(Shared& shared) const {
    const int across = ceil_div(experts, kSide);
    const int64_t token = block_index() / across * kSide, expert = block_index() % across * kSide;
    float sums[kLogits] = {};
    FD_UNROLL_BY(kSide > 2 ? 1 : 4)
    for (int i = thread_index() * kRouterRun; i < hidden; i += block_threads() * kRouterRun) {
      Floats<kRouterRun> inputs[kSide], weights[kSide];
      FD_UNROLL
      for (int s = 0; s < kSide; ++s) {
        inputs[s] =
            load<kRouterRun, kWhole>(x + least(token + s, tokens - 1) * hidden + i, hidden - i);
        weights[s] = load<kRouterRun, kWhole>(weight + least(expert + s, experts - 1) * hidden + i,
                                              hidden - i);
      }
      FD_UNROLL
      for (int n = 0; n < kLogits; ++n) {
        FD_UNROLL
        for (int j = 0; j < kRouterRun; ++j)
          sums[n] = fmaf(inputs[n / kSide].at[j], weights[n % kSide].at[j], sums[n]);
      }
    }
    FD_UNROLL
    for (int n = 0; n < kLogits; ++n) {
      const float sum = reduce_lanes(sums[n], Add());
      if (lane_index() == 0) shared.waves[wave_index()][n] = sum;
    }
    barrier();
    for (int n = thread_index(); n < kLogits; n += block_threads()) {
      float sum = 0;
      for (int wave = 0; wave < block_waves(); ++wave) sum += shared.waves[wave][n];
      if (token + n / kSide < tokens && expert + n % kSide < experts)
        logits[(token + n / kSide) * experts + expert + n % kSide] = sum;
    }
  }
};

inline void router(const RouterArgs& a, const Queue& queue) {
  const int threads = least(kRouterThreads, row_threads(ceil_div(a.hidden, kRouterRun), queue));
  const int64_t tiles = ceil_div(a.tokens, 8) * ceil_div(a.experts, 8);
  if (tiles >= queue.compute_units) return launch(Router<8>{a}, tiles, threads, queue);
  launch(Router<2>{a}, ceil_div(a.tokens, 2) * ceil_div(a.experts, 2), threads, queue);
}

// A wave takes a token. Each pick is the best expert that ranks below the one before.
struct TopkSelect : TopkSelectArgs {
  static constexpr int kThreads = kWave;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int lane = lane_index();
    const float* row = logits + block_index() * experts;
    float top = -kInfinity, total = 0;
    for (int e = lane; e < experts; e += kWave) top = most(top, row[e]);
    top = reduce_lanes(top, Max());
    for (int e = lane; e < experts; e += kWave) total += expf(row[e] - top);
    total = reduce_lanes(total, Add());
    const auto probability = [&](int e) { return expf(row[e] - top) / total; };
    // NaN ranks last, so the ids are distinct and in range whatever the logits.
    const auto best_below = [&](Rank bar) {
      Rank best = 0;
      for (int e = lane; e < experts; e += kWave) {
        const float score = probability(e) + (bias ? bias[e] : 0);
        const Rank rank = rank_of(score > -FLT_MAX ? score : -FLT_MAX, e);
        if (rank < bar) best = most(best, rank);
      }
      return best;
    };

    const int64_t first = block_index() * top_k;
    Rank own = best_below(~Rank{0});
    float chosen = 0;
    for (int pick = 0; pick < top_k; ++pick) {
      const Rank best = reduce_lanes(own, Max());
      chosen += probability(index_of(best));
      if (lane == pick % kWave) ids[first + pick] = index_of(best);
      if (own == best) own = best_below(best);
    }
    const float divisor = normalize && chosen != 0 ? chosen : 1;
    for (int pick = lane; pick < top_k; pick += kWave)
      weights[first + pick] = probability(ids[first + pick]) / divisor;
  }
};

inline void topk_select(const TopkSelectArgs& a, const Queue& queue) {
  launch(TopkSelect{a}, a.tokens, queue.wave, queue);
}

}  // namespace fd::gpu
