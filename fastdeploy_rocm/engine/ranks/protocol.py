"""What a supervisor, its ranks and its other hosts say to each other."""

from array import array
from collections.abc import Sequence
from typing import Any, overload

import msgspec

from fastdeploy_rocm.engine.channel import Failed, Message
from fastdeploy_rocm.eplb.orders import Move, Report, Start
from fastdeploy_rocm.worker.budget import CacheBudget
from fastdeploy_rocm.worker.facts import Facts, Rates
from fastdeploy_rocm.worker.step import Chunk, ChunkResult, Sampling

BEAT_SECONDS = 0.25


class _Tail(Sequence[int]):
    """Stands in for a sequence's tokens, of which it holds the run that a step reads."""

    def __init__(self, tokens: "array[int]", first: int, length: int) -> None:
        self._tokens, self._first, self._length = tokens, first, length

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[int]: ...

    def __getitem__(self, index: int | slice) -> int | Sequence[int]:
        if isinstance(index, int):
            return self[index : index + 1 or None][0]
        start, stop, _ = index.indices(self._length)
        assert start >= self._first
        return self._tokens[start - self._first : stop - self._first]


class PackedChunk(msgspec.Struct, array_like=True):
    """A `Chunk` without the earlier tokens, unless penalties need them."""

    tokens: bytes
    first: int
    length: int
    bounds: tuple[int, int, int, int]
    block_ids: bytes
    sampling: Sampling
    banned_ids: tuple[int, ...]
    allowed: bytes | None

    @classmethod
    def of(cls, c: Chunk) -> "PackedChunk":
        first = 0 if c.sampling.has_penalties and c.samples else c.start
        tokens, blocks = array("i", c.token_ids[first : c.end + 1]), array("i", c.block_ids)
        bounds = c.prompt_length, c.start, c.first_output, c.end
        rest = c.sampling, tuple(c.banned_ids), c.allowed
        return cls(tokens.tobytes(), first, len(c.token_ids), bounds, blocks.tobytes(), *rest)

    def unpack(self) -> Chunk:
        tokens = _Tail(array("i", self.tokens), self.first, self.length)
        rest = array("i", self.block_ids), self.sampling, self.banned_ids, self.allowed
        return Chunk(tokens, *self.bounds, *rest)


class Join(Message):
    """From another host."""

    host: int
    settings: dict[str, str]


class Hello(Message):
    rank: int
    pid: int


class Begin(Message):
    settings: dict[str, Any]
    serving: bool
    experts: Start | None
    budget: CacheBudget | None = None  # after a restart: the one that the schedulers have


class Port(Message):
    """Where MPI's other hosts connect to rank 0."""

    name: str


class Run(Message):
    chunks: list[PackedChunk] | None  # None if no replica has any, and only experts move
    move: Move | None


class Measure(Message):
    pass


class Accepted(Message):
    pass


class Stop(Message):
    error: str | None


class Beat(Message):
    pass


class Loaded(Message):
    facts: Facts


class Stepped(Message):
    results: list[ChunkResult]
    experts_read: int
    report: Report | None
    busy_seconds: float  # of the step, without the waits for other ranks; under AFD


class Measured(Message):
    rates: Rates


ToRank = Begin | Port | Run | Measure
ToHost = Accepted | Stop
Reply = Loaded | Stepped | Measured | Port
ToSupervisor = Join | Hello | Beat | Failed | Reply
