"""Checks JSON text, whole or as it arrives."""

import json
import re
from string import hexdigits
from typing import Any

from .reader import Mismatch, Read, Reader

_SPACE = re.compile(r"[ \t\n\r]*")
_UNESCAPED = re.compile(r'[^"\\\x00-\x1f]*')
_WORD = re.compile(r"[-+.0-9a-zE]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CLOSERS = {"{": "}", "[": "]"}


def parse_value(text: str) -> Any:
    """Raises ValueError unless `text` holds a value that can be written out again."""
    try:
        value = json.loads(text)
        # Python also reads NaN and lone surrogates, which JSON and UTF-8 cannot carry.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None
    return value


def parse_object(text: str) -> dict[str, Any] | None:
    try:
        value = parse_value(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def read_string(reader: Reader) -> Read[None]:
    yield from reader.expect('"')
    while True:
        yield from reader.run(_UNESCAPED)
        if (yield from reader.expect('"', "\\")) == '"':
            return
        if (yield from reader.expect(*'"\\/bfnrtu')) == "u":
            for _ in range(4):
                yield from reader.expect(*hexdigits)


def read_value(reader: Reader) -> Read[None]:
    # A stack and not recursion, since the model chooses the depth.
    closers: list[str] = []
    while True:
        if opener := (yield from reader.take(*_CLOSERS)):
            closers.append(_CLOSERS[opener])
        elif (yield from reader.peek()) == '"':
            yield from read_string(reader)
        elif not _SCALAR.fullmatch((yield from reader.run(_WORD))):
            raise Mismatch
        while closers:
            yield from reader.run(_SPACE)
            if not (yield from reader.take(closers[-1])):
                break
            closers.pop()
            opener = ""
        if not closers:
            return
        if not opener:
            yield from _punctuation(reader, ",")
        if closers[-1] == "}":
            yield from read_string(reader)
            yield from _punctuation(reader, ":")


def _punctuation(reader: Reader, mark: str) -> Read[None]:
    yield from reader.run(_SPACE)
    yield from reader.expect(mark)
    yield from reader.run(_SPACE)
