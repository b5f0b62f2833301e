"""One completion request over ASGI, from its body to its last event."""

import asyncio
from collections.abc import Iterable

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .backend import Backend, collect, off_loop_if
from .engine_client import Generation
from .errors import ApiError
from .protocol import Object, parse_json
from .replies import Reply
from .settings import ServerConfig

BODY_SECONDS = 60
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_encode = msgspec.json.Encoder().encode


def json_response(
    content: Object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(error.status)
    return json_response(error.body(), error.status, headers)


def _events(chunks: Iterable[Object]) -> bytes:
    return b"".join([b"data: " + _encode(chunk) + b"\n\n" for chunk in chunks])


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    too_large = ApiError(413, f"the body is larger than max_body_bytes of {limit}")
    if int(dict(scope["headers"]).get(b"content-length", 0)) > limit:
        raise too_large

    async def read() -> bytes:
        data, more = bytearray(), True
        while more:
            message = await receive()
            data += message.get("body", b"")
            more = message.get("more_body", False)
            if len(data) > limit:
                raise too_large
        return bytes(data)

    try:
        return await asyncio.wait_for(read(), BODY_SECONDS)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None


class Gate:
    """Counts the completions that have been let in and not yet delivered."""

    def __init__(self, backend: Backend, config: ServerConfig) -> None:
        self.backend, self.config = backend, config
        self.open = 0

    def require_room(self) -> None:
        if self.open >= self.config.max_concurrency:
            limit = self.config.max_concurrency
            raise ApiError(
                429, f"the queue is full, with max_concurrency of {limit}; try again soon"
            )


class Exchange(Response):
    """Does all its work when it is sent, so that it can watch for the client's leaving."""

    def __init__(self, gate: Gate, path: str) -> None:
        super().__init__()
        self._gate, self._path, self._held = gate, path, 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._gate.require_room()
            data = await read_body(scope, receive, self._gate.config.max_body_bytes)
            self._gate.require_room()
            self._hold(1)
            answer = asyncio.ensure_future(self._answer(data, send))
            gone = asyncio.ensure_future(receive())  # after the body, only a disconnection can come
            try:
                await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
                response = answer.result() if answer.done() else None
            finally:
                answer.cancel()
                gone.cancel()
        except Exception as error:
            response = error_response(ApiError.of(error))
        finally:
            self._hold(0)
        if response:
            await response(scope, receive, send)

    def _hold(self, completions: int) -> None:
        self._gate.open += completions - self._held
        self._held = completions

    async def _answer(self, data: bytes, send: Send) -> Response | None:
        backend, patience = self._gate.backend, self._gate.config.max_waiting_time
        service = backend.service
        reply = await asyncio.to_thread(lambda: service.prepare(self._path, parse_json(data)))
        self._hold(len(reply.requests) * reply.body.n)
        with backend.engine.generate(reply.requests, reply.constraint_field) as generation:
            if patience >= 0:
                try:
                    await asyncio.wait_for(generation.started.wait(), patience)
                except TimeoutError:
                    raise ApiError(
                        429, f"the request waited max_waiting_time of {patience:g} seconds"
                    ) from None
            if not reply.body.stream:
                return json_response(await collect(reply, generation))
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            ending = await self._stream(reply, generation, send)
        await send({"type": "http.response.body", "body": _events(ending) + b"data: [DONE]\n\n"})
        return None

    @staticmethod
    async def _stream(reply: Reply, generation: Generation, send: Send) -> list[Object]:
        try:
            async for outputs in generation:
                chunks = (chunk for output in outputs for chunk in reply.chunks(output))
                body = await off_loop_if(reply.is_bulky or len(outputs) > 256, _events, chunks)
                await send({"type": "http.response.body", "body": body, "more_body": True})
        except Exception as error:
            return [ApiError.of(error).body()]
        return reply.last_chunks()
