"""Runs a test's body in a child Python, because Paddle finds its devices once, at import."""

import ctypes
import functools
import os
import subprocess
import sys
from collections.abc import Callable

from standin import runtime

TIMEOUT_S = 120


def start(body: Callable[[], None], devices: int = 1, **variables: str) -> subprocess.Popen:
    """Starts `body`, a module's top-level function, over stand-in GPUs."""
    code = f"import inspect, {body.__module__} as module; inspect.unwrap(module.{body.__name__})()"
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("GLOG_", "STANDIN_"))}
    return subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", code],
        env=inherited
        | runtime.environment(devices=devices)
        | {"PYTHONPATH": os.pathsep.join(sys.path), **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*children: subprocess.Popen, status: int = 0) -> str:
    """What the children printed, once all have ended with `status`."""
    try:
        output = "".join(child.communicate(timeout=TIMEOUT_S)[0] for child in children)
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [status] * len(children), output
    return output


def in_child(devices: int = 1, **variables: str):
    """Makes a test of a function that has to run over stand-in GPUs."""

    def decorate(body):
        @functools.wraps(body)
        def test():
            _probe_library()  # Here, so that compiling does not count against the child's time.
            output = finish(start(body, devices, **variables))
            assert "fastdeploy_rocm:" not in output, "the plugin warned"

        return test

    return decorate


@functools.cache
def hip() -> ctypes.CDLL:
    """In a child: the stand-in runtime that the plugin has loaded."""
    return ctypes.CDLL(os.path.join(os.environ["ROCM_PATH"], "lib", "libamdhip64.so"))


def count(function: str) -> int:
    return hip().standin_count(function.encode())


@functools.cache
def _probe_library() -> str:
    flags = [f"-I{runtime.CUSTOM_OPS}", *runtime.PADDLE_FLAGS, "-O0"]
    return str(runtime.compile_cached("probe_op.so", [runtime.HERE / "probe_op.cc"], flags))


@functools.cache
def _op_runner():
    import paddle

    paddle.base.core.load_op_meta_info_and_register_op(_probe_library())
    return paddle._C_ops._run_custom_op


def probe(name: str, x):
    """In a child: runs an op of probe_op.cc."""
    return _op_runner()(f"probe_{name}", x)[0]
