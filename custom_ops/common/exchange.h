// The arguments of the kernels that move rows between ranks, and the rules that CPUs and GPUs
// share.
#pragma once

#include "kernels.h"

namespace fd {

// Each rank has a window, which starts with flags and then holds planes of [peers, capacity] rows.
// A peer whose window is mapped here gets its rows directly. Another's wait in the outbox, which
// has the same planes, for a collective to carry them.
struct Targets {
  char* const* windows;  // [peers]; null for those that are not mapped
  char* outbox;
  int64_t peers, own, capacity;

  constexpr char* row(int64_t peer, int64_t index, int64_t offset, int64_t row_bytes) const {
    return windows[peer] ? windows[peer] + offset + (own * capacity + index) * row_bytes
                         : outbox + offset + (peer * capacity + index) * row_bytes;
  }
};

// A token's values, or their scales.
constexpr int kPlanes = 2;

// The slots [first, first + count) of one rank, or of one host.
struct Slots {
  int64_t first, count;

  constexpr int64_t local(int64_t id) const {
    return id >= first && id < first + count ? id - first : -1;
  }

  constexpr bool hold_any(const int64_t* ids, int64_t top_k) const {
    bool found = false;
    for (int64_t pick = 0; pick < top_k; ++pick) found |= local(ids[pick]) >= 0;
    return found;
  }
};

// Every peer gets all the ids, padded with -1, and a token's row only if it holds one of its picks.
struct PostTokensArgs {
  Targets targets;
  const int64_t* ids;  // [tokens, top_k]
  int64_t ids_offset, tokens, top_k;
  Slots first_peer;  // the others' slots follow
  struct {
    const char* rows;  // [tokens, row_bytes]
    int64_t offset, row_bytes;
  } planes[kPlanes];
  bool* sent;  // [tokens, peers], or null

  constexpr bool goes_to(int64_t peer, int64_t token) const {
    const Slots slots{first_peer.first + peer * first_peer.count, first_peer.count};
    return token < tokens && slots.hold_any(ids + token * top_k, top_k);
  }
};

// Returns one row for each pick that was computed here to the rank that the pick came from.
struct PostPicksArgs {
  Targets targets;
  const char* rows;      // [row_count, row_bytes]
  const int64_t* marks;  // [peers, capacity]; -1 for a pick that was not
  int64_t offset, row_count, row_bytes;
  bool marks_are_rows;  // else a pick's row is its own index

  constexpr int64_t row_of(int64_t pick) const {
    const int64_t row = marks[pick] < 0 || marks_are_rows ? marks[pick] : pick;
    return row < row_count ? row : -1;
  }
};

// A set of flags has one for each peer, a cache line apart, which counts that peer's signals. The
// count lives in the window and not in the arguments, so that a graph can repeat the call.
struct FlagArgs {
  char* const* windows;
  int64_t peers, own, offset;
  double seconds;  // the longest wait
  // Null, or the sum of all waits and the time at which the last ended, in the device's own ticks.
  int64_t* clock = nullptr;

  static constexpr int kStride = 64;
  constexpr char* flag(int64_t holder, int64_t sender) const {
    return windows[holder] + offset + sender * kStride;
  }
  // Right across the wrap-around.
  static constexpr bool lags(uint32_t theirs, uint32_t ours) { return (theirs - ours) >> 31; }
};

// Takes from the tokens that have arrived what belongs to this rank's slots.
struct CollectArgs {
  const int64_t* ids;  // [arrived, top_k]
  int64_t* local_ids;  // [tokens, top_k]: counted from the first slot, -1 for other picks
  // [tokens, top_k]: the row to which each pick's token goes. If null, a token keeps its row.
  const int64_t* places;
  int64_t arrived, tokens, top_k, out_rows;
  Slots slots;
  // Tokens relayed within a host arrive as [ranks of a host, hosts, capacity], and leave in the
  // order of their ranks.
  int64_t hosts, capacity;
  struct {
    const char* rows;  // [arrived, row_bytes]
    char* out;         // [out_rows, row_bytes]
    int64_t row_bytes;
  } planes[kPlanes];

  constexpr int64_t source(int64_t token) const {
    if (hosts == 1) return token < arrived ? token : -1;
    const int64_t rank = token / capacity, per_host = tokens / capacity / hosts;
    return (rank % per_host * hosts + rank / per_host) * capacity + token % capacity;
  }

  constexpr int64_t local_id(int64_t token, int64_t pick) const {
    return source(token) < 0 ? -1 : slots.local(ids[source(token) * top_k + pick]);
  }

  // The row that the token is copied to for this pick, or -1.
  constexpr int64_t target(int64_t token, int64_t pick) const {
    if (source(token) < 0) return -1;
    if (places) return places[token * top_k + pick] < out_rows ? places[token * top_k + pick] : -1;
    return pick == 0 && slots.hold_any(ids + source(token) * top_k, top_k) ? token : -1;
  }
};

// Gives each pick a row in [experts, capacity], in the order of the picks.
struct PlacePicksArgs {
  const int64_t* ids;  // [picks]
  int64_t* places;     // [picks]; -1 where the id is, or where the expert is full
  int32_t* counts;     // [experts]
  int64_t picks, experts, capacity;
};

// The sum is fp32, in the order of the parts, and is rounded once.
struct SumPartsArgs {
  const void* parts;  // [count, size], fp32 or bf16, as are the other two
  const void* last;   // [size], or null
  void* out;
  int64_t count, size;
  bool fp32;
};

struct JoinColumnsArgs {
  const float* parts;  // [*, rows, width]
  float* out;          // [rows, columns]: the parts side by side, cut off
  int64_t rows, width, columns;
};

}  // namespace fd
