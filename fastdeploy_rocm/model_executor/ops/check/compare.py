"""How far a GPU's results lie from the CPU's."""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_rocm.model_executor import ops

from .cases import SIZES, cases

TOLERANCES = {paddle.bfloat16: 0.03, paddle.float32: 1e-4}
"""Of an element's error, over its size plus its row's root mean square. Integers must be equal."""


def largest_error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> tuple[float, bool]:
    """The largest error in any output, and whether all are within their tolerance."""
    errors, agrees = [], True
    for ours, theirs in zip(found, wanted, strict=True):
        a, b = (ops.to_array(tensor).astype(np.float64) for tensor in (ours, theirs))
        scale = np.abs(b) + np.sqrt(np.mean(b * b, axis=-1, keepdims=True)) + 1e-30
        errors.append(np.max(np.abs(a - b) / scale))
        agrees &= bool(errors[-1] <= TOLERANCES.get(theirs.dtype, 0))
    return float(np.max(errors)), agrees


def quick_check(gpu: ops.Device) -> None:
    for case in cases(SIZES["small"]):
        error, agrees = largest_error(case.prepare(gpu)(), case.prepare(ops.cpu())())
        if not agrees:
            raise ValueError(
                f"{gpu} gives wrong results: '{case.name}' is off by {error:.2g}. "
                "Run 'fastdeploy check-device' for details, and use the device 'cpu' meanwhile"
            )
