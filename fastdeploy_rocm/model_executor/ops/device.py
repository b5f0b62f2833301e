"""The devices that ops run on. Everything in which a GPU differs from the CPU is here."""

import ctypes
import gc
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import paddle
from numpy.typing import DTypeLike, NDArray
from paddle import Tensor

from fastdeploy_rocm.host import format_bytes, free_memory

from .graphs import CpuGraphSet, GpuGraphSet, GraphSet
from .library import control, isa, num_threads, run_op
from .rows import new_rows
from .tensors import share_array

Upload = Callable[[int, int], Tensor]
"""(rows written, rows wanted) -> the first rows of a tensor that keeps its address."""

_log = logging.getLogger("fastdeploy_rocm")


class Device:
    """The CPU, and the interface of every device."""

    is_gpu = False
    # Held while a model loads or steps, where two must not do so at once.
    lock: AbstractContextManager[Any] = nullcontext()

    def __init__(self, place: Any) -> None:
        self.place = place
        self.like = paddle.empty([1], "int32", device=place)  # tells an op where to allocate
        self.experts_read = self.zeros([1], np.int64)

    def __str__(self) -> str:
        return f"{isa()}, {num_threads()} thread{'s' * (num_threads() > 1)}"

    def zeros(self, shape: Sequence[int], dtype: DTypeLike) -> Tensor:
        return run_op("fd_new_zeros", self.like, share_array(np.zeros(1, dtype)), list(shape))[0]

    def empty(self, shape: Sequence[int], dtype: Any) -> Tensor:
        """Uninitialised and short-lived, as an op's result is. The dtype is Paddle's."""
        return new_rows(paddle.empty([0, *shape[1:]], dtype, device=self.place), shape[0])

    def fetch(self, tensor: Tensor) -> Tensor:
        """The tensor if it is on this device, else a copy that is."""
        return tensor if device_of(tensor) is self else tensor.to(self.place)

    def input_buffer(self, shape: Sequence[int], dtype: DTypeLike) -> tuple[NDArray[Any], Upload]:
        """An array to fill, and its upload. Until `synchronize`, leave what was uploaded alone."""
        array = np.zeros(shape, dtype)
        first = lru_cache(256)(lambda rows: share_array(array[:rows]))
        return array, lambda _, rows: first(rows)

    @cached_property
    def can_replay(self) -> bool:
        return True

    def graph_set(self) -> GraphSet:
        return CpuGraphSet()

    def synchronize(self) -> None:
        """Waits for all the ops that have been called."""

    def free_memory(self) -> int:
        return free_memory()

    def release_unused_memory(self) -> None:
        """Makes what earlier models and tensors held count as free."""

    def verify(self) -> None:
        """Raises ValueError if the device's kernels disagree with the CPU's."""


class _Facts(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("arch", ctypes.c_char_p),
        ("wave", ctypes.c_int64),
        ("compute_units", ctypes.c_int64),
        ("free_bytes", ctypes.c_size_t),
        ("total_bytes", ctypes.c_size_t),
    )


_gpu_facts = control("gpu_facts", ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(_Facts))
_hip_fault = control("hip_fault", ctypes.c_char_p)
_hip_device_count = control("hip_device_count", ctypes.c_int)


def _require_no_capture() -> None:
    """Opening and checking a GPU allocate and wait, which would break a graph's capture."""
    if paddle.device.is_current_stream_capturing():
        raise RuntimeError(
            "a GPU is checked when it is first used, which cannot be done while a graph is being "
            "captured: call the op once before capture_begin()"
        )


class Gpu(Device):
    is_gpu = True

    def __init__(self, index: int) -> None:
        _require_no_capture()
        self.index = index
        facts = self._facts()
        self.name, self.arch = facts.name.decode(), facts.arch.decode()
        self.compute_units, self.total_memory = facts.compute_units, facts.total_bytes
        # Models share the device's stream, and a capture would take in another model's step.
        self.lock = threading.RLock()
        self._verified = self._under_test = False
        with self.explaining_shortage("a first tensor"):
            super().__init__(paddle.CustomPlace("rocm", index))

    def _facts(self) -> _Facts:
        facts = _Facts()
        if fault := _gpu_facts(self.index, facts):
            raise ValueError(f"rocm:{self.index} cannot be used: {fault.decode()}")
        return facts

    def __str__(self) -> str:
        return f"{self.name} ({self.arch}, {self.compute_units} compute units)"

    def input_buffer(self, shape: Sequence[int], dtype: DTypeLike) -> tuple[NDArray[Any], Upload]:
        tensor = self.zeros(shape, dtype)
        pinned = run_op("fd_new_pinned", self.like, int(tensor.size) * tensor.element_size())[0]
        array = np.from_dlpack(pinned).view(dtype).reshape(shape)
        first = lru_cache(256)(lambda rows: tensor[:rows])

        def upload(written: int, rows: int) -> Tensor:
            run_op("fd_upload", tensor, pinned, 0, written * array.strides[0])
            return first(rows)

        return array, upload

    @cached_property
    def can_replay(self) -> bool:
        from .check.compare import graphs_read_fresh_inputs

        if not (sound := graphs_read_fresh_inputs(self)):
            _log.warning("Running without graphs, which this ROCm runtime replays wrongly")
        return sound

    def graph_set(self) -> GraphSet:
        return GpuGraphSet(self.place)

    def synchronize(self) -> None:
        # Not the whole device: HIP answers that by breaking every capture in the process.
        paddle.device.current_stream(self.place).synchronize()

    def free_memory(self) -> int:
        return self._facts().free_bytes

    def release_unused_memory(self) -> None:
        gc.collect()
        with paddle.device.device_guard(self.place):
            paddle.device.empty_cache()

    def verify(self) -> None:
        if self._verified:
            return
        from .check.compare import quick_check  # which is built on the ops that call this

        with self.lock:
            if not self._verified and not self._under_test:
                _require_no_capture()
                try:
                    with self.unverified(), self.explaining_shortage("the GPU's self-check"):
                        quick_check(self)
                except OSError as fault:
                    raise ValueError(
                        f"{self} cannot run the kernels: {fault}. If ROCm also shows a GPU that "
                        f"they were not built for, hide it with HIP_VISIBLE_DEVICES={self.index}"
                    ) from None
                self._verified = True

    @contextmanager
    def unverified(self) -> Iterator[None]:
        """Lets this thread call ops in order to check them."""
        with self.lock:
            try:
                self._under_test = True
                yield
            finally:
                self._under_test = False

    @contextmanager
    def explaining_shortage(self, purpose: str, advice: str = "") -> Iterator[None]:
        """Turns a MemoryError into a ValueError that says whose memory ran out."""
        on_gpu, on_host = self.free_memory(), free_memory()
        try:
            yield
        except MemoryError as error:
            # Paddle's pool names its device; NumPy and the ops' host buffers name none.
            if f"rocm:{self.index}" in str(error):
                total = format_bytes(self.total_memory)
                had = f"the GPU had {format_bytes(on_gpu)} free of {total}"
            else:
                had = f"the host had {format_bytes(on_host)} free"
            raise ValueError(f"too little memory for {purpose}: {had}{advice}") from None


_gpus: dict[int, Gpu] = {}


def _gpu(index: int) -> Gpu:
    return _gpus.get(index) or _gpus.setdefault(index, Gpu(index))


@cache
def cpu() -> Device:
    return Device(paddle.CPUPlace())


def device_of(tensor: Tensor) -> Device:
    place = tensor.place
    if place.is_cpu_place():
        return cpu()
    if not place.is_custom_place() or place.custom_device_type() != "rocm":
        raise ValueError(f"tensors must be on the CPU or a rocm device, not on {place}")
    return _gpu(place.custom_device_id())


def current_device() -> Device:
    """The one on which Paddle makes new tensors."""
    return device_of(paddle.empty([1]))


def _gpu_count() -> int:
    return sum(name.startswith("rocm") for name in paddle.device.get_available_custom_device())


def find_gpu(wanted: int | None = None) -> Gpu:
    """That GPU, or Paddle's current one, or the first. Raises ValueError if it does not work."""
    if _gpu_count():
        if wanted is not None:
            return _gpu(wanted)
        kind, _, index = paddle.get_device().partition(":")
        first = int(index) if kind == "rocm" else 0
        # Paddle's default may be an integrated GPU, beside a card that the kernels suit.
        for other in range(_gpu_count()) if first == 0 else ():
            with suppress(ValueError):
                return _gpu(other)
        return _gpu(first)
    if fault := _hip_fault():
        cause = f"ROCm's runtime cannot be loaded ({fault.decode()})"
    elif "rocm" not in paddle.device.get_all_custom_device_type():
        cause = (
            "Paddle has not loaded the plugin; install fastdeploy_rocm again where ROCm's "
            "compiler is, and leave CUSTOM_DEVICE_ROOT unset"
        )
    else:
        cause = "ROCm finds no GPU; check HIP_VISIBLE_DEVICES, and your access to /dev/kfd"
    raise ValueError(f"there is no rocm device: {cause}")


def open_device(name: str, place: int | None = None) -> Device:
    """The verified device for 'auto', 'cpu' or 'rocm'. `place` is a rank's on its host."""
    if name == "cpu" or (name == "auto" and not _gpu_count() and not _hip_device_count()):
        return cpu()
    if place is not None and 0 < _gpu_count() <= place:
        raise ValueError(
            f"each rank needs a GPU of its own, and this host has {_gpu_count()}: use that many "
            "ranks on it, or --device cpu"
        )
    try:
        gpu = find_gpu(place)
    except ValueError as fault:
        if name != "auto":
            raise
        _log.warning("Running on the CPU, because %s", fault)
        return cpu()
    gpu.verify()
    return gpu
