// A workgroup's scans over one row of logits, and the log-probabilities built on them.
#pragma once

#include "ranking.h"
#include "rows.h"

namespace fd::gpu {

// A probability in fixed point. Sums of integers are exact, so their order does not matter.
using Mass = uint64_t;
constexpr float kWholeMass = 0x1p38f;

FD_DEVICE Mass to_mass(float probability) { return static_cast<Mass>(probability * kWholeMass); }

struct VocabularyShared {
  static constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits, kSpans = 32;
  uint64_t waves[kMaxWaves];
  Mass spans[kSpans];
  int counts[kDigits], found;
};

inline int vocabulary_threads(int64_t vocab, const Queue& queue) {
  if (vocab > 1 << 24) throw std::invalid_argument("the vocabulary has more than 2^24 tokens");
  return row_threads(ceil_div(vocab, 32), queue);
}

// Every thread of the workgroup calls each method, and gets the same answer.
struct VocabularyRow {
  const float* values;
  int size;
  VocabularyShared& shared;

  // Calls visit(value, id) for ids first, first + step... below `end`, with several loads in
  // flight.
  template <class Visit>
  FD_DEVICE void scan(int first, int end, int step, const Visit& visit) const {
    constexpr int kLoads = 8;
    for (; first < end; first += kLoads * step) {
      float loaded[kLoads];
      FD_UNROLL
      for (int i = 0; i < kLoads; ++i) loaded[i] = values[least(first + i * step, end - 1)];
      FD_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        if (first + i * step < end) visit(loaded[i], first + i * step);
      }
    }
  }

  template <class Visit>
  FD_DEVICE void scan(const Visit& visit) const {
    scan(thread_index(), size, block_threads(), visit);
  }

  // The best id, or -1 if the row holds NaN or +inf.
  FD_DEVICE int best() const {
    Rank top = 0;
    scan([&](float value, int id) {
      top = most(top, value < kInfinity ? rank_of(value, id) : ~Rank{0});
    });
    top = reduce_block(top, Max(), shared.waves);
    return top == ~Rank{0} ? -1 : index_of(top);
  }

  // A bar that exactly `count` ranks reach, found a digit at a time from the top.
  FD_DEVICE Rank bar_for(int count) const {
    constexpr int kBits = VocabularyShared::kDigitBits, kDigits = VocabularyShared::kDigits;
    constexpr int kShare = kDigits / kWave;
    Rank bar = 0, known = 0;
    for (int shift = 64 - kBits;; shift -= kBits) {
      for (int digit = thread_index(); digit < kDigits; digit += block_threads())
        shared.counts[digit] = 0;
      barrier();
      scan([&](float value, int id) {
        const Rank rank = rank_of(value, id);
        if ((rank & known) == bar) atomic_add(&shared.counts[rank >> shift & (kDigits - 1)], 1);
      });
      barrier();
      // Each wave finds the lane, and then the digit, in which the count runs out.
      int own = 0, digit = kDigits - 1;
      FD_UNROLL
      for (int i = 0; i < kShare; ++i) own += shared.counts[digit - lane_index() * kShare - i];
      for (int lane = 0, held; (held = shuffle(own, lane)) < count; ++lane)
        count -= held, digit -= kShare;
      for (; shared.counts[digit] < count; --digit) count -= shared.counts[digit];
      const bool done = shared.counts[digit] == count;
      barrier();
      bar |= static_cast<Rank>(digit) << shift;
      known |= Rank{kDigits - 1} << shift;
      if (done) return bar;
    }
  }
};

struct Logprobs : LogprobsArgs {
  static constexpr int kThreads = kRowThreads;
  using Shared = VocabularyShared;

  Rank* gathered;  // [rows, top]

  FD_DEVICE void operator()(Shared& shared) const {
    const int64_t r = block_index(), first = r * (1 + top);
    const VocabularyRow row{logits + r * vocab, static_cast<int>(vocab), shared};
    const int own = chosen[r], best = row.best(), thread = thread_index();
    if (best < 0 || own < 0 || own >= vocab) {
      for (int i = thread; i <= top; i += block_threads())
        ids[first + i] = own, logprobs[first + i] = bits_as<float>(0x7fc00000);
      if (thread == 0) ranks[r] = 0;
      return;
    }
    if (thread == 0) shared.found = 0;
    const Rank bar = top > 0 ? row.bar_for(top) : ~Rank{0},
               own_rank = rank_of(row.values[own], own);
    const float peak = row.values[best];
    Rank* kept = gathered + r * top;
    Mass mass = 0;
    uint64_t ahead = 0;
    row.scan([&](float value, int id) {
      const Rank rank = rank_of(value, id);
      if (value > -kInfinity) mass += to_mass(fast_exp2((value - peak) * kLog2E));
      ahead += rank > own_rank;
      if (rank >= bar) kept[atomic_add(&shared.found, 1)] = rank;
    });
    const float log_total = logf(reduce_block(mass, Add(), shared.waves) / kWholeMass);
    ahead = reduce_block(ahead, Add(), shared.waves);

    const auto write = [&](int column, int id) {
      ids[first + column] = id;
      logprobs[first + column] = row.values[id] - peak - log_total;
    };
    if (thread == 0) write(0, own), ranks[r] = 1 + ahead;
    for (int i = thread; i < top; i += block_threads()) {
      int column = 1;
      for (int other = 0; other < top; ++other) column += kept[other] > kept[i];
      write(column, index_of(kept[i]));
    }
  }
};

inline void logprobs(const LogprobsArgs& a, const Queue& queue) {
  launch(Logprobs{a, scratch<Rank>(a.rows * a.top, queue)}, a.rows,
         vocabulary_threads(a.vocab, queue), queue);
}

}  // namespace fd::gpu
