"""Replays a routing trace through the planner and the ops that choose replicas."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastdeploy_rocm.model_executor import ops

from .placement import Array, balancedness, invert_placement, sum_by_rank, tally
from .trace import Trace

DECODE_STEPS = 60


@dataclass(frozen=True)
class Figures:
    """Means over steps."""

    prefill_balancedness: float
    decode_max_experts: float  # awake on the busiest rank, in the mean layer


@dataclass(frozen=True)
class Steps:
    """Expert ids [steps, layers, tokens, K]."""

    prefill: Array
    decode: Array

    @classmethod
    def of(cls, ids: Array, prefill_tokens: int, decode_tokens: int) -> "Steps":
        """Shuffles [layers, tokens, K] into whole steps, or into one if there are too few."""
        layers, tokens, top_k = ids.shape
        ids = ids[:, np.random.default_rng(0).permutation(tokens)]

        def cut(size: int) -> Array:
            size = min(size, tokens)
            return ids[:, : tokens // size * size].reshape(layers, -1, size, top_k).swapaxes(0, 1)

        return cls(cut(prefill_tokens), cut(decode_tokens)[:DECODE_STEPS])


def split_trace(trace: Trace, prefill_tokens: int, decode_tokens: int) -> tuple[Array, Steps]:
    """The load of the first half of the tokens, to plan from, and the steps of the second."""
    half = trace.ids.shape[1] // 2
    if not half:
        raise ValueError("a trace needs at least 2 tokens: one to plan from, and one to replay")
    return trace.load(slice(half)), Steps.of(trace.ids[:, half:], prefill_tokens, decode_tokens)


def replay(steps: Steps, table: Array, experts: int, ranks: int) -> Figures:
    """The figures of a placement, when each step's tokens are dealt over the ranks."""
    slots, counts = invert_placement(table, experts)
    tables = [tuple(map(ops.share_array, layer)) for layer in zip(slots, counts, strict=True)]
    size = table.shape[1]

    def picks(step: Array, decode: bool) -> Iterator[Array]:
        for ids, (to_slots, copies) in zip(step, tables, strict=True):
            hands = [
                ops.share_array(ids[r::ranks].astype(np.int64)) for r in range(ranks)[: len(ids)]
            ]
            gathered = ops.share_array(
                np.stack([ops.count_picks(h, experts).numpy() for h in hands])
            )
            chosen = [
                ops.choose_replicas(
                    hand, gathered, to_slots, copies, rank, size // ranks, decode, ranks=ranks
                ).numpy()
                for rank, hand in enumerate(hands)
            ]
            yield tally(np.concatenate(chosen).reshape(1, -1), size)[0]

    prefill = [np.stack(list(picks(step, False))) for step in steps.prefill]
    decode = [np.stack(list(picks(step, True))) for step in steps.decode]
    return _figures(prefill, decode, ranks)


def unbalanced(steps: Steps, experts: int, ranks: int) -> Figures:
    """The figures of experts that lie in order, without copies."""
    prefill, decode = (
        [tally(step.reshape(len(step), -1), experts) for step in phase]
        for phase in (steps.prefill, steps.decode)
    )
    return _figures(prefill, decode, ranks)


def _figures(prefill: list[Array], decode: list[Array], ranks: int) -> Figures:
    """From each step's picks [layers, slots]."""
    return Figures(
        float(np.mean([balancedness(sum_by_rank(picks, ranks)) for picks in prefill])),
        float(np.mean([sum_by_rank(picks > 0, ranks).max(1) for picks in decode])),
    )
