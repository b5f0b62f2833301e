// Scans over one row of logits, and the log-probabilities built on them.
#pragma once

#include <cmath>
#include <vector>

#include "buffers.h"
#include "simd.h"
#include "thread_pool.h"

namespace fd::FD_ISA {

// A private copy of a row, padded with -inf to whole spans so that scans need no tail.
class VocabularyRow {
 public:
  static constexpr int kSpan = 256;

  VocabularyRow(const float* logits, int64_t vocab) : size(round_up(vocab, kSpan)), values_(size) {
    std::copy_n(logits, vocab, values_.data());
    std::fill(values_.data() + vocab, values_.data() + size, -kInfinity);
  }

  float& operator[](int64_t id) const { return values_[id]; }

  // Replaces each vector by change(vector, ids).
  template <class Change>
  FD_INLINE void update(int64_t begin, int64_t end, const Change& change) const {
    float* values = values_.data();
    for (int32_t i = begin; i < end; i += kLanes)
      store(values + i, change(load(values + i), lane_indices() + i));
  }

  // Whether `a` ranks before `b`: by value, and then by the lower id.
  bool before(int32_t a, int32_t b) const {
    return values_[a] > values_[b] || (values_[a] == values_[b] && a < b);
  }

  // The mask of the lanes that rank before an id which holds `value`.
  static FD_INLINE Ints before(Floats values, Ints ids, float value, int32_t id) {
    return (values > value) | ((values == value) & (ids < id));
  }

  bool has_nan_or_plus_infinity() const {
    Ints bad{};
    for (int64_t i = 0; i < size; i += kLanes) bad |= ~(load(&values_[i]) < kInfinity);
    return sum_lanes(__builtin_convertvector(bad, Floats)) != 0;
  }

  int32_t best() const {
    int64_t best_span = 0;
    float top = -kInfinity;
    for (int64_t span = 0; span < size; span += kSpan) {
      const float span_top = top_of_span(span);
      if (span_top > top) top = span_top, best_span = span;
    }
    return std::max_element(&values_[best_span], &values_[best_span] + kSpan) - values_.data();
  }

  // The `count` best ids, in linear time. The last of them is in its place; the others are
  // unordered.
  std::vector<int32_t> best(size_t count) const {
    std::vector<int32_t> kept;
    float bar = 0;
    bool full = false;
    const auto prune = [&] {
      std::nth_element(kept.begin(), kept.begin() + count - 1, kept.end(),
                       [&](int a, int b) { return before(a, b); });
      kept.resize(count);
      bar = values_[kept.back()];
      full = true;
    };
    for (int64_t span = 0; span < size; span += kSpan) {
      if (full && top_of_span(span) <= bar) continue;
      for (int32_t id = span; id < span + kSpan; ++id) {
        if (!full || values_[id] > bar) kept.push_back(id);
      }
      if (kept.size() >= 2 * count) prune();
    }
    prune();
    return kept;
  }

  const int64_t size;

 private:
  float top_of_span(int64_t span) const {
    Floats tops[2] = {splat(-kInfinity), splat(-kInfinity)};
    FD_UNROLL
    for (int i = 0; i < kSpan / kLanes; ++i)
      tops[i % 2] = maximum(tops[i % 2], load(&values_[span + i * kLanes]));
    return max_lane(maximum(tops[0], tops[1]));
  }

  Scratch<float> values_;
};

inline void logprobs(const LogprobsArgs& a) {
  parallel_for(a.rows, [&](int64_t r) {
    const int32_t chosen = a.chosen[r];
    require(chosen >= 0 && chosen < a.vocab, "logprobs: a token id is outside the vocabulary");
    const VocabularyRow row(a.logits + r * a.vocab, a.vocab);
    int32_t* ids = a.ids + r * (1 + a.top);
    float* out = a.logprobs + r * (1 + a.top);
    std::fill_n(ids, 1 + a.top, chosen);
    if (row.has_nan_or_plus_infinity()) {
      std::fill_n(out, 1 + a.top, std::numeric_limits<float>::quiet_NaN());
      a.ranks[r] = 0;
      return;
    }
    if (a.top > 0) {
      std::copy_n(row.best(a.top).begin(), a.top, ids + 1);
      std::sort(ids + 1, ids + 1 + a.top, [&](int x, int y) { return row.before(x, y); });
    }

    const float top = row[row.best()], own = row[chosen];
    double total = 0;
    int32_t rank = 1;
    for (int32_t span = 0; span < row.size; span += row.kSpan) {
      Floats mass{};
      Ints ahead{};
      for (int32_t i = span; i < span + row.kSpan; i += kLanes) {
        mass += exp(load(&row[i]) - top);
        ahead -= row.before(load(&row[i]), lane_indices() + i, own, chosen);
      }
      total += sum_lanes(mass);
      rank += static_cast<int32_t>(sum_lanes(__builtin_convertvector(ahead, Floats)));
    }
    a.ranks[r] = rank;
    for (int64_t i = 0; i <= a.top; ++i) out[i] = row[ids[i]] - double{top} - std::log(total);
  });
}

}  // namespace fd::FD_ISA
