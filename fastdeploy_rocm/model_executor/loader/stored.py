"""Tensors in safetensors files, read a slice at a time so that loading needs little memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy, and so safetensors, a bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """A range of the first axis."""
        # Opened each time, because pages of a mapping that stays open count as our memory.
        with safe_open(self.file, "numpy") as file:
            return file.get_slice(self.name)[start : self.shape[0] if stop is None else stop]


def list_tensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    if name in tensors:
                        raise ValueError(f"tensor '{name}' is in {tensors[name].file} and {path}")
                    entry = file.get_slice(name)
                    tensors[name] = StoredTensor(
                        name, path, tuple(entry.get_shape()), entry.get_dtype()
                    )
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or incomplete: {error}") from None
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error}") from None
    return tensors


def chunks(
    tensors: Sequence[StoredTensor], multiple: int = 1
) -> Iterator[tuple[int, NDArray[Any]]]:
    """(offset, rows) over the tensors joined on their first axis; offsets divide by `multiple`."""
    step = multiple * max(1, CHUNK_ELEMENTS // (multiple * math.prod(tensors[0].shape[1:])))
    for offset in range(0, sum(tensor.shape[0] for tensor in tensors), step):
        parts, start = [], offset
        for tensor in tensors:
            first, last = max(0, start), min(tensor.shape[0], start + step)
            if first < last:
                parts.append(tensor.read(first, last))
            start -= tensor.shape[0]
        yield offset, parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.float32)
