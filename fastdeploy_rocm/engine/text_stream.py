"""Output tokens as text, in pieces that are safe to show at once."""

from collections.abc import Sequence

from .tokenizer import Tokenizer

REPLACEMENT = "\ufffd"
# No character spans more tokens than this, so waiting longer would only grow the window.
MAX_PENDING_TOKENS = 16


class Detokenizer:
    """Holds back a character until all its bytes have come.

    A token's text depends on its neighbour (SentencePiece drops a leading space), so each one is
    decoded in a short window that starts with the text before it.
    """

    def __init__(self, tokenizer: Tokenizer, last_prompt_id: int) -> None:
        self._tokenizer = tokenizer
        self._window: list[int] = []
        self._context = 0  # leading tokens of the window whose text is out
        self._sent = 0  # characters of the window's text that are out
        if REPLACEMENT not in tokenizer.decode([last_prompt_id]):
            self.add(last_prompt_id)

    def add(self, token_id: int) -> str:
        if token_id in self._tokenizer.special_ids:
            return ""
        self._window.append(token_id)
        text = self._tokenizer.decode(self._window)
        if text.endswith(REPLACEMENT) and len(self._window) - self._context < MAX_PENDING_TOKENS:
            piece = text.rstrip(REPLACEMENT)[self._sent :]
            self._sent += len(piece)
            return piece
        if text.endswith(REPLACEMENT):
            # Tokens that straddle characters, or invalid bytes: the last few may yet be completed.
            piece = text[self._sent : -1]
            self._window = self._window[-4:]
            self._context = len(self._window)
            self._sent = max(0, len(self._tokenizer.decode(self._window)) - 1)
            return piece
        piece = text[self._sent :]
        self._window = self._window[self._context :]
        self._context = len(self._window)
        self._sent = len(self._tokenizer.decode(self._window))
        return piece


class StopStrings:
    """Holds back text that may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_match: bool = False) -> None:
        self._stops, self._keep_match = stops, keep_match
        self._held = ""
        self.matched = False

    def add(self, piece: str) -> str:
        text = self._held + piece
        # The match that ends first, so that the result does not depend on how text was split.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self._held, self.matched = "", True
            return text[: min(matches)[0 if self._keep_match else 1]]
        safe = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
