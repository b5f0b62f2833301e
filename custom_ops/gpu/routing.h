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
  const auto tiles = [&](int side) { return ceil_div(a.tokens, side) * ceil_div(a.experts, side); };
  if (tiles(8) >= queue.compute_units) return launch(Router<8>{a}, tiles(8), threads, queue);
  if (2 * tiles(4) >= queue.compute_units) return launch(Router<4>{a}, tiles(4), threads, queue);
  launch(Router<2>{a}, tiles(2), threads, queue);
}

// A wave takes a token, and holds the scores of up to kExperts in registers.
template <int kExperts>
struct TopkSelect : TopkSelectArgs {
  static constexpr int kThreads = kWave, kOwn = kExperts / kWave;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int lane = lane_index(), count = experts;
    const float* row = logits + block_index() * experts;
    float scores[kOwn], offsets[kOwn] = {}, top = -kInfinity, total = 0;
    FD_UNROLL
    for (int i = 0; i < kOwn; ++i) scores[i] = row[least(i * kWave + lane, count - 1)];
    if (bias) {
      FD_UNROLL
      for (int i = 0; i < kOwn; ++i) offsets[i] = bias[least(i * kWave + lane, count - 1)];
    }
    FD_UNROLL
    for (float logit : scores) top = most(top, logit);
    top = reduce_lanes(top, Max());
    FD_UNROLL
    for (int i = 0; i < kOwn; ++i)
      total += scores[i] = i * kWave + lane < count ? expf(scores[i] - top) : 0;
    total = reduce_lanes(total, Add());
    // NaN ranks last, so the ids are distinct and in range whatever the logits.
    FD_UNROLL
    for (int i = 0; i < kOwn; ++i)
      scores[i] =
          i * kWave + lane < count ? fmaxf(scores[i] / total + offsets[i], -FLT_MAX) : -kInfinity;

    const int64_t first = block_index() * top_k;
    for (int pick = 0; pick < top_k; ++pick) {
      Rank own = 0;
      FD_UNROLL
      for (int i = 0; i < kOwn; ++i) own = most(own, rank_of(scores[i], i * kWave + lane));
      const int best = index_of(reduce_lanes(own, Max()));
      if (lane == pick % kWave) ids[first + pick] = best;
      FD_UNROLL
      for (int i = 0; i < kOwn; ++i) scores[i] = i * kWave + lane == best ? -kInfinity : scores[i];
    }
    const auto probability = [&](int pick) { return expf(row[ids[first + pick]] - top) / total; };
    float chosen = 0;
    for (int pick = lane; pick < top_k; pick += kWave) chosen += probability(pick);
    chosen = reduce_lanes(chosen, Add());
    const float divisor = normalize && chosen != 0 ? chosen : 1;
    for (int pick = lane; pick < top_k; pick += kWave)
      weights[first + pick] = probability(pick) / divisor;
  }
};

inline void topk_select(const TopkSelectArgs& a, const Queue& queue) {
  if (a.experts > 1024) throw std::invalid_argument("a GPU routes among at most 1024 experts");
  a.experts <= 256 ? launch(TopkSelect<256>{a}, a.tokens, queue.wave, queue)
                   : launch(TopkSelect<1024>{a}, a.tokens, queue.wave, queue);
}

}  // namespace fd::gpu
