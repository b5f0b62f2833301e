// The ops that read weights, in the coded formats.
#pragma once

#include "cases.h"
#include "common/coding.h"

namespace fd::portable {
extern const Kernels table;
}

namespace fd::check {

// Random matrices of `parts` interleaved sets of `rows`, coded by the CPU and packed by the device.
inline const Bf16* coded_weights(Trial& t, Coding coding, int matrices, int parts, int rows,
                                 int k) {
  const CodedLayout layout(coding, k);
  const bool on_gpu = t.device.depth == kGpuDepth, fp8 = coding.format == Format::kFp8;
  const int n = parts * round_up(rows, kPanel);
  const auto size = [&](int64_t n, bool gpu) {
    return round_up(n, kBlock) / kPanel * layout.panel_bytes(gpu) / 2;
  };
  Bf16* packed = t.put(std::vector<Bf16>(matrices * size(n, on_gpu)));
  for (int i = 0; i < matrices * parts; ++i) {
    std::vector<Bf16> source = t.normal<Bf16>(rows * k, 1 / std::sqrt(k)),
                      staged(size(rows, false));
    const std::vector<float> scales = t.normal<float>(rows * layout.groups, 0.01f / std::sqrt(k));
    for (Bf16& codes : source) codes = fp8 ? t.random() & 0xfdfe : codes;  // never NaN
    PackArgs a{source.data(), packed, rows,         k, k, n, i / parts, i % parts,
               parts,         coding, scales.data()};
    if (on_gpu) {
      portable::table.pack({a.source, staged.data(), rows, k, k, rows, 0, 0, 1, coding, a.scales},
                           {});
      a.source = t.put(staged);
    }
    t.run(&Kernels::pack, a);
  }
  return packed;
}

// Small integers with 127 in every group, which the CPU's rounding of activations leaves alone.
inline const Bf16* exact_inputs(Trial& t, int rows, int k) {
  std::vector<Bf16> values;
  for (float value : t.uniform<float>(rows * k, -127, 128))
    values.push_back(to_bf16((values.size() % k % kCodedDepth ? value : 127) / 64));
  return t.put(values);
}

inline Coding coding_of(int format, int phase) {
  const Format own = static_cast<Format>(format);
  return own == Format::kInt4 ? Coding{own, kInt4Group} : Coding{own, 128, phase};
}

inline void coded_linear(Trial& t, int format, int m, int n, int k, int phase) {
  const Coding coding = coding_of(format, phase);
  const Bf16 *x = exact_inputs(t, m, k), *packed = coded_weights(t, coding, 1, 1, n, k);
  const auto last_rows = [&](int rows) {
    float* out = t.blank<float>(rows * n);
    t.run(&Kernels::linear,
          {x + (m - rows) * k, packed, nullptr, out, rows, n, k, k, -1, 1, true, true, coding});
    return out;
  };
  const float* all = last_rows(m);
  t.output("sums", all, m * n, 0, 0.03);  // a GPU rounds each weight to bf16
  for (int rows : {1, 17}) {
    if (rows < m)
      t.same_bits("for " + std::to_string(rows) + " rows", last_rows(rows), all + (m - rows) * n,
                  rows * n);
  }
  float* embedded = t.blank<float>(m * k);
  t.run(&Kernels::embedding,
        {t.put(t.uniform<int32_t>(m, 0, n)), packed, embedded, m, n, k, 3, -1, coding});
  t.output("embedding", embedded, m * k);
}

inline void coded_experts(Trial& t, int format, int tokens, int count, int hidden, int width) {
  const Coding first = coding_of(format, 0), second = coding_of(format, 96);
  const Bf16 *gate_up = coded_weights(t, first, count, 2, width, hidden),
             *down = coded_weights(t, second, count, 1, hidden, width),
             *x = exact_inputs(t, tokens, hidden);
  const int64_t* ids = t.put(t.uniform<int64_t>(2 * tokens, -1, count));
  const auto first_tokens = [&](int some) {
    Bf16* out = t.blank<Bf16>(2 * some * hidden);
    t.run(&Kernels::expert_ffn, {x, ids, gate_up, down, out, t.put<int64_t>({0}), some, 2, count,
                                 hidden, width, 0, first, second});
    return out;
  };
  const Bf16* rows = first_tokens(tokens);
  t.output("rows", rows, 2 * tokens * hidden, kBf16Step, 0.1);
  t.same_bits("for one token", first_tokens(1), rows, 2 * hidden);
}

}  // namespace fd::check
