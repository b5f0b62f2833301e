"""Exchanges that the host plans from the picks, and that carry exactly the rows needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_rocm.distributed.group import Group, spans_of
from fastdeploy_rocm.model_executor import ops

Array = NDArray[Any]
Planes = Sequence[Tensor]
"""Tensors with a row for each token: its values, and perhaps their scales."""


def on_device(group: Group, values: Array, dtype: type[np.generic]) -> Tensor:
    if not values.size:
        return group.device.zeros(values.shape, dtype)
    return group.device.fetch(ops.share_array(np.array(values, dtype, order="C")))


def holders(ids: Array, first: int, slots: int, peers: int) -> Array:
    """bool [T, peers]: whether the token picks one of the peer's slots, which start at `first`."""
    wanted = np.zeros((len(ids), peers + 1), bool)
    peer = (ids - first) // slots
    wanted[np.arange(len(ids))[:, None], np.where((peer >= 0) & (peer < peers), peer, peers)] = True
    return wanted[:, :peers]


@dataclass(frozen=True)
class Route:
    """What a dispatch sent and received. Received tokens are in the order of their ranks."""

    group: Group
    slots: int  # of each rank
    sent_ids: Array  # [T, K]
    sent_weights: Array
    sources: Array  # [T']
    ids: Array  # [T', K], local
    weights: Array  # [T', K], zero for other ranks' picks

    @cached_property
    def picks(self) -> Array:
        """Those that are computed here, as indices into [T' * K]."""
        return np.flatnonzero(self.ids >= 0)

    def pick_tensors(self) -> tuple[Tensor, Tensor]:
        """For each of those picks: its row in recv_x, int32, and its local expert, int64 [*, 1]."""
        rows, experts = self.picks // self.ids.shape[1], self.ids.reshape(-1, 1)[self.picks]
        return on_device(self.group, rows, np.int32), on_device(self.group, experts, np.int64)


def _hop(
    group: Group, planes: Planes, notes: Array, wanted: Array
) -> Callable[[], tuple[Planes, Array]]:
    """Sends each token, with its notes, to the members that want it."""
    tokens, sends = np.nonzero(wanted.T)[1], spans_of(wanted.sum(0).tolist())
    receive_notes = group.send_arrays([notes[tokens[a : a + count]] for a, count in sends])
    # Tokens that a member wants all of, as is common with few ranks, are sent from where they lie.
    if all(count in (0, len(notes)) for _, count in sends):
        sends = [(0, count) for _, count in sends]
    else:
        rows = on_device(group, tokens, np.int32)
        planes = [ops.take_rows(plane, rows) for plane in planes]
    receivers = [group.send(plane, sends) for plane in planes]

    def receive() -> tuple[Planes, Array]:
        arrived = receive_notes()
        counts = [len(each) for each in arrived]
        outs = [ops.new_rows(plane, sum(counts)) for plane in planes]
        for receiver, out in zip(receivers, outs, strict=True):
            receiver(out, spans_of(counts))
        return outs, np.concatenate(arrived)

    return receive


def dispatch(
    group: Group, planes: Planes, ids: Array, weights: Array, slots: int, two_stage: bool
) -> Callable[[], tuple[Planes, Route]]:
    """Starts sending each token once to each rank, or to each host, that holds one of its picks."""
    top_k = ids.shape[1]
    notes = np.empty((len(ids), 1 + 2 * top_k), np.int32)
    notes[:, 0] = group.rank
    notes[:, 1 : 1 + top_k] = ids
    notes[:, 1 + top_k :] = weights.view(np.int32)
    relayed = two_stage and group.can_relay and 1 < group.hosts < group.world_size
    first = group.across_hosts if relayed else group
    span = slots * group.world_size // first.world_size
    receive_first = _hop(first, planes, notes, holders(ids, 0, span, first.world_size))

    def receive() -> tuple[Planes, Route]:
        rows, found = receive_first()
        if relayed:
            host = group.within_host
            wanted = holders(found[:, 1 : 1 + top_k], first.rank * span, slots, host.world_size)
            rows, found = _hop(host, rows, found, wanted)()
            order = np.argsort(found[:, 0], kind="stable")
            by_rank = on_device(group, order, np.int32)
            rows, found = [ops.take_rows(each, by_rank) for each in rows], found[order]
        local = found[:, 1 : 1 + top_k] - group.rank * slots
        here = (local >= 0) & (local < slots)
        kept = np.where(here, found[:, 1 + top_k :].view(np.float32), np.float32(0))
        return rows, Route(group, slots, ids, weights, found[:, 0], np.where(here, local, -1), kept)

    return receive


def _return(
    group: Group, rows: Tensor, sources: Array, owners: Array
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Sends each row to its source. `owners` [T, *] names the ranks whose rows this rank sums."""
    size = group.world_size
    receive = group.send(rows, spans_of(np.bincount(sources, minlength=size).tolist()))
    terms = np.flatnonzero(owners >= 0)
    ranks = owners.ravel()[terms].astype(np.int16)  # which NumPy sorts by radix
    places = np.full(owners.shape, -1)
    places.ravel()[terms[np.argsort(ranks, kind="stable")]] = np.arange(len(terms))

    def finish(weights: Tensor, out: Tensor | None) -> Tensor:
        arrived = ops.new_rows(rows, len(terms))
        receive(arrived, spans_of(np.bincount(ranks, minlength=size).tolist()))
        return ops.moe_combine(arrived, on_device(group, places, np.int64), weights, out, 1, 1)

    return finish


def combine_picks(route: Route, rows: Tensor) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Starts returning a row for each of `route.picks`. The result sums them in pick order."""
    sources = route.sources[route.picks // route.ids.shape[1]]
    return _return(route.group, rows, sources, route.sent_ids // route.slots)


def _token_owners(route: Route) -> Array:
    size = route.group.world_size
    return np.where(holders(route.sent_ids, 0, route.slots, size), np.arange(size), -1)


def combine_tokens(route: Route, rows: Tensor) -> Tensor:
    """Returns a row for each received token, and sums those of a token in the order of ranks."""
    owners = _token_owners(route)
    ones = on_device(route.group, np.ones(owners.shape), np.float32)
    return _return(route.group, rows, route.sources, owners)(ones, None)


def combine_weights(route: Route, weights: Array) -> Array:
    """The same for fp32 [T', K]."""
    group = route.group
    parts = group.send_arrays([weights[route.sources == rank] for rank in range(group.world_size)])
    total = np.zeros(route.sent_ids.shape, np.float32)
    for owners, part in zip(_token_owners(route).T, parts(), strict=True):
        total[owners >= 0] += part
    return total
