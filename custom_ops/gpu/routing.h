// Router logits and the choice of experts, all in fp32.
#pragma once

#include "common/routing.h"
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

// A wave takes a token, and holds the keys of up to kExperts in registers.
template <int kExperts>
struct TopkSelect : TopkSelectArgs {
  static constexpr int kThreads = kWave, kOwn = kExperts / kWave;
  static_assert(kMaxExpertGroups <= kWave);

  struct Shared {
    float scores[kExperts], keys[kExperts], group_keys[kMaxExpertGroups];
    int picks[kExperts];
  };

  static FD_DEVICE int own_expert(int i) { return i * kWave + lane_index(); }

  FD_DEVICE void operator()(Shared& shared) const {
    const int64_t token = block_index();
    float keys[kOwn];
    score_experts(token, keys, shared);
    barrier();
    if (spread) {
      for (int e = lane_index(); e < experts; e += kWave) spread[token * experts + e] = 0;
    }
    const bool padding = live && live[token] < 0;
    const bool chosen = !padding && keep_best_groups(keys, shared);
    const float total = chosen ? pick_best(keys, shared) : 0;
    barrier();
    for (int pick = lane_index(); pick < top_k; pick += kWave) {
      const int expert = chosen ? shared.picks[pick] : padding ? -1 : pick;
      const float weight = chosen ? weight_of(shared.scores[expert], total, *this) : 1.0f / top_k;
      write_pick(*this, token, pick, expert, weight, [](int* at) { return atomic_add(at, 1); });
    }
  }

  FD_DEVICE void load_own(const float* row, float (&values)[kOwn]) const {
    FD_UNROLL
    for (int i = 0; i < kOwn; ++i) values[i] = row[least<int>(own_expert(i), experts - 1)];
  }

  FD_DEVICE void softmax(float (&scores)[kOwn]) const {
    float top = -kInfinity, total = 0;
    FD_UNROLL
    for (float logit : scores) top = most(top, logit);
    top = reduce_lanes(top, Max());
    FD_UNROLL
    for (int i = 0; i < kOwn; ++i)
      total += scores[i] = own_expert(i) < experts ? expf(scores[i] - top) : 0;
    total = reduce_lanes(total, Add());
    FD_UNROLL
    for (float& score : scores) score /= total;
  }

  FD_DEVICE void score_experts(int64_t token, float (&keys)[kOwn], Shared& shared) const {
    const bool given = scoring == Scoring::kGiven;
    float scores[kOwn], offsets[kOwn] = {};
    load_own(logits + token * experts, scores);
    if (bias) load_own(given ? bias + token * experts : bias, offsets);
    if (scoring == Scoring::kSoftmax) softmax(scores);
    if (scoring == Scoring::kSigmoid) {
      FD_UNROLL
      for (float& score : scores) score = 1 / (1 + expf(-score));
    }
    FD_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const float key = key_of(given ? offsets[i] : scores[i] + offsets[i]);
      shared.keys[own_expert(i)] = keys[i] = own_expert(i) < experts ? key : kExcluded;
      shared.scores[own_expert(i)] = scores[i];
    }
  }

  // Excludes the experts outside the best groups. False if too few groups are finite.
  FD_DEVICE bool keep_best_groups(float (&keys)[kOwn], Shared& shared) const {
    if (scoring == Scoring::kSoftmax && groups == kept_groups) return true;
    const int count = groups, size = static_cast<int>(experts) / count;
    int team = kWave;  // lanes to a group; those left over repeat the last group
    while (team * count > kWave) team /= 2;
    const int group = least(lane_index() / team, count - 1);
    BestTwo best;
    for (int i = lane_index() & (team - 1); i < size; i += team)
      best.add(shared.keys[group * size + i]);
    for (int bit = 1; bit < team; bit *= 2) {
      const BestTwo other = shuffle(best, lane_index() ^ bit);
      best.add(other.first), best.add(other.second);
    }
    const bool leads = lane_index() == group * team;
    if (leads) shared.group_keys[group] = best.group_key(scoring);
    barrier();
    const Standing standing = standing_of(group, shared.group_keys, count);
    const uint32_t kept =
        reduce_lanes(leads && standing.ahead < kept_groups ? 1u << group : 0, Add());
    FD_UNROLL
    for (int i = 0; i < kOwn; ++i)
      keys[i] = kept >> least(own_expert(i) / size, count - 1) & 1 ? keys[i] : kExcluded;
    return standing.finite >= kept_groups;
  }

  // Fills shared.picks, and returns the sum of their scores.
  FD_DEVICE float pick_best(float (&keys)[kOwn], Shared& shared) const {
    float total = 0;
    for (int pick = 0; pick < top_k; ++pick) {
      Rank own = 0;
      FD_UNROLL
      for (int i = 0; i < kOwn; ++i) own = most(own, rank_of(keys[i], own_expert(i)));
      const int best = index_of(reduce_lanes(own, Max()));
      if (lane_index() == 0) shared.picks[pick] = best;
      total += shared.scores[best];
      FD_UNROLL
      for (int i = 0; i < kOwn; ++i) keys[i] = own_expert(i) == best ? kExcluded : keys[i];
    }
    return total;
  }
};

inline void topk_select(const TopkSelectArgs& a, const Queue& queue) {
  if (a.experts > 1024) throw std::invalid_argument("a GPU routes among at most 1024 experts");
  a.experts <= 256 ? launch(TopkSelect<256>{a}, a.tokens, queue.wave, queue)
                   : launch(TopkSelect<1024>{a}, a.tokens, queue.wave, queue);
}

}  // namespace fd::gpu
