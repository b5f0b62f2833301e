"""Sends a server thousands of mixed requests, some of them abandoned or read slowly.

Fails if a reply is lost or differs from an earlier one to that request, or if blocks stay in use.
Prints the server's memory as it goes. Give the server a KV cache small enough to fill.
"""

import argparse
import asyncio
import json
import random
from collections import Counter
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

KINDS = 400  # of request; each recurs, and must get the same reply
SCHEMA = {"type": "array", "items": {"type": "integer"}, "maxItems": 4}
EXTRAS: list[dict[str, Any]] = [
    {},
    {"n": 3},
    {"stop": ["e", "."]},
    {"temperature": 0, "ignore_eos": True},
    {"guided_json": SCHEMA},
    {"repetition_penalty": 1.2, "top_k": 20, "bad_words": ["the"]},
    {"temperature": -1},
]


def make_request(kind: int, max_words: int, max_tokens: int) -> tuple[str, dict[str, Any]]:
    rng = random.Random(kind)
    text = f"Topic {kind % 5}. " * 4 + " ".join(
        map(str, rng.choices(range(99), k=rng.randint(1, max_words)))
    )
    body = {"seed": kind, "max_tokens": rng.randint(1, max_tokens), **rng.choice(EXTRAS)}
    if kind % 2:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    return "/v1/completions", body | {"prompt": text, "logprobs": rng.choice([None, 2])}


async def read_texts(
    response: aiohttp.ClientResponse, is_stream: bool, pause: float
) -> dict[int, str]:
    choices = []
    if is_stream:
        line = b""
        async for line in (each async for each in response.content if each.strip()):
            if line.strip() != b"data: [DONE]":
                choices += json.loads(line[6:])["choices"]
                await asyncio.sleep(pause)
        if line.strip() != b"data: [DONE]":
            raise RuntimeError("a stream ended early")
    else:
        choices = (await response.json())["choices"]
    texts: dict[int, str] = {}
    for choice in choices:
        part = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get(
            "content"
        )
        texts[choice["index"]] = texts.get(choice["index"], "") + (part or "")
    return texts


async def soak(arguments: argparse.Namespace) -> None:
    server, rng = psutil.Process(arguments.pid), random.Random(0)
    numbers, outcomes = iter(range(1, arguments.requests + 1)), Counter[str]()
    replies: dict[int, dict[int, str]] = {}
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=900)

    async def metrics() -> dict[str, float]:
        async with session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {s.name.removeprefix("fastdeploy:"): s.value for f in families for s in f.samples}

    async def ask(kind: int, is_stream: bool, pause: float) -> str:
        path, body = make_request(kind, arguments.max_words, arguments.max_tokens)
        async with session.post(path, json=body | {"stream": is_stream}) as response:
            if response.status != (400 if body.get("temperature") == -1 else 200):
                raise RuntimeError(f"status {response.status}: {await response.text()}")
            if response.status == 400:
                return "refused as invalid"
            texts = await read_texts(response, is_stream, pause)
        if replies.setdefault(kind, texts) != texts:
            raise RuntimeError(f"request {kind} got another reply than before")
        return "read slowly" if pause and is_stream else "answered"

    async def client() -> None:
        for number in numbers:
            call = ask(rng.randrange(KINDS), rng.random() < 0.6, 0.1 * (rng.random() < 0.1))
            try:
                outcome = await asyncio.wait_for(
                    call, rng.uniform(0, 3) if rng.random() < 0.2 else None
                )
            except TimeoutError:
                outcome = "abandoned"
            outcomes[outcome] += 1
            if number % (arguments.requests // 10) == 0:
                sizes = [
                    f"{each.memory_info().rss / 1e6:.0f}" for each in (server, *server.children())
                ]
                usage = (await metrics())["gpu_cache_usage_perc"]
                print(
                    f"{number} requests: {' + '.join(sizes)} MB, cache {usage:.0%} in use",
                    flush=True,
                )

    async with aiohttp.ClientSession(
        arguments.url, connector=connector, timeout=timeout
    ) as session:
        await asyncio.gather(*(client() for _ in range(arguments.connections)))
        await asyncio.sleep(2)
        now = await metrics()
    free, blocks = now["free_gpu_block_num"], now["max_gpu_block_num"]
    print(f"{dict(outcomes)}; {free:.0f} of {blocks:.0f} blocks free")
    if free != blocks or now["num_requests_waiting"]:
        raise SystemExit("the server still holds requests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--pid", type=int, required=True, help="The server's process.")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--connections", type=int, default=256)
    parser.add_argument("--max-words", type=int, default=60)
    parser.add_argument("--max-tokens", type=int, default=64)
    asyncio.run(soak(parser.parse_args()))


if __name__ == "__main__":
    main()
