"""Layers that hold one weight matrix."""

from collections.abc import Callable

import numpy as np
from paddle import Tensor, nn

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan, Shapes
from fastdeploy_rocm.model_executor.loader.stored import StoredTensor, chunks
from fastdeploy_rocm.model_executor.ops.linear import PANEL


def fp32_weight(plan: LoadPlan, shapes: Shapes) -> Tensor:
    """A tensor that loading fills with these ones, in fp32 and joined on their first axis."""
    first = next(iter(shapes.values()))
    values = plan.device.zeros((sum(shape[0] for shape in shapes.values()), *first[1:]), np.float32)

    def load(tensors: list[StoredTensor]) -> None:
        for offset, rows in chunks(tensors):
            ops.upload(values, rows.astype(np.float32), offset)

    plan.expect(shapes, load)
    return values


def load_packed(plan: LoadPlan, shapes: Shapes, write: Callable[[Tensor, int], None]) -> None:
    """Has loading call `write(bf16 rows, first row)` over these matrices, one below the other."""

    def load(tensors: list[StoredTensor]) -> None:
        for first_row, rows in chunks(tensors, PANEL):
            write(ops.bf16_tensor(rows), first_row)

    plan.expect(shapes, load)


class Linear(nn.Layer):
    """bf16 [T, inputs] -> [T, outputs], for one or more of a checkpoint's layers side by side."""

    def __init__(
        self, plan: LoadPlan, outputs: dict[str, int], inputs: int, bias: bool = False
    ) -> None:
        super().__init__()
        self.weight = ops.PackedWeight(sum(outputs.values()), inputs, device=plan.device)
        weights: Shapes = {f"{name}.weight": (n, inputs) for name, n in outputs.items()}
        load_packed(plan, weights, self.weight.write)
        biases: Shapes = {f"{name}.bias": (n,) for name, n in outputs.items()}
        self.bias = fp32_weight(plan, biases) if bias else None

    def forward(self, x: Tensor, scale: float = 1.0, fp32_out: bool = False) -> Tensor:
        return ops.linear(x, self.weight, self.bias, scale, fp32_out)
