"""Rows of tensors between ROCm ranks, through Paddle's process groups over RCCL."""

import os
import secrets
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from fastdeploy_rocm.model_executor.ops import Device, device_of
from fastdeploy_rocm.model_executor.ops.library import control

Span = tuple[int, int]
"""(first row, count)"""

_PORTS = range(49152, 65536)  # the dynamic ones, which nobody picks for a server
_ATTEMPTS = 100
_CLOSE_TIMEOUT_S = 600
_AS_BYTES = (paddle.float8_e4m3fn, paddle.float8_e5m2)  # which Paddle cannot name to the plugin

_release_store = control("release_store", None)


class Store:
    """Where ranks meet to make links. Rank 0 listens on every interface until it is closed."""

    def __init__(self, tcp: Any, rank: int, size: int) -> None:
        self._tcp, self._rank, self._size = tcp, rank, size
        self._names: set[str] = set()

    def process_group(self, name: str, rank: int, size: int, device: Device) -> Any:
        """Returns once all `size` ranks of the group have called it."""
        if self._tcp is None:
            raise ValueError(f"the store was closed before the link {name!r} was made")
        if name in self._names:
            raise ValueError(f"there is already a link named {name!r}")
        self._names.add(name)
        # Paddle would hand out an old communicator for a number that this process has used before.
        if rank == 0:
            self._tcp.set(f"link/{name}", str(2**30 + secrets.randbelow(2**30)))
        number = int(self._tcp.get(f"link/{name}"))
        place = core.Place()
        place.set_place(device.place)
        device.zeros([1], np.uint8)  # An op selects its GPU, and RCCL takes the selected one.
        core.CommContextManager.create_xccl_comm_context(
            self._tcp, str(number), place, rank, size, ""
        )
        _release_store()
        # A group insists on this variable. It also keeps its store until exit, so it gets a blank.
        os.environ.setdefault("PADDLE_TRAINER_ID", str(self._rank))
        return core.ProcessGroupCustom.create(core.Store(), "rocm", rank, size, number)

    def close(self) -> None:
        """Every rank calls this after making its last link. The links go on working."""
        tcp, self._tcp = self._tcp, None
        if tcp is None:
            return
        closed, deadline = tcp.add("closed", 1), time.monotonic() + _CLOSE_TIMEOUT_S
        while self._rank == 0 and closed < self._size:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {closed} of {self._size} ranks have made their links")
            time.sleep(0.005)
            closed = tcp.add("closed", 0)


def _listen() -> tuple[Any, int]:
    """A store's server and its port, which is 0 if none can be bound."""
    # The libuv server aborts the process when its port is taken; the plain one raises.
    paddle.set_flags({"FLAGS_tcp_store_using_libuv": False})
    for _ in range(_ATTEMPTS):
        port = secrets.choice(_PORTS)
        try:
            # Told of no workers, it waits for none.
            return core.TCPStore("127.0.0.1", port, is_master=True, world_size=0), port
        except ValueError:
            continue
    return None, 0


def open_store(rank: int, size: int, master_address: str, broadcast: Callable[[int], int]) -> Store:
    """Joins a job's ranks. `broadcast` returns on every rank the value that rank 0 passed."""
    tcp, port = _listen() if rank == 0 else (None, 0)
    if not (port := broadcast(port)):
        raise OSError(f"rank 0 could bind none of {_ATTEMPTS} ports to start RCCL")
    if rank != 0:
        tcp = core.TCPStore(master_address, port, is_master=False, world_size=0)
    return Store(tcp, rank, size)


class RcclLink:
    """One rank's end of a group. Ranks that share several groups make them in the same order."""

    def __init__(self, store: Store, name: str, rank: int, size: int, device: Device) -> None:
        if not device.is_gpu or not 0 <= rank < size:
            raise ValueError(
                f"an RCCL link needs a GPU and a rank below {size}; got {device}, {rank}"
            )
        self._size, self._device = size, device
        self._group = store.process_group(name, rank, size, device)
        # For empty spans: Paddle's collectives take an empty slice to be strided, and refuse it.
        self._nothing = cache(lambda dtype: paddle.empty([0], dtype, device=device.place))
        # RCCL connects two ranks at their first exchange, which allocates and blocks the host.
        each = [(peer, 1) for peer in range(size)]
        self.swap(device.zeros([size], np.uint8), each, device.zeros([size], np.uint8), each)
        device.synchronize()

    def swap(self, x: Tensor, sends: Sequence[Span], out: Tensor, receives: Sequence[Span]) -> None:
        """Sends rows `sends[p]` of x to rank p, and receives rows `receives[p]` of out from it.

        x and out have one dtype. It is one launch on the compute stream, in which only ranks with
        rows for each other meet.
        """
        sent, received = self._pieces(x, sends), self._pieces(out, receives)
        self._group.all_to_all_on_calc_stream(received, sent)

    def _pieces(self, tensor: Tensor, spans: Sequence[Span]) -> list[Tensor]:
        if len(spans) != self._size:
            raise ValueError(f"a swap needs a span for each of {self._size} ranks; got {spans}")
        if tensor.dtype in _AS_BYTES:
            tensor = tensor.view(paddle.uint8)
        rows, views = tensor.shape[0], {}
        for first, count in set(spans):
            if count == 0:
                continue
            if not 0 <= first < first + count <= rows:
                raise ValueError(f"{count} rows from row {first} are not in a tensor of {rows}")
            views[first, count] = tensor[first : first + count]
        if views and device_of(tensor) is not self._device:
            raise ValueError(f"a link on {self._device.place} got a tensor on {tensor.place}")
        nothing = self._nothing(tensor.dtype)
        return [views.get(span, nothing) for span in spans]
