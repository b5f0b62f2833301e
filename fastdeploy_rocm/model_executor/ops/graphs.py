"""Recorded sequences of ops, which replay without running the Python that issued them."""

import ctypes
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from paddle import Tensor

from .library import checked_control, control

_create = control("graphs_create", ctypes.c_void_p)
_destroy = control("graphs_destroy", None, ctypes.c_void_p)
_begin = control("graphs_begin", ctypes.c_size_t, ctypes.c_void_p)
_end = control("graphs_end", None)
_replay = checked_control("graphs_replay", ctypes.c_void_p, ctypes.c_size_t)


class GraphSet:
    """Graphs that share memory: running one overwrites the outputs of the others."""

    def __init__(self) -> None:
        self.handle = _create()
        weakref.finalize(self, _destroy, self.handle).atexit = False

    def record(self, function: Callable[[], Tensor]) -> "Graph":
        """Runs `function`, which may compute only with this package's ops, and records them.

        The graph keeps `function` alive, and through it the tensors that it reads. To change an
        input, write into its memory.
        """
        try:
            index = _begin(self.handle)
            return Graph(self, index, function, function())
        finally:
            _end()


@dataclass(frozen=True)
class Graph:
    owner: GraphSet
    index: int
    function: Callable[[], Tensor]
    output: Tensor

    def replay(self) -> Tensor:
        _replay(self.owner.handle, self.index)
        return self.output
