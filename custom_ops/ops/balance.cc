// Counting picks, and the choice among an expert's copies.
#include <algorithm>

#include "op.h"

namespace fd {
namespace {

using Limits = ChooseReplicasArgs;

int picks_in(const Tensor& ids) {
  require(ids.numel() < 1 << 30, "there are too many picks");
  return ids.numel();
}

Tensors count_picks(const Tensor& ids, int64_t experts) {
  const Op op(ids);
  require(experts >= 1 && experts <= Limits::kMaxSlots, "experts must lie between 1 and 4096");
  const auto counts = op.output<int32_t>({experts});
  op.launch(&Kernels::count_picks, {op.data<int64_t>(ids, "ids", {kAny, kAny}), counts.data,
                                    picks_in(ids), static_cast<int>(experts)});
  return {counts.tensor};
}

Tensors choose_replicas(const Tensor& ids, const Tensor& counts, const Tensor& expert_to_slots,
                        const Tensor& replica_counts, const OptionalTensor& load, int row,
                        int slots_per_rank, int ranks, bool decode) {
  const Op op(counts);
  const int rows = size(counts, 0), experts = size(counts, 1), width = size(expert_to_slots, 1);
  const int64_t slots = int64_t{ranks} * slots_per_rank;
  require(row >= 0 && row < rows, "rank must be one of the rows of counts");
  require(experts >= 1 && width >= 1 && ranks >= 1 && slots >= experts,
          "the ranks' slots must hold every expert");
  require(ranks <= Limits::kMaxRanks && slots <= Limits::kMaxSlots &&
              std::min(slots, 2 * (slots - experts)) <= Limits::kMaxCopies,
          "replicas are chosen among at most 1024 ranks, 4096 slots and 512 redundant experts");
  const auto out = op.output<int64_t>(ids.shape());
  op.launch(&Kernels::choose_replicas,
            {op.data<int64_t>(ids, "ids", {kAny, kAny}),
             op.data<int32_t>(counts, "counts", {rows, experts}),
             op.data<int32_t>(expert_to_slots, "expert_to_slots", {experts, width}),
             op.data<int32_t>(replica_counts, "replica_counts", {experts}), out.data,
             op.data<int32_t>(load, "load", {slots}), picks_in(ids), rows, row, experts, width,
             ranks, slots_per_rank, decode});
  return {out.tensor};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_count_picks)
    .Inputs({"ids"})
    .Attrs({"experts: int64_t"})
    .Outputs({"counts"})
    .SetKernelFn(PD_KERNEL(fd::count_picks));

PD_BUILD_OP(fd_choose_replicas)
    .Inputs({"ids", "counts", "expert_to_slots", "replica_counts", paddle::Optional("load")})
    .Attrs({"row: int", "slots_per_rank: int", "ranks: int", "decode: bool"})
    .Outputs({"slots"})
    .SetKernelFn(PD_KERNEL(fd::choose_replicas));
