"""What the server's front end and its engine's process say to each other."""

from typing import Any

from fastdeploy_rocm.eplb.orders import Stats
from fastdeploy_rocm.worker.facts import RoleTimes
from fastdeploy_rocm.worker.step import ChunkResult

from .channel import Failed, Message
from .job import Job

HEARTBEAT_SECONDS = 1.0


class Start(Message):
    settings: dict[str, Any]


class Add(Message):
    first_id: int  # the job's completions are numbered from here
    job: Job


class Abort(Message):
    ids: list[int]


class Administer(Message):
    id: int
    action: str
    data: Any


class Administered(Message):
    id: int
    result: Any
    refusal: str | None


class Ready(Message):
    device: str
    vocab_size: int
    max_model_len: int
    num_blocks: int  # of each replica


class Heartbeat(Message):
    is_healthy: bool  # no step has outlasted step_timeout, and no ranks are being restarted


class Progress(Message):
    admitted: list[tuple[int, int]]  # with their cached tokens
    results: list[tuple[int, ChunkResult]]
    faults: list[tuple[int, str]]  # of grammars
    running: int
    waiting: int
    free_blocks: int
    eplb: Stats | None = None
    roles: RoleTimes | None = None


ToEngine = Start | Add | Abort | Administer
FromEngine = Ready | Failed | Heartbeat | Progress | Administered
