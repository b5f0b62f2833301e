"""Layers that hold one weight matrix."""

from collections.abc import Callable, Sequence
from math import prod
from typing import cast

import numpy as np
from paddle import Tensor, nn

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.fp8 import Fp8Part
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part, StoredPart, chunks, spans
from fastdeploy_rocm.model_executor.ops.coding import Format
from fastdeploy_rocm.model_executor.ops.linear import PANEL


def fp32_weight(plan: LoadPlan, parts: Sequence[Part]) -> Tensor:
    """A tensor that loading fills with these, in fp32 and joined on their first axis."""
    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    values = plan.device.zeros(shape, np.float32)

    def load(stored: list[StoredPart]) -> None:
        for offset, rows in chunks(stored):
            ops.upload(values, rows.astype(np.float32), offset)

    plan.expect(parts, load)
    return values


def load_packed(
    plan: LoadPlan, parts: Sequence[Part], write: Callable[..., None], into: ops.PackedWeight
) -> None:
    """Has loading fill `into` with these matrices, one below the other.

    That calls `write(bf16 rows, first row)`, or `write(codes, first row, scales=scales)` for FP8.
    """

    def load(stored: list[StoredPart]) -> None:
        if into.coding.format is not Format.FP8:
            for first_row, rows in chunks(stored, PANEL):
                write(ops.bf16_tensor(rows), first_row)
            return
        for first_row, pieces in spans(cast(list[Fp8Part], stored), PANEL):
            read = [each.read_codes(start, stop, into.coding) for each, start, stop in pieces]
            codes, scales = (ops.share_array(np.concatenate(x)) for x in zip(*read, strict=True))
            write(codes, first_row, scales=scales)

    plan.expect(parts, load, into)


class Linear(nn.Layer):
    """bf16 [T, inputs] -> [T, outputs], for one or more of a checkpoint's layers side by side."""

    def __init__(self, plan: LoadPlan, weights: Sequence[Part], bias: bool = False) -> None:
        super().__init__()
        self.whole_size = sum(prod(part.stored_shape) for part in weights)
        outputs, inputs = sum(part.shape[0] for part in weights), weights[0].shape[1]
        coding = plan.coding(weights, "projection")
        self.weight, self.bias = ops.PackedWeight(outputs, inputs, 1, plan.device, coding), None
        load_packed(plan, weights, self.weight.write, self.weight)
        if bias:
            biases = [
                Part(
                    part.name.removesuffix("weight") + "bias", part.stored_shape[:1], rows=part.rows
                )
                for part in weights
            ]
            plan.check(biases)
            # Where ranks share out the inputs, their results are added, and the first has the bias.
            if not (weights[0].columns or range(1)).start:
                self.bias = fp32_weight(plan, biases)

    def forward(self, x: Tensor, scale: float = 1.0, fp32_out: bool = False) -> Tensor:
        return ops.linear(x, self.weight, self.bias, scale, fp32_out)
