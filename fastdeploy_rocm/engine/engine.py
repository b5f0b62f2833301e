"""The scheduler and the worker, stepped by whichever thread is waiting for tokens."""

import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from fastdeploy_rocm.worker.step import Chunk, ChunkResult

from .scheduler import Scheduler
from .sequence import Sequence


class Worker(Protocol):
    def step(self, chunks: list[Chunk]) -> list[ChunkResult]: ...


class Engine:
    def __init__(self, worker: Worker, scheduler: Scheduler) -> None:
        self.worker, self.scheduler = worker, scheduler
        # A lock alone is not fair, and a thread that steps in a loop would keep the others out.
        self._turn = threading.Condition(threading.Lock())
        self._stepping = False
        self._arrivals: list[Sequence] = []

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._turn:
            self._arrivals += sequences

    def advance_until(self, ready: Callable[[], object]) -> None:
        """Steps all sequences, or waits for the thread that is doing so, until `ready()`."""
        while True:
            mine = False
            try:
                with self._turn:
                    self._turn.wait_for(lambda: ready() or not self._stepping)
                    if ready():
                        return
                    mine = self._stepping = True
                    for sequence in self._arrivals:
                        self.scheduler.add(sequence)
                    self._arrivals.clear()
                if step := self.scheduler.schedule():
                    results = self.worker.step([chunk for _, chunk in step])
                    self.scheduler.complete(step, results)
            except BaseException:
                if mine:
                    self.scheduler.restart()
                raise
            finally:
                if mine:
                    with self._turn:
                        self._stepping = False
                        self._turn.notify_all()
