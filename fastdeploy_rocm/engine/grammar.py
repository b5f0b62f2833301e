"""Constrained output: schemas, patterns and grammars, compiled by llguidance."""

import json
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from fastdeploy_rocm.validation import FieldError

from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 18
# Given free whitespace, small models pad without end. The other two would admit invalid replies.
_JSON_OPTIONS: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


@dataclass(frozen=True)
class GuidedDecodingParams:
    """Exactly one of these."""

    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: dict[str, Any] | str | None = None

    def __post_init__(self) -> None:
        names = [field.name for field in fields(self)]
        if sum(getattr(self, name) not in (None, False) for name in names) != 1:
            raise ValueError(f"give exactly one of {', '.join(names)}")


def _as_object(value: dict[str, Any] | str) -> dict[str, Any]:
    found = json.loads(value) if isinstance(value, str) else value
    if not isinstance(found, dict):
        raise ValueError("expected a JSON object")
    return found


def _tagged(description: dict[str, Any]) -> str:
    """Free text in which each trigger must go on as one of the structures."""
    from llguidance import StructTag

    try:
        triggers = description["triggers"]
        tags = [
            StructTag(
                trigger=next(filter(each["begin"].startswith, triggers)),
                begin=each["begin"],
                grammar=_as_object(each["schema"]) | {"x-guidance": _JSON_OPTIONS},
                end=each["end"],
            )
            for each in description["structures"]
        ]
        return StructTag.to_grammar(tags, assume_special=False)
    except (KeyError, TypeError, AttributeError, StopIteration, AssertionError):
        raise ValueError(
            "expected 'triggers', and 'structures' with a 'schema', an 'end' and a 'begin' that "
            "starts with a trigger"
        ) from None


def _translate(params: GuidedDecodingParams) -> str:
    from llguidance import LLMatcher, grammar_from

    if params.regex is not None:
        return grammar_from("regex", params.regex)
    if params.choice is not None:
        if not params.choice:
            raise ValueError("there is nothing to choose from")
        # One terminal, which costs the parser the same however many choices there are.
        return grammar_from(
            "lark", "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, params.choice))
        )
    if params.grammar is not None:
        return grammar_from("grammar", params.grammar)
    if params.structural_tag is not None:
        return _tagged(_as_object(params.structural_tag))
    schema = {"type": "object"} if params.json is None else _as_object(params.json)
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), overrides=_JSON_OPTIONS)


def explain(cause: object) -> str:
    """llguidance's message, in terms that mean something to a client."""
    text = " ".join(str(cause).replace("<non-verbose/>", "").split())
    if "coerce_one_of" in text:
        return "the branches of a oneOf may overlap; use anyOf"
    return "it admits no text" if text.startswith("NoExtension") else text[:400]


def _refusal(cause: object) -> FieldError:
    return FieldError("guided_decoding", f"the output cannot be constrained so: {explain(cause)}")


def grammar_source(params: GuidedDecodingParams) -> str:
    try:
        if len(repr(params)) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"it is longer than {MAX_GRAMMAR_CHARACTERS} characters")
        return _translate(params)
    except (ValueError, TypeError, RecursionError) as error:
        raise _refusal(error) from None


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, end_ids: list[int]) -> None:
        self._tokenizer, self.vocab_size, self.end_ids = tokenizer, vocab_size, end_ids
        # Agents send the same schema again and again. Users of a matcher copy it first.
        self.compile = lru_cache(32)(self._compile)

    @cached_property
    def vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if self._tokenizer is None or not self.end_ids:
            raise _refusal("the model has no tokenizer, or no end token")
        try:
            source = self._tokenizer.for_grammars(self.vocab_size, self.end_ids[0])
            return LLTokenizer(source, self.vocab_size, self.end_ids)
        except ValueError as error:
            raise _refusal(f"llguidance cannot use this tokenizer: {error}") from None

    def _compile(self, source: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        # Enough for a thousand optional properties. A mask's time grows with the square of that.
        limits = LLParserLimits(max_items_in_row=5000, verbose_errors=False)
        matcher = LLMatcher(self.vocabulary, source, log_level=0, limits=limits)
        # A grammar that admits nothing shows only at its first mask.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        return matcher
