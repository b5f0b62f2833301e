"""Decode steps, recorded once for a number of sequences and replayed without their Python."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fastdeploy_rocm.distributed import Groups
from fastdeploy_rocm.distributed.dp_utils import Stage, StepCounts, TokenLayout
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.batch import Batch
from fastdeploy_rocm.model_executor.ops.graphs import CpuGraphSet

from .staging import BatchBuilder
from .step import Chunk

if TYPE_CHECKING:
    from paddle import Tensor

# Past the last size a step is so long that its Python no longer shows. On the CPU a padding row
# costs as much as a real one, so every size has a graph.
MOST_ON_CPU, MAX_CPU_GRAPHS = 64, 512
# Up to this many tokens, one CPU rank's other steps run their Python ahead of their ops.
MOST_DEFERRED = 512
GPU_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


Stages = Sequence[tuple[Batch, TokenLayout]]


def with_layouts(
    groups: Groups,
    batches: Sequence[Batch],
    tokens: Sequence[Sequence[int]],
    outputs: Sequence[Sequence[int]] | None = None,
    is_padded: bool = False,
) -> Stages:
    """Each argument has an entry for every micro-batch."""
    stages, stage = [], Stage()
    for batch, counts, kept in zip(batches, tokens, outputs or tokens, strict=True):
        live = batch.slots if is_padded and groups.has_attention else None
        stages.append((batch, TokenLayout(groups, counts, kept, live, stage)))
        stage = stage.following()
    return stages


def padded_step(
    groups: Groups, builders: Sequence[BatchBuilder], lengths: Sequence[int], is_padded: bool
) -> Stages:
    """One in which every micro-batch of every replica holds only padding, in these sequences."""
    config = groups.config
    batches = [each.build([], padding=lengths if groups.has_attention else ()) for each in builders]
    tokens = [sum(lengths) * (rank < config.attention_ranks) for rank in groups.lockstep.ranks]
    return with_layouts(groups, batches, [tokens] * len(batches), is_padded=is_padded)


class DecodeGraphs:
    """On GPUs all ranks of a step pad to one size. A CPU rank may replay beside one that is not."""

    def __init__(
        self,
        groups: Groups,
        forward: Callable[[Stages], "list[Tensor]"],
        builders: Sequence[BatchBuilder],
        sequences: int,
    ) -> None:
        self._groups, self._forward, self._builders = groups, forward, builders
        self._set = groups.device.graph_set()
        self._graphs: dict[Hashable, ops.Graph] = {}
        self._sizes: list[int] = []
        if groups.device.is_gpu:
            most = -(-sequences // len(builders))
            # Now, since a capture takes in whatever another thread runs on the GPU meanwhile.
            # The largest goes first, and the others reuse its memory.
            for size in sorted({min(size, most) for size in GPU_SIZES}, reverse=True):
                self._capture(size)

    def _capture(self, size: int) -> None:
        stages = padded_step(self._groups, self._builders, [1] * size, is_padded=True)
        if stages[0][1].signature is None:
            return
        step = partial(self._forward, stages)
        if not self._sizes and self._groups.world.world_size > 1:
            step()  # which makes the ranks' windows, as a capture could not
        self._graphs[size] = self._set.record(step)
        self._sizes.insert(0, size)
        self._groups.device.synchronize()

    def run_once(self, stages: Stages) -> "list[Tensor]":
        """A step that no graph fits."""
        alone = self._groups.world.world_size == 1 and self._groups.config.layer_mode != "all2all"
        is_short = stages[0][0].token_ids.shape[0] <= MOST_DEFERRED
        if alone and is_short and isinstance(self._set, CpuGraphSet):
            return self._set.run_deferred(partial(self._forward, stages))
        return self._forward(stages)

    def __call__(
        self, parts: Sequence[Sequence[Chunk]], counts: Sequence[StepCounts]
    ) -> "list[Tensor] | None":
        """Each micro-batch's hidden states, perhaps then padding; None if no graph fits."""
        most, groups = max(max(each.tokens) for each in counts), self._groups
        if any(each.phase != "decode" for each in counts):
            return None
        if groups.device.is_gpu:
            if (size := next((size for size in self._sizes if size >= most), None)) is None:
                return None
            for builder, chunks in zip(
                self._builders, parts if groups.has_attention else (), strict=False
            ):
                builder.build(chunks, padding=[1] * (size - len(chunks)))
            return self._graphs[size].replay()

        if most > MOST_ON_CPU:
            return None
        batches = list(map(BatchBuilder.build, self._builders, parts))
        stages = with_layouts(groups, batches, [each.tokens for each in counts])
        key = tuple(layout.signature for _, layout in stages)
        if key in self._graphs:
            return self._graphs[key].replay()
        if None in key or len(self._graphs) == MAX_CPU_GRAPHS:
            return self._forward(stages)
        self._graphs[key] = self._set.record(partial(self._forward, stages))
        return self._graphs[key].output
