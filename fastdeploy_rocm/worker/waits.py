"""Measures how long a rank waits for its peers, from which a role's busy share follows."""

import time

import numpy as np

from fastdeploy_rocm.distributed.group import Job
from fastdeploy_rocm.model_executor import ops


class WaitMeter:
    """Make it before any graph is recorded. Waits inside RCCL are not seen."""

    def __init__(self, job: Job) -> None:
        self._job, self._ticks, self._on_host = job, 0, 0.0
        job.clock = self._clock = job.device.zeros([2], np.int64)
        self._first: tuple[int, float] | None = None

    def take(self) -> float:
        """The seconds waited since the last call, which is to be made after each step."""
        (waited, tick), now = ops.to_array(self._clock).tolist(), time.monotonic()
        on_host = self._job.channel.seconds_waited if self._job.channel else 0.0
        seconds, ticks = on_host - self._on_host, waited - self._ticks
        self._ticks, self._on_host = waited, on_host
        if ticks:
            # A device's ticks have a rate of their own, which is learned from the host's clock.
            first_tick, then = self._first = self._first or (tick, now)
            seconds += ticks * (now - then) / max(1, tick - first_tick)
        return seconds
