"""Starts the engine's process, and mirrors its sequences here, where their text is made."""

import asyncio
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine import messages
from fastdeploy_rocm.engine.channel import LENGTH, Failed, frame, python_command
from fastdeploy_rocm.engine.messages import (
    Abort,
    Add,
    Administer,
    Administered,
    Heartbeat,
    Progress,
    Ready,
    Start,
)
from fastdeploy_rocm.engine.outputs import RequestOutput
from fastdeploy_rocm.engine.request import Request
from fastdeploy_rocm.validation import FieldError
from fastdeploy_rocm.worker.step import ChunkResult

from .errors import ApiError
from .metrics import Metrics

# After this long without a heartbeat, the engine counts as unhealthy.
SILENCE_SECONDS = 10


class Generation:
    """One call's outputs, as they come."""

    def __init__(self, unfinished: int, constraint_field: str) -> None:
        self.constraint_field = constraint_field
        self.ids: list[int] = []
        self.arrival = time.monotonic()
        self.started = asyncio.Event()
        self._unfinished = unfinished
        self._outputs: list[RequestOutput] = []
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def add(self, output: RequestOutput) -> None:
        self._outputs.append(output)
        self._unfinished -= output.finished
        self._news.set()

    def fail(self, error: ApiError) -> None:
        if self._unfinished:
            self._error = self._error or error
        self._news.set()
        self.started.set()

    async def __aiter__(self) -> AsyncIterator[list[RequestOutput]]:
        """Each list holds all that has come since the last."""
        while self._unfinished or self._outputs:
            if self._outputs:
                outputs, self._outputs = self._outputs, []
                yield outputs
            elif self._error:
                raise self._error
            else:
                self._news.clear()
                await self._news.wait()


@dataclass(slots=True)
class _Prompt:
    generation: Generation
    request: Request
    first_id: int
    started: float | None = None
    first_token: float | None = None
    last_tokens: dict[int, float] = field(default_factory=dict)
    tokens: int = 0


class EngineClient:
    def __init__(self, config: EngineConfig, metrics: Metrics) -> None:
        self._config, self._metrics = config, metrics
        self._live: dict[int, _Prompt] = {}  # by the ids of unfinished completions
        self._next_id = 0
        self._answers: dict[int, asyncio.Future[Administered]] = {}
        self._healthy_until = 0.0
        self._missed_beats = 0
        self._refusal: ApiError | None = ApiError(503, "the model is still loading")
        self._ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                python_command("fastdeploy_rocm.engine.process", str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a terminal's Ctrl-C is for us alone
            )

    @property
    def is_healthy(self) -> bool:
        return self._refusal is None and time.monotonic() < self._healthy_until

    async def ready(self) -> Ready:
        return await self._ready

    async def run(self) -> NoReturn:
        """Handles the engine's messages. Raises ValueError, with the cause, when it ends."""
        reader, self._writer = await asyncio.open_unix_connection(
            sock=self._socket.dup(), limit=1 << 22
        )
        self._send(Start(self._config.model_dump(exclude_unset=True)))
        tasks = asyncio.ensure_future(self._listen(reader)), asyncio.ensure_future(self._watch())
        try:
            cause = await next(asyncio.as_completed(tasks))
            self.refuse_all(f"the engine has stopped: {cause}")
            raise ValueError(cause)
        finally:
            for task in tasks:
                task.cancel()
            self.refuse_all("the engine has stopped")
            self._writer.close()

    async def _listen(self, reader: asyncio.StreamReader) -> str:
        """Returns why the engine has ended."""
        decode = msgspec.msgpack.Decoder(messages.FromEngine).decode
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                message = decode(await reader.readexactly(size))
                if isinstance(message, Failed):
                    return message.message
                self._handle(message)
        status = await asyncio.to_thread(self._process.wait)
        cause = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        hint = ", perhaps for lack of memory" if status == -9 else ""
        return f"the engine's process {cause}{hint}"

    def _handle(self, message: messages.FromEngine) -> None:
        self._missed_beats = 0
        match message:
            case Progress():
                self._advance(message)
            case Heartbeat(is_healthy):
                self._healthy_until = time.monotonic() + SILENCE_SECONDS * is_healthy
            case Ready():
                self._metrics.describe(self._config, message.num_blocks)
                self._refusal = None
                self._healthy_until = time.monotonic() + SILENCE_SECONDS
                self._ready.set_result(message)
            case Administered():
                waiter = self._answers.pop(message.id, None)
                if waiter and not waiter.done():
                    waiter.set_result(message)

    async def _watch(self) -> str:
        """Ends an engine that has been silent for step_timeout, once a request waits for it."""
        limit, beat = self._config.step_timeout, messages.HEARTBEAT_SECONDS
        # Counted, and not read from the clock, which runs on while this process is suspended.
        while (self._missed_beats - 1) * beat <= limit or not (self._live or self._answers):
            await asyncio.sleep(beat)
            self._missed_beats += 1
        self._process.kill()
        timeout = f"step_timeout of {limit:g} s"
        return f"the engine's process is frozen: it has not answered within {timeout}"

    def refuse_all(self, reason: str) -> None:
        self._refusal = ApiError(503, reason)
        for prompt in self._live.values():
            prompt.generation.fail(ApiError(503, reason))
        for waiter in self._answers.values():
            if not waiter.done():
                waiter.set_exception(ApiError(503, reason))

    async def administer(self, action: str, data: object = None) -> Any:
        """The load balancer's answer. Raises ValueError if it refuses."""
        if self._refusal:
            raise ApiError(503, str(self._refusal))
        self._next_id += 1
        waiter = self._answers[self._next_id] = asyncio.get_running_loop().create_future()
        self._send(Administer(self._next_id, action, data))
        answer = await waiter
        if answer.refusal:
            raise ValueError(answer.refusal)
        return answer.result

    def close(self) -> None:
        if self._config.world_size > 1:
            # It then ends its ranks, and tells the other hosts that nothing has failed.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
        self._process.kill()
        self._process.wait()
        self._socket.close()

    @contextmanager
    def generate(self, requests: list[Request], constraint_field: str) -> Iterator[Generation]:
        """Leaving the block aborts what is unfinished."""
        if self._refusal:
            raise ApiError(503, str(self._refusal))
        generation = Generation(len(requests), constraint_field)
        try:
            for request in requests:
                prompt = _Prompt(generation, request, self._next_id)
                self._next_id += request.job.n
                generation.ids += range(prompt.first_id, self._next_id)
                self._live |= dict.fromkeys(range(prompt.first_id, self._next_id), prompt)
                self._send(Add(prompt.first_id, request.job))
                self._metrics.accepted(request.job.max_tokens)
            yield generation
        finally:
            if unfinished := [index for index in generation.ids if self._live.pop(index, None)]:
                self._send(Abort(unfinished))

    def _send(self, message: messages.ToEngine) -> None:
        if not self._writer.is_closing():
            self._writer.write(frame(message))

    def _advance(self, progress: Progress) -> None:
        now = time.monotonic()
        self._metrics.progressed(progress)
        for index, cached in progress.admitted:
            if (prompt := self._live.get(index)) and index == prompt.first_id:
                prompt.started, prompt.request.sequences[0].cached_tokens = now, cached
                prompt.generation.started.set()
                self._metrics.started(
                    now - prompt.generation.arrival, len(prompt.request.job.token_ids), cached
                )
        for index, fault in progress.faults:
            if (prompt := self._live.get(index)) and (
                rules := prompt.request.sequences[index - prompt.first_id].rules
            ):
                rules.fault = fault
        for index, result in progress.results:
            if prompt := self._live.get(index):
                try:
                    self._accept(prompt, index, result, now)
                except FieldError as error:
                    prompt.generation.fail(
                        ApiError(400, str(error), prompt.generation.constraint_field)
                    )
                except ValueError as error:
                    prompt.generation.fail(ApiError(500, str(error)))
                except Exception as error:  # one request's failure must not end the others
                    prompt.generation.fail(ApiError.of(error))

    def _accept(self, prompt: _Prompt, index: int, result: ChunkResult, now: float) -> None:
        request, choice = prompt.request, index - prompt.first_id
        request.sequences[choice].accept(result)
        if result.token_id is None or not (output := request.read(choice)):
            return
        prompt.generation.add(output)
        if output.outputs.finish_reason:
            del self._live[index]
            if request.sequences[choice].interruption:  # by a stop string
                self._send(Abort([index]))

        since_arrival, since_start = now - prompt.generation.arrival, now - (prompt.started or now)
        last, prompt.last_tokens[choice] = prompt.last_tokens.get(choice), now
        prompt.tokens += 1
        self._metrics.token(None if last is None else now - last)
        if prompt.first_token is None:
            prompt.first_token = now
            self._metrics.first_token(since_arrival, since_start)
        if output.finished:
            self._metrics.finished(
                since_arrival, since_start, now - prompt.first_token, prompt.tokens
            )
