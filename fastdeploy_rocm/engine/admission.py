"""Checks a prompt and its parameters, so that the engine only sees requests that can finish."""

import numbers
import reprlib
import secrets
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from fastdeploy_rocm.worker.step import Sampling

from .request import Request
from .sampling_params import MAX_SEED, GenerationConfig, SamplingParams
from .sequence import Sequence
from .tokenizer import Tokenizer

# Text this far beyond the context is refused without the seconds that tokenising it would take.
MAX_CHARACTERS_PER_TOKEN = 32
MIN_CHARACTER_LIMIT = 1 << 16
# Spreads the seeds of a request's completions, so that they differ from those of seed + 1.
SEED_STRIDE = 0x1E3779B97F4A7C15


@dataclass(frozen=True)
class Admission:
    tokenizer: Tokenizer | None
    defaults: GenerationConfig
    vocab_size: int
    max_model_len: int
    cache_tokens: int

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"the model has no tokenizer.json, which {purpose} needs")
        return self.tokenizer

    def request(
        self,
        index: int,
        prompt: str | Iterable[int],
        params: SamplingParams,
        templated: bool = False,
    ) -> Request:
        """A `templated` prompt already holds its special tokens."""
        text = prompt if isinstance(prompt, str) else None
        token_ids = self._encode(prompt, templated) if isinstance(prompt, str) else list(prompt)
        max_tokens = self._room(len(token_ids), params)
        self._check_ids(token_ids, "the prompt")
        self._check_ids(params.stop_token_ids, "stop_token_ids")
        if params.stop:
            self.require_tokenizer("stop")

        stop_ids = tuple({*params.stop_token_ids, *(() if params.ignore_eos else self._end_ids())})
        if params.min_tokens and len(stop_ids) == self.vocab_size:
            raise ValueError("min_tokens cannot be met: stop_token_ids holds every token")
        seed = secrets.randbelow(MAX_SEED) if params.seed is None else params.seed
        values = self.defaults.resolve(params)
        sequences = [
            Sequence(
                token_ids=array("i", token_ids),
                prompt_length=len(token_ids),
                sampling=Sampling(
                    seed=(seed + choice * SEED_STRIDE) & MAX_SEED,
                    logprobs=params.logprobs,
                    prompt_logprobs=params.prompt_logprobs if choice == 0 else None,
                    **values,
                ),
                min_tokens=params.min_tokens,
                max_tokens=max_tokens,
                stop_ids=stop_ids,
            )
            for choice in range(params.n)
        ]
        return Request(index, text, sequences, list(params.stop), self.tokenizer)

    def _encode(self, text: str, templated: bool) -> list[int]:
        limit = max(MIN_CHARACTER_LIMIT, MAX_CHARACTERS_PER_TOKEN * self.max_model_len)
        if len(text) > limit:
            raise ValueError(
                f"the prompt is too long: {len(text)} characters, where max_model_len of "
                f"{self.max_model_len} tokens allows {limit}"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = text[max(0, error.start - 10) : error.end + 10]
            raise ValueError(f"the prompt is not valid Unicode near {near!r}") from None
        return self.require_tokenizer("a text prompt").encode(text, not templated) if text else []

    def _check_ids(self, token_ids: Iterable[object], where: str) -> None:
        for token in token_ids:
            is_integer = type(token) is int or (
                isinstance(token, numbers.Integral) and not isinstance(token, bool)
            )
            if not is_integer or not 0 <= token < self.vocab_size:  # type: ignore[operator]
                raise ValueError(
                    f"{where} holds {reprlib.repr(token)}, but token ids are integers from 0 to "
                    f"{self.vocab_size - 1}"
                )

    def _end_ids(self) -> list[int]:
        own = self.tokenizer.eos_id if self.tokenizer else None
        ids = [*self.defaults.eos_token_id, own]
        return [token for token in ids if token is not None and 0 <= token < self.vocab_size]

    def _room(self, length: int, params: SamplingParams) -> int:
        """The most tokens that the request may generate."""
        if length == 0:
            raise ValueError("the prompt is empty")
        least = max(1, params.min_tokens)
        if length + least > self.max_model_len:
            raise ValueError(
                f"the prompt is too long: its {length} tokens and at least {least} of output "
                f"exceed max_model_len of {self.max_model_len}"
            )
        rest = self.max_model_len - length
        room = min(rest, params.max_tokens or max(least, self.cache_tokens - length))
        if length + room > self.cache_tokens:
            raise ValueError(
                f"the prompt's {length} tokens and {room} of output exceed the KV cache of "
                f"{self.cache_tokens} tokens; raise num_gpu_blocks_override"
            )
        return room
