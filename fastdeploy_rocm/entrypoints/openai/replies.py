"""Outputs as OpenAI's replies. A whole reply is the sum of the pieces that a stream would send."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastdeploy_rocm.engine.outputs import RequestOutput, TokenLogprobs
from fastdeploy_rocm.engine.request import Request

from .parsers import CallArguments, CallStart, Content, Event, Reasoning, ReplyParser
from .protocol import Body, ChatBody, CompletionBody, Object

TokenBytes = Callable[[int], bytes]
IMPOSSIBLE = -9999.0  # OpenAI's log-probability for it, since JSON has no infinity


def _spelling(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _merge(total: Object, piece: Object) -> None:
    """Text is kept as a list of parts, so that a long reply takes linear time."""
    for name, value in piece.items():
        if value is None:
            total.setdefault(name, None)
        elif name in ("text", "content", "reasoning_content", "arguments") and isinstance(
            value, str
        ):
            total.setdefault(name, _Parts()).append(value)
        elif name == "tool_calls":
            calls = total.setdefault(name, [])
            for call in value:
                calls += [{}] * (call["index"] == len(calls))
                _merge(calls[call["index"]], {key: call[key] for key in call if key != "index"})
        elif isinstance(value, dict):
            total[name] = total.get(name) or {}
            _merge(total[name], value)
        elif isinstance(value, list):
            total.setdefault(name, []).extend(value)
        else:
            total[name] = value


class _Parts(list[str]):
    pass


def _joined(value: Any) -> Any:
    if isinstance(value, _Parts):
        return "".join(value)
    if isinstance(value, dict):
        return {
            name: [*map(_joined, each)] if name == "tool_calls" else _joined(each)
            for name, each in value.items()
        }
    return value


class Reply(ABC):
    prefix: str
    chunk_object: str
    whole_object: str
    constraint_field = ""  # the one that asked for a grammar
    is_bulky = False  # one output may bring a whole prompt's scores

    def __init__(
        self, body: Body, model: str, requests: list[Request], token_bytes: TokenBytes
    ) -> None:
        self.body, self.requests, self._token_bytes = body, requests, token_bytes
        self._head = {
            "id": f"{self.prefix}-{body.request_id or uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = sum(len(request.job.token_ids) for request in requests)
        self._completion_tokens = self._reasoning_tokens = self._cached_tokens = 0
        self._begun: set[int] = set()
        self._totals: dict[int, Object] = {}
        self._arrival = time.monotonic()

    @abstractmethod
    def _piece(self, index: int, output: RequestOutput, is_first: bool) -> Object:
        """What an output adds to its choice."""

    def _choice(self, output: RequestOutput) -> Object:
        index = output.prompt_index * self.body.n + output.outputs.index
        self._completion_tokens += len(output.outputs.token_ids)
        is_first = index not in self._begun
        self._begun.add(index)
        if is_first and output.outputs.index == 0:
            self._cached_tokens += output.num_cached_tokens
        return self._piece(index, output, is_first)

    def _token_ids(self, output: RequestOutput, is_first: bool) -> Object:
        if not self.body.return_token_ids:
            return {}
        prompt = (
            {"prompt_token_ids": output.prompt_token_ids, "prompt_tokens": output.prompt}
            if is_first
            else {}
        )
        return prompt | {"completion_token_ids": output.outputs.token_ids}

    def _usage(self) -> Object:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def _chunk(self, choices: list[Object], with_usage: bool) -> Object:
        usage = self._usage() if with_usage else None
        return {**self._head, "object": self.chunk_object, "choices": choices, "usage": usage}

    def chunks(self, output: RequestOutput) -> list[Object]:
        choice = self._choice(output)
        choice["arrival_time"] = time.monotonic() - self._arrival
        return [self._chunk([choice], self.body.stream_options.continuous_usage_stats)]

    def last_chunks(self) -> list[Object]:
        return [self._chunk([], True)] if self.body.stream_options.include_usage else []

    def add(self, output: RequestOutput) -> None:
        choice = self._choice(output)
        _merge(self._totals.setdefault(choice["index"], {}), choice)

    def whole(self) -> Object:
        choices = [_joined(self._totals[index]) for index in sorted(self._totals)]
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self._usage(),
        }

    def _ranked(self, scores: TokenLogprobs, count: int) -> list[tuple[bytes, float]]:
        """The token that stands there, then the `count` best."""
        best = sorted(
            (token for token in scores if scores[token].rank <= count),
            key=lambda token: scores[token].rank,
        )
        return [
            (self._token_bytes(token), max(IMPOSSIBLE, scores[token].logprob))
            for token in (next(iter(scores)), *best)
        ]


class CompletionReply(Reply):
    prefix, chunk_object, whole_object = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(
        self,
        body: CompletionBody,
        model: str,
        requests: list[Request],
        token_bytes: TokenBytes,
        echoes: list[str],
    ) -> None:
        super().__init__(body, model, requests, token_bytes)
        self._echoes = echoes
        self.is_bulky = body.echo and body.logprobs is not None
        self._offsets: dict[int, int] = {}

    def _piece(self, index: int, output: RequestOutput, is_first: bool) -> Object:
        new, body = output.outputs, self.body
        if body.max_tokens == 0:  # the prompt's scores came with a token that was not asked for
            self._completion_tokens -= len(new.token_ids)
            new.text, new.token_ids, new.logprobs, new.finish_reason = "", [], [], "length"
        echoes = body.echo and is_first
        logprobs = None
        if body.logprobs is not None:
            rows: list[TokenLogprobs | None] = list(new.logprobs or ())
            if echoes:
                rows[:0] = self.requests[output.prompt_index].result().prompt_logprobs or ()
            logprobs = self._logprobs(index, rows, output.prompt_token_ids[0], body.logprobs)
        text = self._echoes[output.prompt_index] + new.text if echoes else new.text
        choice = {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": new.finish_reason,
        }
        return choice | self._token_ids(output, is_first)

    def _logprobs(
        self, index: int, rows: list[TokenLogprobs | None], first_id: int, count: int
    ) -> Object:
        table: Object = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        offset = self._offsets.get(index, 0)
        for row in rows:
            ranked = self._ranked(row, count) if row else []
            token, logprob = ranked[0] if ranked else (self._token_bytes(first_id), None)
            table["tokens"].append(_spelling(token))
            table["token_logprobs"].append(logprob)
            table["top_logprobs"].append({_spelling(each): value for each, value in ranked} or None)
            table["text_offset"].append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in token)  # the characters that it begins
        self._offsets[index] = offset
        return table


@dataclass
class _Turn:
    parser: ReplyParser
    unsorted_tokens: int = 0  # since the last that was reasoning


class ChatReply(Reply):
    prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"
    body: ChatBody

    def __init__(
        self,
        body: ChatBody,
        model: str,
        request: Request,
        token_bytes: TokenBytes,
        parser: Callable[[], ReplyParser],
    ) -> None:
        super().__init__(body, model, [request], token_bytes)
        self._turns = [_Turn(parser()) for _ in range(body.n)]

    def _piece(self, index: int, output: RequestOutput, is_first: bool) -> Object:
        new, turn = output.outputs, self._turns[index]
        events = turn.parser.feed(new.text)
        reason: str | None = new.finish_reason
        if reason:
            events += turn.parser.finish()
        if reason == "stop" and turn.parser.calls_are_whole:
            reason = "tool_calls"

        delta: Object = {"role": "assistant"} if is_first else {}
        turn.unsorted_tokens += len(new.token_ids)
        for event in events:
            self._add_event(delta, event)
            if isinstance(event, Reasoning):
                self._reasoning_tokens += turn.unsorted_tokens
                turn.unsorted_tokens = 0
        if not events:
            delta["content"] = ""
        if self.body.return_token_ids:
            delta |= self._token_ids(output, is_first)
        logprobs = (
            None if new.logprobs is None else {"content": [*map(self._logprob, new.logprobs)]}
        )
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def _add_event(self, delta: Object, event: Event) -> None:
        match event:
            case Content(text):
                delta["content"] = delta.get("content", "") + text
            case Reasoning(text):
                delta["reasoning_content"] = delta.get("reasoning_content", "") + text
            case CallStart(index) | CallArguments(index) if (
                index and not self.body.parallel_tool_calls
            ):
                pass
            case CallStart(index, name):
                call = {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                delta.setdefault("tool_calls", []).append(
                    call | {"function": {"name": name, "arguments": ""}}
                )
            case CallArguments(index, text):
                calls = delta.setdefault("tool_calls", [])
                if not calls or calls[-1]["index"] != index:
                    calls.append({"index": index, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += text

    def _logprob(self, scores: TokenLogprobs) -> Object:
        own, *best = (
            {"token": _spelling(token), "logprob": logprob, "bytes": list(token)}
            for token, logprob in self._ranked(scores, self.body.top_logprobs or 0)
        )
        return own | {"top_logprobs": best}

    def chunks(self, output: RequestOutput) -> list[Object]:
        """Clients expect the role in a chunk of its own, and time the first token by the next."""
        (chunk,) = super().chunks(output)
        (choice,) = chunk["choices"]
        if "role" not in choice["delta"]:
            return [chunk]
        delta = {"role": choice["delta"].pop("role"), "content": ""}
        opening = choice | {"delta": delta, "logprobs": None, "finish_reason": None}
        return [chunk | {"choices": [opening]}, chunk]

    def whole(self) -> Object:
        reply = super().whole()
        for choice in reply["choices"]:
            message = choice["message"] = choice.pop("delta")
            message["content"] = message.get("content") or (None if "tool_calls" in message else "")
        return reply
