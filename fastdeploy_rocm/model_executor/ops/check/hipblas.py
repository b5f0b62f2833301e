"""hipBLAS's bf16 GEMM, as the yardstick in `fastdeploy check-device`."""

import ctypes
import os
from contextlib import suppress

import paddle
from paddle import Tensor

from fastdeploy_rocm.model_executor import ops

_NO_TRANSPOSE, _TRANSPOSE, _BF16, _COMPUTE_FP32, _DEFAULT_ALGORITHM = 111, 112, 14, 2, 160


def _load() -> ctypes.CDLL:
    for folder in (os.path.join(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib"), ""):
        for name in ("libhipblas.so.3", "libhipblas.so.2", "libhipblas.so"):
            with suppress(OSError):
                return ctypes.CDLL(os.path.join(folder, name))
    raise OSError("libhipblas.so was not found")


def _check(status: int) -> None:
    if status:
        raise OSError(f"hipBLAS failed with status {status}")


class HipBlas:
    """Raises OSError if the library does not load or work."""

    def __init__(self, gpu: ops.Device) -> None:
        library, self._handle = _load(), ctypes.c_void_p()
        gpu.free_memory()  # which makes it HIP's current device, the one that a handle binds to
        _check(library.hipblasCreate(ctypes.byref(self._handle)))
        stream = paddle.device.current_stream(gpu.place).stream_base.raw_stream
        _check(library.hipblasSetStream(self._handle, ctypes.c_void_p(stream)))
        # In ROCm 6 the plain name takes hipBLAS's own, differently numbered, types.
        self._gemm = getattr(library, "hipblasGemmEx_v2", None) or library.hipblasGemmEx

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ weight.T`, which in column-major terms is `weight.T @ x`."""
        (m, k), n = x.shape, weight.shape[0]
        out = paddle.empty([m, n], "bfloat16", device=x.place)
        a, b, c = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (weight, x, out))
        one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
        operands = one, a, _BF16, k, b, _BF16, k, zero, c, _BF16, n
        method = _COMPUTE_FP32, _DEFAULT_ALGORITHM
        _check(self._gemm(self._handle, _TRANSPOSE, _NO_TRANSPOSE, n, m, k, *operands, *method))
        return out
