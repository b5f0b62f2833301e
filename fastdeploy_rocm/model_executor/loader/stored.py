"""Tensors in safetensors files, read a slice at a time so that loading needs little memory."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

CHUNK_ELEMENTS = 1 << 22
FLOAT_TYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
E4M3 = "F8_E4M3"


@dataclass(frozen=True)
class Source:
    """Where a tensor lies. It may be some rows of an entry in the file, or of its transpose."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    first_row: int = 0
    transposed: bool = False


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    source: Source

    def mapped(self) -> NDArray[Any]:
        """Its values, or FP8 codes. The pages that are read count as our memory while this lives.

        safetensors would copy them while it holds the GIL, and cannot give NumPy the codes.
        """
        at, kind = self.source, np.uint8 if self.dtype == E4M3 else FLOAT_TYPES[self.dtype]
        # Ops take only writable arrays, although they write nothing.
        entry = np.asarray(np.memmap(at.file, kind, "c", at.offset, at.shape))
        return (entry.T if at.transposed else entry)[at.first_row : at.first_row + self.shape[0]]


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
        part, values = self.part, self.tensor.mapped()
        if part.matrix is not None:
            values = values[part.matrix]
        if part.columns is not None:
            values = values[..., part.columns.start : part.columns.stop]
        rows = part.stored_rows(start, stop)
        is_run = np.array_equal(rows, np.arange(rows[0], rows[0] + len(rows)))
        return values[rows[0] : rows[-1] + 1] if is_run else values[rows]


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """A file's entries, and the offset of their data."""
    with safe_open(path, "numpy"), path.open("rb") as file:  # the first checks it
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return header, 8 + size


def list_tensors(files: Sequence[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in files:
        try:
            header, start = _header(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or incomplete: {error}") from None
        except OSError as error:
            raise ValueError(f"{path} cannot be read: {error}") from None
        for name, entry in header.items():
            if name in tensors:
                raise ValueError(f"tensor '{name}' is in {tensors[name].source.file} and {path}")
            shape = tuple(entry["shape"])
            source = Source(path, start + entry["data_offsets"][0], shape)
            tensors[name] = StoredTensor(name, shape, entry["dtype"], source)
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
