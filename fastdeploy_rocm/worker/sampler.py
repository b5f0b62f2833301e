"""From a step's hidden states to sampled ids and log-probabilities."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastdeploy_rocm.model_executor import ops

from .staging import Staging
from .step import MAX_BANNED_IDS, Chunk, ChunkResult, Scores

if TYPE_CHECKING:
    from paddle import Tensor

# Rows of a prompt whose logits exist at once: a whole step's would take gigabytes.
SCORED_ROWS = 96


def working_bytes(sequences: int, vocab: int) -> int:
    """The logits of a step, and the copy to which penalties apply."""
    return 2 * 4 * max(sequences, SCORED_ROWS) * vocab


class Sampler:
    def __init__(
        self,
        device: ops.Device,
        compute_logits: Callable[["Tensor"], "Tensor"],
        sequences: int,
        max_length: int,
    ) -> None:
        self._compute_logits = compute_logits
        self._reals = Staging(device, sequences, 6, dtype=np.float32)
        self._integers = Staging(device, sequences, 7, dtype=np.int64)
        self._lists = Staging(device, sequences * (max_length + MAX_BANNED_IDS))
        self._rows = Staging(device, max(sequences, SCORED_ROWS))
        self._chosen = Staging(device, max(sequences, SCORED_ROWS))

    def __call__(self, hidden: "Tensor", chunks: Sequence[Chunk]) -> list[ChunkResult]:
        """`hidden` has a row for each output of each chunk, and then perhaps padding."""
        results, rows, row = [], [], 0
        for chunk in chunks:
            results.append(ChunkResult(self._score_prompt(hidden, row, chunk)))
            row += chunk.end - chunk.first_output
            if chunk.samples:
                rows.append(row - 1)
        if not rows:
            return results

        sampled = [chunk for chunk in chunks if chunk.samples]
        logits = self._logits(hidden, rows)
        ids = self._sample(logits, sampled)
        scores = self._score(logits, ids, [chunk.sampling.logprobs for chunk in sampled])
        outcomes = zip(ids, scores, strict=True)
        for chunk, result in zip(chunks, results, strict=True):
            if chunk.samples:
                result.token_id, result.scores = next(outcomes)
        return results

    def _logits(self, hidden: "Tensor", rows: Sequence[int]) -> "Tensor":
        if len(rows) < hidden.shape[0]:
            hidden = ops.take_rows(hidden, self._rows.put(rows))
        return self._compute_logits(hidden)

    def _sample(self, logits: "Tensor", chunks: list[Chunk]) -> list[int]:
        lists: list[Sequence[int]] = []
        for chunk in chunks:
            history = chunk.token_ids if chunk.sampling.has_penalties else ()
            lists += (
                history[: chunk.prompt_length],
                history[chunk.prompt_length :],
                chunk.banned_ids,
            )
        joined, bounds = self._lists.put_joined(lists)
        reals, integers = [], []
        for index, chunk in enumerate(chunks):
            s = chunk.sampling
            penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
            reals.append((s.temperature, s.top_p, s.min_p, *penalties))
            integers.append((s.seed, chunk.end, s.top_k, *bounds[3 * index : 3 * index + 4]))
        ids = ops.sample(logits, self._reals.put(reals), self._integers.put(integers), joined)
        return ids.numpy().tolist()

    def _score(
        self, logits: "Tensor", chosen: Sequence[int], tops: Sequence[int | None]
    ) -> list[Scores | None]:
        """Each row's scores, with as many best tokens as it asks for."""
        asked = [min(top, logits.shape[1]) for top in tops if top is not None]
        if not asked:
            return [None] * len(tops)
        # A row that could not be sampled fails by itself, and must not fail the op.
        tensors = ops.top_logprobs(
            logits, self._chosen.put([max(0, i) for i in chosen]), max(asked)
        )
        ids, logprobs, ranks = (tensor.numpy().tolist() for tensor in tensors)
        return [
            None
            if top is None
            else Scores(ids[row][: 1 + top], logprobs[row][: 1 + top], ranks[row])
            for row, top in enumerate(tops)
        ]

    def _score_prompt(self, hidden: "Tensor", first_row: int, chunk: Chunk) -> list[Scores]:
        scores: list[Scores] = []
        count = chunk.end - chunk.first_output - chunk.samples
        for done in range(0, count, SCORED_ROWS):
            size = min(SCORED_ROWS, count - done)
            logits = self._logits(hidden, range(first_row + done, first_row + done + size))
            following = chunk.first_output + done + 1
            tops = [chunk.sampling.prompt_logprobs] * size
            scores += filter(
                None, self._score(logits, chunk.token_ids[following : following + size], tops)
            )
        return scores
