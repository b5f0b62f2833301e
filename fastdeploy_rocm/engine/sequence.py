"""One completion in progress."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from fastdeploy_rocm.worker.step import Chunk, ChunkResult, Sampling, Scores

from .blocks import BlockTable
from .rules import Rules

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(eq=False, slots=True)
class Sequence:
    token_ids: "array[int]"  # the prompt, then the output
    prompt_length: int
    sampling: Sampling
    min_tokens: int
    max_tokens: int
    stop_ids: tuple[int, ...]
    rules: Rules | None = None
    on_progress: Callable[[], None] | None = None

    scores: dict[int, Scores] = field(default_factory=dict)  # by position
    scored: int = 1  # prompt positions below this need no scores any more
    interruption: Literal["abort", "error"] | None = None
    cached_tokens: int | None = None  # of the prompt, found in the cache when first admitted

    # The scheduler's state, which preemption discards.
    table: BlockTable = field(default_factory=BlockTable)
    computed: int = 0

    @property
    def output_length(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.interruption:
            return self.interruption
        if self.output_length and self.token_ids[-1] in self.stop_ids:
            return "stop"
        return "length" if self.output_length >= self.max_tokens else None

    @property
    def first_output(self) -> int:
        """The first position whose prediction is still needed, which the cache cannot give."""
        if self.sampling.prompt_logprobs is not None and self.scored < self.prompt_length:
            return self.scored - 1
        return len(self.token_ids) - 1

    def next_chunk(self, budget: int) -> Chunk:
        end = min(len(self.token_ids), self.computed + budget)
        rules = self.rules if end == len(self.token_ids) else None
        return Chunk(
            token_ids=self.token_ids,
            prompt_length=self.prompt_length,
            start=self.computed,
            first_output=min(self.first_output, end),
            end=end,
            block_ids=self.table.ids,
            sampling=self.sampling,
            banned_ids=self.stop_ids if self.output_length < self.min_tokens else (),
            allowed=rules.mask(self.token_ids, self.prompt_length) if rules else None,
        )

    def record(self, chunk: Chunk, result: ChunkResult) -> None:
        self.computed = chunk.end
        self.accept(result)

    def accept(self, result: ChunkResult) -> None:
        """Each assignment here can be repeated, so a step may be cut short and run again."""
        if result.prompt_scores:
            self.scores.update(enumerate(result.prompt_scores, self.scored))
            self.scored += len(result.prompt_scores)
        if result.token_id is None:
            return
        if result.scores:
            self.scores[len(self.token_ids)] = result.scores
        if result.token_id < 0:
            self.interruption = "error"
        else:
            self.token_ids.append(result.token_id)
        self.notify()

    def abort(self) -> None:
        """Safe from any thread. The scheduler frees the blocks at its next step."""
        if not self.finish_reason:
            self.interruption = "abort"

    def notify(self) -> None:
        if listener := self.on_progress:
            listener()
