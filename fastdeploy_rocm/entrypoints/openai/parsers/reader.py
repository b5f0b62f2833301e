"""Reads text that is still arriving.

Each read is a generator that yields until the text decides its result. A parser made of them
reads as if it had the whole reply, never goes back, and cannot tell how the text was split.
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

from fastdeploy_rocm.engine.text_stream import start_of_partial

type Read[T] = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Mismatch(Exception):
    """The text is not what the format has here, or it has ended."""


class Reader:
    """Keeps what it has read, so that text which only looked like markup can be given back."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._kept: list[str] = []
        self._sink: Sink = self._kept.append

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self) -> None:
        self._ended = True

    def release(self) -> str:
        """All that was read since the last release."""
        text = "".join(self._kept)
        self._kept.clear()
        return text

    @contextmanager
    def diverted(self, sink: Sink) -> Iterator[None]:
        """Hands text to `sink` as it is read, instead of keeping it."""
        before, self._sink = self._sink, sink
        try:
            yield
        finally:
            self._sink = before

    def captured(self, read: Read[None]) -> Read[str]:
        """The text that `read` covers, which also stays kept."""
        start = len(self._kept)
        yield from read
        return "".join(self._kept[start:])

    def peek(self) -> Read[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, *options: str) -> Read[str]:
        """Reads the first of `options` that comes next, and returns it, or else ""."""
        for option in options:
            while (ahead := self._text[self._at : self._at + len(option)]) != option:
                if self._ended or not option.startswith(ahead):
                    break
                yield
            else:
                return self._advance(self._at + len(option))
        return ""

    def expect(self, *options: str) -> Read[str]:
        if not (found := (yield from self.take(*options))):
            raise Mismatch
        return found

    def run(self, characters: re.Pattern[str]) -> Read[str]:
        """Reads all that a pattern of the form `[...]*` matches."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            pieces.append(self._advance(match.end() if match else self._at))
            if self._at < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def space(self) -> Read[str]:
        return self.run(_SPACE)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Read[str]:
        """Hands `sink` what is kept and the text before a marker; returns that, or "" at the end.

        The marker and the whitespace before it stay kept.
        """
        pattern = re.compile("|".join(map(re.escape, markers))) if markers else None
        sink(self.release())
        while not (match := pattern and pattern.search(self._text, self._at)):
            rest = self._text[self._at :]
            if self._ended or not markers:
                self._advance(len(self._text))
                sink(self.release())
                if self._ended:
                    return ""
            else:
                self._pass(rest[: min(start_of_partial(rest, marker) for marker in markers)], sink)
            yield
        self._pass(self._text[self._at : match.start()], sink)
        return self._advance(match.end())

    def _pass(self, text: str, sink: Sink) -> None:
        end = self._at + len(text)
        if words := text.rstrip():
            self._advance(self._at + len(words))
            sink(self.release())
        self._advance(end)

    def _advance(self, end: int) -> str:
        piece, self._at = self._text[self._at : end], end
        if piece:
            self._sink(piece)
        return piece
