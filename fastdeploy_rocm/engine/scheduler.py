"""Continuous batching: first come, first served, within a budget of tokens and KV blocks."""

from collections import deque

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.worker.facts import Facts
from fastdeploy_rocm.worker.step import Chunk, ChunkResult

from .blocks import BlockPool
from .sequence import Sequence

Step = list[tuple[Sequence, Chunk]]


class Scheduler:
    """Every sequence must fit the cache alone, so that the oldest one always advances."""

    def __init__(self, blocks: BlockPool, max_sequences: int, max_tokens: int) -> None:
        self.blocks = blocks
        self.preemptions = 0
        self._max_sequences, self._max_tokens = max_sequences, max_tokens
        self._live: dict[Sequence, None] = {}  # in order of arrival, as are the two queues
        self._running: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()

    @classmethod
    def of(cls, config: EngineConfig, facts: Facts) -> "Scheduler":
        blocks = BlockPool(facts.num_blocks, config.block_size, config.enable_prefix_caching)
        return cls(blocks, config.max_num_seqs, facts.max_step_tokens)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._live

    @property
    def has_room(self) -> bool:
        return len(self._live) < self._max_sequences

    def backlog(self, per_sequence: int) -> int:
        """The tokens that are still to be computed, and that many more for each sequence."""
        done = sum(sequence.computed for sequence in self._running)
        return sum(len(sequence.token_ids) + per_sequence for sequence in self._live) - done

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        if sequence not in self._live:
            self._live[sequence] = None
            self._waiting.append(sequence)

    def schedule(self) -> Step:
        """Running sequences go first, so only the newest of them can be in mid-prompt."""
        self.retire()
        step: Step = []
        budget = self._max_tokens
        while budget and (len(step) < len(self._running) or self._admit()):
            sequence = self._running[len(step)]
            if not self.blocks.grow(sequence.table, len(sequence.token_ids)):
                self._preempt()
                continue
            chunk = sequence.next_chunk(budget)
            # Offered before they are computed: within a layer, all of a step's keys are written
            # before any is read, so even sequences admitted in this step can share them.
            self.blocks.publish(sequence.table, sequence.token_ids, chunk.end)
            step.append((sequence, chunk))
            budget -= chunk.end - chunk.start
        return step

    def complete(self, step: Step, results: list[ChunkResult]) -> None:
        for (sequence, chunk), result in zip(step, results, strict=True):
            sequence.record(chunk, result)
        self.retire()

    def retire(self) -> None:
        """Frees the blocks of running sequences that have ended or were aborted."""
        for sequence in [sequence for sequence in self._running if sequence.finish_reason]:
            self._running.remove(sequence)
            self.blocks.release(sequence.table)
            del self._live[sequence]
        self._drop_finished_waiters()

    def drop_aborted(self) -> None:
        """As `retire`, and for the whole queue too."""
        self.retire()
        for sequence in filter(lambda each: each.finish_reason, self._waiting):
            del self._live[sequence]
        self._waiting = deque(filter(self._live.__contains__, self._waiting))

    def restart(self) -> None:
        """Recovers from a step that broke off anywhere: all sequences resume from their tokens."""
        self.blocks.clear()
        self._running = []
        self._waiting = deque(self._live)
        for sequence in self._live:
            sequence.notify()

    def _admit(self) -> bool:
        self._drop_finished_waiters()
        if not self._waiting or len(self._running) >= self._max_sequences:
            return False
        sequence = self._waiting[0]
        table = self.blocks.admit(sequence.token_ids, reusable=sequence.first_output)
        if table is None:
            return False
        sequence.table, sequence.computed = table, table.published * self.blocks.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._running.append(self._waiting.popleft())
        return True

    def _drop_finished_waiters(self) -> None:
        while self._waiting and self._waiting[0].finish_reason:
            del self._live[self._waiting.popleft()]

    def _preempt(self) -> None:
        """The newest sequence gives up its blocks, and is recomputed later to the same bits."""
        sequence = self._running.pop()
        self.blocks.release(sequence.table)
        self._waiting.appendleft(sequence)
        self.preemptions += 1
