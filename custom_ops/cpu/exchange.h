// Rows on their way between ranks, and the sums of what ranks have computed.
#pragma once

#include <chrono>
#include <string>
#include <thread>

#include "common/exchange.h"
#include "simd.h"
#include "thread_pool.h"

namespace fd::FD_ISA {

// Rows that make a task worth handing to another thread.
inline int64_t rows_per_task(int64_t row_bytes) { return 1 + (64 << 10) / (1 + row_bytes); }

inline void post_tokens(const PostTokensArgs& a) {
  const Targets& to = a.targets;
  parallel_for(to.capacity, rows_per_task(a.planes[0].row_bytes), [&](int64_t token) {
    for (int64_t peer = 0; peer < to.peers; ++peer) {
      auto* ids = reinterpret_cast<int64_t*>(to.row(peer, token, a.ids_offset, 8 * a.top_k));
      for (int64_t pick = 0; pick < a.top_k; ++pick)
        ids[pick] = token < a.tokens ? a.ids[token * a.top_k + pick] : -1;
      const bool goes = a.goes_to(peer, token);
      if (a.sent && token < a.tokens) a.sent[token * to.peers + peer] = goes;
      if (!goes) continue;
      for (const auto& [rows, offset, bytes] : a.planes)
        if (bytes) std::memcpy(to.row(peer, token, offset, bytes), rows + token * bytes, bytes);
    }
  });
}

inline void post_picks(const PostPicksArgs& a) {
  const Targets& to = a.targets;
  parallel_for(to.peers * to.capacity, rows_per_task(a.row_bytes), [&](int64_t pick) {
    if (const int64_t row = a.row_of(pick); row >= 0) {
      std::memcpy(to.row(pick / to.capacity, pick % to.capacity, a.offset, a.row_bytes),
                  a.rows + row * a.row_bytes, a.row_bytes);
    }
  });
}

inline uint32_t read_flag(const FlagArgs& a, int64_t sender) {
  return __atomic_load_n(reinterpret_cast<uint32_t*>(a.flag(a.own, sender)), __ATOMIC_ACQUIRE);
}

inline void raise_flags(const FlagArgs& a) {
  const uint32_t count = read_flag(a, a.own) + 1;
  for (int64_t peer = 0; peer < a.peers; ++peer) {
    if (a.windows[peer])
      __atomic_store_n(reinterpret_cast<uint32_t*>(a.flag(peer, a.own)), count, __ATOMIC_RELEASE);
  }
}

// Yields, since ranks may outnumber cores, and sleeps if the peer is at some longer work.
inline void await_flags(const FlagArgs& a) {
  using namespace std::chrono;
  const uint32_t count = read_flag(a, a.own);
  const auto start = steady_clock::now();
  for (int64_t peer = 0; peer < a.peers; ++peer) {
    while (a.windows[peer] && FlagArgs::lags(read_flag(a, peer), count)) {
      const auto waited = steady_clock::now() - start;
      if (waited > duration<double>(a.seconds)) {
        throw std::runtime_error("rank " + std::to_string(a.own) + " of its group waited " +
                                 std::to_string(static_cast<int64_t>(a.seconds)) +
                                 " s for the rows of rank " + std::to_string(peer));
      }
      waited < 5ms ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
    }
  }
  if (const auto end = steady_clock::now(); a.clock)
    a.clock[0] += (end - start).count(), a.clock[1] = end.time_since_epoch().count();
}

inline void collect(const CollectArgs& a) {
  parallel_for(a.tokens, rows_per_task(a.planes[0].row_bytes), [&](int64_t token) {
    for (int64_t pick = 0; pick < a.top_k; ++pick) {
      a.local_ids[token * a.top_k + pick] = a.local_id(token, pick);
      const int64_t target = a.target(token, pick);
      for (const auto& [rows, out, bytes] : a.planes) {
        if (bytes && target >= 0)
          std::memcpy(out + target * bytes, rows + a.source(token) * bytes, bytes);
      }
    }
  });
}

inline void place_picks(const PlacePicksArgs& a) {
  std::fill_n(a.counts, a.experts, 0);
  for (int64_t pick = 0; pick < a.picks; ++pick) {
    const int64_t id = a.ids[pick];
    const bool fits = id >= 0 && id < a.experts && a.counts[id] < a.capacity;
    require(fits || id == -1, "a token picks one expert twice, or an id is out of range");
    a.places[pick] = fits ? id * a.capacity + a.counts[id]++ : -1;
  }
}

template <class T>
void sum_parts_as(const SumPartsArgs& a) {
  constexpr int64_t kRun = 8192;
  const T *parts = static_cast<const T*>(a.parts), *last = static_cast<const T*>(a.last);
  parallel_for(ceil_div(a.size, kRun), [&](int64_t task) {
    for_vectors(std::min(kRun, a.size - task * kRun), [&](int64_t offset, int lanes) {
      const int64_t i = task * kRun + offset;
      Floats sum = load(parts + i, lanes);
      for (int64_t part = 1; part < a.count; ++part) sum += load(parts + part * a.size + i, lanes);
      if (last) sum += load(last + i, lanes);
      store(static_cast<T*>(a.out) + i, sum, lanes);
    });
  });
}

inline void sum_parts(const SumPartsArgs& a) {
  a.fp32 ? sum_parts_as<float>(a) : sum_parts_as<Bf16>(a);
}

inline void join_columns(const JoinColumnsArgs& a) {
  parallel_for(a.rows, [&](int64_t row) {
    for (int64_t first = 0; first < a.columns; first += a.width) {
      std::copy_n(a.parts + first * a.rows + row * a.width, std::min(a.width, a.columns - first),
                  a.out + row * a.columns + first);
    }
  });
}

}  // namespace fd::FD_ISA
