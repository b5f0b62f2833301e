"""What data- and tensor-parallel ranks do in a step: agree on counts, gather rows, and add them.

Sums never use MPI's or RCCL's reductions, whose order follows the size of the message. Parts are
exchanged, added in the order of their ranks in fp32, and rounded once.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from paddle import Tensor

from fastdeploy_rocm.config import MoEPhase
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.parallel_config import share

from .group import Group, spans_of
from .groups import Groups

# Up to this many values, an all-reduce is one exchange of whole parts rather than two of slices.
ONE_SHOT_VALUES = 1 << 18


@dataclass(frozen=True)
class StepCounts:
    """Each has an entry for every rank of the group."""

    tokens: tuple[int, ...]
    requests: tuple[int, ...]
    phases: tuple[str, ...]
    outputs: tuple[int, ...]  # the tokens that go past the last layer's attention

    @property
    def phase(self) -> str:
        """Decode only if no rank has anything else."""
        return "prefill" if "prefill" in self.phases else "decode"


def exchange_counts(
    group: Group, tokens: int, requests: int, phase: MoEPhase, outputs: int | None = None
) -> StepCounts:
    """A step's one exchange on the host. Ranks without tokens take part too."""
    if not isinstance(phase, MoEPhase):
        raise ValueError(f"phase must be a config.MoEPhase, not {phase!r}")
    own = (
        tokens,
        requests,
        tokens > 0 and phase.phase != "decode",
        tokens if outputs is None else outputs,
    )
    rows = group.gather_arrays(own).tolist() if group.world_size > 1 else [own]
    all_tokens, all_requests, prefills, all_outputs = zip(*rows, strict=True)
    phases = tuple("prefill" if each else "decode" for each in prefills)
    return StepCounts(all_tokens, all_requests, phases, all_outputs)


def _require_counts(counts: Sequence[int], group: Group, rows: int, expected: int | None) -> None:
    if len(counts) != group.world_size or rows != expected:
        raise ValueError(
            f"rank {group.rank} of {group.world_size} has {rows} rows, which does not agree with "
            f"the counts {list(counts)}"
        )


def all_gather_rows(x: Tensor, counts: Sequence[int], group: Group, padded: bool = False) -> Tensor:
    """Each rank's [counts[rank], ...] -> all of them in the order of the ranks.

    If `padded`, each rank's rows are followed by zeros, up to the largest count.
    """
    own = x.shape[0]
    _require_counts(counts, group, own, dict(enumerate(counts)).get(group.rank))
    if group.world_size == 1:
        return x
    sends = [(0, own)] * group.world_size
    if not padded:
        return group.swap(x, sends, counts)
    out = ops.new_rows(x, max(counts) * group.world_size, zeros=True)
    group.send(x, sends)(out, [(rank * max(counts), count) for rank, count in enumerate(counts)])
    return out


def reduce_scatter_rows(x: Tensor, counts: Sequence[int], group: Group) -> Tensor:
    """Each rank's bf16 or fp32 [sum(counts), H] -> its own rows of their sum."""
    _require_counts(counts, group, x.shape[0], sum(counts))
    if group.world_size == 1:
        return x
    parts = group.swap(x, spans_of(counts), [counts[group.rank]] * group.world_size)
    return ops.sum_parts(parts, group.world_size)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum of each rank's bf16 or fp32 [T, H]. A row's bits do not depend on T."""
    size = group.world_size
    if size == 1:
        return x
    rows, hidden = x.shape
    if size == 2 or rows * hidden * size <= ONE_SHOT_VALUES:
        return ops.sum_parts(all_gather_rows(x, [rows] * size, group), size)
    counts = [len(share(rows, rank, size)) for rank in range(size)]
    return all_gather_rows(reduce_scatter_rows(x, counts, group), counts, group)


def _rows(x: Tensor, rows: range) -> Tensor:
    if len(rows) == x.shape[0]:
        return x
    return x[rows.start : rows.stop] if rows else ops.new_rows(x, 0)


@dataclass
class Stage:
    """One micro-batch of a step. The step's stages share the work that has been put off."""

    index: int = 0
    arrivals: list[Callable[[], Tensor]] = field(default_factory=list)
    unsettled: dict[object, Callable[[], None]] = field(default_factory=dict)

    def following(self) -> "Stage":
        return replace(self, index=self.index + 1)

    def later(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Gives the result, once: computed then, unless `compute_arrivals` has come first."""
        results: list[Tensor] = []

        def run() -> Tensor:
            self.arrivals.remove(run)
            results.append(compute())
            return results[0]

        def result() -> Tensor:
            if not results:
                run()
            return results.pop()

        self.arrivals.append(run)
        return result

    def compute_arrivals(self) -> None:
        while self.arrivals:
            self.arrivals[0]()

    def settle(self, key: object) -> None:
        if hook := self.unsettled.pop(key, None):
            hook()

    def settle_all(self) -> None:
        for key in list(self.unsettled):
            self.settle(key)


class TokenLayout:
    """Which rank holds which of a step's tokens between a layer's parts, and how they move.

    With `moe_comm` all_reduce, each rank of a replica holds all of the replica's tokens. Otherwise
    it holds one shard of them, on which it keeps the residual and runs the norms.
    """

    def __init__(
        self,
        groups: Groups,
        tokens: Sequence[int],
        outputs: Sequence[int] | None = None,
        live: Tensor | None = None,
        stage: Stage | None = None,
    ) -> None:
        """The counts are those of each replica, once for every rank of `groups.lockstep`.

        `live` is int32 with a row for each of this replica's tokens, negative for padding.
        """
        self._groups, self._tokens, self._outputs = groups, tuple(tokens), tuple(outputs or tokens)
        self.tp, self.stage = groups.tp, stage or Stage()
        tp, size = groups.tp, groups.config.tensor_parallel_size
        own = groups.lockstep.rank
        self._sharded = groups.config.layer_mode != "all_reduce"
        self.shards = tuple(
            len(share(count, rank % size, size)) for rank, count in enumerate(tokens)
        )
        self._own = share(tokens[own], tp.rank, tp.world_size)
        self.live = None if live is None else self.take(live)

    @cached_property
    def capacity(self) -> int | None:
        """The tokens of a rank in the low-latency exchange; None if some rank has too many."""
        largest, limit = max(1, *self.shards), self._groups.config.low_latency_tokens
        if largest > limit:
            return None
        # A GPU's steps come in a few sizes already. On the CPU unused rows cost nothing.
        return (
            largest if self._groups.device.is_gpu else min(limit, 1 << (largest - 1).bit_length())
        )

    @property
    def signature(self) -> Hashable | None:
        """Equal for decode steps that run the same ops on the same shapes; None if none do."""
        config, own = self._groups.config, self._groups.lockstep.rank
        if config.layer_mode != "all2all":
            return self._tokens
        if self.capacity is None or not self._groups.ep.has_fixed_exchange:
            return None
        if max(self._groups.logits.world_size, self._groups.dense.world_size) > self.tp.world_size:
            return self._tokens
        return self._tokens[own], self.capacity

    @cached_property
    def of_outputs(self) -> "TokenLayout":
        """The layout after the last layer's attention."""
        return (
            self
            if self._outputs == self._tokens
            else TokenLayout(self._groups, self._outputs, stage=self.stage)
        )

    def _counts(self, group: Group) -> Sequence[int]:
        first = group.ranks[0] - self._groups.lockstep.ranks[0]
        return self.shards[first : first + group.world_size]

    def _is_within_replica(self, group: Group) -> bool:
        return not self._sharded and group.world_size <= self._groups.tp.world_size

    def take(self, x: Tensor) -> Tensor:
        """A row for each of the replica's tokens -> the rows that this rank holds."""
        return _rows(x, self._own) if self._sharded else x

    def gather(self, x: Tensor, group: Group) -> Tensor:
        """The rows that this rank holds -> those that any rank of the group does."""
        if group.world_size == 1 or self._is_within_replica(group):
            return x
        return all_gather_rows(
            x if self._sharded else _rows(x, self._own), self._counts(group), group
        )

    def reduce(self, x: Tensor, group: Group) -> Tensor:
        """Each rank's term for the rows from `gather` -> the sum, for the rows that it holds."""
        if group.world_size == 1:
            return x
        counts = self._counts(group)
        if self._sharded:
            return reduce_scatter_rows(x, counts, group)
        if self._is_within_replica(group):
            return all_reduce(x, group)
        first = sum(counts[: group.rank - self._groups.tp.rank])
        count = self._tokens[self._groups.lockstep.rank]
        return _rows(all_reduce(x, group), range(first, first + count))
