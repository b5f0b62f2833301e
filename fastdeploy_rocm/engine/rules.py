"""Which tokens may come next, given a grammar, bad words and a budget for reasoning."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from .grammar import Grammars, explain

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class Thinking:
    """The tags around free reasoning, which a grammar does not apply to."""

    opener: tuple[int, ...]
    closer: tuple[int, ...]
    is_open: bool  # the prompt has opened it; else the output may, with its first token
    max_tokens: int | None = None


@dataclass(frozen=True)
class RuleSpec:
    grammar: str | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    thinking: Thinking | None = None

    @cached_property
    def _endings(self) -> dict[int, dict[tuple[int, ...], int]]:
        """The last tokens of the bad words, by the number of tokens before and by those tokens."""
        found: dict[int, dict[tuple[int, ...], int]] = {}
        for word in self.bad_words:
            heads = found.setdefault(len(word) - 1, {})
            heads[word[:-1]] = heads.get(word[:-1], 0) | 1 << word[-1]
        return found

    def banned_after(self, token_ids: Sequence[int]) -> int:
        banned = 0
        for length, heads in self._endings.items():
            banned |= heads.get(tuple(token_ids[max(0, len(token_ids) - length) :]), 0)
        return banned


def _bits(token_ids: Iterable[int]) -> int:
    return sum(1 << token for token in set(token_ids))


class Rules:
    """One completion's state. Masks are integers here, with bit i for token i."""

    def __init__(self, spec: RuleSpec, grammars: Grammars, compiled: "LLMatcher | None") -> None:
        self._spec, self._grammars, self._compiled = spec, grammars, compiled
        self.fault: str | None = None
        self._start()

    def _start(self) -> None:
        thinking = self._spec.thinking
        self._phase: Literal["undecided", "thinking", "answer"] = "answer"
        if thinking:
            self._phase = "thinking" if thinking.is_open else "undecided"
        self._matcher: LLMatcher | None = None
        self._forced: Sequence[int] = ()
        self._tail = b""
        self._seen = 0

    def mask(self, token_ids: Sequence[int], prompt_length: int) -> bytes | None:
        """None allows every token. After a `fault`, no token is allowed."""
        if self._seen < 0:
            self._start()
        # Negative meanwhile, so that after an interruption all is read again.
        seen, self._seen = self._seen, -1
        for token in token_ids[prompt_length + seen :]:
            self._consume(token)
        self._seen = len(token_ids) - prompt_length

        size = self._grammars.vocab_size
        allowed = everything = (1 << size) - 1
        thinking = self._spec.thinking
        if thinking and self._phase == "thinking" and not self._forced:
            spent = thinking.max_tokens is not None and self._seen >= thinking.max_tokens
            self._forced = thinking.closer if spent else ()
        if self._forced:
            allowed = _bits(self._forced[:1])
        elif self._compiled is None:
            allowed &= ~self._spec.banned_after(token_ids)
        elif self._phase == "thinking":
            allowed &= ~_bits(self._grammars.end_ids)  # or the reply would stop with no answer
        else:
            allowed = self._grammar_mask()
            if thinking and self._phase == "undecided":
                allowed |= _bits(thinking.opener[:1])
        return None if allowed == everything else allowed.to_bytes(-(-size // 32) * 4, "little")

    def _grammar(self) -> "LLMatcher | None":
        if self._matcher is None and self._compiled is not None:
            self._matcher = self._compiled.deep_copy()
        return self._matcher

    def _grammar_mask(self) -> int:
        matcher = self._grammar()
        assert matcher is not None
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_error():
            self.fault = f"the grammar cannot be followed further: {explain(matcher.get_error())}"
            return 0
        return allowed & ((1 << self._grammars.vocab_size) - 1)

    def _consume(self, token: int) -> None:
        thinking, self._forced = self._spec.thinking, self._forced[1:]
        if thinking and self._phase == "undecided":
            matcher = self._grammar()
            if not matcher and self._grammars.vocabulary.decode_bytes([token]).isspace():
                return  # GLM writes a newline before the tag
            # The first token of a longer tag may just as well begin an answer.
            is_sure = len(thinking.opener) == 1 or (
                matcher and not matcher.validate_tokens([token])
            )
            if token == thinking.opener[0] and is_sure:
                self._phase, self._forced = "thinking", thinking.opener[1:]
                return
            self._phase = "answer"
        if thinking and self._phase == "thinking":
            # By text, since a tag can be spelled with other tokens than its own.
            decode = self._grammars.vocabulary.decode_bytes
            closer, text = decode(list(thinking.closer)), self._tail + decode([token])
            self._tail = text[-len(closer) :]
            if closer in text:
                self._phase, self._forced = "answer", ()
        elif matcher := self._grammar():
            matcher.consume_token(token)
