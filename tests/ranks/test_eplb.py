"""Experts that move while requests run."""

import json
import os
import shutil

import numpy as np
import pytest
from server.running import COMPLETIONS, started, wait_until
from tiny import DATA, edit_tensors, make_fp8

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.eplb.load_file import LoadFile

from . import mover_cases
from .jobs import EP, EPLB, call_on_ranks, in_ranks, keep_moving, layout, ranks_under, together
from .rocm_cases import check_on_rocm

SMALL = {"max_num_batched_tokens": 40, "num_max_dispatch_tokens_per_rank": 4}
ADMIN = {"redundant_expert_api_user": "ops", "redundant_expert_api_password": "sécret"}
LOGIN = {"user": "ops", "passwd": "sécret"}


@pytest.fixture(scope="module")
def uneven_glm(tiny, tmp_path_factory):
    """Its experts differ in scale by up to 64 times."""
    folder = shutil.copytree(tiny["tiny_glm4_moe"], tmp_path_factory.mktemp("eplb") / "glm")

    def rescale(tensors):
        for name, values in tensors.items():
            if ".experts." in name and "down" in name:
                values *= 2.0 ** (int(name.split(".")[5]) % 7 - 4)

    edit_tensors(folder, rescale)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        layout(dp=3, num_redundant_experts=5),
        layout(dp=2, eplb_config={"redundant_experts_num": 6, "replica_choice": "split"}),
    ],
    ids=["solved", "split"],
)
def test_e1_e4_e7_moves_change_no_bit_and_take_no_memory(uneven_glm, settings):
    expected = together(LLM(uneven_glm))
    with LLM(uneven_glm, **settings, **EPLB, **SMALL, num_gpu_blocks_override=3) as llm:
        keep_moving(llm)
        memory = []
        while llm.eplb_stats.rebalances < 60:
            assert together(llm) == expected
            memory.append(max(each.memory_info().rss for each in ranks_under(os.getpid())))
        assert llm.eplb_stats.moved_experts > 300
        assert memory[-1] - memory[1] < 4 << 20


@pytest.mark.parametrize("method", ["wint4", "fp8"])
def test_scales_move_with_their_experts(uneven_glm, tmp_path, method):
    folder = shutil.copytree(uneven_glm, tmp_path / "copy")
    if method == "fp8":
        make_fp8(folder, (8, 32))
    expected = together(LLM(folder, quantization="wint4"))
    settings = layout(dp=2, num_redundant_experts=4, quantization="wint4")
    with LLM(folder, **settings, **EPLB, **SMALL) as llm:
        keep_moving(llm)
        while llm.eplb_stats.moved_experts < 50:
            assert together(llm) == expected


def test_fp8_experts_left_in_floats_without_notice_are_refused(uneven_glm, tmp_path):
    folder = make_fp8(shutil.copytree(uneven_glm, tmp_path / "copy"), plain=["2.mlp.experts"])
    with pytest.raises(ValueError, match="is not FP8: for EPLB"):
        LLM(folder, **layout(dp=2), **EPLB)


def test_it_follows_the_load_by_itself_and_saves_it_for_the_next_start(tiny, tmp_path, caplog):
    folder, path = tiny["tiny_glm4_moe"], tmp_path / "new" / "load.json"
    settings = layout(tp=2, **EPLB, eplb_load_file=path)
    with LLM(folder, **layout(tp=2, **EP)) as llm:
        expected = together(llm)
    with LLM(folder, **settings, eplb_step_interval=1, eplb_log_balancedness=True) as llm:
        for _ in range(3):
            assert together(llm) == expected
        assert llm.eplb_stats.moved_experts > 0
    assert "avg_tokens=" in caplog.text
    saved = LoadFile.read(path)
    assert (saved.moe_layers, saved.ranks, saved.load.shape) == ([1, 2], 2, (2, 16))

    with LLM(folder, **settings, num_redundant_experts=2) as llm:
        assert together(llm) == expected
        for row, load in zip(llm.core.balancer.placement, saved.load, strict=True):
            assert np.bincount(row)[load.argmax()] == 2
    with pytest.raises(ValueError, match="eplb_load_file is not for this model"):
        LLM(tiny["tiny_granite_moe"], **settings)


SLOW_TRANSFERS = """
import time
from fastdeploy_rocm.eplb.mover import Transfer

begin, poll = Transfer.begin, Transfer.poll

def begin_late(self, waves):
    self.__dict__.setdefault("ready", time.monotonic() + 0.2)
    begin(self, waves)

if RANK == 1:
    Transfer.begin = begin_late
    Transfer.poll = lambda self: poll(self) if time.monotonic() > self.ready else "sending"
"""


def test_e3_a_slow_transfer_holds_up_no_step_and_a_kill_in_a_move_changes_nothing(
    uneven_glm, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("PYTHONPATH", in_ranks(tmp_path, SLOW_TRANSFERS))
    config = {"num_redundant_experts": 2, "transfer_timeout": 0.05}
    params = SamplingParams(seed=0, max_tokens=1000, logprobs=1, ignore_eos=True)
    expected = LLM(uneven_glm).generate("Hello", params)[0].outputs
    with LLM(uneven_glm, **layout(dp=2, **EPLB, eplb_config=config)) as llm:
        keep_moving(llm)
        found, is_killed = [], False
        for out in llm.generate("Hello", params, stream=True):
            found += out.outputs.logprobs
            if llm.eplb_stats.overdue_transfers == 2 and not is_killed:
                assert llm.core.balancer.is_busy
                ranks_under(os.getpid())[0].kill()
                is_killed, moved = True, llm.eplb_stats.moved_experts
        assert found == expected.logprobs
        assert 0 < moved < llm.eplb_stats.moved_experts
    assert "transfer is past its 0.05 s on ranks 1" in caplog.text
    assert "running again" in caplog.text


def test_e2_swaps_and_cycles_leave_each_slot_its_experts_bytes():
    call_on_ranks(3, mover_cases.every_kind_of_move)


def test_e5_the_documented_command_counts_real_tokens_and_obeys_its_admin(tiny):
    flags = """
        --tensor-parallel-size 2 --max-num-batched-tokens 32768 --trust-remote-code
        --no-enable-prefix-caching --disable-log-requests --gpu_memory_utilization 0.8
        --block-size 1 --enable-expert-parallel --enable-eplb --num-redundant-experts 8
        --eplb-log-balancedness --eplb-window-size 3000 --eplb-step-interval 1000
    """.split()  # noqa: SIM905
    flags += "--compilation-config", '{"cudagraph_mode": "FULL_AND_PIECEWISE"}'
    flags += "--eplb-config", json.dumps(ADMIN | {"use_async": True})
    body = {"prompt": "0123456789", "max_tokens": 4, "ignore_eos": True, "temperature": 0}

    def picks(**fields):
        status, answer = server.call("/get_per_expert_tokens_stats", LOGIN | fields)
        assert (status, np.shape(answer["data"])) == (200, (2, 3, 16))
        return np.sum(answer["data"], (0, 2)).tolist()

    with started("--model", tiny["tiny_glm4_moe"], *flags) as server:
        for path in ("/rearrange_experts", "/get_per_expert_tokens_stats", "/check_redundant"):
            for wrong in ({}, {"user": "", "passwd": ""}, LOGIN | {"passwd": "secret"}):
                assert server.call(path, wrong)[0] == 401
            assert server.call(path, LOGIN | {"typo": 1})[0] == 400
        assert picks() == [0, 0, 0]
        text = server.call(COMPLETIONS, body)[1]["choices"][0]["text"]
        # The first layer is dense, and the last one's experts see only tokens that predict.
        assert picks(clear_stat=True) == [0, 13 * 4, 4 * 4]
        server.call(COMPLETIONS, body | {"echo": True, "logprobs": 1})
        assert picks() == [0, 13 * 4, 13 * 4]
        assert server.call("/check_redundant", LOGIN)[1]["status"] == "FREE"

        order = LOGIN | {"action": "recv_expert_weight", "data": [[1] * 15 + [99]] * 3}
        assert server.call("/rearrange_experts", order | {"data": [[1]]})[0] == 400
        assert server.call("/rearrange_experts", order) == (200, {"code": 0, "msg": "ok"})
        wait_until(lambda: server.call("/check_redundant", LOGIN)[1]["status"] == "DONE")
        tables = server.call("/check_redundant", LOGIN | {"check_get_workloads": True})[1]["data"]
        assert [row[15] for row in tables["expert_in_rank_num_list"]] == [0, 2, 2]
        assert server.call(COMPLETIONS, body)[1]["choices"][0]["text"] == text
        metrics = server.metrics()
        assert metrics["eplb_rebalances_total"] == 1
        assert min(metrics["eplb_moved_experts_total"], metrics["eplb_pause_seconds_total"]) > 0
        assert 0.5 <= metrics["eplb_balancedness"] <= 1
    assert "of redundant experts, and a transfer buffer of" in server.log
    assert "EPLB: moved" in server.log
    assert "cret" not in server.log


def test_the_admin_routes_are_off_without_eplb(server):
    status, answer = server.call("/rearrange_experts", {"user": "", "passwd": ""})
    assert (status, answer["code"]) == (400, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_eplb": True}, "enable_eplb needs the all-to-all"),
        (layout(dp=2, **EPLB, moe_comm="all_reduce"), "enable_eplb needs the all-to-all"),
        (layout(dp=2, **EP, num_redundant_experts=2), "need enable_eplb"),
        (layout(dp=2, **EPLB, eplb_config='{"window": 5}'), "did you mean 'window_size'"),
        (layout(dp=2, **EPLB, eplb_config={"window_size": 5}, eplb_window_size=6), "is 6, but"),
        (layout(dp=2, **EPLB, eplb_config={"redundant_expert_api_user": "a"}), "and a password"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig(model="m", **settings)


def test_e6_a_redundancy_that_does_not_divide_is_refused_with_the_nearest(tiny):
    with pytest.raises(ValueError, match="nearest valid number of redundant experts is 2"):
        LLM(tiny["tiny_granite_moe"], **layout(dp=2, **EPLB, num_redundant_experts=1))


def test_e5_two_rocm_ranks_move_experts_under_their_graphs(tiny):
    settings = layout(dp=2, **EPLB, num_redundant_experts=2, max_num_seqs=2)
    check_on_rocm(tiny["tiny_granite_moe"], settings, count=5, picks_per_token=3)


@pytest.mark.parametrize("form", ["bf16", "fp8", "wint4"])
def test_e1_deepseeks_scales_move_with_their_experts(tmp_path, form):
    folder = shutil.copytree(DATA / "tiny_deepseek_v3", tmp_path / "model")
    if form == "fp8":
        make_fp8(folder, block=(32, 32))
    settings = {"quantization": form} if form == "wint4" else {}
    ranks = layout(dp=2 if form == "wint4" else 4, **EPLB, num_redundant_experts=4)
    with LLM(folder, **settings, **ranks, **SMALL) as llm:
        keep_moving(llm)
        assert together(llm) == together(LLM(folder, **settings))
        assert llm.eplb_stats.moved_experts > 20
