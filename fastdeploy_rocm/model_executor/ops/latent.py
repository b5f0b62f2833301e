"""Multi-head latent attention. L is the latent's size, R the rotary key's, and N that of the rest
of a query. All are multiples of 8; L and N are at most 512, and R at most 64."""

from paddle import Tensor

from .device import Device, current_device
from .library import run_op
from .linear import PackedWeight


def new_latent_cache(
    slots: int, latent_dim: int, rope_dim: int, device: Device | None = None
) -> Tensor:
    """One layer's bf16 latents and rotary keys, in a private layout."""
    like = (device or current_device()).like
    return run_op("fd_new_latent_cache", like, slots, latent_dim, rope_dim)[0]


def latent_cache(
    queries: Tensor,
    compressed: Tensor,
    weight: Tensor,
    epsilon: float,
    table: Tensor,
    slots: Tensor,
    cache: Tensor,
    heads: int,
) -> list[Tensor]:
    """Stores fp32 [T, L + R] at int32 [T] `slots`: L under an RMS norm of `weight`, and R rotated.

    Splits the fp32 queries [T, heads (N + R)] into bf16 [T, heads, N] and, rotated, [T, heads, R].
    On a GPU, a padding row has slot -1.
    """
    tensors = queries, compressed, weight, table, slots, cache
    return run_op("fd_latent_cache", *tensors, heads, epsilon)[:2]


def latent_attention(
    absorbed: Tensor,
    turned: Tensor,
    cache: Tensor,
    positions: Tensor,
    query_starts: Tensor,
    table_starts: Tensor,
    block_ids: Tensor,
    block_size: int,
    scale: float,
) -> Tensor:
    """bf16 [T, heads, L] and [T, heads, R] -> bf16 [T, heads, L], as `paged_attention`.

    For every head, a slot's latent and rotary key are its key, and the latent is its value.
    """
    layout = positions, query_starts, table_starts, block_ids
    return run_op("fd_latent_attention", absorbed, turned, cache, *layout, block_size, scale)[0]


def head_linear(x: Tensor, weight: PackedWeight, joined: bool = False) -> Tensor:
    """bf16 [T, heads, k] times a matrix for each head -> bf16 [T, heads, n], or [T, heads n].

    k is a multiple of 8, and at most 512.
    """
    return run_op("fd_head_linear", x, weight.data, weight.n, joined)[0]
