// Counting picks, and the choice among an expert's copies. Each is one launch, without scratch.
#pragma once

#include "wave.h"
// After the primitives, which define FD_DEVICE.
#include "common/balance.h"

namespace fd::gpu {

// One workgroup, which therefore needs no zeroed output.
struct CountPicks : CountPicksArgs {
  static constexpr int kThreads = 1024;

  struct Shared {
    int counts[ChooseReplicasArgs::kMaxSlots];
  };

  FD_DEVICE void operator()(Shared& shared) const {
    const int thread = thread_index(), threads = block_threads();
    for (int e = thread; e < experts; e += threads) shared.counts[e] = 0;
    barrier();
    FD_UNROLL_BY(4)
    for (int pick = thread; pick < picks; pick += threads) {
      const int64_t id = ids[pick];
      if (id >= 0 && id < experts) atomic_add(&shared.counts[id], 1);
    }
    barrier();
    for (int e = thread; e < experts; e += threads) counts[e] = shared.counts[e];
  }
};

inline void count_picks(const CountPicksArgs& a, const Queue& queue) {
  const int wanted = round_up(most(a.experts, a.picks / 4), queue.wave);
  launch(CountPicks{a}, 1, least(wanted, CountPicks::kThreads), queue);
}

// A workgroup for each expert. Those of replicated experts each solve the whole step, which is
// quicker than a second launch, and then number their own picks. All share out the other picks.
struct ChooseReplicas : ChooseReplicasArgs {
  static constexpr int kThreads = 512;

  struct Shared {
    Balancer balancer;
    int waves[kMaxWaves];
  };

  struct Workgroup {
    static FD_DEVICE int first() { return thread_index(); }
    static FD_DEVICE int step() { return block_threads(); }
    static FD_DEVICE void sync() { barrier(); }
    static FD_DEVICE int add(int* at, int value) { return atomic_add(at, value); }
    static FD_DEVICE void raise(int* at, int value) { atomic_max(at, value); }
  };

  FD_DEVICE void operator()(Shared& shared) const {
    const int expert = block_index();
    for (int pick = grid_thread(); pick < picks; pick += grid_blocks() * block_threads()) {
      const int64_t id = ids[pick];
      if (id < 0 || id >= experts) {
        out[pick] = -1;
      } else if (!Balancer::is_replicated(*this, id)) {
        out[pick] = Balancer::slot_of(*this, id, 0);
      }
    }
    if (Balancer::is_replicated(*this, expert)) {
      shared.balancer.solve<Workgroup>(*this);
      share_out(shared, expert);
    }
    if (load && thread_index() == 0) shared.balancer.record(*this, expert);
  }

  // A thread takes a run of picks, so that they are numbered in the CPU's order.
  FD_DEVICE void share_out(Shared& shared, int expert) const {
    const int run = (picks + block_threads() - 1) / block_threads(), first = thread_index() * run,
              end = least(first + run, picks), lane = lane_index();
    int own = 0;
    FD_UNROLL_BY(8)
    for (int pick = first; pick < end; ++pick) own += ids[pick] == expert;
    int through = own;
    FD_UNROLL
    for (int distance = 1; distance < kWave; distance *= 2) {
      const int earlier = shuffle(through, most(0, lane - distance));
      if (lane >= distance) through += earlier;
    }
    if (lane == kWave - 1) shared.waves[wave_index()] = through;
    barrier();
    int number = Balancer::picks_before(*this, expert, row) + through - own;
    for (int wave = 0; wave < wave_index(); ++wave) number += shared.waves[wave];
    // A store may alias the ids, so they are loaded in batches ahead of it.
    constexpr int kBatch = 8;
    for (int pick = first; own > 0 && pick < end; pick += kBatch) {
      unsigned found = 0;
      FD_UNROLL
      for (int i = 0; i < kBatch; ++i)
        found |= ((ids[least(pick + i, end - 1)] == expert) & (pick + i < end)) << i;
      for (int i = 0; found >> i; ++i) {
        if (found >> i & 1) out[pick + i] = shared.balancer.run_from(*this, expert, number++).slot;
      }
    }
  }
};

inline void choose_replicas(const ChooseReplicasArgs& a, const Queue& queue) {
  const int wanted = round_up(most(a.experts, a.picks / 8), queue.wave);
  launch(ChooseReplicas{a}, a.experts, least(wanted, ChooseReplicas::kThreads), queue);
}

}  // namespace fd::gpu
