"""Runs a workload between measurements of the machine, and reports both."""

import random
import statistics
from dataclasses import dataclass
from typing import Any

from tqdm import trange

from fastdeploy_rocm.engine.sampling_params import SamplingParams
from fastdeploy_rocm.entrypoints.llm import LLM

from .limits import Machine
from .timing import Round, time_round
from .workloads import Workload, text_prompts

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    model: str
    workload: Workload
    machine: Machine
    rounds: list[Round]

    def as_json(self) -> dict[str, Any]:
        latencies = [phases["total"].seconds for phases in self.rounds]
        best, requests = min(latencies), self.workload.requests
        model, phases = self.machine.facts, {}
        for name in self.rounds[0]:
            phase = max((each[name] for each in self.rounds), key=lambda phase: phase.rate)
            limit = phase.limit(self.machine)
            phases[name] = {"tokens_per_s": phase.rate, "limit": limit, "share": phase.rate / limit}
        return {
            "version": FORMAT_VERSION,
            "model": self.model,
            "workload": self.workload.model_dump(),
            "device": "rocm" if model.is_gpu else "cpu",
            "gpu": model.device if model.is_gpu else None,
            "isa": model.isa,
            "num_threads": model.num_threads,
            "ranks": model.ranks,
            "peak_gflops": self.machine.flops / 1e9,
            "bandwidth_gb_per_s": self.machine.bandwidth / 1e9,
            "phases": phases,
            "latencies": latencies,
            "avg_latency": statistics.fmean(latencies),
            "request_throughput": requests / best,
            "output_throughput": requests * self.workload.output_len / best,
        }

    def __str__(self) -> str:
        facts, workload = self.as_json(), self.workload
        lines = [
            f"{self.model}: {workload.requests} x ({workload.input_len} prompt + "
            f"{workload.output_len} new tokens), best of {len(self.rounds)}",
            str(self.machine),
            f"{'':8}{'tokens/s':>10}{'limit':>10}{'share':>8}",
        ]
        for name, phase in facts["phases"].items():
            lines.append(
                f"{name:8}{phase['tokens_per_s']:10.1f}{phase['limit']:10.1f}{phase['share']:8.0%}"
            )
        lines.append(
            f"Latency: {min(facts['latencies']):.3f} s best, {facts['avg_latency']:.3f} s mean; "
            f"{facts['request_throughput']:.2f} requests/s, "
            f"{facts['output_throughput']:.1f} output tokens/s"
        )
        return "\n".join(lines)


def prompts_for(llm: LLM, count: int, length: int) -> list[list[int]]:
    if llm.config.load_format != "dummy":
        return text_prompts(llm.tokenizer, count, length)
    # No text wakes some of its experts more than others.
    draw, ids = random.Random(0).choices, range(llm.core.facts.vocab_size)
    return [draw(ids, k=length) for _ in range(count)]


def run_benchmark(llm: LLM, workload: Workload) -> Result:
    if workload.input_len + workload.output_len > llm.max_model_len:
        raise ValueError(f"input_len + output_len exceeds max_model_len of {llm.max_model_len}")
    prompts = prompts_for(llm, workload.requests, workload.input_len)
    params = SamplingParams(
        max_tokens=workload.output_len,
        ignore_eos=True,
        temperature=workload.temperature,
        top_p=workload.top_p,
        seed=0,
    )
    machine, rounds = Machine(llm.core), []
    total = workload.num_iters_warmup + workload.num_iters
    for _ in trange(total, desc="Rounds", leave=False, disable=None):
        machine.measure()
        rounds.append(time_round(llm, prompts, params))
    machine.measure()
    return Result(llm.config.model, workload, machine, rounds[workload.num_iters_warmup :])
