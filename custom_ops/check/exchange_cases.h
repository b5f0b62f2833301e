// The kernels that move rows between ranks, with all the ranks' windows on one device.
#pragma once

#include <utility>

#include "cases.h"
#include "common/exchange.h"
#include "common/fp8.h"

namespace fd::check {

// Rank 1's view. Rank 0's window is not mapped, so its rows go to the outbox.
inline void exchange(Trial& t, int tokens, int peers, int top_k, int hidden) {
  const int slots = top_k + 1, capacity = tokens + 2, all = peers * capacity, bytes = 2 * hidden;
  const int64_t ids_at = peers * FlagArgs::kStride,
                rows_at = round_up(ids_at + 8 * all * top_k, 16),
                size = round_up(rows_at + int64_t{all} * top_k * bytes, 4);
  std::vector<char*> windows(peers);
  for (char*& window : windows) window = t.put(std::vector<char>(size));
  char* outbox = std::exchange(windows[0], nullptr);
  const Targets to{t.put(windows), outbox, peers, 1, capacity};
  const auto picks = [&](int rows) {
    std::vector<int64_t> ids, order(peers * slots + 1);
    std::iota(order.begin(), order.end(), -1);
    for (int row = 0; row < rows; ++row) {
      std::shuffle(order.begin(), order.end(), t.random);
      ids.insert(ids.end(), order.begin(), order.begin() + top_k);
    }
    return t.put(ids);
  };
  const auto show_windows = [&](const char* name) {
    for (char* window : windows)
      t.output(name, reinterpret_cast<int32_t*>(window ? window : outbox), size / 4);
  };
  const char* rows = reinterpret_cast<char*>(t.put(t.normal<Bf16>(all * hidden)));
  char* sent = t.blank<char>(tokens * peers);
  t.run(&Kernels::post_tokens, {to,
                                picks(tokens),
                                ids_at,
                                tokens,
                                top_k,
                                {0, slots},
                                {{rows, rows_at, bytes}},
                                reinterpret_cast<bool*>(sent)});
  t.run(&Kernels::raise_flags, {to.windows, peers, 1, 0, 0});
  t.run(&Kernels::await_flags, {to.windows, 2, 1, 0, 1});
  t.output("sent", sent, tokens * peers);
  show_windows("tokens");

  const int64_t* ids = picks(all);
  int64_t *local = t.blank<int64_t>(all * top_k), *places = t.blank<int64_t>(all * top_k);
  int32_t* counts = t.blank<int32_t>(slots);
  for (bool by_expert : {false, true}) {
    const int out_rows = by_expert ? slots * all : all;
    char* out = t.put(std::vector<char>(out_rows * bytes));
    t.run(&Kernels::collect, {ids,
                              local,
                              by_expert ? places : nullptr,
                              all,
                              all,
                              top_k,
                              out_rows,
                              {slots, slots},
                              peers % 2 ? 1 : 2,
                              capacity,
                              {{rows, out, bytes}}});
    t.run(&Kernels::place_picks, {local, places, counts, all * top_k, slots, all});
    t.output("collected", reinterpret_cast<Bf16*>(out), out_rows * hidden);
    if (!by_expert) continue;
    t.run(&Kernels::post_picks, {{to.windows, outbox, peers, 1, capacity * top_k},
                                 out,
                                 places,
                                 rows_at,
                                 out_rows,
                                 bytes,
                                 true});
  }
  t.output("local ids", local, all * top_k);
  t.output("places", places, all * top_k);
  t.output("counts", counts, slots);
  show_windows("picks");

  Bf16* combined = t.blank<Bf16>(tokens * hidden);
  t.run(&Kernels::combine,
        {t.put(t.normal<Bf16>(all * top_k * hidden)), ids, t.put(t.normal<float>(tokens * top_k)),
         combined, tokens, top_k, hidden, slots, capacity * top_k, all * top_k});
  t.output("combined", combined, tokens * hidden, kBf16Step, 1e-5);
}

inline void parts(Trial& t, int count, int rows, int hidden) {
  const int size = rows * hidden, columns = count * hidden - hidden / 2;
  Bf16* rounded = t.blank<Bf16>(size);
  float *sum = t.blank<float>(size), *joined = t.blank<float>(rows * columns);
  const float* wide = t.put(t.normal<float>(count * size));
  t.run(&Kernels::sum_parts, {t.put(t.normal<Bf16>(count * size)), t.put(t.normal<Bf16>(size)),
                              rounded, count, size, false});
  t.run(&Kernels::sum_parts, {wide, nullptr, sum, count, size, true});
  t.run(&Kernels::join_columns, {wide, joined, rows, hidden, columns});
  t.output("bf16", rounded, size);
  t.output("fp32", sum, size);
  t.output("joined", joined, rows * columns);
}

inline void fp8_rows(Trial& t, int rows, int hidden, int group) {
  const int size = rows * hidden, groups = ceil_div(hidden, group);
  const Bf16* x = t.put(t.normal<Bf16>(size));
  uint8_t *values = t.blank<uint8_t>(size),
          *exponents = t.blank<uint8_t>(rows * round_up(groups, 4));
  float* scales = t.blank<float>(rows * groups);
  Bf16* back = t.blank<Bf16>(size);
  t.run(&Kernels::quantize, {x, values, nullptr, exponents, rows, hidden, group, true});
  t.output("values for powers of two", values, size);
  t.output("exponents", exponents, rows * round_up(groups, 4));
  t.run(&Kernels::quantize, {x, values, scales, nullptr, rows, hidden, group, false});
  t.run(&Kernels::dequantize, {values, scales, back, rows, hidden, group});
  t.output("values", values, size);
  t.output("scales", scales, rows * groups);
  t.output("bf16", back, size);
}

}  // namespace fd::check
