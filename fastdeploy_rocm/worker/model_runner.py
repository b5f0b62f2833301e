"""Owns one rank's part of a model and of its KV cache, and runs one step at a time."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig, MoEPhase
from fastdeploy_rocm.distributed import Groups
from fastdeploy_rocm.distributed.dp_utils import TokenLayout, exchange_counts
from fastdeploy_rocm.eplb.orders import Start
from fastdeploy_rocm.eplb.rank_experts import RankExperts
from fastdeploy_rocm.host import format_bytes, usable_cores
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.models import read_family
from fastdeploy_rocm.model_executor.ops import probes

from .budget import Allowance, StepCost, gpu_allowance, host_allowance, plan_cache
from .cost import cost_of
from .decode_graphs import DecodeGraphs
from .exit_gate import ExitGate
from .facts import Facts, Rates
from .sampler import Sampler, working_bytes
from .staging import BatchBuilder
from .step import Chunk, ChunkResult

# In a server a prompt's chunk holds up every stream, so by default it lasts about a second or less.
SERVING_TOKENS_ON_CPU, SERVING_TOKENS_ON_GPU = 256, 4096


class ModelRunner:
    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        groups: Groups,
        serving: bool = False,
        start: Start | None = None,
    ) -> None:
        self.num_threads = config.num_threads or usable_cores()
        ops.set_num_threads(self.num_threads)
        self.groups, self._gate = groups, ExitGate(self)
        self.device = device = groups.device
        if serving and "max_num_batched_tokens" not in config.model_fields_set:
            tokens = SERVING_TOKENS_ON_GPU if device.is_gpu else SERVING_TOKENS_ON_CPU
            config = config.revalidated(max_num_batched_tokens=max(tokens, 2 * config.max_num_seqs))
        with device.lock:
            device.release_unused_memory()
            free = device.free_memory() // (1 if device.is_gpu else groups.world.job.ranks_per_host)
            try:
                self._load(config, checkpoint, self._build(checkpoint, start), free)
            except MemoryError:
                raise ValueError(
                    f"too little memory: '{checkpoint.name}' does not fit "
                    f"the {format_bytes(free)} free"
                ) from None

    def _build(self, checkpoint: Checkpoint, start: Start | None) -> LoadPlan:
        groups, (config, family) = self.groups, read_family(checkpoint)
        groups.config.require_fit(config.shape)
        digest = hashlib.sha256(config.model_dump_json().encode()).hexdigest()[:12]
        groups.require_agreement("the digest of their config.json", digest)
        if groups.config.num_max_dispatch_tokens_per_rank is None:
            tokens = config.num_max_dispatch_tokens_per_rank
            groups.config = groups.config.revalidated(num_max_dispatch_tokens_per_rank=tokens)
        self.balanced = None
        if groups.config.enable_eplb and (moe := config.moe):
            sizes = config.num_hidden_layers, moe.experts, moe.n_group
            self.balanced = RankExperts(groups, *sizes, start)
        plan = LoadPlan(groups, self.balanced)
        self.model = family(plan, config)
        return plan

    def _load(
        self, config: EngineConfig, checkpoint: Checkpoint, plan: LoadPlan, free: int
    ) -> None:
        device, groups = self.device, self.groups
        model, tokens = self.model, config.max_num_batched_tokens
        sequences = min(config.max_num_seqs, tokens)
        if isinstance(device, ops.Gpu):
            allowance = self._measure_allowance(device, config, sequences, free)
        else:
            allowance = host_allowance(plan.weight_bytes + plan.reserved_bytes, free)
        allowance = replace(allowance, size=int(groups.world.gather_arrays(allowance.size).min()))
        context, vocab = model.config.max_position_embeddings, model.config.vocab_size
        self.budget = plan_cache(config, context, model.cache_bytes_per_token(), allowance)
        plan.run(checkpoint.weight_files(), self.num_threads)

        length, block_size = self.budget.max_model_len, config.block_size
        self._caches = model.new_caches(self.budget.num_blocks * block_size)
        self._batches = BatchBuilder(
            device, tokens, sequences, -(-length // block_size), block_size
        )
        self._sampler = Sampler(device, model.compute_logits, sequences, length, vocab)
        self._graphs = None
        if groups.world.gather_arrays(config.uses_graphs and device.can_replay).all():
            forward = partial(model.forward, caches=self._caches)
            self._graphs = DecodeGraphs(groups, forward, self._batches, sequences)
        self.facts = Facts(
            device=str(device),
            is_gpu=device.is_gpu,
            isa=ops.isa(),
            num_threads=self.num_threads,
            ranks=groups.world.world_size,
            vocab_size=vocab,
            max_model_len=length,
            num_blocks=self.budget.num_blocks,
            max_step_tokens=tokens,
            weight_bytes=plan.weight_bytes,
            cost=cost_of(model),
            experts=self.balanced.finish_loading() if self.balanced else None,
        )

    def _measure_allowance(
        self, gpu: ops.Gpu, config: EngineConfig, sequences: int, free: int
    ) -> Allowance:
        """Runs the largest step on the empty weights, to see the memory that it leaves.

        Every token then picks the same experts, which is the worst that a rank can meet.
        """
        tokens, before = config.max_num_batched_tokens, gpu.free_memory()
        ranks = self.groups.lockstep.world_size
        # The second is the largest step that goes through the ranks' windows.
        windowed = min(tokens, self.groups.config.low_latency_tokens * config.tensor_parallel_size)
        try:
            batches, caches = BatchBuilder(gpu, tokens, 1, 1, 1), self.model.new_caches(1)
            for size in {tokens, windowed} if config.layer_mode == "all2all" else {tokens}:
                layout = TokenLayout(self.groups, [size] * ranks)
                self.model(batches.build([], padding=[size]), layout, caches)
                gpu.synchronize()
        except MemoryError:
            raise ValueError(
                f"too little memory: a step of max_num_batched_tokens={tokens} does not fit "
                f"the {format_bytes(before)} that the weights leave free on the GPU"
            ) from None
        after = gpu.free_memory()
        # Graphs keep activations of their own, for as many tokens as there are sequences.
        graphs = (before - after) * sequences // tokens if config.uses_graphs else 0
        sampling = working_bytes(sequences, self.model.config.vocab_size)
        model_bytes, step = free - before + graphs + sampling, StepCost(tokens, before - after)
        utilization = config.gpu_memory_utilization
        return gpu_allowance(model_bytes, free, gpu.total_memory, utilization, step)

    def mask_spare_logits(self, count_tokens: Callable[[], int | None]) -> None:
        """In the families that ask for it, rules out the ids beyond the tokenizer's count."""
        if self.model.config.masks_spare_logits and (count := count_tokens()):
            with self.device.lock:
                self.model.lm_head.mask_from(count)

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        """All ranks of a replica get its chunks, even none. Only the first gives results."""
        return self._gate.run(partial(self._step, chunks))

    def _step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        ops.set_num_threads(self.num_threads)  # the pool is shared with any other model
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        outputs = sum(chunk.end - chunk.first_output for chunk in chunks)
        phase = MoEPhase("decode" if tokens == outputs == len(chunks) else "prefill")
        with self.device.lock:
            # A step that sampled nothing, or was interrupted, may still be reading its inputs.
            self.device.synchronize()
            counts = exchange_counts(self.groups.lockstep, tokens, len(chunks), phase, outputs)
            hidden = self._graphs(chunks, counts) if self._graphs else None
            if hidden is None:
                layout = TokenLayout(self.groups, counts.tokens, counts.outputs)
                hidden = self.model(self._batches.build(chunks), layout, self._caches)
            results = self._sampler(hidden, chunks) if self.groups.tp.rank == 0 else []
            self.model.serve_logits()
            return results

    def experts_read(self) -> int:
        """How often a routed expert's weights have been needed here; of slices, the first."""
        holds_slices = self.groups.ep.world_size == 1 and self.groups.tp.rank > 0
        return 0 if holds_slices else probes.experts_read(self.device)

    @cached_property
    def _memory_probe(self) -> probes.BandwidthProbe:
        return probes.BandwidthProbe(self.device)

    def measure_rates(self) -> Rates:
        """This rank's, while all the others measure theirs."""
        ops.set_num_threads(self.num_threads)
        memory, rates = self._memory_probe, []
        for probe in (partial(probes.peak_flops, self.device), memory.bytes_per_second):
            self.groups.world.barrier()
            rates.append(probe())
        return Rates(*rates)
