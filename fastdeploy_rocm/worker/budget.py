"""Divides a device's memory between the weights and the KV cache, before either is loaded."""

from dataclasses import dataclass

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.host import format_bytes

# On the CPU: activations and the tokenizer. On a GPU: graphs, and attention's partial results.
WORKING_BYTES = 256 << 20
# Slots are indexed with 32 bits.
MAX_SLOTS = 1 << 30


@dataclass(frozen=True)
class Allowance:
    """The bytes that the KV cache may take, and the words for them in an error."""

    size: int
    origin: str
    take_all: bool  # even beyond what running sequences can use: the rest caches prefixes


@dataclass(frozen=True)
class CacheBudget:
    num_blocks: int
    max_model_len: int


@dataclass(frozen=True)
class StepCost:
    """The activations of the largest step."""

    tokens: int
    size: int


def _left_over(model_bytes: int, limit: int, limit_is: str) -> int:
    if model_bytes + WORKING_BYTES > limit:
        raise ValueError(
            f"too little memory: the model needs {format_bytes(model_bytes + WORKING_BYTES)}, "
            f"and {format_bytes(limit)} {limit_is}"
        )
    return limit - model_bytes


def host_allowance(weight_bytes: int, free_bytes: int) -> Allowance:
    left = _left_over(weight_bytes, free_bytes, "is free")
    return Allowance(left // 2, "half of the free memory is", take_all=False)


def gpu_allowance(
    model_bytes: int, free_bytes: int, total_bytes: int, utilization: float, step: StepCost
) -> Allowance:
    """`model_bytes` leaves out `step`. `free_bytes` is from before either was allocated."""
    share, setting = int(utilization * total_bytes), f"gpu_memory_utilization={utilization}"
    # Where other programs hold much of the GPU, the share is of what they leave.
    limit = share if share <= free_bytes - WORKING_BYTES else int(utilization * free_bytes)
    left = _left_over(model_bytes, limit, f"of the GPU's is free within {setting}")
    left -= WORKING_BYTES
    if step.size > left:
        raise ValueError(
            f"too little memory: a step of max_num_batched_tokens={step.tokens} needs "
            f"{format_bytes(step.size)}, and {setting} leaves {format_bytes(left)} beside the model"
        )
    return Allowance(left - step.size, f"{setting} leaves", take_all=True)


def plan_cache(
    config: EngineConfig, context: int, token_bytes: int, allowance: Allowance
) -> CacheBudget:
    """`context` is the model's own limit."""
    if config.max_model_len and config.max_model_len > context:
        raise ValueError(
            f"max_model_len is {config.max_model_len}, but the model's context is {context} tokens"
        )
    block_bytes = token_bytes * config.block_size
    affordable = min(allowance.size // block_bytes, MAX_SLOTS // config.block_size)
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
            f"{format_bytes(needed * block_bytes)}, and {allowance.origin} "
            f"{format_bytes(allowance.size)}"
        )

    useful = affordable if allowance.take_all else per_sequence * config.max_num_seqs
    blocks = config.num_gpu_blocks_override or min(affordable, useful)
    return CacheBudget(blocks, config.max_model_len or min(context, blocks * config.block_size))
