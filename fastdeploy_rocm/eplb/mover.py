"""Brings a layer's new experts from other ranks into a buffer, and then into their slots."""

from collections import Counter
from collections.abc import Callable, Sequence
from math import prod

from paddle import Tensor

from fastdeploy_rocm.distributed import Group
from fastdeploy_rocm.model_executor import ops

from .orders import MoveState

Wave = list[tuple[int, int]]
"""(from slot, to slot), with at most one slot of each rank as a target."""


def plan_waves(old: Sequence[int], new: Sequence[int], ranks: int, per_host: int) -> list[Wave]:
    """Each expert comes from its nearest holder, and of those from the one that sends least."""
    slots, waves = len(old) // ranks, list[Wave]()
    holders: dict[int, list[int]] = {}
    for slot, expert in enumerate(old):
        holders.setdefault(expert, []).append(slot)
    sent, received = Counter[int](), Counter[int]()
    for target, expert in enumerate(new):
        if expert == old[target]:
            continue
        rank = target // slots
        *_, source = min(
            (
                slot // slots != rank,
                slot // slots // per_host != rank // per_host,
                sent[slot // slots],
                slot,
            )
            for slot in holders[expert]
        )
        if received[rank] == len(waves):
            waves.append(Wave())
        waves[received[rank]].append((source, target))
        sent[source // slots] += 1
        received[rank] += 1
    return waves


def bytes_of(tensors: Sequence[Tensor]) -> int:
    return sum(prod(each.shape) * each.element_size() for each in tensors)


class Transfer:
    """`weights` and `buffers` have a row for each of this rank's slots. Every rank makes one.

    Slots change only in `switch`, so swaps and cycles need no care, and steps go on meanwhile.
    """

    def __init__(
        self,
        group: Group,
        weights: Sequence[Tensor],
        buffers: Sequence[Tensor],
        old: Sequence[int],
        new: Sequence[int],
    ) -> None:
        self._group, self._pairs = group, list(zip(weights, buffers, strict=True))
        self._slots = len(old) // group.world_size
        self._waves = plan_waves(old, new, group.world_size, group.within_host.world_size)
        self._begun = 0
        self._pending: list[Callable[[], bool]] = []

    def begin(self, waves: int) -> None:
        group, slots = self._group, self._slots
        for wave in self._waves[self._begun : self._begun + waves]:
            sends, receives = [(0, 0)] * group.world_size, [(0, 0)] * group.world_size
            for source, target in wave:
                if source // slots == group.rank:
                    sends[target // slots] = source % slots, 1
                if target // slots == group.rank:
                    receives[source // slots] = target % slots, 1
            self._pending += [
                group.start_swap(held, sends, buffer, receives) for held, buffer in self._pairs
            ]
            self._begun += 1

    def poll(self) -> MoveState:
        self._pending = [is_done for is_done in self._pending if not is_done()]
        return (
            "sending"
            if self._pending
            else "paused"
            if self._begun < len(self._waves)
            else "arrived"
        )

    def switch(self) -> None:
        """Once every rank's state is 'arrived'."""
        alone = self._group.block(1)
        for _, target in (move for wave in self._waves for move in wave):
            if target // self._slots == self._group.rank:
                span = [(target % self._slots, 1)]
                for held, buffer in self._pairs:
                    alone.send(buffer, span)(held, span)


def new_buffers(weights: Sequence[Tensor]) -> list[Tensor]:
    return [ops.new_rows(each, each.shape[0], zeros=True) for each in weights]
