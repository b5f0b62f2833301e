"""The same command on two hosts."""

import json
import sys

import pytest
from server.running import MODULE

from fastdeploy_rocm import LLM

from .hosts import ADDRESSES, GENERATE
from .jobs import EP, in_ranks, layout, ranks_under, together

# Every token picks both experts of the other host, and so both of its ranks.
COUNT_BYTES = """
import sys, numpy as np
from fastdeploy_rocm.distributed.deep_ep import Buffer
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.worker.model_runner import ModelRunner

def sent():
    return int(open("/sys/class/net/link0/statistics/tx_bytes").read())

def count(self):
    group = self.groups.ep
    buffer, x = Buffer(group), ops.bf16_tensor(np.ones((128, 7168)))
    ids = ops.share_array(np.tile([2, 3] if group.rank < 2 else [0, 1], (128, 1)))
    layout = buffer.get_dispatch_layout(ids, 4)
    for name, call in {
        "direct": lambda: buffer.low_latency_dispatch(x, ids, None, 128, 4, False),
        "two-stage": lambda: buffer.low_latency_dispatch_two_stage(x, ids, None, 128, 4, False),
        "normal": lambda: buffer.dispatch(x, num_tokens_per_expert=layout[2], topk_idx=ids),
    }.items():
        before = sent()
        group.barrier()
        call()
        group.barrier()
        if group.rank == 0:
            print(name, (sent() - before) / (2 * 128 * 7168 * 2), file=sys.stderr, flush=True)

load = ModelRunner._load
ModelRunner._load = lambda self, *arguments: (count(self), load(self, *arguments))
"""


def test_two_stage_sends_a_token_once_to_each_host_and_keeps_the_bits(tiny, start, tmp_path):
    path = in_ranks(tmp_path, COUNT_BYTES)
    folder = tiny["tiny_glm4_moe"]
    settings = layout(dp=4, **EP, ips=",".join(ADDRESSES), use_internode_ll_two_stage=True)
    settings |= {"num_max_dispatch_tokens_per_rank": 8}
    command = sys.executable, "-c", GENERATE, folder, json.dumps(settings)
    second = start(1, *command, path=path)
    assert "Joining" in second.stderr.readline()
    first = start(0, *command, path=path)
    printed, log = first.communicate(timeout=300)
    assert (first.returncode, second.wait(20)) == (0, 0), log + second.stderr.read()
    assert printed == f"{together(LLM(folder))}\n"
    # In units of one copy of the host's tokens.
    copies = {name: float(value) for name, value in map(str.split, log.splitlines()[1:])}
    print(copies)
    assert copies == pytest.approx({"direct": 2, "two-stage": 1, "normal": 1}, rel=0.08)


def test_p4_a_rank_that_dies_on_another_host_ends_both(tiny, start):
    command = *MODULE, "--model", tiny["tiny_granite_moe"], "-tp", "2", "--ips", ",".join(ADDRESSES)
    first, second = start(0, *command), start(1, *command)
    assert "Waiting for" in first.stderr.readline()
    assert "serving" in first.stderr.readline()
    (rank,) = ranks_under(second.pid)
    rank.kill()
    for process in (first, second):
        assert process.wait(10) == 1
        assert f"error: rank 1 (pid {rank.pid} on {ADDRESSES[1]}) died" in process.stderr.read()


def test_hosts_with_different_commands_are_told_so(tiny, start):
    command = *MODULE, "--model", tiny["tiny_granite_moe"], "-tp", "2", "--ips", ",".join(ADDRESSES)
    for process in (start(0, *command), start(1, *command, "--block-size", "32")):
        assert process.wait(60) == 1
        assert "block_size is 64 on the first and 32 on 10.77.0.2" in process.stderr.read()
    lost = start(0, *command[:-1], "10.77.0.8,10.77.0.9")
    assert lost.wait(60) == 1
    assert "exactly one address of this machine" in lost.stderr.read()
