// Multi-head latent attention in its absorbed form, on the partitions and parts of
// attention_plan.h.
//
// No wave has the registers for a whole latent, so a workgroup of eight shares up to 32 queries. It
// reads 32 rows of the cache into LDS, where they are both keys and values. For the scores a wave
// takes 16 keys and a quarter of their columns, and for the output 64 columns of all the values.
#pragma once

#include "attention_plan.h"
#include "common/latent.h"

namespace fd::gpu {

constexpr int kLatentWaves = kMaxLatent / kPiece;
// This many units in a row run on one die, whose L2 cache then serves all of a token's heads.
constexpr int kLatentRun = 8;

// Waves of 32 lanes have the registers for one tile of queries only.
constexpr int latent_tiles(int wanted, int wave) { return wave == 64 ? wanted : 1; }

template <int kWantedTiles>
struct LatentAttention : AttentionPlan {
  const Bf16* turned;
  int rope_dim;

  static constexpr int kThreads = kLatentWaves * kWave, kTiles = latent_tiles(kWantedTiles, kWave);
  static constexpr int kHeight = kTiles * kTileRows, kSlices = kLatentWaves / 2;
  // A slice's tiles of the latent. One of the rotary key follows them.
  static constexpr int kDepth = kMaxLatent / kTileDepth / kSlices;
  // The same for the vectors that a thread copies.
  static constexpr int kRowThreads = kThreads / kTileDepth,
                       kCopies = kMaxLatent / kGroup / kRowThreads;

  // That of a tile of queries so far.
  struct Softmax {
    float top[kLaneRows], total[kLaneRows];
  };

  struct Shared {
    Vector rows[kTileDepth][(kMaxLatent + kMaxRope) / kGroup];
    Sums scores[kTiles][kLatentWaves][kWave];
    // A step's weights for each tile of queries, and their softmax.
    Vector weights[kTiles][kVectors][kWave];
    float factors[kTiles][kLaneRows][kWave], tops[kTiles][kLaneRows][kWave],
        totals[kTiles][kLaneRows][kWave];

    // Each row has its own order within eight vectors, such that in every layout the lanes that
    // read keys or values together meet in no bank.
    FD_DEVICE Vector& at(int row, int vector) {
      const int order = (row & 1) * 4 ^ (row >> 1 & 1) ^ (row >> 2 & 1) * 3 ^ (row >> 3 & 1) * 6;
      return rows[row][(vector & ~7) + ((vector & 7) ^ order)];
    }
  };

  struct Copied {
    Vector at[kCopies + 1];
  };

  // Some columns of the latent, or else of the rotary key, and how many that has.
  struct Columns {
    int first, size;
    bool rotary;
  };

  FD_DEVICE Columns score_columns(int d) const {
    const int slice = wave_index() / 2;
    if (d == kDepth) return {slice * kTileDepth, rope_dim, true};
    return {(slice * kDepth + d) * kTileDepth, static_cast<int>(cache.head_dim), false};
  }

  FD_DEVICE void operator()(Shared& shared) const {
    const int round = kDies * kLatentRun, within = block_index() % round;
    const int block = block_index() - within + within % kDies * kLatentRun + within / kDies;
    const int first_part = block / units(kHeight);
    if (first_part >= spread) return;
    const UnitRows unit = rows_of(units(kHeight) - 1 - block % units(kHeight), kHeight);
    if (unit.first < 0 || unit.first >= unit.end) return;

    const BlockTable table(*this, unit.sequence);
    const int lane = lane_index(), wave = wave_index();
    int context = 0, lengths[kLaneRows] = {};  // of the tile that this wave softens
    FD_UNROLL
    for (int n = 0; n < kTiles * kLaneRows; ++n) {
      const int row = least(row_of(unit, n / kLaneRows, n % kLaneRows), unit.end - 1);
      const int length = table.length(positions[row / sharing()]);
      context = most(context, length);
      if (wave == n / kLaneRows) lengths[n % kLaneRows] = length;
    }
    context = same_in_wave(reduce_lanes(context, Max()));
    const int partitions = (context + kPartition - 1) / kPartition;
    const int extra = most(0, partitions - parts), count = most(1, partitions - extra);
    if (first_part >= count) return;

    Attended<1> merged[kTiles], state[kTiles];
    FD_UNROLL
    for (int t = 0; t < kTiles; ++t) merged[t] = state[t] = Attended<1>::nothing();
    if (context == 0) return finish_part(unit, merged, 0, count);

    const auto ends_part = [&](int end) {
      return end % kPartition == 0 && end > extra * kPartition;
    };
    const auto after = [&](int begin) {
      const int end = begin + kTileDepth;
      return ends_part(end) && end < context ? end + (spread - 1) * kPartition : end;
    };
    const int own_row = thread_index() / kRowThreads;
    const int own_key = score_key(own_row / kTileRows, own_row % kTileRows);
    const auto find = [&](int begin) { return table.find(begin + own_key, context); };

    // The rows of one step are in LDS, the next one's in flight, and the third's being looked up.
    int begin = first_part == 0 ? 0 : (extra + first_part) * kPartition;
    Copied copied = fetch(table.index(find(begin)));
    BlockTable::Slot slot = find(after(begin));
    Fragment own_queries[kTiles][kDepth + 1];
    load_queries(unit, own_queries);
    const auto fetch_after = [&](int staged) {
      copied = fetch(table.index(slot));
      slot = find(after(after(staged)));
      keep_order();
    };
    stage(copied, shared);
    fetch_after(begin);
    barrier();

    const bool has_values = wave * kPiece < cache.head_dim;
    Softmax own;
    FD_ROLLED
    for (; begin < context; begin = after(begin)) {
      score(own_queries, shared);
      keep_order();
      Fragment columns[4];
      read_values(shared, columns);
      barrier();
      // Softening first hides it behind the loads, if there are registers for both.
      if (kWave == 32) stage(copied, shared);
      if (wave < kTiles) soften_tile(begin, lengths, own, shared);
      if (kWave == 64) stage(copied, shared);
      fetch_after(after(begin));
      barrier();

      const int end = begin + kTileDepth;
      FD_UNROLL
      for (int t = 0; t < kTiles; ++t) {
        if (!has_values) break;
        Fragment weights;
        FD_UNROLL
        for (int v = 0; v < kVectors; ++v) weights.at[v] = shared.weights[t][v][lane];
        FD_UNROLL
        for (int i = 0; i < kLaneRows; ++i) state[t].rescale(i, shared.factors[t][i][lane]);
        FD_UNROLL
        for (int e = 0; e < 4; ++e) multiply(state[t].values[0][e], weights, columns[e]);
        if (end % kPartition != 0 && end < context) continue;
        FD_UNROLL
        for (int i = 0; i < kLaneRows; ++i) {
          state[t].top[i] = shared.tops[t][i][lane];
          state[t].total[i] = reduce_lanes<kRowLanes>(shared.totals[t][i][lane], Add());
        }
        merged[t].merge(state[t]);
        state[t] = Attended<1>::nothing();
      }
      if (ends_part(end) || end >= context)
        finish_part(unit, merged, most(0, begin / kPartition - extra), count);
    }
  }

  FD_DEVICE static int row_of(const UnitRows& unit, int tile, int v) {
    return unit.first + tile * kTileRows + left_place(lane_index(), v).row;
  }

  // Columns that do not exist are zeros.
  FD_DEVICE void load_queries(const UnitRows& unit, Fragment (&to)[kTiles][kDepth + 1]) const {
    FD_UNROLL
    for (int n = 0; n < kTiles * kVectors; ++n) {
      const int t = n / kVectors, v = n % kVectors;
      const int64_t row = least(row_of(unit, t, v), unit.end - 1);
      FD_UNROLL
      for (int d = 0; d <= kDepth; ++d) {
        const Columns from = score_columns(d);
        const int column = from.first + left_place(lane_index(), v).group * kGroup;
        const Vector loaded = *reinterpret_cast<const Vector*>(
            (from.rotary ? turned : queries) + row * from.size + least(column, from.size - kGroup));
        FD_UNROLL
        for (int i = 0; i < 4; ++i)
          to[t][d].at[v].words[i] = column < from.size ? loaded.words[i] : 0;
      }
    }
  }

  // Assigned whole, a vector on its way from memory to LDS would wait in scratch memory.
  FD_DEVICE static void copy(Vector& to, const Vector& from) {
    FD_UNROLL
    for (int i = 0; i < 4; ++i) to.words[i] = from.words[i];
  }

  // Columns that do not exist repeat the last ones, so that no load needs a test.
  FD_DEVICE Copied fetch(uint32_t slot) const {
    const int latent_dim = cache.head_dim;
    int first = thread_index() % kRowThreads * kGroup;
    if (kWave == 32) wait_for(first);  // so that the columns take no registers between steps
    const Bf16* row = cache.data + uint64_t{slot} * (latent_dim + rope_dim);
    Copied copied;
    FD_UNROLL
    for (int i = 0; i <= kCopies; ++i) {
      const int column = i < kCopies ? least(first + i * kRowThreads * kGroup, latent_dim - kGroup)
                                     : latent_dim + least(first, rope_dim - kGroup);
      copy(copied.at[i], *reinterpret_cast<const Vector*>(row + column));
    }
    return copied;
  }

  FD_DEVICE static void stage(const Copied& copied, Shared& shared) {
    const int first = thread_index() % kRowThreads;
    FD_UNROLL
    for (int i = 0; i <= kCopies; ++i) {
      if (i < kCopies || first < kMaxRope / kGroup)
        copy((&shared.at(thread_index() / kRowThreads, first))[i * kRowThreads], copied.at[i]);
    }
  }

  // In waves of 32, what follows from it is computed at each step and takes no registers between.
  FD_DEVICE static int fresh_lane() {
    int lane = lane_index();
    if (kWave == 32) wait_for(lane);
    return lane;
  }

  FD_DEVICE void score(const Fragment (&own_queries)[kTiles][kDepth + 1], Shared& shared) const {
    const int lane = fresh_lane(), wave = wave_index();
    Fragment keys[kDepth + 1];
    FD_UNROLL
    for (int n = 0; n < (kDepth + 1) * kVectors; ++n) {
      const Columns from = score_columns(n / kVectors);
      const Place place = right_place(lane, n % kVectors);
      const int column = from.rotary ? kMaxLatent + from.first % kMaxRope : from.first;
      keys[n / kVectors].at[n % kVectors] =
          shared.at(wave % 2 * kTileRows + place.row, column / kGroup + place.group);
    }
    Sums sums[kTiles] = {};
    FD_UNROLL
    for (int d = 0; d <= kDepth; ++d) {
      if (score_columns(d).first >= score_columns(d).size) continue;
      FD_UNROLL
      for (int t = 0; t < kTiles; ++t) multiply(sums[t], own_queries[t][d], keys[d]);
    }
    FD_UNROLL
    for (int t = 0; t < kTiles; ++t) shared.scores[t][wave][lane] = sums[t];
  }

  FD_DEVICE static void read_values(Shared& shared, Fragment (&columns)[4]) {
    const int lane = fresh_lane();
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Place place = right_place(lane, v);
      transpose_values(v, columns, [&](int key) {
        const Vector& both = shared.at(score_column_of(place.group * kGroup + key),
                                       wave_index() * kPiece / kGroup + place.row / 2);
        return reinterpret_cast<const FourValues*>(&both)[place.row % 2];
      });
    }
  }

  // Adds up the slices of this wave's tile of queries, in order, and turns them into weights.
  FD_DEVICE void soften_tile(int begin, const int (&lengths)[kLaneRows], Softmax& own,
                             Shared& shared) const {
    const int lane = lane_index(), tile = wave_index();
    Sums scores[2] = {};
    constexpr int kAtOnce = kWave == 64 ? 2 * kSlices : 2;  // as the registers allow
    FD_ROLLED
    for (int first = 0; first < 2 * kSlices; first += kAtOnce) {
      Sums parts[kAtOnce];
      FD_UNROLL
      for (int n = 0; n < kAtOnce; ++n) parts[n] = shared.scores[tile][first + n][lane];
      if (kWave == 64) keep_order();
      FD_UNROLL
      for (int n = 0; n < kAtOnce; ++n) add(scores[n % 2], parts[n]);
    }
    // Else a score's reads move under the test of its key, and split the others into single words.
    FD_UNROLL
    for (int n = 0; n < 2 * kLaneColumns; ++n)
      wait_for(scores[n / kLaneColumns].at[0][n % kLaneColumns]);
    FD_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      if (begin % kPartition == 0) own.top[i] = kNoScore, own.total[i] = 0;
    }
    const Fragment weights =
        soften(scores, begin, lengths, scale, own.top, own.total,
               [&](int i, float factor) { shared.factors[tile][i][lane] = factor; });
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) shared.weights[tile][v][lane] = weights.at[v];
    FD_UNROLL
    for (int i = 0; i < kLaneRows; ++i)
      shared.tops[tile][i][lane] = own.top[i], shared.totals[tile][i][lane] = own.total[i];
  }

  FD_DEVICE void finish_part(const UnitRows& unit, Attended<1> (&merged)[kTiles], int part,
                             int count) const {
    const int first_dim = wave_index() * kPiece;
    FD_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      FD_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        if (row_of(unit, t, i) < unit.end && first_dim < width)
          finish(merged[t], i, row_of(unit, t, i), first_dim, part, count);
      }
      merged[t] = Attended<1>::nothing();
    }
  }
};

template <int kTiles>
void launch_latent(const LatentAttentionArgs& a, const Queue& queue) {
  constexpr int kRounds = 4, kMostDies = 8;
  AttentionPlan plan{a, static_cast<int>(round_up(a.cache.head_dim, kPiece))};
  const int64_t units = plan.units(latent_tiles(kTiles, queue.wave) * kTileRows);
  plan.split(kRounds * queue.compute_units / units, queue);
  launch(LatentAttention<kTiles>{plan, a.turned, static_cast<int>(a.rope_dim)},
         round_up(units * plan.spread, kMostDies * kLatentRun), kLatentWaves * queue.wave, queue);
  merge_parts(plan, queue);
}

inline void latent_attention(const LatentAttentionArgs& a, const Queue& queue) {
  if (!has_queries(a)) return;
  if (a.tokens * a.heads <= kTileRows * a.sequences) return launch_latent<1>(a, queue);
  launch_latent<2>(a, queue);
}

}  // namespace fd::gpu
