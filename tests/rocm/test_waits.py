"""What a step asks of HIP, as the stand-in counts it."""

import os

import pytest
from standin.child import count

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.model_executor import ops

pytestmark = pytest.mark.skipif("STANDIN_ARCH" not in os.environ, reason="needs the stand-in")
CALLS = ("waits", "hipGraphLaunch", "standin_launch", "hipMalloc", "hipStreamBeginCapture")


@pytest.mark.parametrize(
    ("settings", "graphs"),
    [
        ({}, 1),
        ({"compilation_config": {"cudagraph_mode": "FULL"}}, 1),
        ({"compilation_config": '{"cudagraph_mode": "none"}'}, 0),
        ({"enforce_eager": True}, 0),
    ],
)
def test_the_host_does_not_wait_before_the_ids_are_sampled(tiny, monkeypatch, settings, graphs):
    small = {"num_gpu_blocks_override": 9, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    llm = LLM(tiny["tiny_granite_moe"], **small, **settings)
    marks = []

    def noting(function):
        def call(*arguments):
            result = function(*arguments)
            marks.append([count(name) for name in CALLS])
            return result

        return call

    # A step begins by waiting for the one before.
    monkeypatch.setattr(
        llm.core.runner.device, "synchronize", noting(llm.core.runner.device.synchronize)
    )
    monkeypatch.setattr(ops, "sample", noting(ops.sample))
    llm.generate([[1, 2], [3], [4]], SamplingParams(max_tokens=4, ignore_eos=True))
    prefill, _, *decodes = (
        [after - before for before, after in zip(*pair, strict=True)]
        for pair in zip(marks[::2], marks[1::2], strict=True)
    )
    assert prefill[:2] == [0, 0]
    assert len(decodes) == 2
    for waits, replays, launches, allocations, captures in decodes:
        assert (waits, replays, allocations, captures) == (0, graphs, 0, 0)
        assert (launches <= 3) == bool(graphs)  # the rows to sample, the head and the sampler
