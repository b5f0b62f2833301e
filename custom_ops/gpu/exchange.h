// Rows on their way between ranks, and the sums of what ranks have computed.
#pragma once

#include "common/exchange.h"
#include "runs.h"

namespace fd::gpu {

constexpr int kCopyThreads = 256;

// By the whole workgroup.
FD_DEVICE void copy_row(char* to, const char* from, int64_t bytes) {
  constexpr int kBytes = sizeof(Vector);
  const bool whole = bytes % kBytes == 0 && is_aligned<Vector>(to) && is_aligned<Vector>(from);
  if (whole) {
    FD_UNROLL_BY(4)
    for (int i = thread_index(); i < bytes / kBytes; i += block_threads())
      reinterpret_cast<Vector*>(to)[i] = reinterpret_cast<const Vector*>(from)[i];
  } else {
    for (int i = thread_index(); i < bytes; i += block_threads()) to[i] = from[i];
  }
}

inline int copy_threads(int64_t bytes, const Queue& queue) {
  return least<int64_t>(kCopyThreads, round_up(1 + bytes / sizeof(Vector), queue.wave));
}

// A workgroup takes one token to one peer. Neighbours take other peers, and so other links.
struct PostTokens : PostTokensArgs {
  static constexpr int kThreads = kCopyThreads;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int peers = targets.peers, peer = block_index() % peers, token = block_index() / peers;
    auto* to = reinterpret_cast<int64_t*>(targets.row(peer, token, ids_offset, 8 * top_k));
    for (int pick = thread_index(); pick < top_k; pick += block_threads())
      to[pick] = token < tokens ? ids[token * top_k + pick] : -1;
    const bool goes = goes_to(peer, token);
    if (sent && token < tokens && thread_index() == 0) sent[token * peers + peer] = goes;
    if (!goes) return;
    FD_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      const int64_t bytes = planes[p].row_bytes;
      copy_row(targets.row(peer, token, planes[p].offset, bytes), planes[p].rows + token * bytes,
               bytes);
    }
  }
};

inline void post_tokens(const PostTokensArgs& a, const Queue& queue) {
  launch(PostTokens{a}, a.targets.peers * a.targets.capacity,
         copy_threads(a.planes[0].row_bytes, queue), queue);
}

struct PostPicks : PostPicksArgs {
  static constexpr int kThreads = kCopyThreads;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int peers = targets.peers, peer = block_index() % peers, pick = block_index() / peers;
    if (const int64_t row = row_of(peer * targets.capacity + pick); row >= 0)
      copy_row(targets.row(peer, pick, offset, row_bytes), rows + row * row_bytes, row_bytes);
  }
};

inline void post_picks(const PostPicksArgs& a, const Queue& queue) {
  launch(PostPicks{a}, a.targets.peers * a.targets.capacity, copy_threads(a.row_bytes, queue),
         queue);
}

// What earlier kernels of the stream wrote is complete before a flag rises.
template <bool kRaises>
struct Flags : FlagArgs {
  static constexpr int kThreads = kWave;
  using Shared = NoShared;

  FD_DEVICE uint32_t* at(int holder, int sender) const {
    return reinterpret_cast<uint32_t*>(flag(holder, sender));
  }

  FD_DEVICE void operator()(Shared&) const {
    const uint32_t count = load_acquire(at(own, own));
    const int64_t start = kRaises ? 0 : steady_ticks();
    barrier();
    for (int peer = thread_index(); peer < peers; peer += block_threads()) {
      if (!windows[peer]) continue;
      if (kRaises) store_release(at(peer, own), count + 1);
      for (int64_t left = seconds * kPausesPerSecond;
           !kRaises && lags(load_acquire(at(own, peer)), count); --left) {
        // Going on would compute with stale rows.
        if (left < 0) fail();
        pause();
      }
    }
    barrier();
    if (kRaises || !clock || thread_index() != 0) return;
    clock[1] = steady_ticks();
    clock[0] += clock[1] - start;
  }
};

inline void raise_flags(const FlagArgs& a, const Queue& queue) {
  launch(Flags<true>{a}, 1, queue.wave, queue);
}

inline void await_flags(const FlagArgs& a, const Queue& queue) {
  launch(Flags<false>{a}, 1, queue.wave, queue);
}

struct Collect : CollectArgs {
  static constexpr int kThreads = kCopyThreads;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int token = block_index();
    for (int pick = thread_index(); pick < top_k; pick += block_threads())
      local_ids[token * top_k + pick] = local_id(token, pick);
    for (int pick = 0; pick < (places ? top_k : 1); ++pick) {
      const int64_t row = target(token, pick);
      FD_UNROLL
      for (int p = 0; p < kPlanes; ++p) {
        const int64_t bytes = planes[p].row_bytes;
        if (row >= 0)
          copy_row(planes[p].out + row * bytes, planes[p].rows + source(token) * bytes, bytes);
      }
    }
  }
};

inline void collect(const CollectArgs& a, const Queue& queue) {
  launch(Collect{a}, a.tokens, copy_threads(a.planes[0].row_bytes, queue), queue);
}

// A workgroup takes an expert, and each of its threads a run of picks. The last one takes the picks
// of no expert.
struct PlacePicks : PlacePicksArgs {
  static constexpr int kThreads = 256;

  struct Shared {
    int found[kThreads];
  };

  FD_DEVICE bool is_mine(int pick) const {
    return (ids[pick] >= 0 && ids[pick] < experts ? ids[pick] : experts) == block_index();
  }

  FD_DEVICE void operator()(Shared& shared) const {
    const int expert = block_index(), run = ceil_div(picks, block_threads());
    const int first = thread_index() * run, end = least<int>(first + run, picks);
    int count = 0;
    for (int pick = first; pick < end; ++pick) count += is_mine(pick);
    shared.found[thread_index()] = count;
    barrier();
    count = 0;
    for (int thread = 0; thread < thread_index(); ++thread) count += shared.found[thread];
    for (int pick = first; pick < end; ++pick) {
      if (!is_mine(pick)) continue;
      places[pick] = expert < experts && count < capacity ? expert * capacity + count : -1;
      ++count;
    }
    if (thread_index() == block_threads() - 1 && expert < experts)
      counts[expert] = least<int>(count, capacity);
  }
};

inline void place_picks(const PlacePicksArgs& a, const Queue& queue) {
  launch(PlacePicks{a}, a.experts + 1, copy_threads(a.picks, queue), queue);
}

template <class T>
struct SumParts : SumPartsArgs {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int64_t first = grid_thread() * kGroup, left = size - first;
    if (left <= 0) return;
    const T* own = static_cast<const T*>(parts) + first;
    Floats<kGroup> sum = load<kGroup>(own, left);
    for (int part = 1; part < count + (last != nullptr); ++part) {
      const auto next = load<kGroup>(
          part < count ? own + part * size : static_cast<const T*>(last) + first, left);
      FD_UNROLL
      for (int i = 0; i < kGroup; ++i) sum.at[i] += next.at[i];
    }
    store(static_cast<T*>(out) + first, sum, left);
  }
};

inline void sum_parts(const SumPartsArgs& a, const Queue& queue) {
  a.fp32 ? launch_each(SumParts<float>{a}, ceil_div(a.size, kGroup), queue)
         : launch_each(SumParts<Bf16>{a}, ceil_div(a.size, kGroup), queue);
}

struct JoinColumns : JoinColumnsArgs {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  FD_DEVICE void operator()(Shared&) const {
    const int index = grid_thread(), total = columns, part_width = width;
    const int row = index / total, column = index % total;
    if (row < rows)
      out[index] = parts[(column / part_width * rows + row) * width + column % part_width];
  }
};

inline void join_columns(const JoinColumnsArgs& a, const Queue& queue) {
  launch_each(JoinColumns{a}, a.rows * a.columns, queue);
}

}  // namespace fd::gpu
