"""A SentencePiece model, with the tokens that the files beside it add or mark as special."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import BaseModel, Field, RootModel
from sentencepiece import SentencePieceProcessor

from fastdeploy_rocm.checkpoint import Checkpoint

if TYPE_CHECKING:
    from llguidance import TokenizerWrapper

_SPACE = "\u2581"
_TokenId = Annotated[int, Field(ge=0, lt=1 << 24)]


class _Token(BaseModel):
    content: str
    special: bool = False


class _Options(BaseModel):
    added_tokens_decoder: dict[_TokenId, _Token] = {}
    additional_special_tokens: list[str | _Token] | None = None
    tokenizer_class: str | None = None
    add_bos_token: bool | None = None
    legacy: bool | None = None  # unless false, text after a special token starts a new sentence


class _AddedTokens(RootModel[dict[str, _TokenId]]):
    pass


@dataclass(frozen=True)
class _GrammarView:
    """The attributes that llguidance reads."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    encode: Callable[[bytes], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)


def _read_options(checkpoint: Checkpoint, file: str) -> _Options:
    return checkpoint.read(file, _Options) if checkpoint.has(file) else _Options()


def _within_a_sentence(model: SentencePieceProcessor) -> SentencePieceProcessor:
    """The model for text that continues other text, and so keeps its spaces as they are."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # slow to import

    proto = ModelProto.FromString(model.serialized_model_proto())
    proto.normalizer_spec.add_dummy_prefix = proto.normalizer_spec.remove_extra_whitespaces = False
    return SentencePieceProcessor(model_proto=proto.SerializeToString())


class SentencePieces:
    """The library encodes. Text is decoded from a table of bytes, which grammars share."""

    def __init__(self, checkpoint: Checkpoint, file: str, special_tokens: dict[str, str]) -> None:
        path = checkpoint.folder / file
        try:
            self._model = SentencePieceProcessor(str(path))
            pieces = self._model.id_to_piece(list(range(len(self._model))))
        except (OSError, RuntimeError, ValueError) as error:
            raise ValueError(f"{path} is not a usable SentencePiece model: {error}") from None
        self._inner = _within_a_sentence(self._model)
        options = _read_options(checkpoint, "tokenizer_config.json")
        added = {token.content: index for index, token in options.added_tokens_decoder.items()}
        if checkpoint.has("added_tokens.json"):
            added |= checkpoint.read("added_tokens.json", _AddedTokens).root
        added.pop("", None)
        self._ids = {piece: index for index, piece in enumerate(pieces)} | added
        self.size = max(self._ids.values()) + 1

        model, mapped = self._model, _read_options(checkpoint, "special_tokens_map.json")
        listed = [
            token for each in (options, mapped) for token in each.additional_special_tokens or ()
        ]
        special = {
            *special_tokens.values(),
            *(token if isinstance(token, str) else token.content for token in listed),
            *(token.content for token in options.added_tokens_decoder.values() if token.special),
            *(text for i, text in enumerate(pieces) if model.is_control(i) or model.is_unknown(i)),
        } & self._ids.keys()
        self.special_ids = frozenset(self._ids[text] for text in special)
        whole = sorted(special | added.keys(), key=len, reverse=True)
        self._whole_tokens = re.compile(f"({'|'.join(map(re.escape, whole))})")

        self._bytes = {
            index: bytes([int(piece[3:5], 16)])
            if model.is_byte(index)
            else piece.replace(_SPACE, " ").encode()
            for index, piece in enumerate(pieces)
        } | {self._ids[text]: text.encode() for text in whole if self._ids[text] >= len(pieces)}
        self._adds_space = model.normalize("a").startswith(_SPACE)
        self._later = self._inner if options.legacy is False else model
        adds_bos = options.add_bos_token
        if adds_bos is None:
            adds_bos = (options.tokenizer_class or "").startswith("Llama")
        bos = self._ids.get(special_tokens.get("bos_token", ""), model.bos_id())
        self._start = [bos] if adds_bos and bos >= 0 else []

    def token_to_id(self, text: str) -> int | None:
        return self._ids.get(text)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids = list(self._start) if add_special_tokens else []
        for index, part in enumerate(self._whole_tokens.split(text)):
            model = self._later if index else self._model
            ids += [self._ids[part]] if index % 2 else model.encode(part)
        return ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        skipped = self.special_ids if skip_special_tokens else ()
        spelled = self._spell(token for token in token_ids if token not in skipped)
        text = spelled.decode(errors="replace")
        return text.removeprefix(" ") if self._adds_space else text

    def _spell(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(self._bytes.get(token, b"") for token in token_ids)

    def for_grammars(self, size: int, end_id: int) -> "TokenizerWrapper":
        from llguidance import TokenizerWrapper

        tokens = [self._bytes.get(index, b"") for index in range(size)]
        ordinary = {text: i for i, text in enumerate(tokens) if i not in self.special_ids}

        def encode(text: bytes) -> list[int]:
            ids = self._inner.encode(text.decode(errors="replace"))
            if self._spell(ids) == text and self.special_ids.isdisjoint(ids):
                return ids
            # The model normalised the text or took it for a special token, and a grammar is exact.
            return [ordinary[byte] for byte in (bytes([each]) for each in text) if byte in ordinary]

        special = [index for index in self.special_ids if index < size]
        return TokenizerWrapper(_GrammarView(tokens, special, end_id, encode))
