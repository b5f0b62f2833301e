"""Some ranks, and how arrays and tensors pass between them on either device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from paddle import Tensor

from fastdeploy_rocm.model_executor import ops

if TYPE_CHECKING:
    from .mpi import Block, MpiChannel
    from .rccl import RcclLink

Spans = Sequence[tuple[int, int]]
"""For each rank of a group, a first row and a number of rows."""

Receive = Callable[[Tensor, Spans], None]


def spans_of(counts: Sequence[int]) -> Spans:
    """Runs of rows that follow each other."""
    return list(zip(accumulate(counts, initial=0), counts, strict=False))


@dataclass
class Job:
    """What the groups of one process share. Alone, it has no channel."""

    device: ops.Device
    rank: int = 0
    host_of: Sequence[int] = (0,)  # for each rank
    seconds: float = 300
    channel: "MpiChannel | None" = None  # arrays, and the CPU's tensors
    link: "RcclLink | None" = None  # a GPU's tensors
    shares_memory: bool = False  # with the other ranks of its host
    clock: Tensor | None = None  # that times the waits for peers' windows


def _blocks(tensor: Tensor, spans: Spans) -> "list[Block]":
    shape = tensor.shape
    if any(count and not 0 <= first <= first + count <= shape[0] for first, count in spans):
        raise ValueError(f"the counts of rows do not fit a tensor of shape {shape}")
    row_bytes = prod(shape[1:]) * tensor.element_size()
    start = tensor.data_ptr() if shape[0] and row_bytes else 0
    return [(start + first * row_bytes, count * row_bytes) for first, count in spans]


class Group:
    """Every member must make the same calls, in the same order."""

    def __init__(self, job: Job, ranks: Sequence[int]) -> None:
        self.job, self.ranks, self.device = job, ranks, job.device
        self.rank, self.world_size = ranks.index(job.rank), len(ranks)
        self.hosts = len({job.host_of[rank] for rank in ranks})

    @classmethod
    def alone(cls, device: ops.Device | None = None) -> "Group":
        return cls(Job(device or ops.current_device()), range(1))

    def block(self, size: int) -> "Group":
        """The run of that many members in which this rank lies."""
        first = self.rank // size * size
        return Group(self.job, self.ranks[first : first + size])

    def is_near(self, member: int) -> bool:
        return self.job.host_of[self.ranks[member]] == self.job.host_of[self.job.rank]

    @property
    def has_windows(self) -> bool:
        """Whether every member can write into every other's memory."""
        return self.hosts == 1 and self.job.shares_memory

    @property
    def has_fixed_exchange(self) -> bool:
        """Without shared memory a CPU gains nothing from fixed shapes, and sends no padding."""
        return self.device.is_gpu or self.has_windows or self.world_size == 1

    @cached_property
    def within_host(self) -> "Group":
        near = filter(self.is_near, range(self.world_size))
        return Group(self.job, [self.ranks[member] for member in near])

    @cached_property
    def can_relay(self) -> bool:
        """Whether each host has an equal run of the members, as two stages need."""
        hosts = (self.job.host_of[rank] for rank in self.ranks)
        runs = [len(list(run)) for _, run in groupby(hosts)]
        return len(runs) == self.hosts and len(set(runs)) == 1

    @cached_property
    def across_hosts(self) -> "Group":
        """On each host, the member at this rank's place."""
        per_host = self.within_host.world_size
        return Group(self.job, self.ranks[self.rank % per_host :: per_host])

    def send_arrays(self, parts: Sequence[NDArray[Any]]) -> Callable[[], list[NDArray[Any]]]:
        """Starts sending a part to each member. The result waits for theirs."""
        if self.job.channel is None:
            return lambda: list(parts)
        return self.job.channel.send_arrays(self.ranks, parts)

    def gather_arrays(self, values: ArrayLike) -> NDArray[Any]:
        """Every member's values, on a new first axis."""
        return np.concatenate(self.send_arrays([np.asarray(values)[None]] * self.world_size)())

    def barrier(self) -> None:
        self.device.synchronize()
        self.gather_arrays(0)

    def send(self, x: Tensor, sends: Spans) -> Receive:
        """Starts sending rows of `x`. The result receives the members' rows into a tensor.

        On a GPU the host never waits. Both halves can be recorded in a graph.
        """
        x, channel, link = x.contiguous(), self.job.channel, self.job.link
        if ops.device_of(x) is not self.device:
            raise ValueError(f"the group's tensors must be on {self.device.place}, not {x.place}")
        if link and channel:
            ranks, nothing = self.ranks, [(0, 0)] * channel.size

            def widened(spans: Spans) -> Spans:
                everyone = nothing.copy()
                for rank, span in zip(ranks, spans, strict=True):
                    everyone[rank] = span
                return everyone

            return lambda out, receives: link.swap(x, widened(sends), out, widened(receives))
        if channel is None:
            (first, count), kept = sends[0], x

            def keep(out: Tensor, receives: Spans) -> None:
                if count:
                    out[receives[0][0] : receives[0][0] + count].copy_(
                        kept[first : first + count], False
                    )

            return keep

        blocks, pending = _blocks(x, sends), []
        ops.on_host(lambda: pending.append(channel.send(self.ranks, blocks)))

        def receive(out: Tensor, receives: Spans, _kept: Tensor = x) -> None:
            targets = _blocks(out, receives)
            ops.on_host(lambda: pending.pop()(targets))

        return receive

    def start_swap(
        self, x: Tensor, sends: Spans, out: Tensor, receives: Spans
    ) -> Callable[[], bool]:
        """Both halves of `send`, in the background. The result tells whether `out` may be used."""
        if self.job.link or not self.job.channel:
            self.send(x, sends)(out, receives)
            return lambda: True
        return self.job.channel.send(self.ranks, _blocks(x, sends))(
            _blocks(out, receives), waits=False
        )

    def swap(self, x: Tensor, sends: Spans, counts: Sequence[int]) -> Tensor:
        """The rows that the members send this rank, in their order."""
        receive = self.send(x, sends)
        out = ops.new_rows(x, sum(counts))
        receive(out, spans_of(counts))
        return out
