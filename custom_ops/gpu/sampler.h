// Sampling without a sort, a workgroup for each row. It draws as the CPU's sampler does, with the
// same random numbers, so the two differ only where rounding moves a draw across a boundary.
#pragma once

#include "common/sampling.h"
#include "vocabulary.h"

namespace fd::gpu {

struct Sample : SampleArgs {
  static constexpr int kThreads = kRowThreads, kSpans = VocabularyShared::kSpans;
  using Shared = VocabularyShared;

  int* adjusted;  // [rows, vocab]: for rows with id lists, first counts and then logits

  FD_DEVICE void operator()(Shared& shared) const {
    const int id = sample_row(block_index(), shared);
    if (thread_index() == 0) ids[block_index()] = id;
  }

  // Filters apply in transformers' order: penalties, temperature, top_k, top_p, min_p.
  FD_DEVICE int sample_row(int64_t r, Shared& shared) const {
    const SampleReals real = reals[r];
    const SampleIntegers integer = integers[r];
    VocabularyRow row{logits + r * vocab, static_cast<int>(vocab), shared};
    int best = row.best();
    if (best < 0 || !lists_fit(integer, lists_size)) return -1;
    if (integer.prompt < integer.end) {
      row.values = penalize(row, adjusted + r * vocab, real, integer);
      best = row.best();
    }
    if (best < 0 || row.values[best] == -kInfinity) return -1;
    if (is_greedy(real, integer)) return best;

    const float peak = row.values[best], coldness = 1 / real.temperature;
    Rank bar = integer.top_k > 0 && integer.top_k < vocab ? row.bar_for(integer.top_k) : 0;
    float floor = 0;
    const auto mass_of = [&](float value, int id) {
      const float weight = fast_exp2((value - peak) * coldness * kLog2E);
      return rank_of(value, id) >= bar && weight >= floor ? to_mass(weight) : 0;
    };
    Mass total = weigh(row, 0, row.size, mass_of);
    const double nucleus = double{real.top_p} * total;
    if (real.min_p > 0) floor = real.min_p, total = weigh(row, 0, row.size, mass_of);

    // A candidate is in the nucleus if the ids before it hold less than top_p. If it is not,
    // nothing after it is either, so each retry draws from what precedes it.
    for (uint64_t attempt = 0; total > 0; ++attempt) {
      const double fraction = uniform(integer.seed, integer.position, attempt);
      const int candidate =
          draw(row, least(static_cast<Mass>(fraction * total), total - 1), mass_of);
      if (real.top_p >= 1 || candidate == best) return candidate;
      bar = rank_of(row.values[candidate], candidate) + 1;
      total = weigh(row, 0, row.size, mass_of);
      if (total < nucleus) return candidate;
    }
    return best;
  }

  FD_DEVICE const float* penalize(const VocabularyRow& row, int* marks, const SampleReals& real,
                                  const SampleIntegers& bounds) const {
    const auto for_ids = [&](int64_t begin, int64_t end, const auto& visit) {
      barrier();
      for (int64_t i = begin + thread_index(); i < end; i += block_threads()) {
        if (lists[i] >= 0 && lists[i] < vocab) visit(marks[lists[i]]);
      }
    };
    for (int id = thread_index(); id < row.size; id += block_threads()) marks[id] = 0;
    // For each id seen: 1 + its count in the output. For a banned one: -1.
    for_ids(bounds.prompt, bounds.banned, [](int& mark) { mark = 1; });
    for_ids(bounds.output, bounds.banned, [](int& mark) { atomic_add(&mark, 1); });
    for_ids(bounds.banned, bounds.end, [](int& mark) { mark = -1; });
    barrier();
    row.scan([&](float value, int id) {
      const int mark = marks[id];
      marks[id] = bits_as<int>(mark < 0   ? -kInfinity
                               : mark > 0 ? penalized(value, mark - 1, real)
                                          : value);
    });
    barrier();
    return reinterpret_cast<const float*>(marks);
  }

  static constexpr int span_size(int begin, int end) { return (end - begin + kSpans - 1) / kSpans; }

  // Leaves the masses of kSpans equal spans of [begin, end) in LDS, and returns their sum.
  template <class MassOf>
  static FD_DEVICE Mass weigh(const VocabularyRow& row, int begin, int end, const MassOf& mass_of) {
    barrier();
    const int size = span_size(begin, end);
    for (int span = wave_index(); span < kSpans; span += block_waves()) {
      const int first = begin + span * size;
      Mass mass = 0;
      row.scan(first + lane_index(), least(end, first + size), kWave,
               [&](float value, int id) { mass += mass_of(value, id); });
      if (size > 1) mass = reduce_lanes(mass, Add());
      if (lane_index() == 0) row.shared.spans[span] = mass;
    }
    barrier();
    Mass total = 0;
    for (Mass mass : row.shared.spans) total += mass;
    return total;
  }

  // The id in which `rest` runs out, given the whole row's spans in LDS.
  template <class MassOf>
  static FD_DEVICE int draw(const VocabularyRow& row, Mass rest, const MassOf& mass_of) {
    for (int begin = 0, end = row.size;; weigh(row, begin, end, mass_of)) {
      const int size = span_size(begin, end);
      for (int span = 0; rest >= row.shared.spans[span]; ++span)
        rest -= row.shared.spans[span], begin += size;
      if (size == 1) return begin;
      end = least(end, begin + size);
    }
  }
};

// A workgroup takes a span of a row.
struct Adjust : AdjustArgs {
  static constexpr int kThreads = 256, kSpan = 8 * kThreads;
  using Shared = NoShared;

  constexpr int spans() const { return ceil_div(vocab, kSpan); }

  FD_DEVICE void operator()(Shared&) const {
    const int64_t r = block_index() / spans();
    const int begin = block_index() % spans() * kSpan, end = least<int64_t>(begin + kSpan, vocab);
    FD_UNROLL_BY(8)
    for (int id = begin + thread_index(); id < end; id += kThreads) {
      const float logit = logits[r * vocab + id];
      out[r * vocab + id] = allowed[r * words() + id / 32] >> id % 32 & 1 ? logit : -kInfinity;
    }
    barrier();
    const int last = least<int64_t>(starts[r + 1], biased);
    for (int i = most(0, starts[r]) + thread_index(); i < last; i += kThreads) {
      if (ids[i] >= begin && ids[i] < end) out[r * vocab + ids[i]] += biases[i];
    }
  }
};

inline void adjust(const AdjustArgs& a, const Queue& queue) {
  const Adjust kernel{a};
  launch(kernel, a.rows * kernel.spans(), Adjust::kThreads, queue);
}

inline void sample(const SampleArgs& a, const Queue& queue) {
  launch(Sample{a, scratch<int>(a.rows * a.vocab, queue)}, a.rows,
         vocabulary_threads(a.vocab, queue), queue);
}

}  // namespace fd::gpu
