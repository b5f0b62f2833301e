"""The picks of the latest steps."""

from collections import deque

import numpy as np

from .placement import Array

# Steps leave the window in runs, so that its memory does not grow with its length.
RUNS = 32


class LoadWindow:
    def __init__(self, layers: int, experts: int, steps: int) -> None:
        self._run_steps = -(-steps // RUNS)
        self._runs: deque[Array] = deque(maxlen=-(-steps // self._run_steps))
        self._steps, self._shape = 0, (layers, experts)
        self.since_cleared = np.zeros(self._shape, np.int64)

    def add(self, picks: Array) -> None:
        if self._steps % self._run_steps == 0:
            self._runs.append(np.zeros(self._shape, np.int64))
        self._steps += 1
        self._runs[-1] += picks
        self.since_cleared += picks

    def total(self) -> Array:
        return sum(self._runs, np.zeros(self._shape, np.int64))
