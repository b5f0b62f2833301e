"""The decode exchange. Results have fixed shapes, and are valid once their hook has run."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_rocm.distributed.group import Group
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops import exchange

from . import exact
from .exact import Planes
from .mailbox import MAX_IN_FLIGHT, Mailboxes, kinds_of

Hook = Callable[[], None]


@dataclass
class Delivery:
    """One dispatch's results, and its handle."""

    capacity: int  # tokens from each rank
    slots: range
    tokens: int
    ids: Tensor  # int64 [ranks * capacity, K], local
    planes: Planes  # a row for each of those tokens; or by expert, [slots * ranks * capacity]
    counts: Tensor | None  # int32 [slots], if by expert
    places: Tensor | None = None  # then also each pick's row
    route: exact.Route | None = None
    has_arrived: bool = False

    def fill(self, arrived: Planes, first_slot: int, hosts: int = 1) -> None:
        """`arrived` starts with the ids, in which this rank's slots begin at `first_slot`."""
        slots, order = range(first_slot, first_slot + len(self.slots)), (hosts, self.capacity)
        if self.counts is not None:
            exchange.collect(arrived[:1], [self.ids], slots, None, *order)
            self.places = exchange.place_picks(self.ids, self.counts, self.ids.shape[0])
        exchange.collect(arrived, [self.ids, *self.planes], slots, self.places, *order)
        self.has_arrived = True


class LowLatency:
    def __init__(self, group: Group) -> None:
        self._group = group
        groups = group, group.across_hosts, group.within_host, group
        self._direct, self._first_stage, self._second_stage, self._back = map(Mailboxes, groups)
        self._results: deque[tuple[object, Planes]] = deque()

    def _by_expert(self, planes: Planes, rows: int) -> Planes:
        """Two sets take turns, as in DeepEP. They are large and mostly unused, and fresh pages
        would cost several times the exchange."""
        form = rows, kinds_of(planes)
        older = self._results.popleft() if len(self._results) == MAX_IN_FLIGHT else None
        if older is None or older[0] != form:
            older = form, [ops.new_rows(plane, rows) for plane in planes]
        self._results.append(older)
        return older[1]

    def close(self) -> None:
        self._results.clear()
        for boxes in (self._direct, self._first_stage, self._second_stage, self._back):
            boxes.close()

    def dispatch(
        self,
        planes: Planes,
        ids: Tensor,
        capacity: int,
        slots: int,
        by_expert: bool,
        hosts_sent: Tensor | None,
    ) -> tuple[Delivery, Hook]:
        """With `hosts_sent`, bool [T, hosts] to be filled, it goes in two stages."""
        group = self._group
        tokens = group.world_size * capacity
        delivery = Delivery(
            capacity,
            range(group.rank * slots, (group.rank + 1) * slots),
            ids.shape[0],
            ops.new_rows(ids, tokens),
            self._by_expert(planes, tokens * slots)
            if by_expert
            else [ops.new_rows(plane, tokens) for plane in planes],
            group.device.empty([slots], paddle.int32) if by_expert else None,
        )
        send = self._post if group.has_fixed_exchange else self._send_exactly
        return delivery, send(delivery, planes, ids, hosts_sent)

    def _post(
        self, delivery: Delivery, planes: Planes, ids: Tensor, hosts_sent: Tensor | None
    ) -> Hook:
        group, capacity, slots = self._group, delivery.capacity, len(delivery.slots)
        host_slots = slots * group.within_host.world_size
        box = (self._direct if hosts_sent is None else self._first_stage).take(
            [ids, *planes], capacity
        )
        box.post_tokens(
            [ids, *planes], capacity, range(slots if hosts_sent is None else host_slots), hosts_sent
        )

        def hook() -> None:
            last, hosts = box, 1
            if hosts_sent is not None:
                arrived, hosts, first = box.receive(), group.hosts, box.group.rank * host_slots
                last = self._second_stage.take(arrived, hosts * capacity)
                last.post_tokens(arrived, hosts * capacity, range(first, first + slots))
                box.release()
            delivery.fill(last.receive(), delivery.slots.start, hosts)
            last.release()

        return hook

    def _send_exactly(
        self, delivery: Delivery, planes: Planes, ids: Tensor, hosts_sent: Tensor | None
    ) -> Hook:
        group, picks, slots = self._group, ops.to_array(ids), len(delivery.slots)
        if hosts_sent is not None and len(picks):
            host_slots = slots * group.within_host.world_size
            ops.upload(hosts_sent, exact.holders(picks, 0, host_slots, group.hosts))
        no_weights = np.zeros(picks.shape, np.float32)
        receive = exact.dispatch(group, planes, picks, no_weights, slots, hosts_sent is not None)

        def hook() -> None:
            arrived, delivery.route = receive()
            delivery.fill([exact.on_device(group, delivery.route.ids, np.int64), *arrived], 0)

        return hook

    def combine(
        self, delivery: Delivery, rows: Tensor, ids: Tensor, weights: Tensor, out: Tensor
    ) -> Hook:
        """Every pick's row goes straight to its token's rank, and is summed only there."""
        group, by_expert = self._group, delivery.places is not None
        marks = delivery.ids if delivery.places is None else delivery.places
        if route := delivery.route:
            picks = ops.to_array(marks).ravel()[route.picks] if by_expert else route.picks
            finish = exact.combine_picks(
                route, ops.take_rows(rows, exact.on_device(group, picks, np.int32))
            )

            def sum_exactly() -> None:
                finish(weights, out)

            return sum_exactly

        capacity = delivery.capacity * ids.shape[1]
        box = self._back.take([rows], capacity)
        box.post_picks(rows, marks, by_expert)

        def hook() -> None:
            ops.moe_combine(box.receive()[0], ids, weights, out, len(delivery.slots), capacity)
            box.release()

        return hook
