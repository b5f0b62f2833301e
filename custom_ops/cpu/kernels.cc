// Compiled once for each instruction set, with FD_ISA naming it.
#include "attention.h"
#include "balance.h"
#include "exchange.h"
#include "experts.h"
#include "fp8.h"
#include "latent.h"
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

#define FD_ENTRY(Args, name) at_once<name>,
extern const Kernels table{FD_NAME(FD_ISA), FD_KERNELS(FD_ENTRY)};

}  // namespace fd::FD_ISA
