"""Checks a prompt and its parameters, so that the engine only sees requests that can finish."""

import numbers
import reprlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.validation import FieldError
from fastdeploy_rocm.worker.step import Sampling

from .chat_template import compile_template, template_source
from .grammar import Grammars, grammar_source
from .job import Job
from .request import Request, TextOptions
from .rules import RuleSpec, Thinking
from .sampling_params import MAX_SEED, GenerationConfig, SamplingParams
from .tokenizer import Tokenizer

# Text this far beyond the context is refused without the seconds that tokenising it would take.
MAX_CHARACTERS_PER_TOKEN = 32
MIN_CHARACTER_LIMIT = 1 << 16


@dataclass(frozen=True)
class ModelFiles:
    """What is known of a model without its weights."""

    tokenizer: Tokenizer | None
    defaults: GenerationConfig
    chat_template: str | None  # from the settings

    @classmethod
    def read(cls, config: EngineConfig, checkpoint: Checkpoint) -> "ModelFiles":
        template = template_source(config.chat_template) if config.chat_template else None
        if template:
            compile_template(template)
        defaults = GenerationConfig.of(checkpoint)
        return cls(Tokenizer.of(config, checkpoint), defaults, template)

    def grammars(self, vocab_size: int) -> Grammars:
        ids = dict.fromkeys(
            [*self.defaults.eos_token_id, self.tokenizer.eos_id if self.tokenizer else None]
        )
        end_ids = [token for token in ids if token is not None and 0 <= token < vocab_size]
        return Grammars(self.tokenizer, vocab_size, end_ids)


class Admission:
    def __init__(
        self, files: ModelFiles, vocab_size: int, max_model_len: int, cache_tokens: int
    ) -> None:
        self.tokenizer, self.defaults = files.tokenizer, files.defaults
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self.cache_tokens = cache_tokens
        self.grammars = files.grammars(vocab_size)
        self._spellings = lru_cache(1)(self._spell)  # a call's prompts share them

    def require_tokenizer(self, purpose: str, field: str = "prompt") -> Tokenizer:
        if self.tokenizer is None:
            raise FieldError(
                field, f"the model has no tokenizer.json or .model, which {purpose} needs"
            )
        return self.tokenizer

    def request(
        self,
        index: int,
        prompt: str | Iterable[int],
        params: SamplingParams,
        templated: bool = False,
        thinking: Thinking | None = None,
        shown: Mapping[int, str] | None = None,
    ) -> Request:
        """A `templated` prompt holds its special tokens. The output shows those in `shown`."""
        text = prompt if isinstance(prompt, str) else None
        token_ids = self._encode(prompt, templated) if isinstance(prompt, str) else list(prompt)
        max_tokens = self._room(len(token_ids), params)
        self._check_ids(token_ids, "prompt", "the prompt")
        for name in ("stop_token_ids", "bad_words_token_ids", "logit_bias"):
            self._check_ids(getattr(params, name) or (), name, name)
        if params.stop:
            self.require_tokenizer("stop", "stop")

        rules = self._rules(params, thinking)
        stop, stop_ids = list(params.stop), set(params.stop_token_ids)
        if params.guided_decoding:
            stop, stop_ids = [], set(self.grammars.end_ids)
        elif not params.ignore_eos:
            stop_ids.update(self.grammars.end_ids)
        if params.min_tokens and len(stop_ids) == self.vocab_size:
            raise FieldError(
                "min_tokens", "min_tokens cannot be met: stop_token_ids holds every token"
            )
        if rules and len(stop_ids | {word[-1] for word in rules.bad_words}) == self.vocab_size:
            raise FieldError("bad_words", "bad_words and stop_token_ids leave no token to write")

        sampling = Sampling(
            seed=secrets.randbelow(MAX_SEED) if params.seed is None else params.seed,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            temp_scaled_logprobs=params.temp_scaled_logprobs,
            top_p_normalized_logprobs=params.top_p_normalized_logprobs,
            logit_bias=tuple((params.logit_bias or {}).items()),
            **self.defaults.resolve(params),
        )
        job = Job(
            token_ids, params.n, sampling, params.min_tokens, max_tokens, tuple(stop_ids), rules
        )
        options = TextOptions(self.tokenizer, stop, params.include_stop_str_in_output, shown or {})
        return Request(index, text, job, job.sequences(self.grammars), options)

    def _spell(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        if not words:
            return ()
        encode = self.require_tokenizer("bad_words", "bad_words").encode
        texts = (space + word.lstrip() for word in words for space in ("", " "))
        spellings = (tuple(encode(text, False)) for text in texts)
        return tuple(each for each in spellings if each and max(each) < self.vocab_size)

    def _rules(self, params: SamplingParams, thinking: Thinking | None) -> RuleSpec | None:
        bad_words = self._spellings(tuple(params.bad_words))
        bad_words += tuple((token,) for token in params.bad_words_token_ids)
        grammar = grammar_source(params.guided_decoding) if params.guided_decoding else None
        if thinking and (grammar or params.reasoning_max_tokens is not None):
            self.grammars.vocabulary  # noqa: B018  (which the rules will need)
            thinking = replace(thinking, max_tokens=params.reasoning_max_tokens)
        else:
            thinking = None
        return RuleSpec(grammar, bad_words, thinking) if grammar or bad_words or thinking else None

    def _encode(self, text: str, templated: bool) -> list[int]:
        limit = max(MIN_CHARACTER_LIMIT, MAX_CHARACTERS_PER_TOKEN * self.max_model_len)
        if len(text) > limit:
            raise FieldError(
                "prompt",
                f"the prompt is too long: {len(text)} characters, where max_model_len of "
                f"{self.max_model_len} tokens allows {limit}",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = text[max(0, error.start - 10) : error.end + 10]
            raise FieldError("prompt", f"the prompt is not valid Unicode near {near!r}") from None
        return self.require_tokenizer("a text prompt").encode(text, not templated) if text else []

    def _check_ids(self, token_ids: Iterable[object], field: str, where: str) -> None:
        for token in token_ids:
            is_integer = type(token) is int or (
                isinstance(token, numbers.Integral) and not isinstance(token, bool)
            )
            if not is_integer or not 0 <= token < self.vocab_size:  # type: ignore[operator]
                raise FieldError(
                    field,
                    f"{where} holds {reprlib.repr(token)}, but token ids are integers from 0 to "
                    f"{self.vocab_size - 1}",
                )

    def _room(self, length: int, params: SamplingParams) -> int:
        """The most tokens that the request may generate."""
        if length == 0:
            raise FieldError("prompt", "the prompt is empty")
        least = max(1, params.min_tokens)
        if length + least > self.max_model_len:
            raise FieldError(
                "prompt",
                f"the prompt is too long: its {length} tokens and at least {least} of output "
                f"exceed max_model_len of {self.max_model_len}",
            )
        rest = self.max_model_len - length
        room = min(rest, params.max_tokens or max(least, self.cache_tokens - length))
        if length + room > self.cache_tokens:
            raise FieldError(
                "prompt",
                f"the prompt's {length} tokens and {room} of output exceed the KV cache of "
                f"{self.cache_tokens} tokens; raise num_gpu_blocks_override",
            )
        return room
