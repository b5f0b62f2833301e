// Compiled once for each instruction set, with FD_ISA naming it.
#include "attention.h"
#include "experts.h"
#include "probes.h"
#include "routing.h"
#include "rows.h"
#include "sampler.h"

#define FD_QUOTE(name) #name
#define FD_NAME(name) FD_QUOTE(name)

namespace fd::FD_ISA {

extern const Kernels table{
    FD_NAME(FD_ISA), pack,        linear,     embedding,       add_rms_norm, take_rows,
    router,          topk_select, expert_ffn, combine,         rotary_table, rotary_cache,
    attention,       sample,      logprobs,   spin_arithmetic, read_memory,
};

}  // namespace fd::FD_ISA
