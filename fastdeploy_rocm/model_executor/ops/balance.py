"""The choice among an expert's copies in each step. P counts slots, and R is P - E."""

from paddle import Tensor

from .library import run_op


def count_picks(ids: Tensor, experts: int) -> Tensor:
    """int64 [T, K] -> int32 [E]: how often each expert is picked. Skips -1."""
    return run_op("fd_count_picks", ids, experts)[0]


def choose_replicas(
    ids: Tensor,
    counts: Tensor,
    expert_to_slots: Tensor,
    replica_counts: Tensor,
    rank: int,
    slots_per_rank: int,
    decode: bool,
    load: Tensor | None = None,
    *,
    ranks: int | None = None,
) -> Tensor:
    """Expert ids to slot ids, both int64 [T, K]. -1 stays -1.

    `counts` is int32 [N, E]: `count_picks` of each rank that holds tokens, with that of `ids` in
    row `rank`. `ranks` hold slots, N of them by default. The tables are int32 [E, R + 1] and [E].

    Prefill evens out the ranks' picks. Decode sends an expert's picks to one copy, and evens out
    the experts awake. Every rank and device finds the same split. All ranks' picks per slot are
    added to `load`, int32 [P], in place.
    """
    if ranks is None:
        ranks = counts.shape[0]
    tensors = ids, counts, expert_to_slots, replica_counts, load
    return run_op("fd_choose_replicas", *tensors, rank, slots_per_rank, ranks, decode)[0]
