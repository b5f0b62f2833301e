"""Renders a conversation with a checkpoint's Jinja template, as transformers does, in a sandbox."""

import json
import os
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from fastdeploy_rocm.validation import one_line_errors


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")

    role: str = Field(min_length=1)
    content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        with one_line_errors():
            return "\n".join(_TextPart.model_validate(part).text for part in content)

    @model_validator(mode="after")
    def _says_something(self) -> "_Message":
        if self.content is None and not (self.model_extra or {}).get("tool_calls"):
            raise ValueError("a message needs content")
        return self


class _Conversation(BaseModel):
    messages: list[_Message] = Field(min_length=1)


class _GenerationBlock(Extension):
    """`{% generation %}` marks text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(16)
def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"the chat template is invalid at line {error.lineno}: {error.message}"
        ) from None


def read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"the chat template {path} is not UTF-8 text") from None


def template_source(text_or_file: str) -> str:
    """The template that a `chat_template` setting gives."""
    if os.path.isfile(text_or_file):
        return read_template(Path(text_or_file))
    if "{" not in text_or_file:
        raise ValueError(f"chat_template {text_or_file[:200]!r} is neither a file nor a template")
    return text_or_file


def plain_messages(messages: object) -> list[dict[str, Any]]:
    """Checked, and with content parts joined."""
    with one_line_errors():
        conversation = _Conversation.model_validate({"messages": messages})
    return conversation.model_dump(exclude_unset=True)["messages"]


def render_chat(source: str, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    """`messages` come from `plain_messages`."""
    template = compile_template(source)
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return template.render(defaults | variables | {"messages": messages})
    except Exception as error:  # a template is a program, and can raise anything
        raise ValueError(f"the chat template failed on this conversation: {error}") from None
