"""Each rank's memory, from config.json alone. Layers are built on pages that are never touched."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.distributed import Group, Groups
from fastdeploy_rocm.distributed.deep_ep import Buffer
from fastdeploy_rocm.distributed.group import Job
from fastdeploy_rocm.host import format_bytes
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.config import DecoderConfig

from .budget import WORKING_BYTES, StepCost, gpu_allowance, host_allowance, plan_cache
from .building import build, for_serving
from .sampler import working_bytes


@dataclass(frozen=True)
class Memory:
    size: int  # of each GPU, or what is free on each host
    is_gpu: bool


@dataclass(frozen=True)
class Role:
    """One rank's bytes. The ranks of a role are alike."""

    name: str
    ranks: range
    weights: int
    redundant: int
    buffers: int
    step: int  # the largest one's activations
    token: int  # in the KV cache
    context: int

    @property
    def held(self) -> int:
        return self.weights + self.redundant + self.buffers


def _step_bytes(config: EngineConfig, model: DecoderConfig, groups: Groups) -> int:
    """An estimate, with every token picking experts of this rank."""
    tokens, hidden, moe = config.max_num_batched_tokens, model.hidden_size, model.moe
    columns = 3 * model.num_attention_heads * model.head_size // config.tensor_parallel_size
    attention = tokens * (20 * hidden + 4 * columns) * groups.has_attention
    senders = config.replicas if config.lockstep_size > config.tensor_parallel_size else 1
    ffn = 2 * tokens * (hidden + model.intermediate_size // groups.dense.world_size)
    if moe:
        picks = tokens * senders * min(moe.top_k, -(-moe.experts // config.ep_size))
        ffn = max(ffn, 2 * picks * (2 * hidden + moe.width))
    return attention + (ffn if groups.has_ffns else 0)


def _role(config: EngineConfig, checkpoint: Checkpoint, name: str, ranks: range) -> Role:
    job = Job(ops.cpu(), ranks[0], config.host_of)
    groups = Groups(config, Group(job, range(config.world_size)))
    model, plan = build(config, checkpoint, groups)
    moe, redundant, buffers = model.config.moe, 0, plan.reserved_bytes
    if moe and plan.balanced and groups.has_ffns:
        facts, spare = plan.balanced.finish_loading(), plan.balanced.redundant
        redundant = spare * len(facts.layers) * facts.expert_bytes // config.ep_size
    if moe and config.layer_mode == "all2all":
        sizes = groups.config.low_latency_tokens, moe.hidden, groups.ep.world_size, moe.experts
        buffers += config.stages * Buffer.get_low_latency_rdma_size_hint(*sizes, moe.top_k)
    step = _step_bytes(config, model.config, groups)
    token = model.cache_bytes_per_token() * groups.has_attention
    if groups.has_attention:
        buffers += working_bytes(config.max_num_seqs, model.config.vocab_size)
    context = model.config.max_position_embeddings
    return Role(
        name, ranks, plan.weight_bytes - redundant, redundant, buffers, step, token, context
    )


def _roles(config: EngineConfig, checkpoint: Checkpoint) -> list[Role]:
    split, everyone = config.attention_ranks, range(config.world_size)
    named = (
        {"attention": everyone[:split], "ffn": everyone[split:]}
        if config.afd_config
        else {"all": everyone}
    )
    return [_role(config, checkpoint, name, ranks) for name, ranks in named.items()]


def _cache(config: EngineConfig, roles: list[Role], memory: Memory) -> tuple[int, int]:
    """A replica's KV tokens, and max_model_len. Raises ValueError if some rank does not fit."""
    if memory.is_gpu:
        share, steps = config.gpu_memory_utilization, config.max_num_batched_tokens
        allowances = [
            gpu_allowance(role.held, memory.size, memory.size, share, StepCost(steps, role.step))
            for role in roles
        ]
    else:
        held = [role.held for role in roles for _ in role.ranks]
        allowances = []
        for host in config.ranks_by_host:
            whole = host_allowance(sum(held[host.start : host.stop]), memory.size)
            allowances.append(replace(whole, size=whole.size // len(host)))
    budget = plan_cache(config, roles[0].context, roles[0].token, allowances[0])
    return budget.num_blocks * config.block_size, budget.max_model_len


def _alternatives(config: EngineConfig, memory: Memory) -> Iterator[list[dict[str, Any]]]:
    """Kinds of change, each from the mildest on."""
    if config.max_model_len or config.num_gpu_blocks_override:
        yield [{"max_model_len": None, "num_gpu_blocks_override": None}]
    yield [{"quantization": method} for method in ("wint8", "wint4")]
    if memory.is_gpu:
        yield [{"max_num_batched_tokens": 512}]
        for name in ("tensor_parallel_size", "data_parallel_size"):
            more = {"enable_expert_parallel": True} if name.startswith("data") else {}
            yield [{name: getattr(config, name) * 2**n, **more} for n in range(1, 6)]


def _as_flags(changes: dict[str, Any]) -> str:
    flags = {f"--{name.replace('_', '-')}": value for name, value in changes.items()}
    if None in flags.values():
        return f"no {' or '.join(flags)}"
    return " ".join(flag if value is True else f"{flag} {value}" for flag, value in flags.items())


def _remedies(config: EngineConfig, checkpoint: Checkpoint, memory: Memory) -> list[str]:
    found = []
    for options in _alternatives(config, memory):
        for changes in options:
            with suppress(ValueError):
                other = config.revalidated(**changes)
                _cache(other, _roles(other, checkpoint), memory)
                more = other.world_size > config.world_size
                found.append(_as_flags(changes) + f" on {other.world_size} GPUs" * more)
                break
    return found


def dry_run(config: EngineConfig, device_memory: int | None) -> Iterator[str]:
    """The report's lines. Then raises ValueError, with what to change, unless it fits."""
    checkpoint = Checkpoint.open(config.model, config.revision)
    if device_memory:
        memory = Memory(device_memory, is_gpu=config.device != "cpu")
    else:
        device = ops.open_device(config.device)
        memory = Memory(device.free_memory(), device.is_gpu)
    runtime = WORKING_BYTES if memory.is_gpu else psutil.Process().memory_info().rss
    config = for_serving(config, memory.is_gpu)
    roles = _roles(config, checkpoint)
    where = "GPU" if memory.is_gpu else "host"
    yield f"{config.model}, with {format_bytes(memory.size)} on each {where}"
    for role in roles:
        first, last = role.ranks[0], role.ranks[-1]
        kind = f" ({role.name})" if config.afd_config else ""
        yield f"Each of ranks {first} to {last}{kind}:" if last > first else f"Rank {first}{kind}:"
        parts = {
            "weights": role.weights,
            "redundant experts": role.redundant,
            "buffers": role.buffers,
            "largest step": role.step,
            "runtime": runtime,
        }
        for name, size in (parts | {"total without KV": sum(parts.values())}).items():
            yield f"  {name:20}{format_bytes(size):>12}"
    try:
        tokens, length = _cache(config, roles, memory)
    except ValueError as fault:
        remedies = _remedies(config, checkpoint, memory)
        advice = (
            f"It fits with {', or with '.join(remedies)}"
            if remedies
            else "It needs more hosts or GPUs"
        )
        raise ValueError(f"{fault}. {advice}") from None
    cache = f"{tokens:,} tokens for each replica, in {format_bytes(tokens * roles[0].token)}"
    yield f"KV cache: {cache} of a rank; max_model_len {length:,}"
