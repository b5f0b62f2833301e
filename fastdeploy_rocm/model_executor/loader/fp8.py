"""A checkpoint's e4m3 matrices, which have a scale for each block of rows and columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fastdeploy_rocm.model_executor.ops.coding import Coding

from .stored import E4M3, Part, StoredPart, StoredTensor

SCALES = "_scale_inv"
_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


@dataclass(frozen=True)
class Fp8Part(StoredPart):
    scales: StoredPart  # of the whole matrix
    block: tuple[int, int]

    @property
    def columns(self) -> range:
        return self.part.columns or range(self.part.stored_shape[-1])

    @cached_property
    def _scale_values(self) -> NDArray[np.float32]:
        return self.scales.read(0, self.scales.shape[0]).astype(np.float32)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """A range of its rows, dequantised to fp32."""
        codes, scales = self._read(start, stop, np.asarray(self.columns))
        return _VALUES[codes] * scales

    def read_codes(
        self, start: int, stop: int, coding: Coding
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """uint8 [rows, columns], and fp32 [rows, groups]: the scales of the coding's groups."""
        firsts = np.arange(self.columns.start - coding.phase, self.columns.stop, coding.group)
        return self._read(start, stop, firsts)

    def _read(
        self, start: int, stop: int, scaled: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        rows = self.part.stored_rows(start, stop)
        return (
            np.ascontiguousarray(StoredPart.read(self, start, stop)),
            self._scale_values.take(scaled // self.block[1], 1).take(rows // self.block[0], 0),
        )


class Fp8Tensors:
    """The FP8 matrices among the stored tensors. Without a block size there are none."""

    def __init__(self, stored: Mapping[str, StoredTensor], block: tuple[int, int] | None) -> None:
        self._stored, self._block = stored, block or (1, 1)
        self._names = {name for name, tensor in stored.items() if block and _is_fp8_matrix(tensor)}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def scales_of(self, part: Part) -> Part:
        *stack, rows, columns = part.stored_shape
        shape = *stack, -(-rows // self._block[0]), -(-columns // self._block[1])
        return Part(part.name + SCALES, shape, part.matrix)

    def open(self, part: Part) -> StoredPart:
        """Any part, FP8 or not."""
        tensor = self._stored[part.name]
        if part.name not in self:
            return StoredPart(tensor, part)
        scales = self.open(self.scales_of(part))
        return Fp8Part(tensor, part, scales, self._block)


def _is_fp8_matrix(tensor: StoredTensor) -> bool:
    as_stored = tensor.shape == tensor.source.shape and not tensor.source.transposed
    return (
        tensor.dtype == E4M3
        and len(tensor.shape) > 1
        and as_stored
        and not tensor.name.endswith(SCALES)
    )
