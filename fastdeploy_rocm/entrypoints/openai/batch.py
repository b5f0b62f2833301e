"""Answers a file in OpenAI's batch format, a line for each line and in the same order."""

import asyncio
import codecs
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from typing import BinaryIO

import msgspec
import uvloop
from tqdm import tqdm

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.validation import FieldError

from .backend import Backend
from .errors import ApiError
from .protocol import Object, parse_json
from .service import CHAT, COMPLETIONS
from .settings import ReplyConfig

MAX_LINE_BYTES = 8 << 20
# Finished lines that may wait for an earlier one, for each that runs.
REORDERED = 16


def _lines(source: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Those that are not blank, with their numbers. One that is too long is cut short."""
    for number, line in enumerate(iter(lambda: source.readline(MAX_LINE_BYTES + 1), b""), 1):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = source.readline(MAX_LINE_BYTES)
        if line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, line


def _path(entry: Object) -> str:
    if str(entry.get("method", "POST")).upper() != "POST":
        raise FieldError("method", "method must be POST")
    if entry.get("url") not in (CHAT, COMPLETIONS):
        raise FieldError("url", f"url must be {CHAT} or {COMPLETIONS}")
    return entry["url"]


async def _answer(backend: Backend, room: asyncio.Semaphore, number: int, line: bytes) -> Object:
    result: Object = {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": None, "error": None}
    try:
        if len(line) > MAX_LINE_BYTES:
            raise ApiError(413, f"the line is longer than {MAX_LINE_BYTES} bytes")
        entry = parse_json(line)
        if not isinstance(entry, dict):
            raise FieldError("", "a line must be a JSON object")
        result["custom_id"] = entry.get("custom_id")
        async with room:
            reply = await asyncio.to_thread(
                backend.service.prepare, _path(entry), entry.get("body")
            )
            status, body = 200, await backend.whole(reply)
    except Exception as error:
        refusal = ApiError.of(error)
        status, body = refusal.status, refusal.body()
        result["error"] = body["error"] | {"message": f"line {number}: {refusal}"}
    return result | {
        "response": {"status_code": status, "request_id": body.get("id"), "body": body}
    }


def run_batch(
    engine: EngineConfig,
    options: ReplyConfig,
    source: BinaryIO,
    open_target: Callable[[], BinaryIO],
) -> tuple[int, int]:
    """Returns the numbers of lines answered and of those that failed."""
    files, width = Backend.read_files(engine), 2 * engine.max_num_seqs * engine.replicas

    async def answer_all(backend: Backend) -> tuple[int, int]:
        room, pending = asyncio.Semaphore(width), deque[asyncio.Future[Object]]()
        total = failed = 0
        with (
            open_target() as target,
            tqdm(desc="Answering", unit="line", leave=False, disable=None) as bar,
        ):

            async def write_first() -> None:
                nonlocal total, failed
                result = await pending.popleft()
                target.write(msgspec.json.encode(result) + b"\n")
                target.flush()
                total, failed = total + 1, failed + (result["error"] is not None)
                bar.update()

            for number, line in _lines(source):
                pending.append(asyncio.ensure_future(_answer(backend, room, number, line)))
                if len(pending) >= REORDERED * width:
                    await write_first()
            while pending:
                await write_first()
        return total, failed

    async def run() -> tuple[int, int]:
        backend = Backend(engine, options, files)
        return await backend.run(lambda _: answer_all(backend))

    return uvloop.run(run())
