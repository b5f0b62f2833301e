"""The Buffer and dp_utils on real processes, over every transport. P1 to P3 are in buffer_cases."""

from pathlib import Path

import numpy as np
import pytest
from standin import kernels

from fastdeploy_rocm.distributed import Group
from fastdeploy_rocm.distributed.deep_ep import Buffer

from . import buffer_cases
from .buffer_cases import Round, send
from .jobs import TWO_HOSTS, call_on_ranks, on_ranks

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize(
    ("size", "variables", "expected"),
    [(3, {}, "False 1 True"), (4, TWO_HOSTS, "False 2 True")],
    ids=["windows", "two hosts"],
)
def test_p1_p2_p3_on_cpu_ranks(size, variables, expected):
    call_on_ranks(size, buffer_cases.everything, EXPECTED=expected, **variables)


@pytest.mark.parametrize(
    ("size", "variables", "expected"),
    [
        (2, {}, "True 1 True"),
        (2, {"STANDIN_NO_IPC": "1"}, "True 1 False"),
        (4, TWO_HOSTS, "True 2 True"),
    ],
    ids=["IPC", "padded RCCL", "two hosts"],
)
def test_p1_p2_p3_on_rocm_ranks(size, variables, expected):
    variables = variables | kernels.environment(devices=size)
    call_on_ranks(size, buffer_cases.everything, EXPECTED=expected, **variables)


@np.errstate(all="ignore")
def test_one_rank_needs_no_set_up():
    buffer = Buffer(None)
    buffer_cases.check_p1_uneven_and_idle_ranks(buffer)
    buffer_cases.check_p3_no_rank_overtakes(buffer, 10)


def test_bad_calls_are_refused_by_name():
    buffer = Buffer(None)
    r = Round(Group.alone(), [2])
    x, ids, weights = r.inputs()
    for arguments, message in [
        ((weights, ids, None, 4, 3), "x must be paddle.bfloat16"),
        ((x, ids[:1], None, 4, 3), r"topk_idx must be paddle.int64 \[2, \*\]"),
        ((x, ids, weights, 4, 3), "expertwise_scale"),
        ((x, ids, None, 4, 0), "0 experts"),
        ((x, ids, None, 4, 1), "between -1 and 0"),
        ((x, ids * 0, None, 4, 3), "one expert twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.low_latency_dispatch(*arguments)
    with pytest.raises(ValueError, match="between -1 and 0"):
        buffer.get_dispatch_layout(ids, 1)
    rows, _, handle, *_ = send(buffer, r)
    with pytest.raises(ValueError, match="whose hook has run"):
        buffer.low_latency_combine(rows, ids, weights, handle)
    send(buffer, r)
    with pytest.raises(RuntimeError, match="still wait for their hooks"):
        send(buffer, r)


@pytest.mark.parametrize("peer_memory", "01")
def test_the_example_script_drives_both_runners(peer_memory):
    printed = on_ranks(2, SCRIPTS / "ep_example.py", FD_PEER_MEMORY=peer_memory)
    assert printed.count("same bits as one rank") == 4
    assert "prefill" in printed
    assert "decode" in printed


def test_an_exception_on_one_rank_ends_the_job():
    script = (
        "from fastdeploy_rocm import distributed as d; g = d.init().ep; 1 / g.rank; g.barrier()"
    )
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        on_ranks(2, "-c", script)
