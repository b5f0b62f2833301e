"""The time around the model for one generated token, at two lengths of output or of queue.

No model runs. Each case is brought to its size, and then timed over the tokens that follow.
"""

import argparse
import tempfile
import timeit
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, count, cycle, islice

import numpy as np
import tokenizers

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.engine.blocks import BlockPool
from fastdeploy_rocm.engine.job import Job
from fastdeploy_rocm.engine.outputs import CompletionOutput
from fastdeploy_rocm.engine.ranks.protocol import PackedChunk
from fastdeploy_rocm.engine.replicas import Replicas
from fastdeploy_rocm.engine.request import Request, TextOptions
from fastdeploy_rocm.engine.scheduler import Scheduler
from fastdeploy_rocm.engine.sequence import Sequence
from fastdeploy_rocm.engine.text_stream import Detokenizer, StopStrings
from fastdeploy_rocm.engine.tokenizer import Tokenizer
from fastdeploy_rocm.entrypoints.bench.workloads import sample_text
from fastdeploy_rocm.entrypoints.openai import parsers
from fastdeploy_rocm.entrypoints.openai.protocol import CompletionBody, StreamOptions
from fastdeploy_rocm.entrypoints.openai.replies import CompletionReply
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.worker.sampler import Sampler
from fastdeploy_rocm.worker.staging import BatchBuilder
from fastdeploy_rocm.worker.step import Chunk, ChunkResult, Sampling

TIMED_TOKENS, ROUNDS = 200, 5
BLOCK, VOCAB, ENDLESS = 64, 2048, 1 << 24
GREEDY = Sampling(0, 0.0, 1.0, 0, 0.0, 1.0, 0.0, 0.0, None, None)
STOPS = ["\nUser:", " the end of it", "<|stop|>"]

Tokens = Iterator[object]
"""Does one token's work for each item."""


@cache
def tokenizer() -> Tokenizer:
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([sample_text()], VOCAB, 1, show_progress=False)
    with tempfile.TemporaryDirectory() as folder:
        trained.save(f"{folder}/tokenizer.json")
        return Tokenizer(Checkpoint.open(folder))


def prose() -> Iterator[int]:
    """Every round of the timing meets the same tokens."""
    return cycle(tokenizer().encode(sample_text())[:TIMED_TOKENS])


def words() -> Iterator[str]:
    return (word.replace("\n", " ").replace('"', "'") for word in map(tokenizer().text_of, prose()))


def after(size: int, tokens: Tokens) -> Tokens:
    next(islice(tokens, size - 1, None))
    return tokens


def sequence(*prompt: int) -> Sequence:
    return Sequence(array("i", prompt), len(prompt), GREEDY, 0, ENDLESS, ())


def request(index: int = 0) -> Request:
    job = Job([1], 1, GREEDY, 0, ENDLESS, (), None)
    return Request(index, None, job, [sequence(1)], TextOptions(tokenizer(), STOPS, False, {}))


def scheduler(*sequences: Sequence, tokens: int = ENDLESS, running: int = 1) -> Scheduler:
    made = Scheduler(BlockPool(tokens // BLOCK, BLOCK, True), running, ENDLESS)
    for each in sequences:
        made.add(each)
    return made


def steps(scheduler: Scheduler) -> Iterator[Sequence]:
    while step := scheduler.schedule():
        scheduler.complete(step, [ChunkResult([], 1)] * len(step))
        yield step[0][0]


def scheduling(size: int) -> Tokens:
    return after(size, steps(scheduler(sequence(1))))


def scheduling_before_a_preempted_one(size: int) -> Tokens:
    """The one that waits finds `size` of its tokens cached, and no room for the rest."""
    common, rest = [1] * size, 2 * TIMED_TOKENS * ROUNDS
    both = (sequence(*common, *[token] * rest) for token in (2, 3))
    return steps(scheduler(*both, tokens=size + 2 * rest - BLOCK, running=2))


def scheduling_a_queue(size: int) -> Tokens:
    """Each token ends its sequence, as a stop string does in the server, and another arrives."""
    queue = scheduler(*(sequence(1) for _ in range(size)))
    for stopped in steps(queue):
        stopped.abort()
        queue.drop([stopped])
        queue.add(sequence(1))
        yield stopped


def placing_a_queue(size: int) -> Tokens:
    replicas = Replicas([scheduler(), scheduler()])
    for _ in range(size):
        replicas.add(sequence(1))
    for each in cycle(replicas.schedulers):
        replicas.place()
        stopped = next(steps(each))
        stopped.abort()
        replicas.drop([stopped])
        replicas.add(sequence(1))
        yield stopped


def detokenising(size: int) -> Tokens:
    return after(size, map(Detokenizer(tokenizer(), 1).add, prose()))


def matching_stops(size: int) -> Tokens:
    return after(size, map(StopStrings(STOPS).add, words()))


def making_outputs(size: int) -> Tokens:
    own = request()

    def read(token: int) -> object:
        own.sequences[0].accept(ChunkResult([], token))
        return own.read(0)

    return after(size, map(read, prose()))


def parsing(opening: str, size: int) -> Tokens:
    reasoning, tools = parsers.REASONING_FORMATS["qwen3"], parsers.TOOL_FORMATS["hermes"]
    parser = parsers.ReplyParser(reasoning, "may_open", tools, {"f": None})
    return after(size, map(parser.feed, chain([opening], words())))


def streaming_usage(size: int) -> Tokens:
    """One call has a tenth as many prompts as the size, since it may have only 1,024."""
    requests = [request(index) for index in range(size // 10)]
    body = CompletionBody(stream_options=StreamOptions(continuous_usage_stats=True))
    reply = CompletionReply(body, "m", requests, bytes, [])
    output = replace(requests[0].result(), choices=[CompletionOutput(0, "a", [1])])
    return (reply.chunks(output) for _ in count())


def decode_chunk(size: int, sampling: Sampling = GREEDY) -> Chunk:
    tokens, blocks = array("i", islice(prose(), size)), array("i", range(-(-size // BLOCK)))
    return Chunk(tokens, 1, size - 1, size - 1, size, blocks, sampling, ())


def staging(size: int) -> Tokens:
    """As on one of several ranks, to which the chunk is sent."""
    chunk = decode_chunk(size)
    builder = BatchBuilder(ops.cpu(), 1, 1, len(chunk.block_ids), BLOCK)
    return (builder.build([PackedChunk.of(chunk).unpack()]) for _ in count())


def sampling(penalty: float, size: int) -> Tokens:
    """With the kernel, which for a penalty reads every earlier token."""
    chunk = decode_chunk(size, replace(GREEDY, repetition_penalty=penalty))
    logits = ops.share_array(np.zeros((1, VOCAB), np.float32))
    sampler = Sampler(ops.cpu(), lambda rows: rows, 1, size, VOCAB)
    return (sampler(logits, [chunk]) for _ in count())


CASES: dict[str, Callable[[int], Tokens]] = {
    "Scheduler, by output": scheduling,
    "Scheduler, by a preempted output": scheduling_before_a_preempted_one,
    "Scheduler, by queue": scheduling_a_queue,
    "Two replicas, by queue": placing_a_queue,
    "Detokeniser": detokenising,
    "Stop strings": matching_stops,
    "Both, and the output object": making_outputs,
    "Parser, reasoning": partial(parsing, "<think>"),
    "Parser, content": partial(parsing, ""),
    "Parser, arguments": partial(parsing, '<tool_call>{"name": "f", "arguments": {"a": "'),
    "Chunk with usage, by prompts": streaming_usage,
    "Staging": staging,
    "Sampler": partial(sampling, 1.0),
    "Sampler, with a penalty": partial(sampling, 1.1),
}


def microseconds(tokens: Tokens) -> float:
    rounds = timeit.repeat(tokens.__next__, number=TIMED_TOKENS, repeat=ROUNDS)
    return 1e6 * min(rounds) / TIMED_TOKENS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="The smaller of the two sizes.")
    size = max(10, parser.parse_args().size)
    ops.set_num_threads(1)
    print(f"{'Microseconds a token':34}{size:10,}{10 * size:10,}{'ratio':>8}")
    for name, case in CASES.items():
        small, large = (microseconds(case(each)) for each in (size, 10 * size))
        print(f"{name:34}{small:10.1f}{large:10.1f}{large / small:8.2f}", flush=True)
