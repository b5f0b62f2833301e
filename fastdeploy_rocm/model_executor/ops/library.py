"""Loads the compiled ops, and sets the process's instruction set and thread count."""

import ctypes
import os
from collections.abc import Callable
from importlib import metadata
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import paddle

from fastdeploy_rocm.host import usable_cores

_FILE = "libfd_ops.so"


def _locate() -> Path:
    path = Path(__file__).with_name(_FILE)
    if path.exists():
        return path
    # In a source tree the sources shadow the package that `pip install .` built from them.
    for installed in metadata.distributions(name="fastdeploy_rocm"):
        for file in installed.files or ():
            if file.name == _FILE:
                return Path(str(file.locate()))
    raise ImportError("fastdeploy_rocm's ops are not built: run 'pip install .' in its source tree")


_PATH = str(_locate())
paddle.base.core.load_op_meta_info_and_register_op(_PATH)
_library = ctypes.CDLL(_PATH)

run_op: Callable[..., list[paddle.Tensor]] = paddle._C_ops._run_custom_op


def control(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A function of control.cc, with its C types."""
    return ctypes.CFUNCTYPE(result, *arguments)((f"fd_{name}", _library))


def checked_control(name: str, *arguments: Any) -> Callable[..., None]:
    """The same for one that returns an error message or null."""
    function = control(name, ctypes.c_char_p, *arguments)

    def call(*values: Any) -> None:
        if message := function(*values):
            raise ValueError(f"{name}: {message.decode()}")

    return call


_supported_isa = control("supported_isa", ctypes.c_char_p, ctypes.c_size_t)
_isa = control("isa", ctypes.c_char_p)
_set_isa = control("set_isa", ctypes.c_bool, ctypes.c_char_p)
_num_threads = control("num_threads", ctypes.c_int)
_set_num_threads = checked_control("set_num_threads", ctypes.c_int)


def supported_isas() -> list[str]:
    """The instruction sets that this CPU runs, best first."""
    return [name.decode() for name in takewhile(bool, map(_supported_isa, count()))]


def isa() -> str:
    return _isa().decode()


def set_isa(name: str) -> None:
    """Switches the kernels that later calls use. Graphs keep those they were recorded with."""
    if not _set_isa(name.strip().lower().replace("-", "_").encode()):
        choices = ", ".join(supported_isas())
        raise ValueError(f"FD_CPU_ISA must be one that this CPU runs ({choices}); got {name!r}")


def num_threads() -> int:
    return _num_threads()


def set_num_threads(threads: int) -> None:
    _set_num_threads(threads)


_GPU_PATH = os.environ.get("FD_ROCM_KERNELS") or Path(_PATH).with_name("libfd_gpu.so")
control("set_gpu_library", None, ctypes.c_char_p)(os.fsencode(_GPU_PATH))
set_isa(os.environ.get("FD_CPU_ISA") or supported_isas()[0])
set_num_threads(usable_cores())
