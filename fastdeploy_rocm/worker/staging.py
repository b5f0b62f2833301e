"""Turns a step's chunks into tensors that keep their addresses, as recorded graphs need."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.batch import Batch, Outputs, Queries

from .step import Chunk

if TYPE_CHECKING:
    from paddle import Tensor


class Staging:
    """An input buffer. Before it is filled again, the host must have waited for the device."""

    def __init__(self, device: ops.Device, *shape: int, dtype: type[np.generic] = np.int32) -> None:
        self._array, self._upload = device.input_buffer(shape, dtype)

    def put(self, rows: Sequence[Any] | NDArray[Any]) -> "Tensor":
        self._array[: len(rows)] = rows
        return self._upload(len(rows), len(rows))

    def put_joined(self, lists: Sequence[Sequence[float]]) -> tuple["Tensor", list[int]]:
        """Returns the whole buffer, whose length never changes, and the bounds of the lists."""
        bounds = list(accumulate(map(len, lists), initial=0))
        for start, values in zip(bounds, lists, strict=False):
            if values:
                self._array[start : start + len(values)] = values
        return self._upload(bounds[-1], len(self._array)), bounds


class _QueryStaging:
    def __init__(self, device: ops.Device, tokens: int, sequences: int) -> None:
        self._positions, self._starts = Staging(device, tokens), Staging(device, sequences + 1)

    def put(self, spans: list[range]) -> Queries:
        return Queries(
            self._positions.put([position for span in spans for position in span]),
            self._starts.put(list(accumulate(map(len, spans), initial=0))),
        )


class BatchBuilder:
    def __init__(
        self,
        device: ops.Device,
        tokens: int,
        sequences: int,
        blocks_per_sequence: int,
        block_size: int,
    ) -> None:
        self._block_size = block_size
        self._token_ids, self._slots, self._rows = (Staging(device, tokens) for _ in range(3))
        self._queries, self._output_queries = (
            _QueryStaging(device, tokens, sequences) for _ in range(2)
        )
        self._table_starts = Staging(device, sequences + 1)
        self._block_ids = Staging(device, sequences * blocks_per_sequence)

    def build(self, chunks: Sequence[Chunk], padding: Sequence[int] = ()) -> Batch:
        """The batch is valid until the next call.

        For a GPU, `padding` adds sequences of these lengths that neither read nor write the cache.
        """
        size = self._block_size
        token_ids: list[int] = []
        slots: list[int] = []
        rows: list[int] = []
        for chunk in chunks:
            token_ids += chunk.token_ids[chunk.start : chunk.end]
            slots += [
                chunk.block_ids[p // size] * size + p % size for p in range(chunk.start, chunk.end)
            ]
            rows += range(len(slots) - (chunk.end - chunk.first_output), len(slots))
        for length in padding:
            rows += range(len(slots), len(slots) + length)
            token_ids += [0] * length
            slots += [-1] * length
        padded = [range(length) for length in padding]

        outputs = None
        if len(rows) < len(slots):
            spans = [range(chunk.first_output, chunk.end) for chunk in chunks]
            outputs = Outputs(self._rows.put(rows), self._output_queries.put(spans + padded))
        tables = [*(chunk.block_ids for chunk in chunks), *(() for _ in padding)]
        block_ids, bounds = self._block_ids.put_joined(tables)
        return Batch(
            token_ids=self._token_ids.put(token_ids),
            slots=self._slots.put(slots),
            queries=self._queries.put([range(chunk.start, chunk.end) for chunk in chunks] + padded),
            outputs=outputs,
            table_starts=self._table_starts.put(bounds),
            block_ids=block_ids,
            block_size=size,
        )
