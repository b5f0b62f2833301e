"""Recorded sequences of ops, which replay without running the Python that issued them."""

import atexit
import ctypes
import gc
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from paddle.base.core import CUDAGraph as CoreGraph
from paddle.device.cuda.graphs import CUDAGraph

from .library import checked_control, control

_create = control("graphs_create", ctypes.c_void_p)
_destroy = control("graphs_destroy", None, ctypes.c_void_p)
_begin = control("graphs_begin", ctypes.c_size_t, ctypes.c_void_p, ctypes.c_bool)
_drop_last = control("graphs_drop_last", None, ctypes.c_void_p)
_end = control("graphs_end", None)
_replay = checked_control("graphs_replay", ctypes.c_void_p, ctypes.c_size_t)


@dataclass(frozen=True)
class Graph:
    owner: "GraphSet"
    run: Callable[[], None]
    function: Callable[[], Any]
    output: Any

    def replay(self) -> Any:
        self.run()
        return self.output


class GraphSet(ABC):
    """Graphs that share memory: running one overwrites the outputs of the others."""

    @abstractmethod
    def record(self, function: Callable[[], Any]) -> Graph:
        """Runs `function`, which may compute only with this package's ops, and records them.

        The graph keeps `function` alive, and through it the tensors that it reads. To change an
        input, write into its memory.
        """


_recording = threading.local()


def on_host(call: Callable[[], object]) -> None:
    """Runs Python between CPU ops, now and in each replay of a graph that is being recorded.

    It must hold addresses and not tensors, or that graph would keep their memory to itself.
    """
    call()
    if insert := getattr(_recording, "insert", None):
        insert(call)


def _run_all(steps: list[Callable[[], None]]) -> None:
    for step in steps:
        step()


class CpuGraphSet(GraphSet):
    def __init__(self) -> None:
        self._handle = _create()
        weakref.finalize(self, _destroy, self._handle).atexit = False

    def record(self, function: Callable[[], Any]) -> Graph:
        steps: list[Callable[[], None]] = []

        def resume(*host_calls: Callable[[], None]) -> None:
            steps.extend([*host_calls, partial(_replay, self._handle, _begin(self._handle, False))])

        try:
            _recording.insert = resume
            resume()
            return Graph(self, partial(_run_all, steps), function, function())
        finally:
            _recording.insert = None
            _end()

    def run_deferred(self, function: Callable[[], Any]) -> Any:
        """Runs all of `function`'s Python first, and then its ops. It may not use `on_host`.

        Each op would empty the caches, after which Python is several times slower.
        """
        index = _begin(self._handle, True)
        try:
            try:
                output = function()
            finally:
                _end()
            _replay(self._handle, index)
            return output
        finally:
            _drop_last(self._handle)


_captured: "weakref.WeakSet[Any]" = weakref.WeakSet()


@atexit.register
def _reset_captured() -> None:
    """Paddle drops its devices at exit, and a graph that outlives them aborts the process."""
    for graph in _captured:
        graph.reset()


class GpuGraphSet(GraphSet):
    def __init__(self, place: Any) -> None:
        self._place, self._pool = place, CoreGraph.gen_new_memory_pool_id()

    def record(self, function: Callable[[], Any]) -> Graph:
        graph = CUDAGraph(self._place, pool_id=self._pool)
        # Collecting another model would free device memory, which HIP forbids during a capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            graph.capture_begin()
            try:
                output = function()
            finally:
                graph.capture_end()
                _captured.add(graph)
        finally:
            if collecting:
                gc.enable()
        graph.replay()
        return Graph(self, graph.replay, function, output)
