"""Measures what this machine can do with the current threads and instruction set."""

import ctypes
import time

from fastdeploy_rocm.host import free_memory

from .library import checked_control, control
from .linear import PackedWeight

_spin = checked_control("spin_arithmetic", ctypes.c_int64, ctypes.POINTER(ctypes.c_double))
_read = checked_control("read_memory", ctypes.c_void_p, ctypes.c_int64, ctypes.c_int)
_experts_read = control("experts_read", ctypes.c_int64)


def experts_read() -> int:
    """How often, in this process, an `expert_ffn` call has needed a routed expert's weights."""
    return _experts_read()


def peak_flops() -> float:
    """The rate of the bf16 dot product where the CPU has one, else of the fp32 multiply-add."""
    operations = ctypes.c_double()
    start = time.perf_counter()
    _spin(500_000, ctypes.byref(operations))
    return operations.value / (time.perf_counter() - start)


class BandwidthProbe:
    """Reads memory that is allocated like weights, and far larger than any cache."""

    def __init__(self) -> None:
        mebibytes = max(1, min(800, free_memory() >> 21))
        self._bytes = mebibytes << 20
        self._memory = PackedWeight(512 * mebibytes, 1024).data
        # Pages that were never written all map to one page of zeros.
        ctypes.memset(self._memory.data_ptr(), 1, self._bytes)

    def bytes_per_second(self) -> float:
        """The best of several access patterns, each over two passes."""
        seconds = []
        for streams in (1, 2, 4, 8):
            start = time.perf_counter()
            for _ in range(2):
                _read(self._memory.data_ptr(), self._bytes, streams)
            seconds.append((time.perf_counter() - start) / 2)
        return self._bytes / min(seconds)
