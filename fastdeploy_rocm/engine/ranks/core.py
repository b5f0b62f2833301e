"""Schedules the replicas of a job of ranks, and replaces the job when one of them fails.

Ranks keep nothing but weights and KV caches. All that a request needs to go on is here, and its
next token does not depend on how the cache was filled, so a restart changes no output.
"""

import logging
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.core import Announce, Done, Load, record
from fastdeploy_rocm.engine.replicas import Replicas
from fastdeploy_rocm.engine.scheduler import Scheduler, Step
from fastdeploy_rocm.engine.sequence import Sequence
from fastdeploy_rocm.eplb.balancer import Balancer, saved_start
from fastdeploy_rocm.eplb.orders import Start
from fastdeploy_rocm.worker.budget import CacheBudget
from fastdeploy_rocm.worker.facts import Facts, Rates, RoleTimes

from .job import RankJob
from .launch import RankError
from .protocol import Begin, Measure, Measured, PackedChunk, Run, Stepped

# The failure that ends the job: the third in a row in loading, or at one place in a sequence.
MAX_FAILURES = 3

_log = logging.getLogger("fastdeploy_rocm")


@dataclass
class _Team:
    """Ranks that take their steps together. Teams do not wait for each other."""

    ranks: range
    schedulers: list[Scheduler]
    steps: list[Step] | None = None  # under way; none if their results are not wanted any more


class RankCore:
    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        serving: bool,
        on_failure: Callable[[], None] | None = None,
    ) -> None:
        """`on_failure` is called, on another thread, when `advance` has to restart the ranks."""
        self._config, self._serving, self._on_failure = config, serving, on_failure
        self._settings = config.model_dump(exclude_unset=True)
        if checkpoint.on_hub:
            self._settings["revision"] = checkpoint.folder.name  # whatever is pushed meanwhile
        self._is_woken, self._fatal = False, ""
        self._strikes: Counter[tuple[Sequence, int] | None] = Counter()
        self._experts_read = [0] * config.world_size
        self.balancer: Balancer | None = None
        self.roles = RoleTimes()
        self._budget: CacheBudget | None = None
        self.facts = facts = self._start(saved_start(config.eplb))
        if facts.experts:
            ranks = config.ep_size, facts.is_gpu
            self.balancer = Balancer(config.eplb, facts.experts, config.model, *ranks)
            weakref.finalize(self, self.balancer.save)
        self._step_began = self._step_seconds = 0.0
        self._budget = CacheBudget(facts.num_blocks, facts.max_model_len)

        schedulers = [Scheduler.of(config, facts) for _ in range(config.replicas)]
        self.replicas = Replicas(schedulers)
        size = config.lockstep_size
        tp = config.tensor_parallel_size
        self._teams = [
            _Team(range(first, first + size), schedulers[first // tp : (first + size) // tp])
            for first in range(0, config.world_size, size)
        ]

    def _start(self, experts: Start | None) -> Facts:
        on_failure = self._on_failure

        def report(cause: str) -> None:
            _log.warning("%s", cause)
            if on_failure:
                on_failure()

        self.job = job = RankJob(self._config, self._serving, report)
        self._finalizer = weakref.finalize(self, job.close)
        try:
            return job.load(Begin(self._settings, self._serving, experts, self._budget)).facts
        except BaseException as error:
            self._stop(str(error) or type(error).__name__)
            raise

    def _stop(self, error: str | None) -> None:
        if self._finalizer.detach():
            self.job.close(error)

    def close(self) -> None:
        self._fatal = self._fatal or "the model has been closed"
        if self.balancer:
            self.balancer.save()
        self._stop(None)

    @property
    def is_ready(self) -> bool:
        return self.job.is_ready

    @property
    def load(self) -> Load:
        return self.replicas.load

    def add(self, sequence: Sequence) -> None:
        self.replicas.add(sequence)

    def wake(self) -> None:
        self._is_woken = True
        self.job.notify()

    def drop(self, aborted: list[Sequence]) -> None:
        self.replicas.drop(aborted)

    def restart(self) -> None:
        self.replicas.restart()
        for team in self._teams:
            team.steps = None if team.steps is None else []

    def advance(self, announce: Announce = None) -> Done:
        if self._fatal:
            raise ValueError(self._fatal)
        try:
            return self._advance(announce)
        except RankError as error:
            self._recover(str(error))
            return []

    def _advance(self, announce: Announce) -> Done:
        job, self._is_woken = self.job, False
        job.wait(lambda: True)
        self.replicas.place()
        for team in self._teams:
            if team.steps is None:
                self._begin_step(team, announce)
        if self.balancer:
            self.balancer.work()
        busy = [team for team in self._teams if team.steps is not None]
        has_idle = len(busy) < len(self._teams)

        def finished() -> list[_Team]:
            return [team for team in busy if job.has_replies(team.ranks)]

        job.wait(lambda: not busy or finished() or (has_idle and self._is_woken))
        return [entry for team in finished() for entry in self._end_step(team)]

    def _begin_step(self, team: _Team, announce: Announce) -> None:
        steps = [scheduler.schedule() for scheduler in team.schedulers]
        has_tokens, balancer = any(steps), self.balancer
        move = balancer.order(self._step_seconds if has_tokens else None) if balancer else None
        if not has_tokens and not move:
            return
        packed = ([PackedChunk.of(chunk) for _, chunk in step] for step in steps)
        runs = [Run(chunks if has_tokens else None, move) for chunks in packed]
        self._step_began = time.monotonic()
        team.steps, tp = steps, self._config.tensor_parallel_size
        runs += [Run([] if has_tokens else None, move)] * len(team.ranks)  # for FFN ranks
        self.job.ask({rank: runs[index // tp] for index, rank in enumerate(team.ranks)})
        if announce:
            announce([entry for step in steps for entry in step])

    def _end_step(self, team: _Team) -> Done:
        replies = [
            each
            for each in (self.job.replies[rank] for rank in team.ranks)
            if isinstance(each, Stepped)
        ]
        self._experts_read[team.ranks.start : team.ranks.stop] = [
            each.experts_read for each in replies
        ]
        steps, team.steps, done = team.steps or [], None, []
        seconds, config = time.monotonic() - self._step_began, self._config
        if config.afd_config and any(steps):
            busy = [each.busy_seconds for each in replies]
            self.roles.add(
                seconds, max(busy[: config.attention_ranks]), max(busy[config.attention_ranks :])
            )
        if self.balancer:
            # Slow to grow, so that one long prefill does not set the pace for a decode step.
            self._step_seconds = min(seconds, 1.1 * self._step_seconds + 0.001)
            self.balancer.hear([each.report for each in replies if each.report])
        firsts = replies[:: self._config.tensor_parallel_size]
        for scheduler, step, reply in zip(team.schedulers, steps, firsts, strict=False):
            done += record(scheduler, step, reply.results)
        return done

    def _recover(self, cause: str) -> None:
        running = [seq for team in self._teams for step in team.steps or () for seq, _ in step]
        places = [(sequence, len(sequence.token_ids)) for sequence in running]
        self._strikes = Counter({place: self._strikes[place] + 1 for place in places})
        for team in self._teams:
            team.steps = None
        while not self._fatal:
            if self._config.hosts > 1:
                self._fatal = f"{cause}, and a job on several hosts is not restarted"
            elif max(self._strikes.values(), default=0) >= MAX_FAILURES:
                self._fatal = f"the ranks have failed {MAX_FAILURES} times in a row; last, {cause}"
            self._stop(self._fatal)
            if self._fatal:
                break
            _log.warning("Restarting the ranks; open requests will go on where they stopped")
            try:
                self._start(self.balancer.restart() if self.balancer else None)
            except RankError as error:
                cause = str(error)
                self._strikes[None] += 1
                _log.warning("%s", cause)
            else:
                _log.warning("The ranks are running again")
                return self.replicas.restart()
        raise ValueError(self._fatal)

    def experts_read(self) -> int:
        return sum(self._experts_read)

    def measure_rates(self) -> Rates:
        job, everyone = self.job, range(self._config.world_size)
        job.wait(lambda: job.has_replies(everyone))
        job.ask(dict.fromkeys(everyone, Measure()))
        job.wait(lambda: job.has_replies(everyone))
        rates = [reply.rates for reply in job.replies if isinstance(reply, Measured)]
        return Rates(sum(each.flops for each in rates), sum(each.bandwidth for each in rates))
