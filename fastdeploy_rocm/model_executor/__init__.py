"""Models, layers and ops. This package imports Paddle, quietly, and checks its version."""

import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

PADDLE_VERSION = "3.3.1"


@contextmanager
def _undoing_side_effects() -> Iterator[None]:
    """Importing Paddle warns about build tools, turns on INFO logging for the whole program,
    limits every later OpenMP library to one thread, answers SIGTERM with a C++ stack, and logs its
    search for plugins."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    unset = {"OMP_NUM_THREADS", "GLOG_minloglevel"} - os.environ.keys()
    if not any(name.startswith("GLOG_") for name in os.environ):
        os.environ.update(GLOG_minloglevel="1")
    on_terminate = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
    root.setLevel(level)
    root.handlers[:] = handlers
    for name in unset:
        os.environ.pop(name, None)
    if on_terminate is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)


with nullcontext() if "paddle" in sys.modules else _undoing_side_effects():
    import paddle

if paddle.__version__ != PADDLE_VERSION:
    raise ImportError(
        f"found paddlepaddle {paddle.__version__}, but fastdeploy_rocm supports only "
        f"{PADDLE_VERSION}: pip install paddlepaddle=={PADDLE_VERSION}"
    )

# Only the thread that imported Paddle holds this, and without it all threads are in static mode.
_eager_mode = paddle.base.framework.global_var._functional_dygraph_context_manager
