// The GPU kernels' one translation unit, for a HIP or CUDA compiler or the host emulation.
// FD_ARCHS is a string that lists the architectures being built, with spaces between them.
#include "attention.h"
#include "exchange.h"
#include "experts.h"
#include "fp8.h"
#include "probes.h"
#include "routing.h"
#include "rows.h"
#include "sampler.h"

extern "C" __attribute__((visibility("default"))) const fd::Kernels* fd_gpu_kernels() {
  using namespace fd::gpu;
  static const fd::Kernels table{
      FD_ARCHS,    pack,       linear,          embedding,    add_rms_norm, take_rows,  router,
      topk_select, expert_ffn, combine,         rotary_table, rotary_cache, attention,  sample,
      adjust,      logprobs,   spin_arithmetic, read_memory,  post_tokens,  post_picks, raise_flags,
      await_flags, collect,    place_picks,     sum_parts,    join_columns, quantize,   dequantize,
  };
  return &table;
}
