"""Random weights, for benchmarks of a config.json alone."""

import zlib
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops.coding import Coding, Format

from .stored import Part

SAMPLE_ROWS = 7 * 64


@dataclass(frozen=True)
class RandomPart:
    """Stands in for a small fp32 tensor: norms are 1, biases 0, and routers random."""

    part: Part

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape

    def read(self, start: int, stop: int) -> NDArray[Any]:
        name, shape = self.part.name, (stop - start, *self.shape[1:])
        if len(shape) == 1 or not name.endswith("weight"):
            return np.full(shape, name.endswith("weight"), np.float32)
        rng = np.random.default_rng([zlib.crc32(name.encode()), start])
        return rng.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)


@lru_cache(8)
def _rows(k: int) -> Tensor:
    values = np.random.default_rng(0).standard_normal((SAMPLE_ROWS, k), np.float32)
    return ops.bf16_tensor(values * k**-0.5)


@lru_cache(8)
def _sample(k: int, coding: Coding, device: ops.Device) -> NDArray[np.uint8]:
    """The bytes of a few panels of random weights, a row each."""
    weight = ops.PackedWeight(SAMPLE_ROWS, k, 1, device, coding)
    if coding.format is Format.FP8:
        values = np.random.default_rng(0).standard_normal((SAMPLE_ROWS, k), np.float32)
        codes = values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
        scales = np.full((SAMPLE_ROWS, -(-(k + coding.phase) // coding.group)), k**-0.5, np.float32)
        weight.write(ops.share_array(codes), scales=ops.share_array(scales))
    else:
        weight.write(_rows(k))
    return weight.data.cpu().numpy().view(np.uint8).reshape(weight.data.shape[1], -1)


def fill(weight: ops.PackedWeight) -> None:
    """Repeats a sample, since drawing and rounding every weight would take minutes."""
    matrices, panels = weight.data.shape[:2]
    if weight.coding.format is Format.COMPACT:  # whose panels are not rows of the tensor
        for matrix, first in product(range(matrices), range(0, weight.n, SAMPLE_ROWS)):
            weight.write(_rows(weight.k)[: weight.n - first], first, matrix)
        return
    sample = _sample(weight.k, weight.coding, weight.device)
    for matrix in range(matrices):
        for first in range(0, panels, len(sample)):
            ops.upload(weight.data, sample[: panels - first], matrix * panels + first)
