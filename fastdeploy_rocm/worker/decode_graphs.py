"""Decode steps, recorded once for a number of sequences and replayed without their Python."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.batch import Batch

from .staging import BatchBuilder
from .step import Chunk

if TYPE_CHECKING:
    from paddle import Tensor

# Past its last size a step is so long that its Python no longer shows. On the CPU a padding row
# costs as much as a real one, so every size has a graph.
CPU_SIZES = range(1, 65)
GPU_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class DecodeGraphs:
    def __init__(
        self,
        device: ops.Device,
        forward: Callable[[Batch], "Tensor"],
        batches: BatchBuilder,
        sequences: int,
    ) -> None:
        self._forward, self._batches, self._set = forward, batches, device.graph_set()
        self._sizes = sorted(
            {min(size, sequences) for size in (GPU_SIZES if device.is_gpu else CPU_SIZES)}
        )
        self._graphs: dict[int, ops.Graph] = {}
        if device.is_gpu:
            # Now, since a capture takes in whatever another thread runs on the GPU meanwhile.
            # The largest goes first, and the others reuse its memory.
            for size in reversed(self._sizes):
                self._run([], size)
                device.synchronize()

    def __call__(self, chunks: Sequence[Chunk]) -> "Tensor | None":
        """The hidden states, perhaps with padding rows after them; None if no graph fits."""
        if len(chunks) > self._sizes[-1] or not all(
            c.start == c.first_output == c.end - 1 for c in chunks
        ):
            return None
        return self._run(chunks, next(size for size in self._sizes if size >= len(chunks)))

    def _run(self, chunks: Sequence[Chunk], size: int) -> "Tensor":
        batch = self._batches.build(chunks, padding=[1] * (size - len(chunks)))
        if size in self._graphs:
            return self._graphs[size].replay()
        self._graphs[size] = self._set.record(partial(self._forward, batch))
        return self._graphs[size].output
