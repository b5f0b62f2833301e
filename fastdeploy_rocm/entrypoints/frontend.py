"""From conversations to prompts, in the same way offline and in the server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastdeploy_rocm.engine.chat_template import render_chat
from fastdeploy_rocm.engine.rules import Thinking
from fastdeploy_rocm.engine.tokenizer import Tokenizer
from fastdeploy_rocm.validation import FieldError

from .openai.parsers import ReasoningFormat, ReasoningState


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    reasoning: ReasoningState
    thinking: Thinking | None


def find_template(tokenizer: Tokenizer, given: str | None, has_tools: bool) -> str | None:
    templates = tokenizer.chat_templates
    return given or templates.get(
        "tool_use" if has_tools and "tool_use" in templates else "default"
    )


def choose_template(tokenizer: Tokenizer, given: str | None, has_tools: bool) -> str:
    if (source := find_template(tokenizer, given, has_tools)) is None:
        raise FieldError(
            "messages", "the model has no chat template: give chat_template, or use completion"
        )
    return source


def render(
    tokenizer: Tokenizer,
    template: str,
    messages: list[dict[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    options: Mapping[str, Any],
) -> str:
    return render_chat(template, messages, {**tokenizer.special_tokens, "tools": tools, **options})


def chat_prompt(
    tokenizer: Tokenizer, text: str, options: Mapping[str, Any], reasoning: ReasoningFormat | None
) -> ChatPrompt:
    state = (
        reasoning.state(text, options.get("enable_thinking") is not False) if reasoning else "off"
    )
    if reasoning is None or state == "off":
        return ChatPrompt(text, "off", None)
    opener, closer = (
        tuple(tokenizer.encode(tag, False)) for tag in (reasoning.opener, reasoning.closer)
    )
    return ChatPrompt(text, state, Thinking(opener, closer, is_open=state == "open"))
