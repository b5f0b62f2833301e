"""Sends requests on a schedule, and times their streams."""

import asyncio
import math
import random
import resource
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from time import perf_counter

from tqdm import tqdm

from fastdeploy_rocm.entrypoints.client import Client

from .serve_settings import Traffic


@dataclass
class Outcome:
    """Times are in seconds. A failed request has only its error."""

    error: str = ""
    text: str = ""
    input_len: int = 0
    output_len: int = 0
    ttft: float = 0.0
    e2el: float = 0.0
    itl: list[float] = field(default_factory=list)

    @property
    def tpot(self) -> float | None:
        return (self.e2el - self.ttft) / (self.output_len - 1) if self.output_len > 1 else None


def arrival_times(traffic: Traffic, count: int, seed: int) -> list[float]:
    """Seconds from the start, with gamma-distributed gaps."""
    rng, mean, shape = random.Random(seed), 1 / traffic.request_rate, traffic.burstiness
    is_even = mean == 0 or math.isinf(shape)
    gaps = (mean if is_even else rng.gammavariate(shape, mean / shape) for _ in range(count - 1))
    return list(accumulate(gaps, initial=0.0))


async def send_all(
    client: Client, url: str, bodies: list[bytes], traffic: Traffic, seed: int
) -> tuple[list[Outcome], float]:
    """Each request's outcome, and the seconds that all took."""
    _allow_many_sockets()
    slots = asyncio.Semaphore(traffic.max_concurrency or len(bodies))
    times, tasks = arrival_times(traffic, len(bodies), seed), []
    with tqdm(total=len(bodies), desc="Requests", leave=False, disable=None) as progress:

        async def send(body: bytes) -> Outcome:
            try:
                return await _time_request(client, url, body)
            except (ValueError, ConnectionError) as error:
                return Outcome(error=str(error))
            finally:
                slots.release()
                progress.update()

        start = perf_counter()
        for body, time in zip(bodies, times, strict=True):
            # Also when there is no wait, so that the request before gets under way.
            await asyncio.sleep(max(0.0, start + time - perf_counter()))
            await slots.acquire()
            tasks.append(asyncio.create_task(send(body)))
        return await asyncio.gather(*tasks), perf_counter() - start


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 files is about the default number of requests."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


async def _time_request(client: Client, url: str, body: bytes) -> Outcome:
    pieces, stamps, usage = [], [], None
    start = end = perf_counter()
    async for chunk in client.stream(url, body):
        end = perf_counter()
        usage = chunk.usage or usage
        if chunk.choices:
            choice = chunk.choices[0]
            text = choice.reasoning + choice.content
            # A token may have no text, but the empty chunks that open and close a stream are none.
            if text or not (choice.delta.role or choice.finish_reason):
                pieces.append(text)
                stamps.append(end)
    if usage is None:
        raise ConnectionError("the stream held no usage, so its tokens cannot be counted")
    return Outcome(
        text="".join(pieces),
        input_len=usage.prompt_tokens,
        output_len=usage.completion_tokens,
        ttft=(stamps[0] if stamps else end) - start,
        e2el=end - start,
        itl=[after - before for before, after in pairwise(stamps)],
    )
