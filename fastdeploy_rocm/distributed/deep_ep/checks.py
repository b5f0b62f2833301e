"""Refuses a call's arguments before anything is sent."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from .exact import Planes


def require_tensor(tensor: Tensor, name: str, dtype: object, shape: Sequence[int | None]) -> None:
    """None in `shape` is any length."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a paddle.Tensor, not {type(tensor).__name__}")
    found = tensor.shape
    fits = len(found) == len(shape) and all(
        b in (a, None) for a, b in zip(found, shape, strict=True)
    )
    if tensor.dtype != dtype or not fits:
        wanted = ", ".join("*" if length is None else str(length) for length in shape)
        raise ValueError(f"{name} must be {dtype} [{wanted}], not {tensor.dtype} {list(found)}")


def require_picks(
    ids: Tensor, weights: Tensor | None, tokens: int | None, top_k: int | None = None
) -> None:
    require_tensor(ids, "topk_idx", paddle.int64, [tokens, top_k])
    if not ids.shape[1]:
        raise ValueError("topk_idx must have at least one pick for each token")
    if weights is not None:
        require_tensor(weights, "topk_weights", paddle.float32, ids.shape)


def planes_of(x: Tensor | Sequence[Tensor]) -> Planes:
    if not isinstance(x, tuple | list):
        require_tensor(x, "x", paddle.bfloat16, [None, None])
        return [x]
    values, scales = x
    require_tensor(values, "x with scales", paddle.float8_e4m3fn, [None, None])
    require_tensor(scales, "x's scales", getattr(scales, "dtype", None), [values.shape[0], None])
    return [values, scales]


def slots_per_rank(num_experts: int, ranks: int) -> int:
    if num_experts < 1 or num_experts % ranks:
        raise ValueError(f"{num_experts} experts cannot be shared equally by {ranks} ranks")
    return num_experts // ranks
