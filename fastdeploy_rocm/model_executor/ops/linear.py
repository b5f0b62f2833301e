"""Matrix products with fp32 sums. A row's result never depends on the other rows."""

from math import prod

import numpy as np
import paddle
from paddle import Tensor

from .coding import BF16, Coding
from .device import Device, cpu, current_device, device_of
from .library import run_op
from .tensors import bf16_tensor, to_array

PANEL = 16
"""Weights are packed this many rows at a time."""


class PackedWeight:
    """`matrices` weights of shape [n, k] in the kernels' layout, zero until written.

    `data` holds everything, scales included, and its first axis is the matrix.
    """

    def __init__(
        self, n: int, k: int, matrices: int = 1, device: Device | None = None, coding: Coding = BF16
    ) -> None:
        self.n, self.k, self.matrices, self.device = n, k, matrices, device or current_device()
        self.reset(coding)

    def reset(self, coding: Coding) -> None:
        """Starts again from zeros, in this format."""
        self.coding, sizes = coding, (self.matrices, self.n, self.k)
        self.data = run_op("fd_new_packed", self.device.like, *sizes, coding.attribute)[0]

    @property
    def shape(self) -> list[int]:
        return [self.n, self.k]

    @property
    def nbytes(self) -> int:
        return int(prod(self.data.shape) * self.data.element_size())

    def write(
        self,
        rows: Tensor,
        first_row: int = 0,
        matrix: int = 0,
        panel_step: int = 1,
        scales: Tensor | None = None,
    ) -> None:
        """Packs bf16 [*, k] into each `panel_step`-th panel from the one at `first_row`.

        Integer formats round the rows. FP8 takes uint8 codes, and fp32 `scales` [*, groups].
        """
        if first_row % PANEL or rows.shape[1] != self.k:
            raise ValueError(f"rows {rows.shape} do not fit row {first_row} of {self.shape}")
        if self.coding.is_bf16:
            storage, stride = _storage_and_stride(self.device.fetch(rows))
        elif self.device.is_gpu:
            # The CPU makes the codes, so that all devices hold the same weights.
            staged = PackedWeight(rows.shape[0], self.k, 1, cpu(), self.coding)
            staged.write(rows, scales=scales)
            storage, stride, scales = self.device.fetch(staged.data), self.k, None
        else:
            storage, stride = rows.cpu(), self.k
            scales = None if scales is None else scales.cpu()
        place = matrix, first_row // PANEL, panel_step
        run_op(
            "fd_pack",
            self.data,
            storage,
            scales,
            *rows.shape,
            stride,
            *place,
            self.coding.attribute,
        )


def _storage_and_stride(weight: Tensor) -> tuple[Tensor, int]:
    """A contiguous view from a matrix's first element to its last, and the rows' stride.

    Paddle copies an op's input unless it is contiguous, which a weight with padded rows is not.
    """
    (n, k), (stride, step) = weight.shape, weight.strides
    if (stride, step) == (k, 1):
        return weight, k
    if step != 1 or stride < 0:
        weight, stride = weight.contiguous(), k
    return paddle.as_strided(weight, [(n - 1) * stride + k], [1], weight.offset), stride


def _require_bf16_matrix(tensor: Tensor, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a paddle.Tensor, not {type(tensor).__name__}")
    if tensor.dtype != paddle.bfloat16 or tensor.ndim != 2:
        raise ValueError(f"{name} must be a bfloat16 matrix, not {tensor.dtype} {tensor.shape}")


def _require_one_device(first: Tensor, *others: Tensor | None) -> None:
    """What an op checks, for a call that reaches none."""
    for other in others:
        if other is not None and device_of(other) is not device_of(first):
            names = (str(each.place).removeprefix("Place(")[:-1] for each in (first, other))
            raise ValueError(f"the inputs are on different devices: {' and '.join(names)}")


def pack_weight(weight: Tensor) -> PackedWeight:
    """A copy of a bf16 [N, K] weight in the layout that `skinny_gemm` reads fastest."""
    _require_bf16_matrix(weight, "weight")
    device = device_of(weight)
    device.verify()
    packed = PackedWeight(weight.shape[0], weight.shape[1], device=device)
    if 0 not in weight.shape:
        packed.write(weight)
    return packed


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    scale: float = 1.0,
    fp32_out: bool = False,
) -> Tensor:
    """bf16 [T, k] times the weight, times `scale`, plus an fp32 [n] bias -> bf16 or fp32 [T, n]."""
    return run_op(
        "fd_linear", x, weight.data, bias, weight.n, scale, fp32_out, weight.coding.attribute
    )[0]


def skinny_gemm(x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`: bf16 [M, K], bf16 [N, K] and a bf16 or fp32 [N] -> bf16 [M, N].

    Any shape works, on the CPU or a GPU. Sums are fp32 and rounded once, and a row has the same
    bits whatever the other rows, the thread count or whether the weight came from `pack_weight`.
    There is no gradient.
    """
    _require_bf16_matrix(x, "x")
    if not isinstance(weight, PackedWeight):
        _require_bf16_matrix(weight, "weight")
    (m, k), (n, weight_k) = x.shape, weight.shape
    if k != weight_k:
        raise ValueError(f"x {[m, k]} and weight {[n, weight_k]} differ in K")
    if bias is not None:
        floats = (paddle.bfloat16, paddle.float32)
        if not isinstance(bias, Tensor) or bias.shape != [n] or bias.dtype not in floats:
            raise ValueError(f"bias must be a bfloat16 or float32 tensor of shape [{n}]")

    device = device_of(x)
    device.verify()
    if 0 in (m, n, k):
        _require_one_device(x, weight.data if isinstance(weight, PackedWeight) else weight, bias)
        return device.fetch(bf16_tensor(np.zeros((m, n)) + (0 if bias is None else to_array(bias))))
    rows, x_stride = _storage_and_stride(x)
    packed = isinstance(weight, PackedWeight)
    storage, stride = (weight.data, -1) if packed else _storage_and_stride(weight)
    return run_op("fd_skinny_gemm", rows, storage, bias, m, n, k, x_stride, stride)[0]


def embedding(ids: Tensor, table: PackedWeight, scale: float = 1.0, first_id: int = -1) -> Tensor:
    """int32 [T] -> fp32 [T, H]: those rows of the table, times `scale`.

    With a `first_id` the table is the part of a larger one from there on, and other ids give zeros.
    """
    coding = table.coding.attribute
    return run_op("fd_embedding", ids, table.data, table.n, table.k, scale, first_id, coding)[0]
