"""Owns one rank's part of a model and of its KV cache, and runs one step at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from paddle import Tensor

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig, MoEPhase
from fastdeploy_rocm.distributed import Groups
from fastdeploy_rocm.distributed.dp_utils import StepCounts, exchange_counts
from fastdeploy_rocm.distributed.group import spans_of
from fastdeploy_rocm.eplb.orders import Start
from fastdeploy_rocm.host import format_bytes, usable_cores
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.decoder import CausalLM
from fastdeploy_rocm.model_executor.layers.ffn_side import FfnSide
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.ops import probes

from .budget import Allowance, CacheBudget, StepCost, gpu_allowance, host_allowance, plan_cache
from .building import build, for_serving
from .cost import cost_of
from .decode_graphs import DecodeGraphs, padded_step, with_layouts
from .exit_gate import ExitGate
from .facts import Facts, Rates
from .sampler import Sampler, working_bytes
from .stages import split
from .staging import BatchBuilder
from .step import Chunk, ChunkResult


class ModelRunner:
    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        groups: Groups,
        serving: bool = False,
        start: Start | None = None,
        meet: Callable[[], None] | None = None,
        budget: CacheBudget | None = None,
    ) -> None:
        """With `meet`, the ranks have not met yet, and it is called once the weights are loaded.

        A `budget` holds even if today's free memory would give a smaller one.
        """
        self.num_threads = config.num_threads or usable_cores()
        ops.set_num_threads(self.num_threads)
        self.groups, self._gate, self._meet = groups, ExitGate(self), meet
        self.device = device = groups.device
        config = for_serving(config, device.is_gpu) if serving else config
        with device.lock:
            device.release_unused_memory()
            free = device.free_memory()
            try:
                self.model, plan = build(config, checkpoint, groups, start)
                self.balanced = plan.balanced
                self._load(config, checkpoint, plan, free, budget)
            except MemoryError:
                raise ValueError(
                    f"too little memory: '{checkpoint.name}' does not fit "
                    f"the {format_bytes(free)} free"
                ) from None

    def _load(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        plan: LoadPlan,
        free: int,
        budget: CacheBudget | None,
    ) -> None:
        device, groups = self.device, self.groups
        model, tokens = self.model, config.max_num_batched_tokens
        sequences, cost = min(config.max_num_seqs, tokens), cost_of(model)
        context, vocab = model.config.max_position_embeddings, model.config.vocab_size
        token_bytes, held = model.cache_bytes_per_token(), plan.weight_bytes + plan.reserved_bytes
        self._side: CausalLM | FfnSide = model if groups.has_attention else FfnSide(model)
        neighbours = groups.world.within_host

        def read_weights() -> None:
            if config.load_format == "dummy":
                return plan.fill_randomly()
            return plan.run(checkpoint.weight_files(), self.num_threads)

        if self._meet:
            if not device.is_gpu:
                host_allowance(held, free // neighbours.world_size)
            read_weights()
            self._meet()
        if isinstance(device, ops.Gpu):
            allowance = self._measure_allowance(device, config, sequences, free)
        else:
            # What the weights of the host's ranks leave is shared equally.
            frees, helds = neighbours.gather_arrays([free, held]).T
            allowance = host_allowance(held, held + int(frees.min() - helds.sum()) // len(helds))
        sizes = groups.world.gather_arrays(allowance.size)[: config.attention_ranks]
        self.budget = budget or plan_cache(
            config, context, token_bytes, replace(allowance, size=int(sizes.min()))
        )
        if not self._meet:
            read_weights()

        length, block_size = self.budget.max_model_len, config.block_size
        room = tokens, sequences, -(-length // block_size), block_size
        self._caches: list[Tensor] = []
        if groups.has_attention:
            self._caches = model.new_caches(self.budget.num_blocks * block_size)
            self._sampler = Sampler(device, model.compute_logits, sequences, length, vocab)
        else:
            room = 1, 1, 1, 1
        self._builders = [BatchBuilder(device, *room) for _ in range(config.stages)]
        self._forward = partial(self._side.forward, caches=self._caches)
        self._graphs = None
        if groups.world.gather_arrays(config.uses_graphs and device.can_replay).all():
            self._graphs = DecodeGraphs(groups, self._forward, self._builders, sequences)
        if self.balanced:
            self.balanced.touch_buffers()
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
            cost=cost,
            experts=self.balanced.finish_loading() if self.balanced else None,
        )

    def _measure_allowance(
        self, gpu: ops.Gpu, config: EngineConfig, sequences: int, free: int
    ) -> Allowance:
        """Runs the largest step on the empty weights, to see the memory that it leaves.

        Every token then picks the same experts, which is the worst that a rank can meet.
        """
        tokens, before = config.max_num_batched_tokens, gpu.free_memory()
        groups, per_stage = self.groups, -(-tokens // config.stages)
        # The second is the largest step that goes through the ranks' windows.
        windowed = min(
            per_stage, self.groups.config.low_latency_tokens * config.tensor_parallel_size
        )
        try:
            builders = [BatchBuilder(gpu, per_stage, 1, 1, 1) for _ in range(config.stages)]
            caches = self.model.new_caches(1)
            for size in {per_stage, windowed} if config.layer_mode == "all2all" else {per_stage}:
                self._side.forward(padded_step(groups, builders, [size], is_padded=False), caches)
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

    @property
    def masks_spare_logits(self) -> bool:
        """Whether the family asks that ids beyond the tokenizer's be ruled out."""
        return self.groups.has_attention and self.model.config.masks_spare_logits

    def mask_logits_from(self, first_id: int) -> None:
        with self.device.lock:
            self.model.lm_head.mask_from(first_id)

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        """All ranks of a replica get its chunks, even none. Only the first gives results."""
        return self._gate.run(partial(self._step, chunks))

    def _count(self, chunks: Sequence[Chunk]) -> StepCounts:
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        outputs = sum(chunk.end - chunk.first_output for chunk in chunks)
        phase = MoEPhase("decode" if tokens == outputs == len(chunks) else "prefill")
        return exchange_counts(self.groups.lockstep, tokens, len(chunks), phase, outputs)

    def _step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        ops.set_num_threads(self.num_threads)  # the pool is shared with any other model
        groups, parts = self.groups, split(chunks, len(self._builders))
        with self.device.lock:
            # A step that sampled nothing, or was interrupted, may still be reading its inputs.
            self.device.synchronize()
            counts = list(map(self._count, parts))
            # Micro-batches that no rank fills come last, and are left out unless a graph has them.
            used = max(1, sum(any(each.tokens) for each in counts))
            if not self.device.is_gpu:
                del parts[used:], counts[used:]
            hidden = self._graphs(parts, counts) if self._graphs else None
            if hidden is None:
                batches = list(map(BatchBuilder.build, self._builders, parts))
                sizes = [each.tokens for each in counts], [each.outputs for each in counts]
                stages = with_layouts(groups, batches, *sizes)
                hidden = self._graphs.run_once(stages) if self._graphs else self._forward(stages)
            if not groups.has_attention:
                return []
            results = (
                self._sampler(self._joined(hidden, counts), chunks) if groups.tp.rank == 0 else []
            )
            self.model.serve_logits()
            return results

    def _joined(self, hidden: list[Tensor], counts: list[StepCounts]) -> Tensor:
        """The micro-batches' rows without the padding between them."""
        if len(hidden) == 1:
            return hidden[0]
        sizes = [each.outputs[self.groups.lockstep.rank] for each in counts]
        out, alone = ops.new_rows(hidden[0], sum(sizes)), self.groups.world.block(1)
        for rows, span in zip(hidden, spans_of(sizes), strict=True):
            alone.send(rows, [(0, span[1])])(out, [span])
        return out

    def experts_read(self) -> int:
        """How often a routed expert's weights have been needed here; of slices, the first."""
        holds_slices = (
            self.groups.config.layer_mode != "all2all"
            and self.groups.ep.world_size == 1
            and self.groups.tp.rank > 0
        )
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
