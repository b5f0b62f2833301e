"""Expert load and the placement in force, saved as JSON."""

import json
import os
import reprlib
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from fastdeploy_rocm.validation import Integer, Real, one_line_errors

from .placement import Array, as_placement, check_layout

VERSION = 1
MAX_BYTES = 16 << 20

_Index = Annotated[Integer, Field(ge=0, lt=1 << 31)]


class _Fields(BaseModel):
    model: str
    ranks: _Index
    moe_layers: Annotated[list[_Index], Field(min_length=1)]
    load: list[list[Annotated[Real, Field(ge=0, le=1e18, allow_inf_nan=False)]]]
    slot_to_expert: list[list[_Index]]


@dataclass(frozen=True, eq=False)
class LoadFile:
    model: str
    ranks: int
    moe_layers: list[int]  # their indices among all the model's layers
    load: Array  # [MoE layers, E]: picks, as float64 when read
    slot_to_expert: Array  # [MoE layers, P]

    def write(self, path: str | os.PathLike[str]) -> None:
        """Replaces the file in one step: a reader, or a crash, finds the old one or the new."""
        fields = {name: np.asarray(value).tolist() for name, value in vars(self).items()}
        text = json.dumps({"version": VERSION} | fields, separators=(",", ":")) + "\n"
        target = Path(path)
        self._parse(text.encode(), target)
        draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
        try:
            with draft.open("x") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "LoadFile":
        """Raises OSError, or a ValueError that names the file and its first fault."""
        with open(path, "rb") as file:
            return cls._parse(file.read(MAX_BYTES + 1), Path(path))

    @classmethod
    def _parse(cls, data: bytes, path: Path) -> "LoadFile":
        try:
            fields = _read_fields(data)
            layers = len(fields.moe_layers)
            if len(set(fields.moe_layers)) < layers:
                raise ValueError("moe_layers names a layer twice")
            load = _matrix(fields.load, layers, "load")
            table = _matrix(fields.slot_to_expert, layers, "slot_to_expert")
            experts, slots = load.shape[1], table.shape[1]
            check_layout(experts, slots, fields.ranks)
            table = as_placement(table, layers, experts, slots, "slot_to_expert")
        except ValueError as fault:
            raise ValueError(f"{path}: {fault}") from None
        return cls(fields.model, fields.ranks, fields.moe_layers, load, table)


def _read_fields(data: bytes) -> _Fields:
    if len(data) > MAX_BYTES:
        raise ValueError(f"a load file holds at most {MAX_BYTES >> 20} MiB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as fault:
        raise ValueError(f"not a load file, since it is not JSON: {fault}") from None
    if not isinstance(document, dict) or "version" not in document:
        raise ValueError('not a load file, which is a JSON object with a "version"')
    if document["version"] != VERSION:
        found = reprlib.repr(document["version"])
        raise ValueError(f"version is {found}, but this release reads only the number {VERSION}")
    with one_line_errors():
        return _Fields.model_validate(document)


def _matrix(rows: list[list[int]] | list[list[float]], layers: int, name: str) -> Array:
    if len(rows) != layers:
        raise ValueError(f"{name} has {len(rows)} rows, but moe_layers names {layers} layers")
    if len({len(row) for row in rows}) > 1:
        raise ValueError(f"the rows of {name} differ in length")
    return np.array(rows)
