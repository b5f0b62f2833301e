// Compiled once for each instruction set, with FD_ISA naming it.
#include "attention.h"
#include "exchange.h"
#include "experts.h"
#include "fp8.h"
#include "probes.h"
#include "routing.h"
#include "rows.h"
#include "sampler.h"

#define FD_QUOTE(name) #name
#define FD_NAME(name) FD_QUOTE(name)

namespace fd::FD_ISA {

template <auto kernel, class Args>
void at_once(const Args& args, const Queue&) {
  kernel(args);
}

extern const Kernels table{
    FD_NAME(FD_ISA),          at_once<pack>,         at_once<linear>,       at_once<embedding>,
    at_once<add_rms_norm>,    at_once<take_rows>,    at_once<router>,       at_once<topk_select>,
    at_once<expert_ffn>,      at_once<combine>,      at_once<rotary_table>, at_once<rotary_cache>,
    at_once<attention>,       at_once<sample>,       at_once<adjust>,       at_once<logprobs>,
    at_once<spin_arithmetic>, at_once<read_memory>,  at_once<post_tokens>,  at_once<post_picks>,
    at_once<raise_flags>,     at_once<await_flags>,  at_once<collect>,      at_once<place_picks>,
    at_once<sum_parts>,       at_once<join_columns>, at_once<quantize>,     at_once<dequantize>};

}  // namespace fd::FD_ISA
