"""Requests on ranks that see stand-in GPUs. Paddle finds its devices once, so a child runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

from standin import kernels

from fastdeploy_rocm import LLM

from .jobs import alone, golden_error, keep_moving, requests, together

SMALL = {
    "device": "rocm",
    "max_num_seqs": 3,
    "max_num_batched_tokens": 16,
    "block_size": 16,
    "num_gpu_blocks_override": 8,
    "num_max_dispatch_tokens_per_rank": 4,
}


def check(folder, settings, count, picks_per_token):
    """With `picks_per_token`, the first MoE layer must count real tokens and no padding."""
    sizes = {"count": count, "longest": 24}
    with LLM(folder, **SMALL | settings) as llm:
        if llm.eplb_stats:
            keep_moving(llm)
        found = together(llm, **sizes)
        assert not llm.eplb_stats or llm.eplb_stats.moved_experts
        if picks_per_token:
            pairs = zip(*requests(**sizes), strict=True)
            tokens = sum(len(prompt) + params.max_tokens - 1 for prompt, params in pairs)
            assert llm.core.balancer.window.total()[0].sum() == picks_per_token * tokens
        if llm.config.tensor_parallel_size > 1:  # which has bits of its own
            assert golden_error(llm, Path(folder), 40) < 0.03
            assert found == alone(llm, **sizes)
            return
    assert found == together(LLM(folder, **SMALL), **sizes)


def check_on_rocm(folder, settings, ranks=2, count=4, picks_per_token=0, **variables):
    variables |= kernels.environment(devices=ranks) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    arguments = json.dumps([str(folder), settings, count, picks_per_token])
    command = [sys.executable, "-m", __name__, arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


if __name__ == "__main__":
    check(*json.loads(sys.argv[1]))
