"""Measures what a device can do; the CPU with its current threads and instruction set."""

import time

import numpy as np

from .device import Device, Gpu
from .library import run_op
from .tensors import upload

_MIB = 1 << 20


def experts_read(device: Device) -> int:
    """How often, on this device, an `expert_ffn` call has needed a routed expert's weights."""
    return int(device.experts_read.numpy()[0])


def peak_flops(device: Device) -> float:
    """The rate of the bf16 matrix or dot instruction, or without one of the fp32 multiply-add."""
    rounds = 20 * device.compute_units if isinstance(device, Gpu) else 500_000
    device.synchronize()
    start = time.perf_counter()
    operations = run_op("fd_spin_arithmetic", device.like, rounds)[0]
    device.synchronize()
    return operations.item() / (time.perf_counter() - start)


class BandwidthProbe:
    """Reads memory that is allocated like weights, and far larger than any cache."""

    def __init__(self, device: Device) -> None:
        self._device, self._passes = device, 8 if device.is_gpu else 2
        mebibytes = max(1, min(4000 if device.is_gpu else 800, device.free_memory() // _MIB // 2))
        self._memory = device.zeros([mebibytes, _MIB], np.uint8)
        # On the CPU, pages that were never written all map to one page of zeros.
        ones = np.ones((1, _MIB), np.uint8)
        for row in range(mebibytes):
            upload(self._memory, ones, row)

    def bytes_per_second(self) -> float:
        """The best of several access patterns."""
        seconds = []
        for streams in (1, 2, 4, 8):
            self._device.synchronize()
            start = time.perf_counter()
            for _ in range(self._passes):
                run_op("fd_read_memory", self._memory, streams)
            self._device.synchronize()
            seconds.append((time.perf_counter() - start) / self._passes)
        return int(self._memory.size) / min(seconds)
