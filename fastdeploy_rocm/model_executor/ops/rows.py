"""Ops that treat each token on its own."""

from paddle import Tensor

from .library import run_op


def add_rms_norm(
    residual: Tensor,
    delta: Tensor | None,
    weight: Tensor,
    epsilon: float,
    delta_scale: float = 1.0,
    keep_fp32: bool = False,
) -> list[Tensor]:
    """Adds bf16 `delta`, scaled, to fp32 `residual`, both [T, H], and normalises the sum.

    Returns the fp32 sum, its norm in bf16, and its norm in fp32, which is empty unless asked for.
    """
    return run_op("fd_add_rms_norm", residual, delta, weight, delta_scale, epsilon, keep_fp32)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """`x[rows]` for int32 `rows`."""
    return run_op("fd_take_rows", x, rows)[0]


def new_rows(like: Tensor, rows: int, zeros: bool = False) -> Tensor:
    """That many rows like those of `like`, uninitialised unless `zeros`."""
    return run_op("fd_new_rows", like, rows, zeros)[0]


def sum_parts(parts: Tensor, count: int, last: Tensor | None = None) -> Tensor:
    """bf16 or fp32 [count * T, H] -> [T, H]: added in order, then `last`, in fp32."""
    return run_op("fd_sum_parts", parts, last, count)[0]


def join_columns(parts: Tensor, count: int, columns: int) -> Tensor:
    """fp32 [count * T, W] -> [T, columns]: the parts side by side, without what is left over."""
    return run_op("fd_join_columns", parts, count, columns)[0]
