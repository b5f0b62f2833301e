"""What `generate` and `chat` return."""

from dataclasses import dataclass, field

from .sequence import FinishReason


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the most likely token."""
    decoded_token: str | None


TokenLogprobs = dict[int, Logprob]
"""The token at one position, first, and the best ones that were asked for."""


@dataclass
class CompletionOutput:
    index: int
    """Which of a prompt's `n` completions this is."""
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """Includes the token that ended the output."""
    logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None

    def extend(self, later: "CompletionOutput") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        if later.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason


@dataclass
class RequestMetrics:
    """Seconds since the epoch."""

    arrival_time: float
    first_token_time: float | None = None
    finished_time: float | None = None


@dataclass
class RequestOutput:
    """A prompt's result or, in a stream, what one of its completions has added."""

    request_id: str
    prompt_index: int
    prompt: str | None
    prompt_token_ids: list[int]
    choices: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    """None at the first position, which nothing predicts. In a stream, completion 0 brings them."""

    @property
    def outputs(self) -> CompletionOutput:
        """The first of `choices`."""
        return self.choices[0]
