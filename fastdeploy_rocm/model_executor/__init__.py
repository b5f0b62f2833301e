"""Models, layers and ops. This package imports Paddle, quietly, and checks its version."""

import signal
import sys
import threading
import warnings

PADDLE_VERSION = "3.3.1"


def _import_paddle() -> None:
    first = "paddle" not in sys.modules
    on_terminate = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about build tools that nothing here uses
        import paddle

    if paddle.__version__ != PADDLE_VERSION:
        raise ImportError(
            f"found paddlepaddle {paddle.__version__}, but fastdeploy_rocm supports only "
            f"{PADDLE_VERSION}: pip install paddlepaddle=={PADDLE_VERSION}"
        )
    if first and on_terminate is not None and threading.current_thread() is threading.main_thread():
        # Paddle replaces the program's handler with one that prints a C++ stack.
        signal.signal(signal.SIGTERM, on_terminate)


_import_paddle()
