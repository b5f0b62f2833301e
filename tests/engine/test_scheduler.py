"""The engine's logic over a worker that keeps token ids where a real one keeps keys and values."""

import zlib
from array import array
from contextlib import suppress
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_rocm.engine.blocks import BlockPool
from fastdeploy_rocm.engine.core import LocalCore
from fastdeploy_rocm.engine.engine import Engine
from fastdeploy_rocm.engine.scheduler import Scheduler
from fastdeploy_rocm.engine.sequence import Sequence
from fastdeploy_rocm.worker.step import ChunkResult, Sampling

SAMPLING = Sampling(0, 0.0, 1.0, 0, 0.0, 1.0, 0.0, 0.0, None, None)


def next_token(context):
    return zlib.crc32(bytes(context)) % 3


class CheckingWorker:
    def __init__(self, block_size, max_sequences, max_tokens, failing_steps=()):
        self.block_size = block_size
        self.limits = (max_sequences, max_tokens)
        self.failing = failing_steps
        self.cache, self.steps = {}, []

    def slot(self, chunk, position):
        return chunk.block_ids[position // self.block_size], position % self.block_size

    def step(self, chunks):
        self.steps.append([chunk.end - chunk.start for chunk in chunks])
        assert len(chunks) <= self.limits[0]
        assert sum(self.steps[-1]) <= self.limits[1]
        if len(self.steps) in self.failing:
            raise KeyboardInterrupt
        # A key depends on all the tokens before it, so that is what a slot holds.
        for chunk in chunks:
            for position in range(chunk.start, chunk.end):
                self.cache[self.slot(chunk, position)] = chunk.token_ids[: position + 1]
        for chunk in chunks:
            for position in range(chunk.end):
                assert self.cache[self.slot(chunk, position)] == chunk.token_ids[: position + 1]
        return [
            ChunkResult([], next_token(list(c.token_ids)) if c.samples else None) for c in chunks
        ]


def make_engine(blocks, block_size, max_sequences=8, max_tokens=64, caching=True, failing=()):
    scheduler = Scheduler(BlockPool(blocks, block_size, caching), max_sequences, max_tokens)
    return Engine(
        LocalCore(CheckingWorker(block_size, max_sequences, max_tokens, failing), scheduler)
    )


def submit(engine, prompt, max_tokens):
    sequence = Sequence(array("i", prompt), len(prompt), SAMPLING, 0, max_tokens, ())
    engine.add([sequence])
    return sequence


def finish(engine, *sequences):
    while not all(sequence.finish_reason for sequence in sequences):
        with suppress(KeyboardInterrupt):
            engine.advance_until(lambda: all(sequence.finish_reason for sequence in sequences))


@settings(max_examples=300)
@given(
    requests=st.lists(
        st.tuples(
            st.lists(st.integers(0, 1), min_size=1, max_size=20),
            st.integers(1, 12),
            st.integers(0, 5),
        ),
        min_size=1,
        max_size=10,
    ),
    block_size=st.integers(1, 6),
    spare=st.integers(0, 6),
    max_sequences=st.integers(1, 6),
    max_tokens=st.integers(1, 30),
    caching=st.booleans(),
    failing=st.sets(st.integers(1, 30), max_size=2),
)
def test_every_sequence_reads_its_own_keys_and_returns_its_blocks(
    requests, block_size, spare, max_sequences, max_tokens, caching, failing
):
    blocks = spare + max(-(-(len(prompt) + new) // block_size) for prompt, new, _ in requests)
    engine = make_engine(blocks, block_size, max_sequences, max_tokens, caching, failing)
    sequences = []
    for prompt, new, event in requests:
        sequences.append(submit(engine, prompt, new))
        if event == 0:
            finish(engine, sequences[len(sequences) // 2])
        elif event == 1:
            sequences[len(sequences) // 2].abort()
    finish(engine, *sequences, submit(engine, [0], 1))

    for (prompt, new, _), sequence in zip(requests, sequences, strict=True):
        expected = list(prompt)
        for _ in range(sequence.output_length if sequence.finish_reason == "abort" else new):
            expected.append(next_token(expected))
        assert list(sequence.token_ids) == expected
    assert engine.core.scheduler.blocks.num_free == blocks


def test_a_long_prompt_is_chunked_beside_a_decode():
    engine = make_engine(100, 4, max_tokens=10, caching=False)
    finish(engine, submit(engine, [1], 4), submit(engine, [0] * 25, 1))
    assert engine.core.runner.steps == [[1, 9], [1, 9], [1, 7], [1]]


def test_a_shared_prefix_is_computed_once_even_within_a_step():
    engine = make_engine(100, 4)
    sequences = [submit(engine, [1] * 12, 1), submit(engine, [1] * 9 + [0], 1)]
    finish(engine, *sequences)
    sequences.append(submit(engine, [1] * 12, 1))
    finish(engine, *sequences)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 8, 8]
    assert engine.core.runner.steps == [[12, 2], [4]]


def test_the_oldest_cached_prefix_is_evicted_first_and_from_its_end():
    engine = make_engine(7, 1)
    for prompt in ([0, 0, 0], [1, 1, 1], [2, 2]):
        finish(engine, submit(engine, prompt, 1))
    again = [submit(engine, [0, 0, 0, 0], 1), submit(engine, [2, 2, 2], 1)]
    finish(engine, *again)
    assert [sequence.cached_tokens for sequence in again] == [2, 2]


def test_without_a_prefix_cache_freed_blocks_are_used_before_new_ones():
    engine = make_engine(1000, 2, caching=False)
    for _ in range(5):
        finish(engine, submit(engine, [0] * 5, 2))
    assert {block for block, _ in engine.core.runner.cache} == {0, 1, 2}


def test_dropped_sequences_give_up_their_places_and_blocks_at_once():
    engine = make_engine(100, 4, max_sequences=1)
    running, first, middle, last = (submit(engine, [token], 2) for token in range(4))
    engine.advance_until(lambda: running.output_length)
    for sequence in (running, middle):
        sequence.abort()
    engine.core.drop([running, middle])
    assert engine.core.load == (0, 2, 100)
    finish(engine, first, last)
    assert (first.output_length, middle.output_length, last.output_length) == (2, 0, 2)


def test_a_sequence_that_finds_no_room_is_tried_again_only_when_blocks_are_freed():
    engine = make_engine(4, 16)
    blocks = engine.core.scheduler.blocks
    with mock.patch.object(blocks, "admit", wraps=blocks.admit) as admit:
        finish(engine, submit(engine, [0] * 20, 10), submit(engine, [1] * 40, 1))
    assert admit.call_count == 3
