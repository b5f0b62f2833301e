"""Exchanges of a fixed shape, which need no host and so replay in graphs.

Real rows are written straight into the windows of peers on the same host. Other peers get their
whole share of the outbox, padding included, through the group's collective.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
from paddle import Tensor

from fastdeploy_rocm.distributed.group import Group
from fastdeploy_rocm.distributed.windows import Windows
from fastdeploy_rocm.model_executor.ops import exchange

from .exact import on_device

ALIGNMENT = 256
# Of one kind, as in DeepEP.
MAX_IN_FLIGHT = 2

Kind = tuple[tuple[int, ...], object, int]
"""A plane's rows: their shape, dtype and size in bytes."""


def kinds_of(planes: Sequence[Tensor]) -> tuple[Kind, ...]:
    shapes = [tuple(plane.shape[1:]) for plane in planes]
    return tuple(
        (shape, plane.dtype, prod(shape) * plane.element_size())
        for shape, plane in zip(shapes, planes, strict=True)
    )


def _view(memory: Tensor, offset: int, dtype: object, shape: list[int]) -> Tensor:
    # In this order, since Paddle misplaces a slice whose dtype is changed.
    typed = memory.view(dtype)
    first = offset // typed.element_size()
    return typed[first : first + prod(shape)].view(shape)


def plane_offsets(peers: int, capacity: int, row_bytes: Sequence[int]) -> list[int]:
    """Where each plane starts, after two sets of flags, and then the size of the window."""
    offsets, end = [], 2 * peers * exchange.FLAG_BYTES
    for size in (*row_bytes, 0):
        offsets.append(end + -end % ALIGNMENT)
        end = offsets[-1] + peers * capacity * size
    return offsets


class Mailbox:
    """One exchange at a time: `post`, then `receive`, then `release` once the rows are read.

    A rank writes only after its peers have released the rows before, so none can overtake.
    """

    def __init__(self, group: Group, size: int) -> None:
        self.group, self.size, self.busy = group, size, False
        self._windows = Windows(group, size) if group.job.shares_memory else None
        self._own = self._windows.own if self._windows else group.device.zeros([size], np.uint8)
        mapped = self._windows.mapped if self._windows else {group.rank: self._own}
        addresses = [mapped[p].data_ptr() if p in mapped else 0 for p in range(group.world_size)]
        self._table = on_device(group, np.array(addresses), np.int64)
        self._far = [not address for address in addresses]
        self._outbox = group.device.zeros([size], np.uint8) if any(self._far) else self._own
        self._posted, self._released = 0, group.world_size * exchange.FLAG_BYTES
        self._views: dict[object, list[tuple[Tensor, Tensor]]] = {}

    def _open(self, capacity: int, kinds: tuple[Kind, ...]) -> list[int]:
        peers = self.group.world_size
        offsets = plane_offsets(peers, capacity, [size for *_, size in kinds])[:-1]
        if (capacity, kinds) not in self._views:
            rows = peers * capacity
            self._views[capacity, kinds] = [
                tuple(
                    _view(memory, offset, dtype, [rows, *shape])
                    for memory in (self._outbox, self._own)
                )
                for offset, (shape, dtype, _) in zip(offsets, kinds, strict=True)
            ]
        self.busy, self._capacity, self._planes = True, capacity, self._views[capacity, kinds]
        self._await(self._released)
        return offsets

    def _await(self, flags: int) -> None:
        job = self.group.job
        exchange.await_flags(self._table, self.group.rank, flags, job.seconds, job.clock)

    def post_tokens(
        self,
        planes: Sequence[Tensor],
        capacity: int,
        first_peers_slots: range,
        sent: Tensor | None = None,
    ) -> None:
        """The first plane holds the tokens' picks."""
        offsets, rank = self._open(capacity, kinds_of(planes)), self.group.rank
        exchange.post_tokens(
            self._outbox, self._table, rank, capacity, offsets, planes, first_peers_slots, sent
        )
        exchange.raise_flags(self._table, rank, self._posted)

    def post_picks(self, rows: Tensor, marks: Tensor, marks_are_rows: bool) -> None:
        capacity, rank = prod(marks.shape) // self.group.world_size, self.group.rank
        (offset,) = self._open(capacity, kinds_of([rows]))
        exchange.post_picks(self._outbox, self._table, rank, offset, rows, marks, marks_are_rows)
        exchange.raise_flags(self._table, rank, self._posted)

    def receive(self) -> list[Tensor]:
        """The planes, each [peers * capacity, ...]."""
        if any(self._far):
            capacity = self._capacity
            spans = [(peer * capacity, capacity * far) for peer, far in enumerate(self._far)]
            for outgoing, incoming in self._planes:
                self.group.send(outgoing, spans)(incoming, spans)
        self._await(self._posted)
        return [incoming for _, incoming in self._planes]

    def release(self) -> None:
        exchange.raise_flags(self._table, self.group.rank, self._released)
        self.busy = False

    def close(self) -> None:
        if self._windows:
            self._windows.close()


class Mailboxes:
    """Made as exchanges need them, by all of a group at once, and so never during a capture."""

    def __init__(self, group: Group) -> None:
        self._group = group
        # Outgrown ones stay, since graphs may hold their addresses.
        self._boxes: list[Mailbox] = []

    def take(self, planes: Sequence[Tensor], capacity: int) -> Mailbox:
        if sum(box.busy for box in self._boxes) >= MAX_IN_FLIGHT:
            raise RuntimeError(f"{MAX_IN_FLIGHT} low-latency calls still wait for their hooks")
        row_bytes = [size for *_, size in kinds_of(planes)]
        size = plane_offsets(self._group.world_size, capacity, row_bytes)[-1]
        idle = [box for box in self._boxes if not box.busy]
        for box in idle:
            if box.size >= size:
                return box
        self._boxes.append(Mailbox(self._group, max([size, *(2 * box.size for box in idle)])))
        return self._boxes[-1]

    def close(self) -> None:
        for box in self._boxes:
            box.close()
        self._boxes.clear()
