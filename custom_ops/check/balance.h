// The choice of replicas, which must be the CPU's exactly.
#pragma once

#include <algorithm>
#include <numeric>

#include "trial.h"

namespace fd::check {

inline void balance(Trial& t, int picks, int rows, int experts, int ranks, int slots_per_rank) {
  const int slots = ranks * slots_per_rank, width = slots - experts + 1;
  std::vector<int32_t> order(slots), table(experts * width, -1), copies(experts);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), t.random);
  for (int i = 0; i < slots; ++i) {
    const int expert = i < experts ? i : t.random() % ceil_div(experts, 4);
    table[expert * width + copies[expert]++] = order[i];
  }
  int32_t *counts = t.blank<int32_t>(rows * experts), *load = t.put(std::vector<int32_t>(slots, 1));
  const int64_t* ids = t.put(t.uniform<int64_t>(rows * picks, -1, experts));
  for (int row = 0; row < rows; ++row)
    t.run(&Kernels::count_picks, {ids + row * picks, counts + row * experts, picks, experts});
  t.output("counts", counts, rows * experts);
  for (bool decode : {false, true}) {
    int64_t* out = t.blank<int64_t>(picks);
    t.run(&Kernels::choose_replicas,
          {ids + rows / 2 * picks, counts, t.put(table), t.put(copies), out, load, picks, rows,
           rows / 2, experts, width, ranks, slots_per_rank, decode});
    t.output("slots", out, picks);
    t.output("load", load, slots);
  }
}

}  // namespace fd::check
