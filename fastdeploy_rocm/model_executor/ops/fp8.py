"""Rows as OCP e4m3, with one scale for each group of columns."""

from paddle import Tensor

from .library import run_op

GROUP = 128


def quantize_fp8(
    x: Tensor, group: int = GROUP, round_scale: bool = False, use_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """bf16 [T, H] -> e4m3 [T, H] and fp32 [T, H / group]: max(amax, 1e-4) / 448.

    `round_scale` rounds scales up to powers of two. `use_ue8m0` does too, and packs four of their
    exponents into each int32.
    """
    values, scales = run_op("fd_quantize", x, group, round_scale, use_ue8m0)
    return values, scales


def dequantize_fp8(values: Tensor, scales: Tensor, group: int = GROUP) -> Tensor:
    """The bf16 nearest to each value times its fp32 scale."""
    return run_op("fd_dequantize", values, scales, group)[0]
