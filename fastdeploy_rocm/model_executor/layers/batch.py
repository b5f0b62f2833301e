"""A step's input to the model. Every tensor is int32."""

from dataclasses import dataclass

from paddle import Tensor


@dataclass(frozen=True)
class Queries:
    """Tokens that attend, grouped by sequence."""

    positions: Tensor  # [tokens]
    starts: Tensor  # [sequences + 1]


@dataclass(frozen=True)
class Outputs:
    """The tokens whose hidden states are wanted, when that is not all of them."""

    rows: Tensor  # [outputs], into the batch's tokens
    queries: Queries


@dataclass(frozen=True)
class Batch:
    """Prefill chunks and decodes of several sequences, as one flat run of tokens."""

    token_ids: Tensor  # [tokens]
    slots: Tensor  # [tokens]: where each token's key and value go
    queries: Queries
    outputs: Outputs | None
    table_starts: Tensor  # [sequences + 1], into block_ids
    block_ids: Tensor
    block_size: int
