"""Router logits and the choice of experts, all in fp32. Each choice is one kernel launch.

Ids are int64 and weights fp32, [T, K] and best first; ties go to the lower id. A bias, fp32 [E] or
[1, E], affects the choice and never the weights. FastDeploy's softmax ops return the ids first,
and its `noaux_tc` ops last.

`live` is int32 [T]. A negative entry marks a padding row: its ids are -1, its weights 0, and it is
not counted.

Redundant experts come as one layer's three int32 tables:

- `expert_id_to_ep_rank_array` [E, `redundant_ep_rank_num_plus_one`]: each expert's slots, then -1.
- `expert_in_rank_num_list` [E]: how many slots it has.
- `tokens_per_expert_stats_list` [E]: its picks so far, counted in place.

Ids are then slots. An expert's slots take its picks in turn, by its counter; on a GPU the tokens of
one call take their turns in no fixed order. A turn that falls on -1 goes to the first slot. A pick
of an expert with no slot has id -1 and weight 0, and is not counted.
"""

from enum import IntEnum

from paddle import Tensor

from .device import device_of
from .library import run_op

_Replicas = tuple[Tensor | None, Tensor | None, Tensor | None, int]


class _Scoring(IntEnum):
    """As in kernels.h."""

    SOFTMAX, SIGMOID, GIVEN = range(3)


def _select(
    scoring: _Scoring,
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    normalize: bool,
    scale: float,
    live: Tensor | None,
    groups: tuple[int, int] = (1, 1),
    replicas: _Replicas = (None, None, None, 0),
) -> list[Tensor]:
    """Ids, weights and, except after a softmax, the weights spread over [T, E]."""
    device_of(logits).verify()
    if scoring == _Scoring.SOFTMAX and logits.ndim == 3:
        logits = logits.flatten(0, 1)
    rule = int(scoring), *groups, top_k, bool(normalize), float(scale)
    return run_op("fd_topk_select", logits, bias, live, *replicas, *rule)


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """[T, H] and [E, H] -> [T, E], all fp32: rounding here would change the experts chosen."""
    return run_op("fd_router", x, weight)[0]


def moe_topk_select(
    gating_logits: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool = False,
    *,
    scale: float = 1.0,
    live: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's best experts by softmax + bias: (ids, weights).

    Logits are [T, E], or 3-D and flattened. Weights are the probabilities, over their sum if
    `apply_norm_weight`, times `scale`. `enable_softmax_top_k_fused` is FastDeploy's choice between
    two kernels, and changes nothing here.
    """
    ids, weights, _ = _select(
        _Scoring.SOFTMAX, gating_logits, bias, moe_topk, apply_norm_weight, scale, live
    )
    return ids, weights


def moe_redundant_topk_select(
    gating_logits: Tensor,
    expert_id_to_ep_rank_array: Tensor,
    expert_in_rank_num_list: Tensor,
    tokens_per_expert_stats_list: Tensor,
    bias: Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool,
    redundant_ep_rank_num_plus_one: int,
    *,
    scale: float = 1.0,
    live: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`moe_topk_select` over redundant experts: (slot ids, weights)."""
    tables = expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list
    rule = moe_topk, apply_norm_weight, scale, live
    replicas = *tables, redundant_ep_rank_num_plus_one
    ids, weights, _ = _select(_Scoring.SOFTMAX, gating_logits, bias, *rule, replicas=replicas)
    return ids, weights


def group_limited_topk(
    logits: Tensor,
    n_group: int,
    topk_group: int,
    top_k: int,
    renormalize: bool,
    routed_scaling_factor: float,
    expert_id_to_ep_rank_array: Tensor | None = None,
    expert_in_rank_num_list: Tensor | None = None,
    tokens_per_expert_stats_list: Tensor | None = None,
    redundant_ep_rank_num_plus_one: int = 1,
    *,
    live: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """DeepSeek-V2's routing: (ids, weights).

    `moe_topk_select` without a bias, within the `topk_group` groups whose best expert is best.
    """
    rule = top_k, renormalize, routed_scaling_factor, live
    tables = expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list
    replicas = *tables, redundant_ep_rank_num_plus_one
    ids, weights, _ = _select(
        _Scoring.SOFTMAX, logits, None, *rule, (n_group, topk_group), replicas
    )
    return ids, weights


def noaux_tc(
    scores: Tensor,
    scores_with_bias: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    *,
    live: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """DeepSeek-V3's routing of scores [T, E]: (scores, weights, ids).

    It picks by biased score, within the `topk_group` groups whose best two have the largest sum.
    Weights are the scores, over their sum + 1e-20 if `renormalize`, times the factor. `scores` is
    overwritten with the weights at the picks and 0 elsewhere. A row with too few finite groups gets
    experts 0 to K - 1, each at 1 / K.
    """
    rule = topk, renormalize, routed_scaling_factor, live, (n_group, topk_group)
    ids, weights, _ = _select(_Scoring.GIVEN, scores, scores_with_bias, *rule)
    return scores, weights, ids


def noaux_tc_redundant(
    scores: Tensor,
    scores_with_bias: Tensor,
    expert_id_to_ep_rank_array: Tensor,
    expert_in_rank_num_list: Tensor,
    tokens_per_expert_stats_list: Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool,
    routed_scaling_factor: float,
    redundant_ep_rank_num_plus_one: int,
    *,
    live: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`noaux_tc` over redundant experts: (scores by logical id, weights, slot ids, counters)."""
    tables = expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list
    rule = topk, renormalize, routed_scaling_factor, live, (n_group, topk_group)
    replicas = *tables, redundant_ep_rank_num_plus_one
    ids, weights, _ = _select(_Scoring.GIVEN, scores, scores_with_bias, *rule, replicas)
    return scores, weights, ids, tokens_per_expert_stats_list


def get_moe_scores(
    gating_output: Tensor,
    n_group: int,
    topk_group: int,
    top_k: int,
    routed_scaling_factor: float,
    e_score_correction_bias: Tensor,
    renormalize: bool = False,
    expert_id_to_ep_rank_array: Tensor | None = None,
    expert_in_rank_num_list: Tensor | None = None,
    tokens_per_expert_stats_list: Tensor | None = None,
    redundant_ep_rank_num_plus_one: int = 1,
    *,
    live: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`noaux_tc` of the sigmoid of logits [T, E], which are left alone: (scores, weights, ids).

    With the tables, the ids are slots. Group arguments below 1 mean 1.
    """
    tables = expert_id_to_ep_rank_array, expert_in_rank_num_list, tokens_per_expert_stats_list
    rule = top_k, renormalize, routed_scaling_factor, live, (max(n_group, 1), max(topk_group, 1))
    replicas = *tables, redundant_ep_rank_num_plus_one
    ids, weights, scores = _select(
        _Scoring.SIGMOID, gating_output, e_score_correction_bias, *rule, replicas
    )
    return scores, weights, ids
