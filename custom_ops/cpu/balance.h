// Counting picks, and the choice among an expert's copies. Too little work to share among threads.
#pragma once

#include <stdexcept>

#define FD_DEVICE inline __attribute__((always_inline))
#include "common/balance.h"

namespace fd::FD_ISA {

struct OneThread {
  static int first() { return 0; }
  static int step() { return 1; }
  static void sync() {}
  static int add(int* at, int value) { return (*at += value) - value; }
  static void raise(int* at, int value) { *at = value > *at ? value : *at; }
};

inline bool is_pick(int64_t id, int64_t experts) {
  if (id < -1 || id >= experts) throw std::invalid_argument("an expert id is out of range");
  return id >= 0;
}

inline void count_picks(const CountPicksArgs& a) {
  std::fill_n(a.counts, a.experts, 0);
  for (int64_t pick = 0; pick < a.picks; ++pick) {
    if (is_pick(a.ids[pick], a.experts)) ++a.counts[a.ids[pick]];
  }
}

inline void check_tables(const ChooseReplicasArgs& a) {
  for (int e = 0; e < a.experts; ++e) {
    if (a.replica_counts[e] < 1 || a.replica_counts[e] > a.width)
      throw std::invalid_argument("a replica count is out of range");
    for (int copy = 0; copy < a.replica_counts[e]; ++copy) {
      if (Balancer::slot_of(a, e, copy) < 0) throw std::invalid_argument("a slot is out of range");
    }
  }
}

inline void choose_replicas(const ChooseReplicasArgs& given) {
  ChooseReplicasArgs a = given;
  check_tables(a);
  // The solver reads columns of counts, so it is given their sums as one row.
  constexpr int kMost = ChooseReplicasArgs::kMaxSlots;
  alignas(64) int32_t totals[kMost], numbers[kMost];  // numbers: where each next run starts
  std::fill_n(totals, a.experts, 0);
  for (int row = 0; row < a.rows; ++row) {
    if (row == a.row) std::copy_n(totals, a.experts, numbers);
    const int32_t* counts = a.counts + int64_t{row} * a.experts;
    for (int e = 0; e < a.experts; ++e) totals[e] += counts[e];
  }
  a.counts = totals;
  a.rows = 1;
  Balancer balancer;
  balancer.solve<OneThread>(a);

  Balancer::Run runs[kMost];
  std::fill_n(runs, a.experts, Balancer::Run{});
  for (int pick = 0; pick < a.picks; ++pick) {
    const int64_t id = a.ids[pick];
    a.out[pick] = -1;
    if (!is_pick(id, a.experts)) continue;
    if (runs[id].length == 0) {
      runs[id] = balancer.run_from(a, id, numbers[id]);
      numbers[id] += std::min(runs[id].length, a.picks);
    }
    a.out[pick] = runs[id].slot;
    --runs[id].length;
  }
  for (int e = 0; a.load && e < a.experts; ++e) balancer.record(a, e);
}

}  // namespace fd::FD_ISA
