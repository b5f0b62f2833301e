"""Compares the server with the offline API on the same prompts, taking turns.

Also measures constrained output, the stall that a long prompt causes, and the idle server's CPU.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.entrypoints.bench.workloads import text_prompts

FASTDEPLOY = str(Path(sys.executable).with_name("fastdeploy"))
INPUT, OUTPUT = 32, 64
# It cannot be completed within OUTPUT tokens, so every reply has the same length.
ITEM = {"type": "object", "properties": {"topic": {"type": "string"}, "year": {"type": "integer"}}}
SCHEMA = {"type": "array", "minItems": 40, "items": ITEM | {"required": ["topic", "year"]}}


@contextmanager
def served(model: str) -> Iterator[tuple[str, int]]:
    """A server's URL and process id."""
    command = [FASTDEPLOY, "serve", model, "--port", "0", "--no-enable-prefix-caching"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            urls = (re.search(r"http://\S+", line) for line in server.stderr)
            yield next(filter(None, urls))[0], server.pid
        finally:
            server.terminate()


def over_http(
    url: str, streams: int, input_len: int = INPUT, output_len: int = OUTPUT, **fields: Any
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        extra, result = Path(folder, "extra.yaml"), Path(folder, "result.json")
        extra.write_text(json.dumps(fields))
        flags = (
            f"--base-url {url} --dataset-name text --num-prompts {streams} --ignore-eos "
            f"--random-input-len {input_len} --random-output-len {output_len} "
            "--temperature 0 --save-detailed"
        )
        files = "--hyperparameter-path", str(extra), "--result-filename", str(result)
        subprocess.run(
            [FASTDEPLOY, "bench", "serve", *flags.split(), *files], check=True, capture_output=True
        )
        facts = json.loads(result.read_text())
    if facts["total_output_tokens"] != streams * output_len:
        raise SystemExit(f"tokens are missing: {facts['errors']}")
    return facts


def offline(llm: LLM, streams: int) -> dict[str, Any]:
    assert llm.tokenizer
    prompts, start = text_prompts(llm.tokenizer, streams, INPUT), time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=OUTPUT, temperature=0, ignore_eos=True), False)
    return {"output_throughput": streams * OUTPUT / (time.perf_counter() - start)}


def compare(llm: LLM, url: str, streams: int, rounds: int) -> None:
    ways: dict[str, Callable[[], dict[str, Any]]] = {
        "offline": partial(offline, llm, streams),
        "HTTP": partial(over_http, url, streams),
        "HTTP with a schema": partial(over_http, url, streams, guided_json=SCHEMA),
    }
    rates = [[way()["output_throughput"] for way in ways.values()] for _ in range(rounds)]
    for name, own in zip(ways, zip(*rates, strict=True), strict=True):
        every = ", ".join(f"{rate:.1f}" for rate in own)
        print(f"{streams} streams, {name}: {max(own):.1f} output tokens/s ({every})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with served(arguments.model) as (url, pid):
        llm = LLM(arguments.model, enable_prefix_caching=False)
        for streams in (16, 64):
            compare(llm, url, streams, arguments.rounds)

        with ThreadPoolExecutor(1) as pool:
            stream = pool.submit(over_http, url, 1, output_len=300)
            time.sleep(2)
            wait = over_http(url, 1, input_len=4000, output_len=1)["ttfts"][0]
        gap = max(stream.result()["itls"][0])
        print(f"4,000 prompt tokens took {wait:.1f} s, and stalled a stream for {gap:.2f} s")

        processes = [front := psutil.Process(pid), *front.children()]
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(10)
        used = sum(sum(each.cpu_times()[:2]) for each in processes) - before
        print(f"Idle: {used / 10:.1%} of a core")


if __name__ == "__main__":
    main()
