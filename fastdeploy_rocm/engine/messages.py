"""What a front end and its engine's process say to each other: MessagePack after a length."""

import struct
from typing import Any

import msgspec

from fastdeploy_rocm.worker.step import ChunkResult

from .job import Job

LENGTH = struct.Struct("<Q")
HEARTBEAT_SECONDS = 1.0


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Start(_Message):
    settings: dict[str, Any]


class Add(_Message):
    first_id: int  # the job's completions are numbered from here
    job: Job


class Abort(_Message):
    ids: list[int]


class Ready(_Message):
    device: str
    vocab_size: int
    max_model_len: int
    num_blocks: int


class Failed(_Message):
    message: str


class Heartbeat(_Message):
    step_seconds: float  # for how long the current step has run


class Progress(_Message):
    admitted: list[tuple[int, int]]  # with their cached tokens
    results: list[tuple[int, ChunkResult]]
    faults: list[tuple[int, str]]  # of grammars
    running: int
    waiting: int
    free_blocks: int


ToEngine = Start | Add | Abort
FromEngine = Ready | Failed | Heartbeat | Progress


def frame(message: _Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
