"""Reasoning and tool calls, between OpenAI's fields and the text that models read and write."""

from .events import CallArguments, CallStart, Content, Event, Reasoning
from .forced import forced_calls_schema
from .formats import (
    FORCED_CALLS,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
    ReasoningState,
    ToolFormat,
    detect_reasoning_format,
    detect_tool_format,
)
from .history import template_messages
from .reply import ReplyParser

__all__ = [
    "FORCED_CALLS",
    "REASONING_FORMATS",
    "TOOL_FORMATS",
    "CallArguments",
    "CallStart",
    "Content",
    "Event",
    "Reasoning",
    "ReasoningFormat",
    "ReasoningState",
    "ReplyParser",
    "ToolFormat",
    "detect_reasoning_format",
    "detect_tool_format",
    "forced_calls_schema",
    "template_messages",
]
