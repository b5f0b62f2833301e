"""What schedules sequences and runs their steps: this process, or a job of ranks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fastdeploy_rocm.eplb.balancer import Balancer
from fastdeploy_rocm.worker.facts import Facts, Rates, RoleTimes
from fastdeploy_rocm.worker.step import Chunk, ChunkResult

from .scheduler import Scheduler, Step
from .sequence import Sequence

if TYPE_CHECKING:
    from fastdeploy_rocm.worker.model_runner import ModelRunner

Done = list[tuple[Sequence, Chunk, ChunkResult]]
Announce = Callable[[Step], None] | None


class Load(NamedTuple):
    running: int
    waiting: int
    free_blocks: int


class Core(Protocol):
    """One thread at a time may call these, but for `is_ready`, `wake` and `close`."""

    @property
    def facts(self) -> Facts: ...

    @property
    def balancer(self) -> Balancer | None: ...

    @property
    def roles(self) -> RoleTimes: ...

    @property
    def is_ready(self) -> bool:
        """False from a rank's failure until `advance` has restarted the ranks."""

    @property
    def load(self) -> Load: ...

    def add(self, sequence: Sequence) -> None: ...

    def advance(self, announce: Announce = None) -> Done:
        """Starts what steps it can, announcing each first, and records those that end next."""

    def wake(self) -> None:
        """There is something to add, so `advance` should not wait if a replica is idle."""

    def drop(self, aborted: list[Sequence]) -> None:
        """Frees their places at once, so that `load` no longer counts them."""

    def restart(self) -> None:
        """Recovers from an `advance` that broke off anywhere."""

    def experts_read(self) -> int: ...

    def measure_rates(self) -> Rates: ...

    def close(self) -> None: ...


def record(scheduler: Scheduler, step: Step, results: list[ChunkResult]) -> Done:
    scheduler.complete(step, results)
    return [(*entry, result) for entry, result in zip(step, results, strict=True)]


class LocalCore:
    is_ready, balancer = True, None

    def __init__(self, runner: "ModelRunner", scheduler: Scheduler) -> None:
        self.runner, self.scheduler, self.roles = runner, scheduler, RoleTimes()

    @property
    def facts(self) -> Facts:
        return self.runner.facts

    @property
    def load(self) -> Load:
        scheduler = self.scheduler
        return Load(scheduler.num_running, scheduler.num_waiting, scheduler.blocks.num_free)

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def advance(self, announce: Announce = None) -> Done:
        if not (step := self.scheduler.schedule()):
            return []
        if announce:
            announce(step)
        return record(self.scheduler, step, self.runner.step([chunk for _, chunk in step]))

    def wake(self) -> None:
        """Its one replica is never idle while it waits."""

    def drop(self, aborted: list[Sequence]) -> None:
        self.scheduler.drop(aborted)

    def restart(self) -> None:
        self.scheduler.restart()

    def experts_read(self) -> int:
        return self.runner.experts_read()

    def measure_rates(self) -> Rates:
        return self.runner.measure_rates()

    def close(self) -> None:
        """It has no processes, and its memory goes with it."""
