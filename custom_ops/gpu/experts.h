// The grouped expert FFN, and the weighted sum of its rows.
#pragma once

#include "gemm.h"

namespace fd::gpu {

constexpr int kMaxExperts = 2047;

// Sorts the picks by expert and cuts them into bands, in one workgroup. Rows are never moved: the
// products read and write through `picks`. The order within an expert varies, and changes no bits.
struct Permute {
  static constexpr int kThreads = 512;

  const int64_t* ids;
  int* picks;
  Band* bands;
  int64_t* experts_read;
  int count, experts, height, band_count;
  bool clears;  // the rows of picks of no expert

  struct Totals {
    int picks, bands, experts;
    FD_DEVICE Totals operator+(const Totals& other) const {
      return {picks + other.picks, bands + other.bands, experts + other.experts};
    }
  };

  struct Shared {
    int counts[kMaxExperts + 1];  // the bin after the experts' holds the picks of no expert
    Totals waves[kMaxWaves];
  };

  FD_DEVICE int bin_of(int pick) const {
    const int64_t id = ids[pick];
    return id >= 0 && id < experts ? id : experts;
  }

  FD_DEVICE Totals totals_of(int bin, int size) const {
    return {size, bin < experts || clears ? (size + height - 1) / height : 0,
            bin < experts && size > 0};
  }

  FD_DEVICE void operator()(Shared& shared) const {
    const int thread = thread_index(), threads = block_threads(), lane = lane_index();
    const int share = experts / threads + 1, first = thread * share,
              end = least(first + share, experts + 1);
    for (int bin = first; bin < end; ++bin) shared.counts[bin] = 0;
    barrier();
    FD_UNROLL_BY(4)
    for (int pick = thread; pick < count; pick += threads)
      atomic_add(&shared.counts[bin_of(pick)], 1);
    barrier();

    Totals through{}, all{};
    for (int bin = first; bin < end; ++bin) through = through + totals_of(bin, shared.counts[bin]);
    FD_UNROLL
    for (int distance = 1; distance < kWave; distance *= 2) {
      const Totals earlier = shuffle(through, most(0, lane - distance));
      if (lane >= distance) through = through + earlier;
    }
    if (lane == kWave - 1) shared.waves[wave_index()] = through;
    barrier();
    for (int wave = 0; wave < block_waves(); ++wave) {
      if (wave == wave_index()) through = through + all;
      all = all + shared.waves[wave];
    }

    for (int bin = end - 1; bin >= first; --bin) {
      const int size = shared.counts[bin];
      shared.counts[bin] = through.picks -= size;
      for (int done = 0; done < size && (bin < experts || clears); done += height)
        bands[--through.bands] = {bin < experts ? bin : -1, through.picks + done,
                                  least(height, size - done)};
    }
    for (int unused = all.bands + thread; unused < band_count; unused += threads)
      bands[unused] = {};
    if (thread == 0) atomic_add(experts_read, int64_t{all.experts});
    barrier();
    FD_UNROLL_BY(4)
    for (int pick = thread; pick < count; pick += threads)
      picks[atomic_add(&shared.counts[bin_of(pick)], 1)] = pick;
  }
};

inline void expert_ffn(const ExpertFfnArgs& a, const Queue& queue) {
  if (a.experts > kMaxExperts)
    throw std::invalid_argument("a GPU holds at most 2047 experts of a layer");
  const int rows = dimension(a.tokens * a.top_k), hidden = dimension(a.hidden);
  const int width = dimension(round_up(a.width, kPanel)), hidden_panels = ceil_div(hidden, kPanel);
  if (rows == 0) return;
  Bf16* inner = scratch<Bf16>(int64_t{rows} * width, queue);
  Product up{a.x,
             hidden,
             rows,
             2 * width / kPanel,
             hidden,
             Weights::packed(a.gate_up, 2 * width, hidden, a.gate_up_coding),
             {inner, nullptr, width, 1, false, false, true}};
  Product down{inner,
               width,
               rows,
               hidden_panels,
               width,
               Weights::packed(a.down, hidden, width, a.down_coding),
               {a.out, nullptr, hidden, 1, false, false, false}};

  // Routing is uneven, so bands are taller than the mean needs. No expert gets a token twice.
  const int64_t likely = a.ids
                             ? least(a.tokens, ceil_div(3 * rows, 2 * most<int64_t>(1, a.experts) *
                                                                      most<int64_t>(1, a.sparsity)))
                             : rows;
  const int height = band_height(likely, is_aligned(up));
  if (a.ids) {
    const int band_count = least<int64_t>(rows, a.experts + 1 + rows / height);
    const Permute permute{a.ids,
                          scratch<int>(rows, queue),
                          scratch<Band>(band_count, queue),
                          a.experts_read,
                          rows,
                          static_cast<int>(a.experts),
                          height,
                          band_count,
                          a.sparsity == 0};
    launch(permute, 1,
           least<int>(Permute::kThreads, round_up(most<int64_t>(rows, a.experts), queue.wave)),
           queue);
    for (Product* product : {&up, &down})
      product->bands = permute.bands, product->picks = permute.picks,
      product->band_count = band_count;
    up.picks_per_input = a.top_k;
  }
  launch_product(up, height, queue);
  launch_product(down, height, queue);
}

// A thread takes eight columns of a token, and loads kPicks of its rows at a time.
struct Combine : CombineArgs {
  static constexpr int kThreads = 128, kPicks = 8;
  using Shared = NoShared;

  constexpr int threads_per_row() const { return ceil_div(hidden, kGroup); }

  FD_DEVICE void operator()(Shared&) const {
    has_whole_runs(hidden, rows, out) ? compute<true>() : compute<false>();
  }

  template <bool kWhole>
  FD_DEVICE void compute() const {
    const int thread = grid_thread(), token = thread / threads_per_row();
    const int column = thread % threads_per_row() * kGroup;
    if (token >= tokens) return;
    Floats<kGroup> sum{};
    for (int64_t first = token * top_k, end = first + top_k; first < end; first += kPicks) {
      Run<Bf16, kGroup> values[kPicks];
      float factors[kPicks];
      uint32_t masks[kPicks];  // rather than branches, which would load one pick at a time
      FD_UNROLL
      for (int p = 0; p < kPicks; ++p) {
        const int64_t pick = least(first + p, end - 1), row = row_of(pick);
        values[p] = load_run<kGroup, kWhole>(rows + most<int64_t>(0, row) * hidden + column,
                                             hidden - column);
        factors[p] = weights[pick];
        masks[p] = ~((row | (end - 1 - first - p)) >> 63);
      }
      keep_order();
      FD_UNROLL
      for (int n = 0; n < kPicks * kGroup; ++n) {
        const int p = n / kGroup, i = n % kGroup;
        const float factor = bits_as<float>(bits_as<uint32_t>(factors[p]) & masks[p]);
        sum.at[i] = fmaf(factor, to_float(values[p].at[i] & masks[p]), sum.at[i]);
      }
    }
    store<kWhole>(out + token * hidden + column, sum, hidden - column);
  }
};

inline void combine(const CombineArgs& a, const Queue& queue) {
  const Combine kernel{a};
  launch_each(kernel, a.tokens * kernel.threads_per_row(), queue);
}

}  // namespace fd::gpu
