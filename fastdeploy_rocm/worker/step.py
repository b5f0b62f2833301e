"""What the engine asks of a worker in one step, and what comes back. Plain data only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

MAX_BANNED_IDS = MAX_BIASED_IDS = 1024


@dataclass(frozen=True, slots=True)
class Sampling:
    seed: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logprobs: int | None
    prompt_logprobs: int | None
    temp_scaled_logprobs: bool = False
    top_p_normalized_logprobs: bool = False
    logit_bias: tuple[tuple[int, float], ...] = ()

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


@dataclass(slots=True)
class Chunk:
    """Positions [start, end) of a sequence, to be run through the model.

    The positions from `first_output` each predict a token. Within the prompt that token is scored;
    after the last of `token_ids` it is sampled.
    """

    token_ids: Sequence[int]
    prompt_length: int
    start: int
    first_output: int
    end: int
    block_ids: Sequence[int]
    sampling: Sampling
    banned_ids: Sequence[int]
    allowed: bytes | None = None  # a bit for each token that may be sampled, in whole 32-bit words

    @property
    def is_prefill(self) -> bool:
        return self.start < self.prompt_length

    @property
    def samples(self) -> bool:
        return self.end == len(self.token_ids)


class Scores(NamedTuple):
    """Log-probabilities at one position: of the token that stands there, then of the best ones."""

    token_ids: list[int]
    logprobs: list[float]
    rank: int


@dataclass(slots=True)
class ChunkResult:
    prompt_scores: list[Scores]
    token_id: int | None = None  # -1 if the model's logits were not finite
    scores: Scores | None = None
