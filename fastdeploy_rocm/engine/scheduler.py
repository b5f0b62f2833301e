"""Continuous batching: first come, first served, within a budget of tokens and KV blocks."""

from collections import OrderedDict
from collections.abc import Iterable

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
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        # One that found no room. The search of its prefix is not repeated until blocks are freed.
        self._refused: Sequence | None = None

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
            self._waiting[sequence] = None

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
            self._release(sequence)
            del self._live[sequence]
        self._drop_finished_waiters()

    def drop(self, aborted: Iterable[Sequence]) -> None:
        """As `retire`, and takes these out of the queue, wherever they stand in it."""
        self.retire()
        for sequence in aborted:
            if sequence in self._waiting:
                del self._waiting[sequence], self._live[sequence]

    def restart(self) -> None:
        """Recovers from a step that broke off anywhere: all sequences resume from their tokens."""
        self.blocks.clear()
        self._running, self._refused = [], None
        self._waiting = OrderedDict(self._live)
        for sequence in self._live:
            sequence.notify()

    def _admit(self) -> bool:
        self._drop_finished_waiters()
        if not self._waiting or len(self._running) >= self._max_sequences:
            return False
        sequence = next(iter(self._waiting))
        if sequence is self._refused:
            return False
        table = self.blocks.admit(sequence.token_ids, reusable=sequence.first_output)
        if table is None:
            self._refused = sequence
            return False
        sequence.table, sequence.computed = table, table.published * self.blocks.block_size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        del self._waiting[sequence]
        self._running.append(sequence)
        return True

    def _drop_finished_waiters(self) -> None:
        while self._waiting and (first := next(iter(self._waiting))).finish_reason:
            del self._waiting[first], self._live[first]

    def _release(self, sequence: Sequence) -> None:
        self.blocks.release(sequence.table)
        self._refused = None

    def _preempt(self) -> None:
        """The newest sequence gives up its blocks, and is recomputed later to the same bits."""
        sequence = self._running.pop()
        self._release(sequence)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
        self.preemptions += 1
