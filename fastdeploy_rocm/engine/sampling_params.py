"""How a request's tokens are chosen, and when it ends."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.validation import FieldError, Integer, Real, Settings
from fastdeploy_rocm.worker.step import MAX_BIASED_IDS

from .grammar import GuidedDecodingParams

MAX_SEED = 2**63 - 1
MAX_LOGPROBS = 20

StopString = Annotated[str, Field(min_length=1, max_length=1024)]
MAX_BAD_WORDS = 1024


def as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str | int) else value


class _Distribution(BaseModel, use_attribute_docstrings=True):
    """What shapes the distribution that a token is drawn from."""

    temperature: Real | None = Field(default=None, ge=0, le=1e6)
    """0 is greedy."""

    top_p: Real | None = Field(default=None, ge=0, le=1)
    """Keep the fewest best tokens that hold this much probability."""

    top_k: Integer | None = Field(default=None, ge=-1, le=2**31 - 1)
    """Keep this many best tokens; 0 and -1 keep all."""

    min_p: Real | None = Field(default=None, ge=0, le=1)
    """Drop tokens less likely than this share of the best one."""

    repetition_penalty: Real | None = Field(default=None, ge=1e-6, le=1e6)
    """For tokens in the prompt or output: divides a positive logit, multiplies a negative one."""

    presence_penalty: Real | None = Field(default=None, ge=-2, le=2)
    """Subtracted from the logit of a token that is in the output."""

    frequency_penalty: Real | None = Field(default=None, ge=-2, le=2)
    """Subtracted once for each time that a token is in the output."""


class SamplingParams(Settings, _Distribution):
    """A value left at None comes from the checkpoint's generation_config.json."""

    n: Integer = Field(default=1, ge=1, le=256)
    """Independent completions of each prompt."""

    seed: Integer | None = Field(default=None, ge=0, le=MAX_SEED)
    """Makes sampling repeatable. Default: random."""

    stop: Annotated[list[StopString], Field(max_length=64), BeforeValidator(as_list)] = []
    """Strings that end the output, and are left out of its text."""

    stop_token_ids: Annotated[list[Integer], Field(max_length=512), BeforeValidator(as_list)] = []
    """Tokens that end the output, beside the model's end tokens."""

    min_tokens: Integer = Field(default=0, ge=0)
    """Nothing stops the output until it has this many tokens."""

    max_tokens: Integer | None = Field(default=None, ge=1)
    """The most tokens to generate. Default: the rest of the context."""

    ignore_eos: bool = False
    """Go on past the model's end tokens, without masking them."""

    logprobs: Integer | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    """Report the log-probability of each output token, and of this many best tokens."""

    prompt_logprobs: Integer | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    """The same for each prompt token after the first."""

    temp_scaled_logprobs: bool = False
    """Output tokens' log-probabilities are of the logits over the temperature."""

    top_p_normalized_logprobs: bool = False
    """Output tokens' log-probabilities are within the nucleus."""

    include_stop_str_in_output: bool = False
    """Keep the stop string that ended the output."""

    logit_bias: (
        Annotated[
            dict[Integer, Annotated[Real, Field(ge=-100, le=100)]], Field(max_length=MAX_BIASED_IDS)
        ]
        | None
    ) = None
    """Added to these tokens' logits before sampling."""

    bad_words: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=64)]],
        Field(max_length=MAX_BAD_WORDS),
        BeforeValidator(as_list),
    ] = []
    """Words that are never written, with or without a space before them."""

    bad_words_token_ids: Annotated[
        list[Integer], Field(max_length=MAX_BAD_WORDS), BeforeValidator(as_list)
    ] = []
    """Tokens that are never written."""

    guided_decoding: GuidedDecodingParams | None = None
    """A schema, pattern or grammar for the output. It alone ends the output: stops are not used."""

    reasoning_max_tokens: Integer | None = Field(default=None, ge=0, le=2**31 - 1)
    """In a chat with a thinking model, close the reasoning after this many tokens."""

    @model_validator(mode="after")
    def _fields_agree(self) -> "SamplingParams":
        for name in ("min_tokens", "bad_words", "bad_words_token_ids"):
            if self.guided_decoding and getattr(self, name):
                raise FieldError(name, f"{name} cannot be combined with constrained output")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise FieldError(
                "min_tokens",
                f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})",
            )
        return self


class _EndTokens(BaseModel):
    eos_token_id: Annotated[list[int], Field(max_length=256), BeforeValidator(as_list)] = []


class GenerationConfig(_Distribution, _EndTokens):
    """What a checkpoint's generation_config.json says."""

    do_sample: bool | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "GenerationConfig":
        """Without the file, top_p is 0.7 as in FastDeploy. End tokens fall back on config.json."""
        file = "generation_config.json"
        found = checkpoint.read(file, cls) if checkpoint.has(file) else cls(top_p=0.7)
        if not found.eos_token_id:
            found.eos_token_id = checkpoint.read("config.json", _EndTokens).eos_token_id
        return found

    def resolve(self, params: SamplingParams) -> dict[str, Any]:
        """Each sampling value from the request, else from this file, else the neutral one."""
        values: dict[str, Any] = dict(_NEUTRAL)
        values |= self.model_dump(include=set(_NEUTRAL), exclude_none=True)
        if self.do_sample is False:
            values["temperature"] = 0.0
        return values | params.model_dump(include=set(_NEUTRAL), exclude_none=True)


_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
