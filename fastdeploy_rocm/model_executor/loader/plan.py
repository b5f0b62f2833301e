"""What a model's layers expect of a checkpoint, checked in full before anything is read."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from tqdm import tqdm

from fastdeploy_rocm.distributed import Groups
from fastdeploy_rocm.eplb.rank_experts import RankExperts
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.ops.coding import BF16, COMPACT, Coding, Format

from . import dummy
from .fp8 import Fp8Tensors
from .quantization import Quantization, Role
from .stored import FLOAT_TYPES, Part, StoredPart, StoredTensor, chunks, list_tensors

# Each holds a slice of a tensor, and more would only wait for the disk.
MAX_THREADS = 8
# Columns, below which a compact weight's headers would add over 1% to its size.
MIN_COMPACT = 256

Load = Callable[[list[StoredPart]], None]
# From the stored tensors and the wanted shapes to the tensors as the layers know them.
View = Callable[
    [Mapping[str, StoredTensor], Mapping[str, tuple[int, ...]]], dict[str, StoredTensor]
]


@dataclass(frozen=True)
class _Step:
    parts: Sequence[Part]
    load: Load
    into: tuple[ops.PackedWeight, ...]

    @property
    def bf16_bytes(self) -> int:
        return 2 * sum(math.prod(part.shape) for part in self.parts)


class LoadPlan:
    def __init__(
        self,
        groups: Groups,
        balanced: RankExperts | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        # Which share of the weights the layers take, and where they put it.
        self.groups, self._is_own = groups, groups.has_attention
        self._shared: dict[type, Any] = {}
        self.balanced = balanced
        self.reserved_bytes = 0  # that layers have taken beside their weights
        self.view: View | None = None
        self.quantization = quantization or Quantization()
        self._steps: list[_Step] = []
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._copies: dict[str, str] = {}
        self._ignored: tuple[str, ...] = ()

    @property
    def device(self) -> ops.Device:
        """What another role owns is never written, and so takes no memory on the CPU."""
        return self.groups.device if self._is_own else ops.cpu()

    @contextmanager
    def for_ffn(self) -> Iterator[None]:
        """Weights declared meanwhile belong to FFN ranks, and all others to attention ranks."""
        try:
            self._is_own = self.groups.has_ffns
            yield
        finally:
            self._is_own = self.groups.has_attention

    def shared[T](self, kind: type[T], *arguments: Any) -> T:
        """The one object of that class that the model's layers use."""
        if kind not in self._shared:
            self._shared[kind] = kind(*arguments)
        return self._shared[kind]

    def coding(self, parts: Sequence[Part], role: Role) -> Coding:
        """The format of a packed weight that holds these parts, which have the same columns."""
        coding, k = self.quantization.coding(parts, role), parts[0].shape[1]
        # Without a bf16 instruction, widening would cost batches more than the bytes saved.
        pays = not self.groups.device.is_gpu and ops.isa() == "avx512_bf16" and k >= MIN_COMPACT
        import os

        pays = pays and not os.environ.get("PLAIN")
        return COMPACT if coding == BF16 and pays and k % 8 == 0 else coding

    def check(self, parts: Iterable[Part]) -> None:
        """These tensors must be there, whether or not this rank reads any of them."""
        self._shapes |= {part.name: part.stored_shape for part in parts}

    def expect(self, parts: Sequence[Part], load: Load, *into: ops.PackedWeight) -> None:
        """`load` will be called, on some thread, with these parts in this order.

        It keeps them `into` packed weights, or else in fp32.
        """
        self.check(parts)
        if self._is_own:
            self._steps.append(_Step(parts, load, into))

    def allow_copy(self, name: str, of: str) -> None:
        """A tied tensor may be stored twice, provided that the two are equal."""
        self._copies[name] = of

    def ignore(self, prefix: str) -> None:
        self._ignored += (prefix,)

    @property
    def weight_bytes(self) -> int:
        """What this rank holds, with scales and padding. It is known before `run`."""
        packed = {weight for step in self._steps for weight in step.into}
        in_fp32 = sum(2 * step.bf16_bytes for step in self._steps if not step.into)
        return in_fp32 + sum(weight.nbytes for weight in packed)

    def run(self, files: Sequence[Path], threads: int) -> None:
        stored = list_tensors(files)
        if self.view:
            copies = {name: self._shapes[of] for name, of in self._copies.items()}
            stored = self.view(stored, self._shapes | copies)
        given = self.quantization.fp8
        fp8 = Fp8Tensors(stored, given.weight_block_size if given else None)
        self._check(stored, fp8)
        self._keep_floats(fp8)

        def load(step: _Step) -> int:
            step.load([fp8.open(part) for part in step.parts])
            return step.bf16_bytes

        progress = tqdm(
            desc="Loading weights",
            total=sum(step.bf16_bytes for step in self._steps),
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None,
        )
        with progress, ThreadPoolExecutor(min(threads, MAX_THREADS)) as pool:
            for loaded in pool.map(load, self._steps):
                progress.update(loaded)

    def fill_randomly(self) -> None:
        for weight in {weight for step in self._steps for weight in step.into}:
            dummy.fill(weight)
        for step in self._steps:
            if not step.into:
                step.load(cast(list[StoredPart], list(map(dummy.RandomPart, step.parts))))

    def _keep_floats(self, fp8: Fp8Tensors) -> None:
        """An FP8 checkpoint need not list the tensors that it left in floats."""
        for step in self._steps:
            plain = [part.name for part in step.parts if part.name not in fp8]
            for weight in step.into if plain else ():
                if weight.coding.format is not Format.FP8:
                    continue
                if self.balanced and self.balanced.moves(weight.data):
                    raise ValueError(
                        f"expert tensor '{plain[0]}' is not FP8: for EPLB to move it, "
                        "config.json must list its layer's experts in modules_to_not_convert"
                    )
                weight.reset(BF16)

    def _check(self, stored: dict[str, StoredTensor], fp8: Fp8Tensors) -> None:
        wanted = dict(self._shapes)
        copies = {name: of for name, of in self._copies.items() if name in stored}
        wanted |= {name: wanted[of] for name, of in copies.items()}
        scales = [
            fp8.scales_of(Part(*each))
            for each in wanted.items()
            if each[0] in fp8 and len(each[1]) > 1
        ]
        wanted |= {part.name: part.stored_shape for part in scales}
        _refuse([name for name in wanted if name not in stored], "lacks")
        extra = sorted(stored.keys() - wanted.keys())
        _refuse(
            [name for name in extra if not name.startswith(self._ignored)], "holds the unexpected"
        )
        for name, shape in wanted.items():
            tensor = stored[name]
            if tensor.shape != shape:
                raise ValueError(
                    f"tensor '{name}' has shape {list(tensor.shape)}, "
                    f"but config.json implies {list(shape)}"
                )
            if tensor.dtype not in FLOAT_TYPES and name not in fp8:
                raise ValueError(f"tensor '{name}' is {tensor.dtype}, not {'/'.join(FLOAT_TYPES)}")
        for name, of in copies.items():
            both = (fp8.open(Part(each, wanted[of])) for each in (name, of))
            pairs = zip(*(chunks([each]) for each in both), strict=True)
            if not all(np.array_equal(copy, original) for (_, copy), (_, original) in pairs):
                raise ValueError(f"config.json ties tensor '{name}' to '{of}', but the two differ")


def _refuse(names: list[str], fault: str) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise ValueError(f"the checkpoint {fault} tensor {names[0]!r}{more}")
