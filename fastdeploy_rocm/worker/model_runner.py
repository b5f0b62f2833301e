"""Owns a model and its KV cache, and runs one step at a time."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.host import format_bytes, free_memory, usable_cores
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.batch import Batch
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.models import build_model

from .budget import plan_cache
from .sampler import Sampler
from .staging import BatchBuilder
from .step import Chunk, ChunkResult

if TYPE_CHECKING:
    from paddle import Tensor

# Past this many sequences a step is so long that its Python no longer shows.
MAX_GRAPH_SEQUENCES = 64


class ModelRunner:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self.num_threads = config.num_threads or usable_cores()
        ops.set_num_threads(self.num_threads)
        free = free_memory()
        try:
            self._load(config, checkpoint, free)
        except MemoryError:
            raise ValueError(
                f"too little memory: '{checkpoint.name}' does not fit the {format_bytes(free)} free"
            ) from None
        self._graph_set = None if config.enforce_eager else ops.GraphSet()
        self._graphs: dict[int, ops.Graph] = {}

    def _load(self, config: EngineConfig, checkpoint: Checkpoint, free: int) -> None:
        plan = LoadPlan()
        self.model = build_model(checkpoint, plan)
        context = self.model.config.max_position_embeddings
        self.budget = plan_cache(
            config, context, plan.weight_bytes, self.model.cache_bytes_per_token(), free
        )
        plan.run(checkpoint.weight_files(), self.num_threads)

        self._caches = self.model.new_caches(self.budget.num_blocks * config.block_size)
        tokens, length = config.max_num_batched_tokens, self.budget.max_model_len
        sequences = min(config.max_num_seqs, tokens)
        self._batches = BatchBuilder(
            tokens, sequences, -(-length // config.block_size), config.block_size
        )
        self._sampler = Sampler(self.model.compute_logits, sequences, length)

    def step(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        ops.set_num_threads(self.num_threads)  # the pool is shared with any other model
        return self._sampler(self._forward(self._batches.build(chunks), len(chunks)), chunks)

    def _forward(self, batch: Batch, sequences: int) -> "Tensor":
        is_decode = batch.outputs is None and batch.token_ids.shape[0] == sequences
        if self._graph_set is None or not is_decode or sequences > MAX_GRAPH_SEQUENCES:
            return self.model(batch, self._caches)
        if sequences in self._graphs:
            return self._graphs[sequences].replay()
        self._graphs[sequences] = self._graph_set.record(
            partial(self.model.forward, batch, self._caches)
        )
        return self._graphs[sequences].output
