"""Between NumPy arrays and tensors, without a copy where that is possible."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray

from .library import run_op


def share_array(array: NDArray[Any]) -> paddle.Tensor:
    """A CPU tensor over the memory of a contiguous, writable array."""
    return paddle.from_dlpack(array)


def bf16_tensor(array: NDArray[Any]) -> paddle.Tensor:
    """The values of an array of any float type, rounded to the nearest bfloat16."""
    rounded = np.require(array, ml_dtypes.bfloat16, ["ALIGNED", "C_CONTIGUOUS", "WRITEABLE"])
    return share_array(rounded.view(np.int16)).view("bfloat16")


def to_array(tensor: paddle.Tensor) -> NDArray[Any]:
    """The values of a tensor on any device, bfloat16 widened to float32."""
    values = tensor.cpu().numpy()
    return (
        values.view(ml_dtypes.bfloat16).astype(np.float32)
        if tensor.dtype == paddle.bfloat16
        else values
    )


def upload(tensor: paddle.Tensor, rows: NDArray[Any], first_row: int = 0) -> None:
    """Overwrites rows of a tensor on any device with those of an array of the same dtype."""
    rows = np.require(rows, requirements=["ALIGNED", "C_CONTIGUOUS", "WRITEABLE"])
    run_op("fd_upload", tensor, share_array(rows), first_row * rows[0].nbytes, rows.nbytes)
