"""What a model's layers expect of a checkpoint, checked in full before anything is read."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fastdeploy_rocm.model_executor.ops import Device

from .stored import StoredTensor, chunks, list_tensors

FLOAT_TYPES = ("BF16", "F16", "F32")
# Each holds a slice of a tensor, and more would only wait for the disk.
MAX_THREADS = 8

Shapes = dict[str, tuple[int, ...]]
Load = Callable[[list[StoredTensor]], None]


@dataclass(frozen=True)
class _Step:
    shapes: Shapes
    load: Load

    @property
    def bf16_bytes(self) -> int:
        return 2 * sum(map(math.prod, self.shapes.values()))


class LoadPlan:
    def __init__(self, device: Device) -> None:
        self.device = device  # where the layers put their weights
        self._steps: list[_Step] = []
        self._copies: dict[str, str] = {}
        self._ignored: set[str] = set()

    def expect(self, shapes: Shapes, load: Load) -> None:
        """`load` will be called, on some thread, with these tensors in this order."""
        self._steps.append(_Step(shapes, load))

    def allow_copy(self, name: str, of: str) -> None:
        """A tied tensor may be stored twice, provided that the two are equal."""
        self._copies[name] = of

    def ignore(self, name: str) -> None:
        self._ignored.add(name)

    @property
    def weight_bytes(self) -> int:
        return sum(step.bf16_bytes for step in self._steps)

    def run(self, files: Sequence[Path], threads: int) -> None:
        stored = list_tensors(files)
        self._check(stored)

        def load(step: _Step) -> int:
            step.load([stored[name] for name in step.shapes])
            return step.bf16_bytes

        progress = tqdm(
            desc="Loading weights",
            total=self.weight_bytes,
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None,
        )
        with progress, ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
            for loaded in pool.map(load, self._steps):
                progress.update(loaded)

    def _check(self, stored: dict[str, StoredTensor]) -> None:
        wanted = {name: shape for step in self._steps for name, shape in step.shapes.items()}
        copies = {name: of for name, of in self._copies.items() if name in stored}
        wanted |= {name: wanted[of] for name, of in copies.items()}
        _refuse([name for name in wanted if name not in stored], "lacks")
        _refuse(sorted(stored.keys() - wanted.keys() - self._ignored), "holds the unexpected")
        for name, shape in wanted.items():
            tensor = stored[name]
            if tensor.shape != shape:
                raise ValueError(
                    f"tensor '{name}' has shape {list(tensor.shape)}, "
                    f"but config.json implies {list(shape)}"
                )
            if tensor.dtype not in FLOAT_TYPES:
                raise ValueError(f"tensor '{name}' is {tensor.dtype}, not {'/'.join(FLOAT_TYPES)}")
        for name, of in copies.items():
            pairs = zip(chunks([stored[name]]), chunks([stored[of]]), strict=True)
            if not all(np.array_equal(copy, original) for (_, copy), (_, original) in pairs):
                raise ValueError(f"config.json ties tensor '{name}' to '{of}', but the two differ")


def _refuse(names: list[str], fault: str) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise ValueError(f"the checkpoint {fault} tensor {names[0]!r}{more}")
