// Router logits and the choice of experts.
#include "op.h"

namespace fd {
namespace {

Tensors router(const Tensor& x, const Tensor& weight) {
  const Op op(x);
  const int64_t tokens = size(x, 0), hidden = size(x, 1), experts = size(weight, 0);
  const auto logits = op.output<float>({tokens, experts});
  op.launch(&Kernels::router, {op.data<float>(x, "x", {tokens, hidden}),
                               op.data<float>(weight, "weight", {experts, hidden}), logits.data,
                               tokens, hidden, experts});
  return {logits.tensor};
}

Replicas replicas(const Op& op, const OptionalTensor& slots, const OptionalTensor& counts,
                  const OptionalTensor& picks, int64_t experts, int64_t width) {
  if (!slots && !counts && !picks) return {};
  require(slots && counts && picks,
          "expert_id_to_ep_rank_array, expert_in_rank_num_list and tokens_per_expert_stats_list "
          "must be given together");
  require(width >= 1, "redundant_ep_rank_num_plus_one must be at least 1");
  return {op.data<int32_t>(slots, "expert_id_to_ep_rank_array", {experts, width}),
          op.data<int32_t>(counts, "expert_in_rank_num_list", {experts}),
          op.data<int32_t>(picks, "tokens_per_expert_stats_list", {experts}), width};
}

const float* bias_data(const Op& op, const OptionalTensor& bias, Scoring scoring, int64_t tokens,
                       int64_t experts) {
  // Paddle passes an optional input that is empty as absent.
  require(bias || scoring == Scoring::kSoftmax || !tokens, "this routing needs a correction bias");
  if (scoring == Scoring::kGiven)
    return op.data<float>(bias, "scores_with_bias", {tokens, experts});
  // FastDeploy's models keep theirs as one row.
  if (bias && bias->dims().size() == 2) return op.data<float>(bias, "bias", {1, experts});
  return op.data<float>(bias, "bias", {experts});
}

Tensors topk_select(const Tensor& logits, const OptionalTensor& bias, const OptionalTensor& live,
                    const OptionalTensor& slots, const OptionalTensor& counts,
                    const OptionalTensor& picks, int64_t width, int scoring_index, int64_t groups,
                    int64_t kept_groups, int64_t top_k, bool normalize, float scale) {
  const Op op(logits);
  const auto scoring = static_cast<Scoring>(scoring_index);
  const int64_t tokens = size(logits, 0), experts = size(logits, 1);
  const float* rows = op.data<float>(
      logits, scoring == Scoring::kGiven ? "scores" : "gating_logits", {tokens, experts});
  require(groups >= 1 && groups <= kMaxExpertGroups && experts % groups == 0,
          "n_group must lie between 1 and 32, and divide the number of experts");
  require(kept_groups >= 1 && kept_groups <= groups, "topk_group must lie between 1 and n_group");
  require(top_k >= 1 && top_k <= experts / groups * kept_groups,
          kept_groups == groups
              ? "moe_topk (top_k) must lie between 1 and the number of experts"
              : "top_k must lie between 1 and the number of experts in topk_group groups");
  const auto ids = op.output<int64_t>({tokens, top_k});
  const auto weights = op.output<float>({tokens, top_k});
  // Given scores are overwritten, and a softmax has no use for the third result.
  const Tensor spread =
      scoring == Scoring::kSigmoid ? op.empty(DataType::FLOAT32, {tokens, experts}) : logits;
  op.launch(&Kernels::topk_select,
            {rows, bias_data(op, bias, scoring, tokens, experts), ids.data, weights.data, tokens,
             experts, top_k, normalize, scale, scoring, groups, kept_groups,
             op.data<int32_t>(live, "live", {tokens}),
             scoring == Scoring::kSoftmax ? nullptr : static_cast<float*>(op.address(spread)),
             replicas(op, slots, counts, picks, experts, width)});
  return {ids.tensor, weights.tensor, spread};
}

}  // namespace
}  // namespace fd

PD_BUILD_OP(fd_router)
    .Inputs({"x", "weight"})
    .Outputs({"logits"})
    .SetKernelFn(PD_KERNEL(fd::router));

PD_BUILD_OP(fd_topk_select)
    .Inputs({"logits", paddle::Optional("bias"), paddle::Optional("live"),
             paddle::Optional("slots"), paddle::Optional("counts"), paddle::Optional("picks")})
    .Attrs({"width: int64_t", "scoring: int", "groups: int64_t", "kept_groups: int64_t",
            "top_k: int64_t", "normalize: bool", "scale: float"})
    .Outputs({"ids", "weights", "scores"})
    .SetKernelFn(PD_KERNEL(fd::topk_select));
