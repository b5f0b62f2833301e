"""A checkpoint's e4m3 matrices, which have a scale for each block of rows and columns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fastdeploy_rocm.model_executor.ops.coding import Coding

from .stored import Part, Source, StoredPart, StoredTensor

E4M3, SCALES = "F8_E4M3", "_scale_inv"
_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


@dataclass(frozen=True)
class Fp8Part(StoredPart):
    offset: int  # of the whole tensor in its file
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
        part, columns = self.part, self.columns
        rows = part.stored_rows(start, stop)
        # safetensors cannot give NumPy this type.
        whole = np.memmap(self.tensor.file, np.uint8, "r", self.offset, part.stored_shape)
        matrix = whole if part.matrix is None else whole[part.matrix]
        return (
            np.ascontiguousarray(matrix[rows, columns.start : columns.stop]),
            self._scale_values.take(scaled // self.block[1], 1).take(rows // self.block[0], 0),
        )


class Fp8Tensors:
    """The FP8 matrices among the stored tensors. Without a block size there are none."""

    def __init__(self, stored: Mapping[str, StoredTensor], block: tuple[int, int] | None) -> None:
        self._stored, self._block = stored, block or (1, 1)
        own = [tensor for tensor in stored.values() if block and _is_fp8_matrix(tensor)]
        offsets = {file: _offsets(file) for file in {tensor.file for tensor in own}}
        self._offsets = {tensor.name: offsets[tensor.file][tensor.name] for tensor in own}

    def __contains__(self, name: str) -> bool:
        return name in self._offsets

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
        return Fp8Part(tensor, part, self._offsets[part.name], scales, self._block)


def _is_fp8_matrix(tensor: StoredTensor) -> bool:
    as_stored = tensor.source in (None, Source(tensor.name))
    return (
        tensor.dtype == E4M3
        and len(tensor.shape) > 1
        and as_stored
        and not tensor.name.endswith(SCALES)
    )


def _offsets(path: Path) -> dict[str, int]:
    """Of each tensor in a file that safetensors has already checked."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {name: 8 + size + entry["data_offsets"][0] for name, entry in header.items()}
