"""How far a GPU's results lie from the CPU's."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_rocm.model_executor import ops

from .cases import SIZES, cases

TOLERANCES = {paddle.bfloat16: 0.03, paddle.float32: 1e-4}
"""Of an element's error, over its size plus its row's root mean square. Integers must be equal."""


def largest_error(
    found: Sequence[Tensor], wanted: Sequence[Tensor], exact: bool = False
) -> tuple[float, bool]:
    """The largest error in any output, and whether all are within their tolerance."""
    errors, agrees = [], True
    for ours, theirs in zip(found, wanted, strict=True):
        a, b = (ops.to_array(tensor).astype(np.float64) for tensor in (ours, theirs))
        scale = np.abs(b) + np.sqrt(np.mean(b * b, axis=-1, keepdims=True)) + 1e-30
        errors.append(np.max(np.abs(a - b) / scale))
        agrees &= bool(errors[-1] <= (0 if exact else TOLERANCES.get(theirs.dtype, 0)))
    return float(np.max(errors)), agrees


def graphs_read_fresh_inputs(gpu: ops.Device) -> bool:
    """Some ROCm 7.2 runtimes are reported to replay long graphs on inputs that are out of date."""
    size, length = 7, 250
    rng, values = np.random.default_rng(0), np.arange(size, dtype=np.int32)
    order, upload = gpu.input_buffer([size], np.int32)
    order[:] = values
    start, rows = gpu.fetch(ops.share_array(values)), upload(size, size)
    graph = gpu.graph_set().record(lambda: reduce(ops.take_rows, [rows] * length, start))
    for _ in range(4):
        gpu.synchronize()
        order[:] = rng.permutation(size)
        upload(size, size)
        if (ops.to_array(graph.replay()) != reduce(np.take, [order] * length, values)).any():
            return False
    return True


def quick_check(gpu: ops.Device) -> None:
    for case in cases(SIZES["small"]):
        error, agrees = largest_error(case.prepare(gpu)(), case.prepare(ops.cpu())(), case.exact)
        if not agrees:
            raise ValueError(
                f"{gpu} gives wrong results: '{case.name}' is off by {error:.2g}. "
                "Run 'fastdeploy check-device' for details, and use the device 'cpu' meanwhile"
            )
