// Causal attention over the paged cache, for prefill and decode alike.
#pragma once

#include <type_traits>

#include "attention_plan.h"
#include "attention_team.h"

namespace fd::gpu {

// For each compute unit. The waves make several rounds, since contexts differ in length.
constexpr int64_t kSplitWaves = 32;

// A workgroup's waves have neighbouring queries of one sequence. They stage its keys as a team, or
// else meet them in the L1 cache.
template <int kDims, int kWaves>
struct Attention : AttentionPlan {
  static constexpr int kThreads = kWaves * kWave, kHeight = kWaves * kTileRows;
  using Unit = AttentionUnit<kDims>;
  using Team = AttentionTeam<kDims, kThreads>;
  static constexpr int kPieces = Unit::kPieces;
  // On Radeon a barrier waits for all loads, so a team could keep none in flight.
  static constexpr bool kIsTeam = kWaves > 1 && kPieces* kPiece == kDims && !kIsRadeon;
  // The earlier partitions wait in LDS where a wave's lanes are too few to hold them.
  static constexpr bool kMergesInShared = kWave == 32 && kDims > 64;

  struct Shared : std::conditional_t<kIsTeam, typename Team::Stage, NoShared> {
    Attended<kPieces> merged[kMergesInShared ? kThreads : 1];
  };

  // The keys that any row of the workgroup sees.
  FD_DEVICE int team_context(const Unit& unit, const UnitRows& rows) const {
    int context = 0;
    FD_UNROLL
    for (int row = 0; row < kHeight; row += kWave) {
      const int token = least(rows.first + row + lane_index(), rows.end - 1) / sharing();
      context = most(context, unit.length_of(token));
    }
    return same_in_wave(reduce_lanes(context, Max()));
  }

  FD_DEVICE void operator()(Shared& shared) const {
    const int kv_heads = cache.kv_heads, rest = block_index() / kv_heads;
    // Late queries have the most keys, and go first.
    const UnitRows rows = rows_of(units(kHeight) - 1 - rest / spread, kHeight);
    const int first_row = rows.first + wave_index() * kTileRows;
    if (rows.first < 0 || (kIsTeam ? rows.first : first_row) >= rows.end) return;

    const Unit unit(*this, rows.sequence, first_row, rows.end, block_index() % kv_heads);
    const int context = kIsTeam ? team_context(unit, rows) : unit.context;
    const int partitions = (context + kPartition - 1) / kPartition;
    const int extra = most(0, partitions - parts), count = most(1, partitions - extra);
    FD_ROLLED
    for (int part = rest % spread; part < count; part += spread) {
      const int first = part == 0 ? 0 : extra + part, end = least(partitions, extra + part + 1);
      FD_ROLLED
      for (int first_dim = 0; first_dim < cache.head_dim; first_dim += kPieces * kPiece) {
        Attended<kPieces> own, &merged = kMergesInShared ? shared.merged[thread_index()] : own;
        merged = Attended<kPieces>::nothing();
        if constexpr (kIsTeam) {
          const Team team(unit, first_row < rows.end ? unit.context : 0, shared);
          team.attend(first * kPartition, least(context, end * kPartition), merged);
        } else {
          FD_ROLLED
          for (int p = first; p < end; ++p) merged.merge(unit.attend(p, first_dim));
        }
        FD_UNROLL
        for (int i = 0; i < kLaneRows; ++i) {
          if (unit.output_rows[i] >= 0)
            finish(merged, i, unit.output_rows[i], first_dim, part, count);
        }
      }
    }
  }
};

template <int kDims>
void launch_attention(const AttentionPlan& plan, const Queue& queue) {
  constexpr int kWaves = 4;
  const int64_t per_unit = plan.spread * plan.cache.kv_heads;
  if (plan.tokens * plan.sharing() <= 2 * kTileRows * plan.sequences)
    return launch(Attention<kDims, 1>{plan}, plan.units() * per_unit, queue.wave, queue);
  launch(Attention<kDims, kWaves>{plan}, plan.units(kWaves * kTileRows) * per_unit,
         kWaves * queue.wave, queue);
}

inline void attention(const AttentionArgs& a, const Queue& queue) {
  if (!has_queries(a)) return;
  AttentionPlan plan{a, cache_row_size(a.cache)};
  plan.split(kSplitWaves * queue.compute_units / (plan.units() * a.cache.kv_heads), queue);
  if (cache_row_size(a.cache) == 64) {
    launch_attention<64>(plan, queue);
  } else if (cache_row_size(a.cache) == 128) {
    launch_attention<128>(plan, queue);
  } else {
    launch_attention<256>(plan, queue);
  }
  merge_parts(plan, queue);
}

}  // namespace fd::gpu
