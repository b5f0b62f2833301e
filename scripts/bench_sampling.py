"""What top_p sampling adds to a decode step.

Whole runs differ by more than that, in the machine's speed and in the experts that their tokens
wake. So each step runs twice, greedy and sampled, and the median of the ratios is reported.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from unittest import mock

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.engine.core import LocalCore
from fastdeploy_rocm.entrypoints.bench.workloads import text_prompts
from fastdeploy_rocm.worker.step import Chunk, ChunkResult


class PairedWorker:
    def __init__(self, step: Callable[[list[Chunk]], list[ChunkResult]]) -> None:
        self._step = step
        self.ratios: list[float] = []

    def step(self, chunks: list[Chunk]) -> list[ChunkResult]:
        if any(chunk.is_prefill for chunk in chunks):
            return self._step(chunks)
        greedy = [replace(c, sampling=replace(c.sampling, temperature=0.0)) for c in chunks]
        forms, seconds, results = (chunks, greedy), {}, {}
        for form in (0, 1) if len(self.ratios) % 2 else (1, 0):
            start = time.perf_counter()
            results[form] = self._step(forms[form])
            seconds[form] = time.perf_counter() - start
        self.ratios.append(seconds[0] / seconds[1])
        return results[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    llm = LLM(parser.parse_args().model)
    params = SamplingParams(temperature=1, top_p=0.9, seed=0, max_tokens=128, ignore_eos=True)
    for sequences in (1, 16):
        assert isinstance(llm.core, LocalCore)
        worker = PairedWorker(llm.core.runner.step)
        with mock.patch.object(llm.core.runner, "step", worker.step):
            llm.generate(text_prompts(llm.tokenizer, sequences, 64), params)
        print(f"decode {sequences}: top_p 0.9 costs {statistics.median(worker.ratios) - 1:+.1%}")
