"""From a step's hidden states to sampled ids and log-probabilities."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastdeploy_rocm.model_executor import ops

from .rescoring import rescored
from .staging import Staging
from .step import MAX_BANNED_IDS, MAX_BIASED_IDS, Chunk, ChunkResult, Scores

if TYPE_CHECKING:
    from paddle import Tensor

# Rows of a prompt whose logits exist at once: a whole step's would take gigabytes.
SCORED_ROWS = 96


def working_bytes(sequences: int, vocab: int) -> int:
    """The logits of a step, and the copies to which masks and penalties apply."""
    return 3 * 4 * max(sequences, SCORED_ROWS) * vocab


class Sampler:
    def __init__(
        self,
        device: ops.Device,
        compute_logits: Callable[["Tensor"], "Tensor"],
        sequences: int,
        max_length: int,
        vocab: int,
    ) -> None:
        self._compute_logits = compute_logits
        self._reals = Staging(device, sequences, 6, dtype=np.float32)
        self._integers = Staging(device, sequences, 7, dtype=np.int64)
        self._lists = Staging(device, sequences * (max_length + MAX_BANNED_IDS))
        self._rows = Staging(device, max(sequences, SCORED_ROWS))
        self._chosen = Staging(device, max(sequences, SCORED_ROWS))
        words = -(-vocab // 32)
        self._everything = b"\xff" * 4 * words
        self._allowed = Staging(device, sequences, words)
        self._bias_starts = Staging(device, sequences + 1)
        self._bias_ids = Staging(device, sequences * MAX_BIASED_IDS)
        self._biases = Staging(device, sequences * MAX_BIASED_IDS, dtype=np.float32)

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
        ids = self._sample(self._adjusted(logits, sampled), sampled)
        scores = self._score(
            rescored(logits, [chunk.sampling for chunk in sampled]),
            ids,
            [chunk.sampling.logprobs for chunk in sampled],
        )
        outcomes = zip(ids, scores, strict=True)
        for chunk, result in zip(chunks, results, strict=True):
            if chunk.samples:
                result.token_id, result.scores = next(outcomes)
        return results

    def _logits(self, hidden: "Tensor", rows: Sequence[int]) -> "Tensor":
        if len(rows) < hidden.shape[0]:
            hidden = ops.take_rows(hidden, self._rows.put(rows))
        return self._compute_logits(hidden)

    def _adjusted(self, logits: "Tensor", chunks: list[Chunk]) -> "Tensor":
        if not any(chunk.allowed or chunk.sampling.logit_bias for chunk in chunks):
            return logits
        masks = b"".join(chunk.allowed or self._everything for chunk in chunks)
        allowed = self._allowed.put(np.frombuffer(masks, "<i4").reshape(len(chunks), -1))
        pairs = [chunk.sampling.logit_bias for chunk in chunks]
        ids, starts = self._bias_ids.put_joined([[token for token, _ in row] for row in pairs])
        biases, _ = self._biases.put_joined([[bias for _, bias in row] for row in pairs])
        return ops.adjust_logits(logits, allowed, self._bias_starts.put(starts), ids, biases)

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
