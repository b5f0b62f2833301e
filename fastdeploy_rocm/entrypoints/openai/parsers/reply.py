"""Splits a reply into reasoning, content and tool calls, as its text arrives."""

from collections.abc import Mapping

from .calls import CallReader
from .events import Content, Event, Reasoning, joined
from .formats import ReasoningFormat, ReasoningState, ToolFormat
from .reader import Read, Reader


class ReplyParser:
    """For one reply. The joined events are the same however its text is split."""

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        state: ReasoningState,
        tools: ToolFormat | None,
        functions: Mapping[str, object],
    ) -> None:
        self._reasoning = reasoning
        self._tools = tools
        self._reader = Reader()
        self._events: list[Event] = []
        emit = self._events.append
        self._calls = CallReader(self._reader, tools, functions, emit) if tools else None
        self._steps = self._reply(state)

    @property
    def calls_are_whole(self) -> bool:
        """Whether there are calls, and the arguments of each are a complete JSON object."""
        return self._calls is not None and self._calls.are_whole

    def feed(self, text: str) -> list[Event]:
        if self._reasoning is None and self._tools is None:
            return [Content(text)] if text else []
        self._reader.add(text)
        return self._resume()

    def finish(self) -> list[Event]:
        """What was held back in case it became markup."""
        self._reader.end()
        return self._resume()

    def _resume(self) -> list[Event]:
        next(self._steps, None)
        events = joined(self._events)
        self._events.clear()
        return events

    def _reply(self, state: ReasoningState) -> Read[None]:
        closers: tuple[str, ...] = ()
        if reasoning := self._reasoning:
            if state != "off":
                yield from self._thoughts(reasoning, state)
            if reasoning.answer_tags and (yield from self._opens(reasoning.answer_tags[0])):
                closers = reasoning.answer_tags[1:]
        yield from self._answer(closers)

    def _thoughts(self, reasoning: ReasoningFormat, state: ReasoningState) -> Read[None]:
        # A model may repeat the opener that its template wrote.
        if (yield from self._opens(reasoning.opener)) or state == "open":
            yield from self._drop_tag()
            yield from self._reader.until((reasoning.closer,), self._emit_reasoning)
            yield from self._drop_tag()

    def _answer(self, closers: tuple[str, ...]) -> Read[None]:
        reader, tools, calls = self._reader, self._tools, self._calls
        if tools and calls and tools.bare_list:
            yield from reader.space()
            if (yield from reader.peek()) == "[":
                yield from calls.read()
        markers = closers + (tools.openers if tools else ())
        while marker := (yield from reader.until(markers, self._emit_content)):
            if calls and marker not in closers:
                yield from calls.read()
            else:
                yield from self._drop_tag()

    def _opens(self, tag: str) -> Read[bool]:
        yield from self._reader.space()
        if found := (yield from self._reader.take(tag)):
            yield from self._drop_tag()
        return bool(found)

    def _drop_tag(self) -> Read[None]:
        yield from self._reader.space()
        self._reader.release()

    def _emit_reasoning(self, text: str) -> None:
        self._events.append(Reasoning(text))

    def _emit_content(self, text: str) -> None:
        self._events.append(Content(text))
