"""A checkpoint's tokenizer, with the special tokens and chat templates beside it."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import tokenizers
from pydantic import BaseModel

from fastdeploy_rocm.checkpoint import SENTENCEPIECE_MODELS, Checkpoint
from fastdeploy_rocm.config import EngineConfig

from .chat_template import read_template
from .sentence_pieces import SentencePieces

if TYPE_CHECKING:
    from llguidance import TokenizerWrapper

_FILES = ("tokenizer.json", *SENTENCEPIECE_MODELS)
_SPECIAL_NAMES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _Templates(BaseModel):
    chat_template: str | list[_NamedTemplate] | None = None


class _TokenizerJson:
    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.folder / "tokenizer.json"
        try:
            self._json = path.read_text("utf-8-sig")
            parts = tokenizers.Tokenizer.from_str(self._json)
            parts.truncation = parts.padding = None
            self._backend = parts.compile()
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{path} is not a usable tokenizer: {error}") from None
        added = self._backend.added_tokens
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.token_to_id = self._backend.token_to_id
        self.decode = self._backend.decode

    @property
    def size(self) -> int:
        return max(self._backend.get_vocab().values(), default=-1) + 1

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def for_grammars(self, size: int, end_id: int) -> str:
        return self._json


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        file = next(filter(checkpoint.has, _FILES), None)
        if file is None:
            raise ValueError(f"'{checkpoint.name}' has no tokenizer.json or tokenizer.model")
        self.special_tokens = _special_tokens(checkpoint)
        self.chat_templates = _chat_templates(checkpoint)
        self._backend = backend = (
            SentencePieces(checkpoint, file, self.special_tokens)
            if file in SENTENCEPIECE_MODELS
            else _TokenizerJson(checkpoint)
        )
        self.special_ids = backend.special_ids
        self.text_of = cache(lambda token: backend.decode([token], False))

    @classmethod
    def of(cls, config: EngineConfig, checkpoint: Checkpoint) -> "Tokenizer | None":
        """The one that the settings name, or else the model's if it has one."""
        if config.tokenizer:
            return cls(Checkpoint.open(config.tokenizer))
        return cls(checkpoint) if any(map(checkpoint.has, _FILES)) else None

    @property
    def size(self) -> int:
        """One more than the largest id."""
        return self._backend.size

    @property
    def eos_id(self) -> int | None:
        return self._backend.token_to_id(self.special_tokens.get("eos_token", ""))

    def for_grammars(self, size: int, end_id: int) -> "str | TokenizerWrapper":
        """What llguidance makes a vocabulary of `size` ids from."""
        return self._backend.for_grammars(size, end_id)

    def special_among(self, texts: Iterable[str]) -> dict[int, str]:
        """Those of the texts that are special tokens, by id."""
        ids = {self._backend.token_to_id(text): text for text in texts}
        return {token: ids[token] for token in self.special_ids if token in ids}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._backend.encode(text, add_special_tokens)

    def decode(self, token_ids: list[int], skip_special_tokens: bool = True) -> str:
        return self._backend.decode(token_ids, skip_special_tokens)


def _special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    tokens: dict[str, str] = {}
    for file in filter(checkpoint.has, ("special_tokens_map.json", "tokenizer_config.json")):
        content = checkpoint.read_json(file)
        for name in _SPECIAL_NAMES:
            token: Any = content.get(name)
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str):
                tokens[name] = token
    return tokens


def _chat_templates(checkpoint: Checkpoint) -> dict[str, str]:
    if checkpoint.has("chat_template.jinja"):
        return {"default": read_template(checkpoint.folder / "chat_template.jinja")}
    if not checkpoint.has("tokenizer_config.json"):
        return {}
    found = checkpoint.read("tokenizer_config.json", _Templates).chat_template or []
    if isinstance(found, str):
        return {"default": found}
    return {entry.name: entry.template for entry in found}
