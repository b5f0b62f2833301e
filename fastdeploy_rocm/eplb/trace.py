"""Routing traces: .npz files whose `topk_ids` is [layers, tokens, K], with -1 for no expert."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .placement import Array, tally

MAX_EXPERTS = 4096
MAX_BYTES = 1 << 30


@dataclass(frozen=True)
class Trace:
    ids: Array  # int16 [layers, tokens, K]
    experts: int

    def load(self, tokens: slice = slice(None)) -> Array:
        """[layers, E]: the picks of some tokens."""
        return np.concatenate([tally(ids[tokens].reshape(1, -1), self.experts) for ids in self.ids])


def read_trace(path: Path, experts: int | None = None) -> Trace:
    """Without `experts`, the largest id is taken to be the last expert's."""
    ids = _read_ids(path)
    if ids.dtype.kind not in "iu" or ids.ndim != 3 or not ids.size:
        raise ValueError(
            f"{path}: topk_ids must be integers [layers, tokens, K], not {ids.dtype} {ids.shape}"
        )
    if experts is not None and not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"the number of experts must lie between 1 and {MAX_EXPERTS}")
    lowest, highest, limit = int(ids.min()), int(ids.max()), experts or MAX_EXPERTS
    if lowest < -1 or highest >= limit:
        wrong = lowest if lowest < -1 else highest
        raise ValueError(f"{path}: topk_ids holds {wrong}, but ids must lie in -1 to {limit - 1}")
    if highest < 0:
        raise ValueError(f"{path}: topk_ids holds no picks")
    return Trace(ids.astype(np.int16), experts or highest + 1)


def _read_ids(path: Path) -> Array:
    try:
        with zipfile.ZipFile(path) as archive:
            if "topk_ids.npy" not in archive.namelist():
                raise ValueError("it has no array named topk_ids")
            if archive.getinfo("topk_ids.npy").file_size > MAX_BYTES:
                raise ValueError(f"topk_ids is larger than {MAX_BYTES >> 20} MiB")
            with archive.open("topk_ids.npy") as member:
                return np.lib.format.read_array(member, allow_pickle=False)
    except (
        ValueError,
        EOFError,
        RuntimeError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as fault:
        raise ValueError(f"{path} is not a routing trace: {fault}") from None
