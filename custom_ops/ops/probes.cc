// Probes of a device's arithmetic rate and read bandwidth.
#include "op.h"

namespace fd {
namespace {

// Returns the number of floating-point operations, on the CPU.
Tensors spin_arithmetic(const Tensor& like, int64_t rounds) {
  const auto operations = std::make_shared<double>();
  Op(like).launch(&Kernels::spin_arithmetic, {rounds, operations.get()});
  return {tensor_over(operations, DataType::FLOAT64, {1})};
}

void read_memory(Tensor& memory, int streams) {
  const Op op(memory);
  const int64_t bytes = memory.numel() * phi::SizeOf(memory.dtype());
  require(bytes % (1 << 20) == 0 && streams > 0 && 8 % streams == 0,
          "read_memory takes whole MiB, in 1, 2, 4 or 8 streams");
  op.launch(&Kernels::read_memory, {op.address(memory), bytes, streams});
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_spin_arithmetic)
    .Inputs({"like"})
    .Attrs({"rounds: int64_t"})
    .Outputs({"operations"})
    .SetKernelFn(PD_KERNEL(fd::spin_arithmetic));

PD_BUILD_OP(fd_read_memory)
    .Inputs({"memory"})
    .Attrs({"streams: int"})
    .Outputs({"memory_out"})
    .SetInplaceMap({{"memory", "memory_out"}})
    .SetKernelFn(PD_KERNEL(fd::read_memory));
