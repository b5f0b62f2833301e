"""Keeps steps from running while the interpreter exits.

Python does not wait for daemon threads, and one that is inside an op when Paddle is torn down
takes the process with it.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable

# Exit handlers run last first, so this puts ours before those that drop graphs and devices.
import fastdeploy_rocm.model_executor.ops  # noqa: F401


class ExitGate:
    def __init__(self, owner: object) -> None:
        self._owner = weakref.ref(owner)
        self._busy = threading.RLock()
        _gates.add(self)

    def run[T](self, step: Callable[[], T]) -> T:
        """Once the process is exiting, ends any thread but the main one, silently."""
        with self._busy:
            if _exiting.is_set() and threading.current_thread() is not threading.main_thread():
                raise SystemExit
            return step()

    def drain(self) -> None:
        # Or a thread that ends would free the owner's tensors during the teardown.
        _kept.append(self._owner())
        with self._busy:
            pass


_gates: "weakref.WeakSet[ExitGate]" = weakref.WeakSet()
_kept: list[object] = []
_exiting = threading.Event()
# A child has none of the threads that it would wait for.
os.register_at_fork(after_in_child=_gates.clear)


@atexit.register
def _close() -> None:
    _exiting.set()
    for gate in list(_gates):
        gate.drain()
