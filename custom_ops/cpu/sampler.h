// Sampling without a sort. Its random numbers depend on the seed and the position alone.
#pragma once

#include "common/sampling.h"
#include "vocabulary.h"

namespace fd::FD_ISA {

inline void penalize(const VocabularyRow& row, const SampleArgs& a, const SampleReals& reals,
                     const SampleIntegers& lists) {
  require(lists_fit(lists, a.lists_size), "sample: a row's id lists are out of range");
  for (int64_t i = lists.prompt; i < lists.end; ++i) {
    require(a.lists[i] >= 0 && a.lists[i] < a.vocab,
            "sample: a token id is outside the vocabulary");
  }
  // For each id seen: 1 + its count in the output, until its penalty has been applied.
  const Scratch<int32_t> seen(lists.banned > lists.prompt ? a.vocab : 0);
  for (int64_t i = lists.prompt; i < lists.banned; ++i) seen[a.lists[i]] = 1;
  for (int64_t i = lists.output; i < lists.banned; ++i) ++seen[a.lists[i]];
  for (int64_t i = lists.prompt; i < lists.banned; ++i) {
    const int32_t id = a.lists[i], count = seen[id] - 1;
    if (count < 0) continue;
    seen[id] = 0;
    row[id] = penalized(row[id], count, reals);
  }
  for (int64_t i = lists.banned; i < lists.end; ++i) row[a.lists[i]] = -kInfinity;
}

// A row of unnormalised probabilities with each span's sum, so that a draw reads a single span.
class Distribution {
 public:
  explicit Distribution(const VocabularyRow& row) : row_(row), sums_(row.size / row.kSpan) {}

  // Replaces each vector by change(vector, ids) and returns the new mass.
  template <class Change>
  double update(const Change& change) {
    mass_ = 0;
    for (int64_t span = 0; span < row_.size; span += row_.kSpan) {
      Floats sum{};
      row_.update(span, span + row_.kSpan, [&](Floats values, Ints ids) {
        values = change(values, ids);
        sum += values;
        return values;
      });
      mass_ += sums_[span / row_.kSpan] = sum_lanes(sum);
    }
    return mass_;
  }

  int32_t draw(double fraction) const {
    double rest = fraction * mass_;
    const int64_t span = walk(sums_.data(), row_.size / row_.kSpan, rest) * row_.kSpan;
    return span + walk(&row_[span], row_.kSpan, rest);
  }

 private:
  // The entry in which `rest` runs out, or the last positive one if rounding leaves some over.
  static int64_t walk(const float* masses, int64_t count, double& rest) {
    int64_t last = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (masses[i] == 0) continue;
      if (rest < masses[i]) return i;
      rest -= masses[i];
      last = i;
    }
    rest = kInfinity;
    return last;
  }

  const VocabularyRow& row_;
  Scratch<float> sums_;
  double mass_ = 0;
};

// Filters apply in transformers' order: penalties, temperature, top_k, top_p, min_p.
inline int32_t sample_row(const SampleArgs& a, int64_t r) {
  const SampleReals& reals = a.reals[r];
  const SampleIntegers& integers = a.integers[r];
  const VocabularyRow row(a.logits + r * a.vocab, a.vocab);
  if (row.has_nan_or_plus_infinity()) return -1;
  penalize(row, a, reals, integers);
  const int32_t best = row.best();
  const float top = row[best], coldness = 1 / reals.temperature;
  if (!std::isfinite(top)) return -1;
  if (is_greedy(reals, integers)) return best;

  if (integers.top_k > 0 && integers.top_k < a.vocab) {
    const int32_t last = row.best(integers.top_k).back();
    const float bar = row[last];
    row.update(0, row.size, [&](Floats values, Ints ids) {
      return row.before(values, ids, bar, last + 1) ? values : splat(-kInfinity);
    });
  }
  Distribution distribution(row);
  const double nucleus = reals.top_p * distribution.update([&](Floats values, Ints) {
    return exp((values - top) * coldness);
  });
  if (reals.min_p > 0) {
    distribution.update(
        [&](Floats values, Ints) { return values < reals.min_p ? Floats{} : values; });
  }

  // A candidate is in the nucleus if the ids before it hold less than top_p. If it is not, nothing
  // after it is either, so each retry draws from what precedes it and about halves the mass.
  for (uint64_t attempt = 0;; ++attempt) {
    const int32_t candidate = distribution.draw(uniform(integers.seed, integers.position, attempt));
    if (reals.top_p >= 1 || candidate == best) return candidate;
    const float bar = row[candidate];
    const double ahead = distribution.update([&](Floats values, Ints ids) {
      return row.before(values, ids, bar, candidate) ? values : Floats{};
    });
    if (ahead < nucleus) return candidate;
  }
}

inline void adjust(const AdjustArgs& a) {
  parallel_for(a.rows, [&](int64_t r) {
    const float* logits = a.logits + r * a.vocab;
    const int32_t* allowed = a.allowed + r * a.words();
    float* out = a.out + r * a.vocab;
    for_vectors(a.vocab, [&](int64_t i, int lanes) {
      const Ints bits = (Ints{} + (allowed[i / 32] >> i % 32)) >> lane_indices() & 1;
      store(out + i, bits != 0 ? load(logits + i, lanes) : splat(-kInfinity), lanes);
    });
    for (int64_t i = a.starts[r]; i < a.starts[r + 1]; ++i) {
      require(i >= 0 && i < a.biased && a.ids[i] >= 0 && a.ids[i] < a.vocab,
              "adjust: a bias is out of range");
      out[a.ids[i]] += a.biases[i];
    }
  });
}

inline void sample(const SampleArgs& a) {
  parallel_for(a.rows, [&](int64_t r) { a.ids[r] = sample_row(a, r); });
}

}  // namespace fd::FD_ISA
