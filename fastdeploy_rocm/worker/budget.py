"""Divides free memory between the weights and the KV cache, before either is loaded."""

from dataclasses import dataclass

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.host import format_bytes

# Activations and the tokenizer.
WORKING_BYTES = 256 << 20
# Slots are indexed with 32 bits.
MAX_SLOTS = 1 << 30


@dataclass(frozen=True)
class CacheBudget:
    num_blocks: int
    max_model_len: int


def plan_cache(
    config: EngineConfig, context: int, weight_bytes: int, token_bytes: int, free_bytes: int
) -> CacheBudget:
    """`context` is the model's own limit. The cache gets at most half of what the weights leave."""
    if config.max_model_len and config.max_model_len > context:
        raise ValueError(
            f"max_model_len is {config.max_model_len}, but the model's context is {context} tokens"
        )
    if weight_bytes + WORKING_BYTES > free_bytes:
        raise ValueError(
            f"too little memory: the model needs {format_bytes(weight_bytes + WORKING_BYTES)}, "
            f"and {format_bytes(free_bytes)} is free"
        )

    block_bytes, allowance = token_bytes * config.block_size, (free_bytes - weight_bytes) // 2
    affordable = min(allowance // block_bytes, MAX_SLOTS // config.block_size)
    per_sequence = -(-(config.max_model_len or context) // config.block_size)
    if config.num_gpu_blocks_override:
        setting, needed = "num_gpu_blocks_override", config.num_gpu_blocks_override
    elif config.max_model_len:
        setting, needed = "max_model_len", per_sequence
    else:
        setting, needed = "block_size", 1
    if needed > affordable:
        raise ValueError(
            f"too little memory: {setting}={getattr(config, setting)} needs a KV cache of "
            f"{format_bytes(needed * block_bytes)}, and half of the free memory is "
            f"{format_bytes(allowance)}"
        )

    blocks = config.num_gpu_blocks_override or min(affordable, per_sequence * config.max_num_seqs)
    return CacheBudget(blocks, config.max_model_len or min(context, blocks * config.block_size))
