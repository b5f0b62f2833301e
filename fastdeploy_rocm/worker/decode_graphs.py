"""Decode steps, recorded once for a number of sequences and replayed without their Python."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fastdeploy_rocm.distributed import Groups
from fastdeploy_rocm.distributed.dp_utils import StepCounts, TokenLayout
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.batch import Batch

from .staging import BatchBuilder
from .step import Chunk

if TYPE_CHECKING:
    from paddle import Tensor

# Past the last size a step is so long that its Python no longer shows. On the CPU a padding row
# costs as much as a real one, so every size has a graph.
MOST_ON_CPU, MAX_CPU_GRAPHS = 64, 512
GPU_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class DecodeGraphs:
    """On GPUs all ranks of a step pad to one size. A CPU rank may replay beside one that is not."""

    def __init__(
        self,
        groups: Groups,
        forward: Callable[[Batch, TokenLayout], "Tensor"],
        batches: BatchBuilder,
        sequences: int,
    ) -> None:
        self._groups, self._forward, self._batches = groups, forward, batches
        self._set = groups.device.graph_set()
        self._graphs: dict[Hashable, ops.Graph] = {}
        self._sizes: list[int] = []
        if groups.device.is_gpu:
            sizes = sorted({min(size, sequences) for size in GPU_SIZES})
            self._sizes = [size for size in sizes if self._layout(size).signature is not None]
            # Now, since a capture takes in whatever another thread runs on the GPU meanwhile.
            # The largest goes first, and the others reuse its memory.
            for size in reversed(self._sizes):
                self._capture(size)

    def _layout(self, size: int, live: "Tensor | None" = None) -> TokenLayout:
        return TokenLayout(self._groups, [size] * self._groups.lockstep.world_size, live=live)

    def _capture(self, size: int) -> None:
        batch = self._batches.build([], padding=[1] * size)
        step = partial(self._forward, batch, self._layout(size, batch.slots))
        if size == self._sizes[-1] and self._groups.world.world_size > 1:
            step()  # which makes the ranks' windows, as a capture could not
        self._graphs[size] = self._set.record(step)
        self._groups.device.synchronize()

    def __call__(self, chunks: Sequence[Chunk], counts: StepCounts) -> "Tensor | None":
        """The hidden states, perhaps with padding rows after them; None if no graph fits."""
        most = max(counts.tokens)
        if counts.phase != "decode":
            return None
        if self._groups.device.is_gpu:
            if (size := next((size for size in self._sizes if size >= most), None)) is None:
                return None
            self._batches.build(chunks, padding=[1] * (size - len(chunks)))
            return self._graphs[size].replay()

        layout = TokenLayout(self._groups, counts.tokens)
        key = layout.signature
        if key is None or most > MOST_ON_CPU:
            return None
        batch = self._batches.build(chunks)
        if key in self._graphs:
            return self._graphs[key].replay()
        if len(self._graphs) == MAX_CPU_GRAPHS:
            return None
        self._graphs[key] = self._set.record(partial(self._forward, batch, layout))
        return self._graphs[key].output
