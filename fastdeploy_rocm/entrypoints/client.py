"""A streaming client for OpenAI-compatible servers.

A request that the server finds wrong raises ValueError. Any other failure raises ConnectionError,
which is a ConnectionRefusedError if nothing answers. Every message is one line.
"""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec

CONNECT_SECONDS = 60
MAX_ERROR_BYTES = 1 << 16
MAX_ERROR_CHARACTERS = 400


class _Delta(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for the same


class Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta = msgspec.field(default_factory=_Delta)
    finish_reason: str | None = None

    @property
    def content(self) -> str:
        return self.text or self.delta.content or ""

    @property
    def reasoning(self) -> str:
        return self.delta.reasoning_content or self.delta.reasoning or ""


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int


class Chunk(msgspec.Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


_decode_chunk = msgspec.json.Decoder(Chunk).decode


def route(is_chat: bool) -> str:
    return "/chat/completions" if is_chat else "/completions"


def request_body(model: str, prompt: object, is_chat: bool, fields: Mapping[str, Any]) -> bytes:
    """A request for a stream that ends in its usage. The prompt of a chat is its messages."""
    body = {**fields, "model": model, "messages" if is_chat else "prompt": prompt}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid Unicode") from None


class Client:
    """Make it inside the event loop, and close it with `aclose`."""

    def __init__(self, api_key: str | None = None) -> None:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        key = (
            api_key
            or os.environ.get("OPENAI_API_KEY")
            or os.environ.get("FD_API_KEY", "").split(",")[0]
            or ""
        )
        if key := key.strip():
            if not key.isprintable():
                raise ValueError("the API key holds a control character")
            headers["Authorization"] = f"Bearer {key}"
        self._session = aiohttp.ClientSession(
            headers=headers,
            # A kept connection may be closed by the server just as it is reused, losing a request.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            # A queued request may wait for any time, and a read timer would be reset by each chunk.
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def first_model(self, api_url: str) -> str:
        url = f"{api_url}/models"
        async with self._request(url) as response:
            content = await response.read()
        try:
            return msgspec.json.decode(content, type=_Models).data[0].id
        except (msgspec.DecodeError, UnicodeError, IndexError):
            raise ConnectionError(f"{url} lists no model") from None

    async def stream(self, url: str, body: bytes) -> AsyncGenerator[Chunk]:
        """The chunks of one answer, each as soon as it arrives."""
        finished, rest = False, b""
        async with self._request(url, body) as response:
            if response.content_type != "text/event-stream":
                raise ConnectionError(f"{url} sent no event stream: {await _complaint(response)}")
            while data := await response.content.readany():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data:"):
                        event = line[5:].strip()
                        if event == b"[DONE]":
                            return
                        if event:
                            chunk = _parse(event)
                            if chunk.choices and chunk.choices[0].finish_reason:
                                finished = True
                            yield chunk
                    elif line.startswith(b"error:"):  # as older llama.cpp servers report one
                        raise _failure(line[6:])
        # Some servers leave out [DONE].
        if not finished:
            raise ConnectionError("the stream ended before the answer did")

    @asynccontextmanager
    async def _request(
        self, url: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method = "GET" if body is None else "POST"
        try:
            request = self._session.request(method, url, data=body, allow_redirects=False)
            async with request as response:
                if response.status != 200:
                    kind = ValueError if response.status in (400, 413, 422) else ConnectionError
                    raise kind(f"{url} answered {response.status}: {await _complaint(response)}")
                yield response
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise ValueError(f"{url!r} is not a valid http:// or https:// address") from None
        except aiohttp.ClientSSLError as error:
            raise ConnectionError(f"no secure connection to {url}: {error.os_error}") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = os.strerror(code) if (code := error.errno or 0) > 0 else error.strerror
            raise ConnectionRefusedError(
                f"nothing answers at {url} ({cause or 'timed out'})"
            ) from None
        except aiohttp.ClientResponseError:
            raise ConnectionError(f"the reply from {url} is not valid HTTP") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            raise ConnectionError(
                f"the connection to {url} broke before the answer ended"
            ) from None


def _parse(event: bytes) -> Chunk:
    try:
        chunk = _decode_chunk(event)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConnectionError(f"the server sent an event that cannot be read: {error}") from None
    if chunk.error is not None:
        raise _failure(event)
    return chunk


def _failure(event: bytes) -> ConnectionError:
    return ConnectionError(f"the server failed in mid-stream: {_message(event)}")


async def _complaint(response: aiohttp.ClientResponse) -> str:
    content = b""
    while data := await response.content.read(MAX_ERROR_BYTES - len(content)):
        content += data
    return _message(content) or response.reason or "no reason given"


def _message(content: bytes) -> str:
    """The words in an error body, whether it has OpenAI's shape, FastAPI's or none."""
    try:
        found = msgspec.json.decode(content)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        found = content.decode(errors="replace")
    for key in ("error", "detail", "message"):
        if isinstance(found, dict):
            found = found.get(key) or found
    words = "".join(each if each.isprintable() else " " for each in str(found)).split()
    return " ".join(words)[:MAX_ERROR_CHARACTERS]
