"""Reads the tool calls that follow an opener."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext

from .bare_values import argument_kinds, as_json, quoted
from .events import CallArguments, CallStart, Content, Event
from .formats import (
    CALL_BEGIN,
    CALL_END,
    FENCE,
    JSON_FENCE,
    KEY,
    KEY_END,
    SEPARATOR,
    VALUE,
    VALUE_END,
    ToolFormat,
)
from .json_text import parse_object, read_string, read_value
from .reader import Mismatch, Read, Reader, Sink

_NAME = re.compile(r"[^\s<`{]*")
_UNTAGGED = re.compile(r"[^<]*")
_ARGUMENT_KEYS = ("arguments", "parameters")


class CallReader:
    """Drops the markup of calls to known tools. All other text that it reads is content."""

    def __init__(
        self,
        reader: Reader,
        tools: ToolFormat,
        functions: Mapping[str, object],
        emit: Callable[[Event], None],
    ) -> None:
        self._reader = reader
        self._tools = tools
        self._functions = functions  # the schema of each one's parameters, by name
        self._emit = emit
        self._started = 0
        self._whole = 0
        self._accepted = False  # whether the latest call is to a known tool

    @property
    def are_whole(self) -> bool:
        return 0 < self._started == self._whole

    def read(self) -> Read[None]:
        """Reads through the closer, or as far as the text fits; what is left kept is content."""
        self._accepted = False
        try:
            yield from self._reader.space()
            layouts = {"json": self._json_calls, "pairs": self._call_in_pairs}
            yield from layouts.get(self._tools.layout, self._tagged_calls)()
            yield from self._markup(*self._tools.closers)
        except Mismatch:
            if self._accepted and not (yield from self._reader.peek()):
                self._reader.release()  # markup of a call that was cut short

    def _json_calls(self) -> Read[None]:
        listed = yield from self._markup("[")
        yield from self._json_call()
        if listed:
            while (yield from self._markup(",")):
                yield from self._json_call()
            yield from self._markup("]")

    def _json_call(self) -> Read[None]:
        reader = self._reader
        self._accepted = False
        named = has_arguments = False
        early: str | None = None  # arguments that came before the name
        yield from reader.expect("{")
        yield from reader.space()
        while True:
            key = json.loads((yield from reader.captured(read_string(reader))))
            if not (yield from self._markup(":")):
                raise Mismatch
            if key == "name" and not named:
                named = True
                self._start(json.loads((yield from reader.captured(read_string(reader)))))
                if early is not None:
                    self._whole_arguments(early)
            elif key in _ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                if named:
                    yield from self._arguments()
                else:
                    early = yield from reader.captured(read_value(reader))
            else:
                yield from read_value(reader)
            if (mark := (yield from self._markup(",", "}"))) != ",":
                break
        # After the arguments, a forgotten last brace costs nothing.
        if not has_arguments:
            if not mark:
                raise Mismatch
            self._whole_arguments("{}")
        self._end()

    def _tagged_calls(self) -> Read[None]:
        reader = self._reader
        while (yield from reader.take(CALL_BEGIN)):
            self._accepted = False
            yield from reader.space()
            name = yield from reader.run(_NAME)
            yield from reader.space()
            yield from reader.expect(SEPARATOR)
            if self._tools.layout == "fenced":
                yield from reader.space()
                name = yield from reader.run(_NAME)
                if not (yield from reader.peek()):
                    raise Mismatch  # the name may be the start of a longer one
            self._start(name)
            yield from self._markup(JSON_FENCE, FENCE)
            if (yield from self._markup(FENCE, CALL_END)):
                self._whole_arguments("{}")
            else:
                yield from self._arguments()
                yield from self._markup(FENCE)
            yield from self._markup(CALL_END)
            self._end()

    def _call_in_pairs(self) -> Read[None]:
        reader, closers = self._reader, self._tools.closers
        name = yield from reader.run(_NAME)
        if not (yield from reader.peek()):
            raise Mismatch  # the name may be the start of a longer one
        self._start(name)
        emit = self._emit_arguments if self._accepted else lambda text: None
        emit("{")
        comma = ""
        while (mark := (yield from self._markup(KEY, *closers))) == KEY:
            key = (yield from reader.run(_UNTAGGED)).strip()
            yield from reader.expect(KEY_END)
            yield from reader.space()
            yield from reader.expect(VALUE)
            emit(f"{comma}{quoted(key)}: ")
            yield from self._bare_value(argument_kinds(self._functions.get(name), key), emit)
            comma = ", "
        if not mark:
            raise Mismatch
        emit("}")
        self._whole += self._accepted
        self._end()

    def _bare_value(self, kinds: set[str], emit: Sink) -> Read[None]:
        if kinds == {"string"}:  # which can be sent as it comes
            emit('"')
            yield from self._value_text(lambda text: emit(quoted(text)[1:-1]))
            emit('"')
        else:
            pieces: list[str] = []
            yield from self._value_text(pieces.append)
            emit(as_json("".join(pieces), kinds))

    def _value_text(self, sink: Sink) -> Read[None]:
        reader = self._reader
        while True:
            # The text of a call to an unknown tool stays kept, to become content.
            with reader.diverted(sink) if self._accepted else nullcontext():
                yield from reader.run(_UNTAGGED)
            if (yield from reader.expect(VALUE_END, "<")) == VALUE_END:
                return
            sink("<")

    def _markup(self, *options: str) -> Read[str]:
        """Reads one of `options` if it comes next, and the whitespace around it."""
        yield from self._reader.space()
        found = yield from self._reader.take(*options)
        yield from self._reader.space()
        if self._accepted:
            self._reader.release()
        return found

    def _end(self) -> None:
        if not self._accepted:
            # Now, or it would be dropped with the markup of a later call.
            self._emit(Content(self._reader.release()))

    def _start(self, name: str) -> None:
        self._accepted = name in self._functions
        if self._accepted:
            self._reader.release()
            self._emit(CallStart(self._started, name))
            self._started += 1

    def _arguments(self) -> Read[None]:
        reader = self._reader
        if self._accepted and (yield from reader.peek()) == "{":
            with reader.diverted(self._emit_arguments):
                yield from read_value(reader)
            self._whole += 1
        else:
            self._whole_arguments((yield from reader.captured(read_value(reader))))

    def _whole_arguments(self, value: str) -> None:
        if not self._accepted:
            return
        text = json.loads(value) if value.startswith('"') else value
        if text.strip() in ("", "null"):
            text = "{}"
        is_object = value.startswith("{") or parse_object(text) is not None
        self._emit_arguments(text if is_object else value)
        self._whole += is_object

    def _emit_arguments(self, text: str) -> None:
        self._emit(CallArguments(self._started - 1, text))
