"""What the benchmarks run."""

from abc import ABC, abstractmethod
from importlib import resources
from itertools import cycle, islice
from typing import TYPE_CHECKING

from pydantic import Field

from fastdeploy_rocm.validation import Integer, Real, Settings

if TYPE_CHECKING:
    from fastdeploy_rocm.engine.tokenizer import Tokenizer


def sample_text() -> str:
    """Prose on many subjects. Random tokens would wake fewer experts than real requests do."""
    return resources.files(__package__).joinpath("text.txt").read_text("utf-8")


def text_prompts(tokenizer: "Tokenizer | None", count: int, length: int) -> list[list[int]]:
    """Consecutive passages of the sample text, which repeats when it runs out."""
    if tokenizer is None:
        raise ValueError("the model has no tokenizer, which a benchmark on real text needs")
    tokens = cycle(tokenizer.encode(sample_text(), add_special_tokens=False))
    return [list(islice(tokens, length)) for _ in range(count)]


class Workload(Settings, ABC):
    input_len: Integer = Field(default=32, ge=1)
    """Tokens in each prompt."""

    output_len: Integer = Field(default=128, ge=1)
    """Tokens generated for each prompt."""

    temperature: Real = 0.0
    """0 is greedy."""

    top_p: Real = 1.0
    """The nucleus, when sampling."""

    num_iters_warmup: Integer = Field(default=1, ge=0)
    """Rounds that are not timed."""

    num_iters: Integer = Field(default=3, ge=1)
    """Timed rounds."""

    @property
    @abstractmethod
    def requests(self) -> int:
        """The number of prompts in a round."""


class Latency(Workload):
    """Time one batch from its prompts to its last token."""

    batch_size: Integer = Field(default=8, ge=1, le=4096)
    """Prompts in the batch."""

    @property
    def requests(self) -> int:
        return self.batch_size


class Throughput(Workload):
    """Time a queue of requests under continuous batching."""

    num_prompts: Integer = Field(default=128, ge=1, le=100_000)
    """Requests in the queue."""

    num_iters_warmup: Integer = Field(default=0, ge=0)
    """Rounds that are not timed."""

    num_iters: Integer = Field(default=1, ge=1)
    """Timed rounds."""

    @property
    def requests(self) -> int:
        return self.num_prompts
