"""Puts OpenAI's messages into the shape that a chat template renders rightly."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fastdeploy_rocm.engine.chat_template import render_chat

from .formats import GRANITE, HERMES, MISTRAL, detect_tool_format
from .json_text import parse_object

Message = dict[str, Any]

_PROBE_VALUE = "probe-value"
_PROBE_ARGUMENTS = json.dumps({"key": _PROBE_VALUE})


@dataclass(frozen=True)
class _CallShape:
    """The form in which a template takes `tool_calls`."""

    objects: bool  # arguments as objects, not as JSON text
    alone: bool  # only where content is null, as in the first DeepSeek-V3 and R1 templates


def template_messages(messages: list[Message], chat_template: str) -> list[Message]:
    """A copy of validated `messages`, adapted to the template."""
    tools = detect_tool_format(chat_template)
    is_granite = tools is GRANITE
    if tools is MISTRAL:
        messages = [_with_short_ids(message) for message in messages]
    roles = {}
    if not re.search(r"""["']developer["']""", chat_template):
        roles["developer"] = "system"
    if is_granite and _call_shape(chat_template) is None:
        roles["tool"] = "tool_response"
    adapted = []
    for original in messages:
        # These two lead in every message, which shows in a template that writes one as JSON.
        message: Message = dict.fromkeys(("role", "content")) | original
        message["role"] = roles.get(original["role"], original["role"])
        # Templates test for the key, so an empty list would render as a call.
        calls = message.pop("tool_calls", None)
        if message["role"] == "assistant" or calls:
            message["content"] = message["content"] or ""
        if not calls:
            adapted.append(message)
        elif shape := _call_shape(chat_template):
            adapted += _with_calls(message, calls, shape)
        else:
            message["content"] += _calls_as_text(calls, is_granite)
            adapted.append(message)
    return adapted


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates insist on ids of nine letters and digits."""

    def shortened(holder: Message, key: str) -> Message:
        given = holder.get(key)
        if given is None or re.fullmatch("[A-Za-z0-9]{9}", given):
            return holder
        return holder | {key: hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}

    calls = [shortened(call, "id") for call in message.get("tool_calls") or ()]
    return shortened(message, "tool_call_id") | {"tool_calls": calls}


def _with_calls(message: Message, calls: list[Message], shape: _CallShape) -> list[Message]:
    if shape.objects:
        calls = [call | {"function": _with_object(call["function"])} for call in calls]
    if not shape.alone:
        return [message | {"tool_calls": calls}]
    spoken = [message] if message["content"] else []
    return [*spoken, message | {"content": None, "tool_calls": calls}]


def _with_object(function: Message) -> Message:
    arguments = parse_object(function["arguments"])
    return function if arguments is None else function | {"arguments": arguments}


def _calls_as_text(calls: list[Message], is_granite: bool) -> str:
    functions = [_with_object(call["function"]) for call in calls]
    texts = [
        json.dumps({key: function[key] for key in ("name", "arguments")}, ensure_ascii=False)
        for function in functions
    ]
    if is_granite:
        return f"{GRANITE.openers[0]}[{', '.join(texts)}]"
    # Also for a model with no format of its own, to which this one is the likeliest to be known.
    return "\n".join(f"{HERMES.openers[0]}\n{text}\n{HERMES.closers[0]}" for text in texts)


@lru_cache(16)
def _call_shape(chat_template: str) -> _CallShape | None:
    """Found by trial, since copies of one model's template differ. None if it ignores calls."""
    shapes = [_CallShape(objects, alone) for alone in (False, True) for objects in (True, False)]
    prompts = {shape: _render_probe(chat_template, shape) for shape in shapes}
    # The value alone is all that shows in a template that does not write arguments as JSON.
    for sign in (_PROBE_ARGUMENTS, _PROBE_VALUE):
        for shape, prompt in prompts.items():
            if sign in prompt:
                return shape
    return None


def _render_probe(chat_template: str, shape: _CallShape) -> str:
    function = {"name": "probe", "arguments": _PROBE_ARGUMENTS}
    call = {"id": "probe0001", "type": "function", "function": function}
    messages: list[Message] = [
        {"role": "user", "content": "?"},
        *_with_calls({"role": "assistant", "content": ""}, [call], shape),
        {"role": "tool", "content": "!", "tool_call_id": call["id"]},
    ]
    try:
        return render_chat(chat_template, messages, {"bos_token": "", "eos_token": "", "tools": []})
    except ValueError:
        return ""
