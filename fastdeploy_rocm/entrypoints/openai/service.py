"""From a request's body to checked engine requests, and the reply that their outputs will fill."""

import json
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.admission import Admission, ModelFiles
from fastdeploy_rocm.engine.chat_template import plain_messages
from fastdeploy_rocm.engine.grammar import GuidedDecodingParams
from fastdeploy_rocm.engine.messages import Ready
from fastdeploy_rocm.engine.sampling_params import MAX_SEED, SamplingParams
from fastdeploy_rocm.engine.tokenizer import Tokenizer
from fastdeploy_rocm.entrypoints.frontend import chat_prompt, choose_template, find_template, render
from fastdeploy_rocm.validation import FieldError

from . import parsers
from .errors import ApiError
from .protocol import Body, ChatBody, CompletionBody, Message, Tool, validate
from .replies import ChatReply, CompletionReply, Reply
from .settings import ReplyConfig

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MAX_COMPLETIONS = 1024  # of all the prompts in one request
MAX_ECHOED = 1 << 20

_GUIDED = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
}
_SHARED_FIELDS = (Body.model_fields.keys() & SamplingParams.model_fields.keys()) - {"seed"}
_Constraint = tuple[str, GuidedDecodingParams]  # with the field that asked for it


@contextmanager
def _naming(fields: Mapping[str, str], otherwise: str) -> Iterator[None]:
    """Makes errors name the request's fields rather than the engine's."""
    try:
        yield
    except FieldError as error:
        head, dot, rest = error.field.partition(".")
        name, message = fields.get(head, head), str(error)
        if name != head:
            message = (
                f"{name}{message[len(head) :]}"
                if message.startswith(head)
                else f"{name}: {message}"
            )
        raise FieldError(name + dot + rest or otherwise, message) from None
    except ValueError as error:
        raise FieldError(otherwise, str(error)) from None


def _constraint(body: Body) -> _Constraint | None:
    if isinstance(body, ChatBody) and body.forces_calls:
        return _forced_calls(body)
    found = [
        (name, GuidedDecodingParams(**{own: value}))
        for name, own in _GUIDED.items()
        if (value := getattr(body, name)) is not None
    ]
    if (wanted := body.response_format) and wanted.type == "json_object":
        found.append(("response_format", GuidedDecodingParams(json_object=True)))
    elif wanted and wanted.type == "json_schema":
        if wanted.json_schema is None:
            raise FieldError("response_format.json_schema", "response_format needs json_schema")
        found.append(("response_format", GuidedDecodingParams(json=wanted.json_schema.schema_)))
    if len(found) > 1:
        raise FieldError(found[1][0], f"give only one of {found[0][0]} and {found[1][0]}")
    return found[0] if found else None


def _forced_calls(body: ChatBody) -> _Constraint:
    named = body.tool_choice.function.name if isinstance(body.tool_choice, Tool) else None
    functions = [tool.function for tool in body.tools if named in (None, tool.function.name)]
    if not functions:
        raise FieldError("tool_choice", "tool_choice asks for a function that tools does not hold")
    with _naming({}, "tools"):
        dumped = [function.model_dump(exclude_unset=True) for function in functions]
        schema = parsers.forced_calls_schema(dumped, body.parallel_tool_calls and named is None)
    return "tools", GuidedDecodingParams(json=schema)


def _as_dict(message: Message) -> dict[str, Any]:
    plain = message.model_dump(exclude_none=True)
    for call in plain.get("tool_calls", ()):
        if not isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return plain


def _pick[Format](
    name: str, formats: Mapping[str, Format], detected: Format | None
) -> Format | None:
    return detected if name == "auto" else formats.get(name)


class Service:
    def __init__(
        self, config: EngineConfig, options: ReplyConfig, files: ModelFiles, engine: Ready
    ) -> None:
        self.model_name = options.served_model_name or config.model
        self.max_model_len = engine.max_model_len
        self._options, self._template = options, files.chat_template
        cache_tokens = engine.num_blocks * config.block_size
        self._admission = Admission(files, engine.vocab_size, engine.max_model_len, cache_tokens)
        self._seeds = random.Random(options.seed)
        self._token_bytes = lru_cache(1 << 16)(self._find_bytes)
        self._token_bytes(0)  # builds the vocabulary for grammars, before a request waits for it

    def _find_bytes(self, token: int) -> bytes:
        with suppress(ValueError):
            return self._admission.grammars.vocabulary.decode_bytes([token])
        tokenizer = self._admission.tokenizer
        return (tokenizer.text_of(token) if tokenizer else f"token_id:{token}").encode()

    def check_model(self, name: str | None) -> None:
        if self._options.served_model_name and name not in (None, self.model_name):
            message = f"this server has no such model; it serves {self.model_name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def prepare(self, path: str, value: Any) -> Reply:
        """May take a while, and is safe on any thread."""
        body = validate(ChatBody, value) if path == CHAT else validate(CompletionBody, value)
        self.check_model(body.model)
        if body.best_of not in (None, body.n):
            raise FieldError("best_of", "best_of must equal n")
        constraint = _constraint(body)
        reply = (
            self._chat(body, constraint)
            if isinstance(body, ChatBody)
            else self._complete(body, constraint)
        )
        reply.constraint_field = constraint[0] if constraint else ""
        return reply

    def _params(self, body: Body, constraint: _Constraint | None, **own: Any) -> SamplingParams:
        if (own["logprobs"] or 0) > self._options.max_logprobs:
            raise FieldError("logprobs", f"logprobs may be at most {self._options.max_logprobs}")
        seed = self._seeds.randrange(MAX_SEED) if body.seed is None else body.seed & MAX_SEED
        shared = {
            name: value for name in _SHARED_FIELDS if (value := getattr(body, name)) is not None
        }
        # An empty string would stop at once, and clients send one to mean none.
        stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        shared["stop"] = list(filter(None, stops))
        return SamplingParams(
            **shared | own, seed=seed, guided_decoding=constraint and constraint[1]
        )

    def _complete(self, body: CompletionBody, constraint: _Constraint | None) -> CompletionReply:
        given = body.prompt if body.prompt_token_ids is None else body.prompt_token_ids
        field = "prompt" if body.prompt_token_ids is None else "prompt_token_ids"
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts: list[Any] = [given] if is_one else list(given)
        with _naming(
            {"prompt": field, "guided_decoding": constraint[0] if constraint else ""}, field
        ):
            params = self._params(
                body,
                constraint,
                max_tokens=1 if body.max_tokens == 0 else body.max_tokens,
                logprobs=body.logprobs,
                prompt_logprobs=body.logprobs if body.echo else None,
            )
            if len(prompts) * params.n > MAX_COMPLETIONS:
                raise FieldError(
                    "n", f"n times the number of prompts may be at most {MAX_COMPLETIONS}"
                )
            requests = [
                self._admission.request(index, prompt, params)
                for index, prompt in enumerate(prompts)
            ]
            echoed = params.n * sum(len(request.job.token_ids) for request in requests)
            if body.echo and echoed * (1 + (body.logprobs or 0)) > MAX_ECHOED:
                raise FieldError(
                    "echo", f"echo may return at most {MAX_ECHOED} tokens and alternatives"
                )
            echoes = [
                each
                if isinstance(each, str)
                else self._admission.require_tokenizer("echo", "echo").decode(each, False)
                for each in (prompts if body.echo else ())
            ]
        return CompletionReply(body, self.model_name, requests, self._token_bytes, echoes)

    def _chat(self, body: ChatBody, constraint: _Constraint | None) -> ChatReply:
        if body.chat_template and not self._options.trust_request_chat_template:
            raise FieldError("chat_template", "chat_template needs --trust-request-chat-template")
        if body.top_logprobs and not body.logprobs:
            raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true")
        has_own_limit = body.max_completion_tokens is not None
        names = {
            "prompt": "messages" if body.prompt_token_ids is None else "prompt_token_ids",
            "guided_decoding": constraint[0] if constraint else "",
            "logprobs": "top_logprobs",
            "max_tokens": "max_completion_tokens" if has_own_limit else "max_tokens",
        }
        with _naming(names, "messages"):
            params = self._params(
                body,
                constraint,
                max_tokens=body.max_completion_tokens if has_own_limit else body.max_tokens,
                logprobs=(body.top_logprobs or 0) if body.logprobs else None,
                reasoning_max_tokens=body.reasoning_max_tokens,
            )
            return self._converse(body, params)

    def _reasoning_format(self, template: str) -> parsers.ReasoningFormat | None:
        detected = parsers.detect_reasoning_format(template)
        return _pick(self._options.reasoning_parser, parsers.REASONING_FORMATS, detected)

    def _tool_format(self, template: str) -> parsers.ToolFormat:
        detected = parsers.detect_tool_format(template)
        if found := _pick(self._options.tool_call_parser, parsers.TOOL_FORMATS, detected):
            return found
        raise FieldError(
            "tool_choice",
            "tool_choice 'auto' needs a --tool-call-parser for this model; "
            "'required' and named functions work without one",
        )

    def _prompt_text(
        self, tokenizer: Tokenizer, body: ChatBody, template: str, variables: Mapping[str, Any]
    ) -> str:
        """Of a prompt of token ids only the end, which tells whether it opens the reasoning."""
        if body.prompt_token_ids is not None:
            vocabulary = range(self._admission.vocab_size)
            ending = [token for token in body.prompt_token_ids[-16:] if token in vocabulary]
            return tokenizer.decode(ending, False)
        messages = plain_messages([*map(_as_dict, body.messages)])
        if body.disable_chat_template:
            return messages[0].get("content") or ""
        tools = [
            {"type": tool.type, "function": tool.function.model_dump(exclude_unset=True)}
            for tool in body.tools
        ]
        adapted = parsers.template_messages(messages, template)
        return render(tokenizer, template, adapted, tools or None, variables)

    def _converse(self, body: ChatBody, params: SamplingParams) -> ChatReply:
        tokenizer = self._admission.require_tokenizer("chat")
        # A raw prompt needs no template, but one still tells the formats of the reply.
        is_raw = body.prompt_token_ids is not None or body.disable_chat_template
        look_up = find_template if is_raw else choose_template
        template = look_up(tokenizer, body.chat_template or self._template, bool(body.tools)) or ""
        reasoning = self._reasoning_format(template)
        calls = parsers.FORCED_CALLS if body.forces_calls else None
        if body.tools and body.tool_choice == "auto" and not params.guided_decoding:
            calls = self._tool_format(template)
        variables = body.model_dump(
            include={"reasoning_effort", "add_generation_prompt"}, exclude_none=True
        )
        variables |= body.chat_template_kwargs
        text = self._prompt_text(tokenizer, body, template, variables)
        prompt = chat_prompt(tokenizer, text, variables, reasoning)

        reasoning = None if prompt.reasoning == "off" else reasoning
        shown = tokenizer.special_among(
            marker for each in (reasoning, calls) if each for marker in each.markers
        )
        source = text if body.prompt_token_ids is None else body.prompt_token_ids
        request = self._admission.request(0, source, params, True, prompt.thinking, shown)
        functions = {tool.function.name: tool.function.parameters for tool in body.tools}
        parser = partial(parsers.ReplyParser, reasoning, prompt.reasoning, calls, functions)
        return ChatReply(body, self.model_name, request, self._token_bytes, parser)
