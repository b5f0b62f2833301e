"""Tensors in safetensors files, read a slice at a time so that loading needs little memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy, and so safetensors, a bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Source:
    """Where a tensor lies in its file, if not under its own name and the right way round."""

    name: str
    first_row: int = 0
    transposed: bool = False


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file: Path
    shape: tuple[int, ...]
    dtype: str
    source: Source | None = None


@dataclass(frozen=True)
class Part:
    """What a layer wants of a checkpoint's tensor. None is all."""

    name: str
    stored_shape: tuple[int, ...]
    matrix: int | None = None  # of a stack
    rows: Sequence[int] | None = None
    columns: range | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        whole = self.stored_shape[self.matrix is not None :]
        cuts = (self.rows, self.columns)[: len(whole)]
        kept = (size if cut is None else len(cut) for size, cut in zip(whole, cuts, strict=False))
        return *kept, *whole[2:]

    def stored_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Where a range of its rows lies in the stored matrix."""
        return np.asarray((range(stop) if self.rows is None else self.rows)[start:stop])

    def with_rows(self, rows: Sequence[int]) -> "Part":
        """Those among the rows that it has. Of a part that has some already, a range."""
        if self.rows is not None:
            rows = self.rows[rows[0] : rows[-1] + 1]
        return replace(self, rows=rows)

    def with_columns(self, columns: range) -> "Part":
        return replace(self, columns=columns)


@dataclass(frozen=True)
class StoredPart:
    tensor: StoredTensor
    part: Part

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """A range of its rows."""
        part, source = self.part, self.tensor.source or Source(self.part.name)
        rows = part.stored_rows(start, stop)
        first, end = int(rows.min()), int(rows.max()) + 1
        index: list[int | slice] = [] if part.matrix is None else [part.matrix]
        index.append(slice(source.first_row + first, source.first_row + end))
        if part.columns is not None and len(part.columns) < part.stored_shape[-1]:
            index.append(slice(part.columns.start, part.columns.stop))
        # Opened each time, because pages of a mapping that stays open count as our memory.
        with safe_open(self.tensor.file, "numpy") as file:
            stored = file.get_slice(source.name)
            if source.transposed:
                outputs, inputs = [*index, slice(None)][:2]
                values = np.ascontiguousarray(stored[inputs, outputs].T)
            else:
                values = stored[tuple(index)]
        return values if np.array_equal(rows, np.arange(first, end)) else values[rows - first]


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


def spans[Stored: StoredPart](
    tensors: Sequence[Stored], multiple: int = 1
) -> Iterator[tuple[int, list[tuple[Stored, int, int]]]]:
    """Cuts the tensors, joined on their first axis, at offsets that divide by `multiple`.

    Yields each offset, with the (tensor, start, stop) that lie between it and the next.
    """
    step = multiple * max(1, CHUNK_ELEMENTS // (multiple * math.prod(tensors[0].shape[1:])))
    for offset in range(0, sum(tensor.shape[0] for tensor in tensors), step):
        parts, start = [], offset
        for tensor in tensors:
            first, last = max(0, start), min(tensor.shape[0], start + step)
            if first < last:
                parts.append((tensor, first, last))
            start -= tensor.shape[0]
        yield offset, parts


def chunks(tensors: Sequence[StoredPart], multiple: int = 1) -> Iterator[tuple[int, NDArray[Any]]]:
    """(offset, rows) for each of the spans."""
    for offset, pieces in spans(tensors, multiple):
        parts = [tensor.read(start, stop) for tensor, start, stop in pieces]
        yield offset, parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=np.float32)
