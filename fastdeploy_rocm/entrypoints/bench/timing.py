"""Times one call of `LLM.generate`, and notes what each of its steps had to do."""

import time
from dataclasses import dataclass, field

from fastdeploy_rocm.engine.sampling_params import SamplingParams
from fastdeploy_rocm.entrypoints.llm import LLM
from fastdeploy_rocm.model_executor.ops.probes import experts_read
from fastdeploy_rocm.worker.step import Chunk, ChunkResult

from .limits import Machine, ModelCost, Work


@dataclass
class Phase:
    tokens: int = 0
    seconds: float = 0.0
    steps: list[Work] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    def limit(self, machine: Machine) -> float:
        return self.tokens / sum(map(machine.least_seconds, self.steps))


Round = dict[str, Phase]
"""'prefill': the steps that hold prompt tokens. 'decode': the others. 'total': both."""


class _Meter:
    """Stands between engine and worker. All time since the last step counts towards the next."""

    def __init__(self, llm: LLM) -> None:
        self._runner, self._cost = llm.runner, ModelCost.of(llm.runner.model)
        self.phases: Round = {"prefill": Phase(), "decode": Phase(), "total": Phase()}
        self._name = "prefill"
        self._experts, self._clock = experts_read(self._runner.device), time.perf_counter()

    def step(self, chunks: list[Chunk]) -> list[ChunkResult]:
        results = self._runner.step(chunks)
        self._name = "prefill" if any(c.is_prefill for c in chunks) else "decode"
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        before, self._experts = self._experts, experts_read(self._runner.device)
        work = self._cost.step(tokens, sum(c.samples for c in chunks), self._experts - before)
        for name in (self._name, "total"):
            self.phases[name].tokens += tokens
            self.phases[name].steps.append(work)
        self.book_time()
        return results

    def book_time(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        for name in (self._name, "total"):
            self.phases[name].seconds += self._clock - before


def time_round(llm: LLM, prompts: list[list[int]], params: SamplingParams) -> Round:
    llm.engine.worker = meter = _Meter(llm)
    try:
        llm.generate(prompts, params, use_tqdm=False)
        meter.book_time()
    finally:
        llm.engine.worker = llm.runner
    return {name: phase for name, phase in meter.phases.items() if phase.tokens}
