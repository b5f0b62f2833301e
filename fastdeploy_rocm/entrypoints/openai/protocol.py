"""The requests: OpenAI's fields and FastDeploy's. A null field is an absent one."""

import codecs
import re
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BaseModel, ConfigDict, Field, model_validator

from fastdeploy_rocm.validation import FieldError, one_line_errors, refuse_unknown

MAX_NESTING = 64
MAX_PROMPTS = 1024
MAX_TOOLS = 512
MAX_MESSAGES = 16384

_LONE_SURROGATE = re.compile(rb"\\ud[89ab]..(?!\\ud[c-f])", re.IGNORECASE)

Object = dict[str, Any]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        return _without_nulls(values) if isinstance(values, dict) else values


def _without_nulls(values: Object) -> Object:
    return {name: value for name, value in values.items() if value is not None}


class _Open(_Strict):
    """Clients send back what replies gave them, with whatever else they have added."""

    model_config = ConfigDict(extra="allow")


class StreamOptions(_Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class JsonSchema(_Strict):
    name: str = ""
    description: str = ""
    schema_: Object = Field(alias="schema")
    strict: bool = True


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Function(_Open):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: Object | None = None


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class CalledFunction(_Open):
    name: str
    arguments: str | Object = "{}"


class ToolCall(_Open):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Open):
    role: str = Field(min_length=1)
    content: str | list[Object] | None = None
    tool_calls: list[ToolCall] | None = None


class Body(_Strict):
    """Ranges are checked by SamplingParams, for the fields that it shares."""

    prompt_field: ClassVar[str]
    merged_field: ClassVar[str]  # whose keys FastDeploy takes as further fields

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = 1
    best_of: int | None = None
    max_tokens: int | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None

    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    bad_words: list[str] | None = None
    bad_words_token_ids: list[int] | None = None
    temp_scaled_logprobs: bool | None = None
    top_p_normalized_logprobs: bool | None = None
    guided_json: str | Object | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    structural_tag: str | Object | None = None
    return_token_ids: bool = False
    request_id: Annotated[str, Field(max_length=256)] | None = None
    max_streaming_response_tokens: Annotated[int, Field(ge=1)] | None = None
    logits_processors_args: Annotated[Object, Field(max_length=0)] | None = None


class ChatBody(Body):
    prompt_field: ClassVar[str] = "messages"
    merged_field: ClassVar[str] = "metadata"

    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES)] = []
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    metadata: Object | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    modalities: list[Literal["text"]] | None = None

    prompt_token_ids: list[int] | None = None
    chat_template: str | None = None
    chat_template_kwargs: Object = {}
    add_generation_prompt: bool | None = None
    disable_chat_template: bool = False
    reasoning_max_tokens: int | None = None

    @property
    def forces_calls(self) -> bool:
        return self.tool_choice not in ("auto", "none")


class CompletionBody(Body):
    prompt_field: ClassVar[str] = "prompt"
    merged_field: ClassVar[str] = "suffix"

    prompt: (
        str
        | list[int]
        | Annotated[list[str], Field(max_length=MAX_PROMPTS)]
        | Annotated[list[list[int]], Field(max_length=MAX_PROMPTS)]
    ) = ""
    echo: bool = False
    logprobs: int | None = None
    suffix: Object | Literal[""] | None = None

    prompt_token_ids: (
        list[int] | Annotated[list[list[int]], Field(max_length=MAX_PROMPTS)] | None
    ) = None


def parse_json(data: bytes) -> Any:
    try:
        value = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        cause = "it holds half of a surrogate pair" if _LONE_SURROGATE.search(data) else error
        raise FieldError("", f"the body is not valid JSON: {cause}") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = (
            each.values() if type(each) is dict else each
            for each in level
            if type(each) in (dict, list)
        )
        level = [item for items in containers for item in items if type(item) in (dict, list)]
        if not level:
            return value
    raise _too_deep()


def _too_deep() -> FieldError:
    return FieldError("", f"the body is nested more than {MAX_NESTING} levels deep")


def validate[T: Body](kind: type[T], value: Any) -> T:
    if not isinstance(value, dict):
        raise FieldError("", "the body must be a JSON object")
    values = _without_nulls(value)
    if isinstance(more := values.get(kind.merged_field), dict):
        # OpenAI's clients put their own labels there, all of them strings.
        values = {
            name: each
            for name, each in more.items()
            if name in kind.model_fields and not isinstance(each, str)
        } | values
    # JSON does not tell 3.0 from 3, and tables are often exported so.
    values |= {
        name: int(each)
        for name, each in values.items()
        if type(each) is float and each.is_integer()
    }
    refuse_unknown(values, kind.model_fields, "field")
    try:
        with one_line_errors():
            return kind.model_validate(values)
    except FieldError as error:
        # A union's fault is located under the name of its first member, which no client wrote.
        path = takewhile(_is_written, error.field.split("."))
        field = ".".join(path)
        if field == error.field:
            raise
        raise FieldError(
            field, f"{field} has none of the forms that it may take: {error}"
        ) from None


def _is_written(part: str) -> bool:
    return part not in ("str", "int") and "[" not in part
