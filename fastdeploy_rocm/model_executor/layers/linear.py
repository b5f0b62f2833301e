"""Layers that hold one weight matrix."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from paddle import Tensor, nn

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.stored import Part, StoredPart, chunks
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
    plan: LoadPlan, parts: Sequence[Part], write: Callable[[Tensor, int], None]
) -> None:
    """Has loading call `write(bf16 rows, first row)` over these matrices, one below the other."""

    def load(stored: list[StoredPart]) -> None:
        for first_row, rows in chunks(stored, PANEL):
            write(ops.bf16_tensor(rows), first_row)

    plan.expect(parts, load)


class Linear(nn.Layer):
    """bf16 [T, inputs] -> [T, outputs], for one or more of a checkpoint's layers side by side."""

    def __init__(self, plan: LoadPlan, weights: Sequence[Part], bias: bool = False) -> None:
        super().__init__()
        self.whole_size = sum(prod(part.stored_shape) for part in weights)
        outputs, inputs = sum(part.shape[0] for part in weights), weights[0].shape[1]
        self.weight, self.bias = ops.PackedWeight(outputs, inputs, device=plan.device), None
        load_packed(plan, weights, self.weight.write)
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
