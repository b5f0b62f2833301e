"""A checkpoint's tokenizer.json, with the special tokens and chat templates beside it."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import tokenizers
from pydantic import BaseModel

from fastdeploy_rocm.checkpoint import Checkpoint

from .chat_template import read_template

_SPECIAL_NAMES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _Templates(BaseModel):
    chat_template: str | list[_NamedTemplate] | None = None


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        path = checkpoint.folder / "tokenizer.json"
        try:
            self._backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing more specific
            raise ValueError(f"{path} is not a usable tokenizer: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self.special_tokens = _special_tokens(checkpoint)
        self.chat_templates = _chat_templates(checkpoint)
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        backend = self._backend
        self.text_of = cache(lambda token: backend.decode([token], False))

    @property
    def eos_id(self) -> int | None:
        return self._backend.token_to_id(self.special_tokens.get("eos_token", ""))

    def to_json(self) -> str:
        return self._backend.to_str()

    def special_among(self, texts: Iterable[str]) -> dict[int, str]:
        """Those of the texts that are special tokens, by id."""
        ids = {self._backend.token_to_id(text): text for text in texts}
        return {token: text for token, text in ids.items() if token in self.special_ids}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch form skips the offsets, and lets other threads run.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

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
