"""A scheduler for each replica of attention, and the choice of replica for each sequence."""

from collections import OrderedDict

from .core import Load
from .scheduler import Scheduler
from .sequence import Sequence

# What one more running sequence weighs in that choice, in prompt tokens.
SEQUENCE_TOKENS = 64


class Replicas:
    def __init__(self, schedulers: list[Scheduler]) -> None:
        self.schedulers = schedulers
        # A sequence gets its replica only when one has room, since by then more is known.
        self._queue: OrderedDict[Sequence, None] = OrderedDict()

    @property
    def load(self) -> Load:
        return Load(
            sum(each.num_running for each in self.schedulers),
            sum(each.num_waiting for each in self.schedulers) + len(self._queue),
            sum(each.blocks.num_free for each in self.schedulers),
        )

    def add(self, sequence: Sequence) -> None:
        self._queue[sequence] = None

    def place(self) -> None:
        """Gives each sequence to the replica with the least work once it has that one too."""
        if not (self._queue and any(each.has_room for each in self.schedulers)):
            return
        backlogs = {each: each.backlog(SEQUENCE_TOKENS) for each in self.schedulers}
        while self._queue and (free := [each for each in self.schedulers if each.has_room]):
            sequence = next(iter(self._queue))
            if not sequence.finish_reason and not any(sequence in each for each in self.schedulers):
                tokens = sequence.token_ids
                work = {
                    each: len(tokens) - each.blocks.cached_length(tokens, sequence.first_output)
                    for each in free
                }
                best = min(free, key=lambda each: backlogs[each] + work[each])
                best.add(sequence)
                backlogs[best] += work[best] + SEQUENCE_TOKENS
            del self._queue[sequence]

    def drop(self, aborted: list[Sequence]) -> None:
        for sequence in aborted:
            self._queue.pop(sequence, None)
        for scheduler in self.schedulers:
            scheduler.drop(aborted)

    def restart(self) -> None:
        for scheduler in self.schedulers:
            scheduler.restart()
