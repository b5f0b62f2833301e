"""NumPy arrays as tensors, without a copy where that is possible."""

from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray


def share_array(array: NDArray[Any]) -> paddle.Tensor:
    """A tensor over the memory of a contiguous, writable array."""
    return paddle.from_dlpack(array)


def bf16_tensor(array: NDArray[Any]) -> paddle.Tensor:
    """The values of an array of any float type, rounded to the nearest bfloat16."""
    rounded = np.require(array, ml_dtypes.bfloat16, ["C_CONTIGUOUS", "WRITEABLE"])
    return share_array(rounded.view(np.int16)).view("bfloat16")
