"""The paged KV cache, the rotary embedding and attention. D is the size of a head."""

from paddle import Tensor

from .device import Device, current_device
from .library import run_op


def new_kv_cache(slots: int, kv_heads: int, head_dim: int, device: Device | None = None) -> Tensor:
    """One layer's bf16 keys and values, in a private layout."""
    like = (device or current_device()).like
    return run_op("fd_new_kv_cache", like, slots, kv_heads, head_dim)[0]


def rotary_table(positions: Tensor, frequencies: Tensor, scale: float = 1.0) -> Tensor:
    """int32 [T] and fp32 [D / 2] -> fp32 [T, D]: cosines, then sines.

    Those with a frequency other than 0 are multiplied by `scale`.
    """
    return run_op("fd_rotary_table", positions, frequencies, scale)[0]


def rotary_cache(
    qkv: Tensor,
    table: Tensor,
    slots: Tensor,
    cache: Tensor,
    heads: int,
    norms: Tensor | None = None,
    epsilon: float = 0.0,
) -> Tensor:
    """Rotates fp32 [T, (heads + 2 kv_heads) D] and stores its keys and values at int32 [T] `slots`.

    Returns the queries, bf16 [T, heads, D]. On a GPU, a padding row has slot -1. With fp32 [2 D]
    `norms`, the weights of queries and then of keys, their heads are RMS-normalised first.
    """
    return run_op("fd_rotary_cache", qkv, table, slots, cache, norms, heads, epsilon)[0]


def paged_attention(
    queries: Tensor,
    cache: Tensor,
    positions: Tensor,
    query_starts: Tensor,
    table_starts: Tensor,
    block_ids: Tensor,
    block_size: int,
    scale: float,
) -> Tensor:
    """bf16 [T, heads, D] -> bf16 [T, heads D]. Each query sees its sequence up to its position.

    Sequence s has queries `query_starts[s:s + 2]` and blocks `table_starts[s:s + 2]` of
    `block_ids`, all int32. Block b covers the slots from `b * block_size`.
    """
    layout = positions, query_starts, table_starts, block_ids
    return run_op("fd_attention", queries, cache, *layout, block_size, scale)[0]
