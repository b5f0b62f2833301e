"""Bytes between the processes of a job, over MPI, with a deadline on every wait.

All is point to point on one communicator, so a subgroup costs nothing. Two ranks number the
exchanges that they share, and must begin them in the same order.
"""

import ctypes
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

Block = tuple[int, int]
"""An address and a number of bytes."""

Receive = Callable[..., Callable[[], bool]]

TAGS = 32767  # the least that MPI guarantees
# A waiting rank yields, since ranks may outnumber cores, and after this long it sleeps.
EAGER_SECONDS, NAP_SECONDS = 0.005, 0.00005


class MpiChannel:
    def __init__(self, comm: MPI.Intracomm, seconds: float, flush: Callable[[], None]) -> None:
        """`flush` has the device run what is queued, which a peer may be waiting for."""
        self.comm, self.seconds, self._flush = comm, seconds, flush
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._exchanges = [0] * self.size
        self.seconds_waited = 0.0

    def _next_tag(self, peer: int) -> int:
        self._exchanges[peer] += 1
        return self._exchanges[peer] % TAGS

    def _wait(self, is_done: Callable[[], bool], peer: int) -> None:
        start, waited = time.monotonic(), 0.0
        while not is_done():
            before, waited = waited, time.monotonic() - start
            if before < EAGER_SECONDS <= waited:
                self._flush()
            if waited > self.seconds:
                raise TimeoutError(f"rank {self.rank} waited {self.seconds:g} s for rank {peer}")
            os.sched_yield() if waited < EAGER_SECONDS else time.sleep(NAP_SECONDS)
        self.seconds_waited += waited

    def _post(
        self,
        call: Callable[..., MPI.Request],
        peers: Sequence[int],
        blocks: Sequence[Block],
        tags: list[int],
    ) -> list[tuple[MPI.Request, int]]:
        return [
            (call(MPI.buffer.fromaddress(*block), peer, tag), peer)
            for peer, block, tag in zip(peers, blocks, tags, strict=True)
            if block[1] and peer != self.rank
        ]

    def send(self, peers: Sequence[int], blocks: Sequence[Block]) -> Receive:
        """Starts sending. The result receives a block from each peer.

        It waits for everything unless told not to, and returns a test of whether all is done.
        """
        tags = [self._next_tag(peer) for peer in peers]
        requests = self._post(self.comm.Isend, peers, blocks, tags)

        def receive(targets: Sequence[Block], waits: bool = True) -> Callable[[], bool]:
            requests.extend(self._post(self.comm.Irecv, peers, targets, tags))
            (source, size), (target, room) = (
                each[peers.index(self.rank)] for each in (blocks, targets)
            )
            ctypes.memmove(target, source, min(size, room))
            for request, peer in requests if waits else ():
                self._wait(request.Test, peer)
            return lambda: MPI.Request.Testall([request for request, _ in requests])

        return receive

    def send_arrays(
        self, peers: Sequence[int], parts: Sequence[NDArray[Any]]
    ) -> Callable[[], list[NDArray[Any]]]:
        """The same for arrays with rows of one kind, whose number the receiver does not know."""
        comm, status = self.comm, MPI.Status()
        parts = [np.ascontiguousarray(part) for part in parts]
        tags = [self._next_tag(peer) for peer in peers]
        requests = [
            (comm.Isend([part, MPI.BYTE], peer, tag), peer)
            for peer, part, tag in zip(peers, parts, tags, strict=True)
            if peer != self.rank
        ]

        def receive_from(peer: int, like: NDArray[Any], tag: int) -> NDArray[Any]:
            if peer == self.rank:
                return like
            self._wait(lambda: comm.Iprobe(peer, tag, status), peer)
            values = np.empty(status.Get_count(MPI.BYTE) // like.itemsize, like.dtype)
            requests.append((comm.Irecv([values, MPI.BYTE], peer, tag), peer))
            return values.reshape(-1, *like.shape[1:])

        def receive() -> list[NDArray[Any]]:
            received = list(map(receive_from, peers, parts, tags))
            for request, peer in requests:
                self._wait(request.Test, peer)
            return received

        return receive
