// The GPU kernels' one translation unit, for a HIP or CUDA compiler or the host emulation.
// FD_ARCHS is a string that lists the architectures being built, with spaces between them.
#include "nvcc_builtins.h"
// The kernels.
#include "attention.h"
#include "balance.h"
#include "exchange.h"
#include "experts.h"
#include "fp8.h"
#include "latent.h"
#include "latent_attention.h"
#include "probes.h"
#include "routing.h"
#include "rows.h"
#include "sampler.h"

extern "C" __attribute__((visibility("default"))) const fd::Kernels* fd_gpu_kernels() {
  using namespace fd::gpu;
#define FD_ENTRY(Args, name) name,
  static const fd::Kernels table{FD_ARCHS, FD_KERNELS(FD_ENTRY)};
  return &table;
}
