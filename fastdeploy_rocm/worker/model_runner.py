"""Owns a model and its KV cache, and runs one step at a time."""

from collections.abc import Sequence
from functools import partial

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.host import format_bytes, usable_cores
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.models import build_model

from .budget import Allowance, StepCost, gpu_allowance, host_allowance, plan_cache
from .decode_graphs import DecodeGraphs
from .exit_gate import ExitGate
from .sampler import Sampler, working_bytes
from .staging import BatchBuilder
from .step import Chunk, ChunkResult


class ModelRunner:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, device: ops.Device) -> None:
        self.num_threads = config.num_threads or usable_cores()
        ops.set_num_threads(self.num_threads)
        self.device, self._gate = device, ExitGate(self)
        with device.lock:
            device.release_unused_memory()
            free = device.free_memory()
            try:
                self._load(config, checkpoint, free)
            except MemoryError:
                raise ValueError(
                    f"too little memory: '{checkpoint.name}' does not fit "
                    f"the {format_bytes(free)} free"
                ) from None

    def _load(self, config: EngineConfig, checkpoint: Checkpoint, free: int) -> None:
        device, plan = self.device, LoadPlan(self.device)
        self.model = model = build_model(checkpoint, plan)
        tokens = config.max_num_batched_tokens
        sequences = min(config.max_num_seqs, tokens)
        if isinstance(device, ops.Gpu):
            allowance = self._measure_allowance(device, config, sequences, free)
        else:
            allowance = host_allowance(plan.weight_bytes, free)
        context = model.config.max_position_embeddings
        self.budget = plan_cache(config, context, model.cache_bytes_per_token(), allowance)
        plan.run(checkpoint.weight_files(), self.num_threads)

        length, block_size = self.budget.max_model_len, config.block_size
        self._caches = model.new_caches(self.budget.num_blocks * block_size)
        self._batches = BatchBuilder(
            device, tokens, sequences, -(-length // block_size), block_size
        )
        self._sampler = Sampler(
            device, model.compute_logits, sequences, length, model.config.vocab_size
        )
        self._graphs = None
        if config.uses_graphs and device.can_replay:
            forward = partial(model.forward, caches=self._caches)
            self._graphs = DecodeGraphs(device, forward, self._batches, sequences)

    def _measure_allowance(
        self, gpu: ops.Gpu, config: EngineConfig, sequences: int, free: int
    ) -> Allowance:
        """Runs the largest step on the empty weights, to see the memory that it leaves."""
        tokens, before = config.max_num_batched_tokens, gpu.free_memory()
        try:
            batches = BatchBuilder(gpu, tokens, 1, 1, 1)
            self.model(batches.build([], padding=[tokens]), self.model.new_caches(1))
        except MemoryError:
            raise ValueError(
                f"too little memory: a step of max_num_batched_tokens={tokens} does not fit "
                f"the {format_bytes(before)} that the weights leave free on the GPU"
            ) from None
        gpu.synchronize()
        after = gpu.free_memory()
        # Graphs keep activations of their own, for as many tokens as there are sequences.
        graphs = (before - after) * sequences // tokens if config.uses_graphs else 0
        sampling = working_bytes(sequences, self.model.config.vocab_size)
        model_bytes, step = free - before + graphs + sampling, StepCost(tokens, before - after)
        utilization = config.gpu_memory_utilization
        return gpu_allowance(model_bytes, free, gpu.total_memory, utilization, step)

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        return self._gate.run(partial(self._step, chunks))

    def _step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        ops.set_num_threads(self.num_threads)  # the pool is shared with any other model
        with self.device.lock:
            # A step that sampled nothing, or was interrupted, may still be reading its inputs.
            self.device.synchronize()
            hidden = self._graphs(chunks) if self._graphs else None
            if hidden is None:
                hidden = self.model(self._batches.build(chunks), self._caches)
            return self._sampler(hidden, chunks)
