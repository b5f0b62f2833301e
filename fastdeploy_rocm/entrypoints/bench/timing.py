"""Times one call of `LLM.generate`, and notes what each of its steps had to do."""

import time
from dataclasses import dataclass, field
from typing import Any, cast

from fastdeploy_rocm.engine.core import Core, Done
from fastdeploy_rocm.engine.sampling_params import SamplingParams
from fastdeploy_rocm.entrypoints.llm import LLM
from fastdeploy_rocm.worker.facts import Work

from .limits import Machine


@dataclass
class Phase:
    tokens: int = 0
    seconds: float = 0.0
    steps: list[tuple[Work, Work]] = field(default_factory=list)  # whole, and weights alone

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def limit(self, machine: Machine, weights_alone: bool = False) -> float:
        steps = (weights if weights_alone else whole for whole, weights in self.steps)
        return self.tokens / sum(map(machine.least_seconds, steps))


Round = dict[str, Phase]
"""'prefill': the steps that hold prompt tokens. 'decode': the others. 'total': both."""


class _Meter:
    """Stands in for the core. All time since the last step counts towards the next."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.phases: Round = {"prefill": Phase(), "decode": Phase(), "total": Phase()}
        self._name = "prefill"
        self._experts, self._clock = core.experts_read(), time.perf_counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)

    def advance(self) -> Done:
        if not (done := self._core.advance()):
            return done
        chunks = [chunk for _, chunk, _ in done]
        self._name = "prefill" if any(c.is_prefill for c in chunks) else "decode"
        tokens = sum(c.end - c.start for c in chunks)
        sampled = sum(result.token_id is not None for *_, result in done)
        before, self._experts = self._experts, self._core.experts_read()
        cost, read = self._core.facts.cost, self._experts - before
        whole = cost.whole_step([range(c.start, c.end) for c in chunks], sampled, read)
        for name in (self._name, "total"):
            self.phases[name].tokens += tokens
            self.phases[name].steps.append((whole, cost.step(tokens, sampled, read)))
        self.book_time()
        return done

    def book_time(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        for name in (self._name, "total"):
            self.phases[name].seconds += self._clock - before


def time_round(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> Round:
    meter = _Meter(llm.core)
    llm.engine.core = cast(Core, meter)
    try:
        llm.generate(prompts, params, use_tqdm=False)
        meter.book_time()
    finally:
        llm.engine.core = llm.core
    return {name: phase for name, phase in meter.phases.items() if phase.tokens}
