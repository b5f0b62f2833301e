"""Attention and FFNs on different ranks."""

import json
import os
import shutil
import socket
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from server.running import COMPLETIONS, is_gone, started, wait_until
from tiny import DATA, edit_json

from fastdeploy_rocm import LLM
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.channel import Channel
from fastdeploy_rocm.engine.ranks.launch import RankError
from fastdeploy_rocm.engine.ranks.meeting import Meeting
from fastdeploy_rocm.engine.ranks.protocol import Hello
from fastdeploy_rocm.worker.stages import split
from fastdeploy_rocm.worker.step import Chunk

from .hosts import ADDRESSES, GENERATE
from .jobs import afd, alone, golden_error, in_ranks, keep_moving, ranks_under, together
from .rocm_cases import check_on_rocm

DEEPSEEK = DATA / "tiny_deepseek_v3"
SMALL = {"max_num_batched_tokens": 40, "num_max_dispatch_tokens_per_rank": 4, "block_size": 8}


@pytest.fixture(scope="module")
def one_rank():
    return together(LLM(DEEPSEEK))


@given(st.lists(st.tuples(*[st.integers(0, 5)] * 3), max_size=4), st.integers(1, 4))
def test_a2_micro_batches_hold_every_token_and_output_once_and_in_order(shapes, stages):
    chunks = [
        Chunk(
            [index],
            0,
            start,
            start + skipped,
            start + skipped + outputs + (skipped == 0),
            [],
            None,
            (),
        )
        for index, (start, skipped, outputs) in enumerate(shapes)
    ]

    def tokens(some):
        return [(c.token_ids, p, p >= c.first_output) for c in some for p in range(c.start, c.end)]

    parts = list(map(tokens, split(chunks, stages)))
    assert [token for part in parts for token in part] == tokens(chunks)
    assert len(parts) == stages
    assert 0 <= len(parts[0]) - len(parts[-1]) <= 1


@pytest.mark.parametrize(
    "settings",
    [afd(1, 1, 1), afd(2, 1, 3), afd(4, 2, 2)],
    ids=["1A1F", "2A1F", "4A2F"],
)
def test_a1_a2_any_ratio_gives_the_bits_of_one_rank(one_rank, settings):
    with LLM(DEEPSEEK, **settings, **SMALL) as llm:
        assert together(llm) == one_rank
        assert alone(llm, count=4, longest=5) == alone(LLM(DEEPSEEK), count=4, longest=5)


def test_a3_p4_the_bits_survive_moving_experts_and_a_dead_rank_of_either_role(one_rank, caplog):
    with LLM(DEEPSEEK, **afd(3, 2, 2), enable_eplb=True, num_redundant_experts=4, **SMALL) as llm:
        keep_moving(llm)
        for victim in (None, 4, 1):
            if victim:
                ranks_under(os.getpid())[victim].kill()
            moved = llm.eplb_stats.moved_experts
            assert together(llm) == one_rank
            assert llm.eplb_stats.moved_experts > moved
    assert ", ffn) died" in caplog.text
    assert ", attention) died" in caplog.text


def test_tensor_parallel_attention_keeps_its_bits_in_any_batch():
    with LLM(DEEPSEEK, **afd(2, 2, 2), tensor_parallel_size=2, **SMALL) as llm:
        assert golden_error(llm, DEEPSEEK) < 0.03
        assert together(llm) == alone(llm)


NOTE_READS = """
from pathlib import Path
from fastdeploy_rocm.model_executor.loader.stored import StoredPart
from fastdeploy_rocm.worker.model_runner import ModelRunner

def note(line):
    with Path(__file__).with_name(f"rank{RANK}").open("a") as file:
        print(line, file=file)

read, step = StoredPart.read, ModelRunner.step
StoredPart.read = lambda self, *rows: (note(self.part.name), read(self, *rows))[1]
ModelRunner.step = lambda self, chunks: (note(f"{len(self._caches)} caches"), step(self, chunks))[1]
"""


def test_a3_each_role_reads_only_its_weights_and_reports_its_busy_share(tiny, tmp_path):
    flags = "--model", tiny["tiny_glm4_moe"], "--afd-config", json.dumps(afd(1, 1, 2)["afd_config"])
    with started(*flags, PYTHONPATH=in_ranks(tmp_path, NOTE_READS)) as server:
        assert server.call(COMPLETIONS, {"prompt": "Hello", "max_tokens": 30})[0] == 200
        shares = [line for line in server.call("/metrics")[1].splitlines() if "busy_share{" in line]
        ranks = ranks_under(server.process.pid)
    assert [0 < float(line.split()[1]) <= 1 for line in shares] == [True, True]
    wait_until(lambda: all(map(is_gone, ranks)), 10)
    attention, ffn = (set((tmp_path / f"rank{rank}").read_text().splitlines()) for rank in (0, 1))
    assert {"3 caches", "model.layers.1.mlp.gate.weight", "lm_head.weight"} <= attention
    assert not any(".mlp." in name and "_proj" in name for name in attention)
    assert all(".mlp." in name and "_proj" in name for name in ffn - {"0 caches"})
    assert {
        "0 caches",
        "model.layers.0.mlp.up_proj.weight",
        "model.layers.2.mlp.shared_experts.up_proj.weight",
    } <= ffn


def test_a3_a_rank_that_is_claimed_twice_or_does_not_exist_fails_the_handshake():
    for claims, message in [
        ((0, 0), "rank 0, which has joined already"),
        ((2,), "rank 2, which is not in"),
    ]:
        meeting = Meeting(EngineConfig(model="m", **afd(1, 1, 1)))
        with ExitStack() as stack:
            for rank in claims:
                connection = stack.enter_context(socket.socket(socket.AF_UNIX))
                connection.connect("\0" + meeting.address)
                Channel(connection, Hello).send(Hello(rank, 7))
            with pytest.raises(RankError, match=message):
                meeting.gather(mock.Mock())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (afd(3, 1, 2) | {"tensor_parallel_size": 2}, "must be TP x DP"),
        (afd(1, 1, 5), "num_afd_stages"),
        (afd(1, 0, 1), "num_ffn_ranks"),
        (afd(1, 1, 1) | {"enable_eplb": True}, "two or more FFN ranks"),
        (afd(1, 1, 1, afd_role="ffn"), "afd_role needs ips"),
        (afd(2, 1, 1) | {"ips": ADDRESSES}, "two hosts that each set afd_role"),
    ],
)
def test_a1_what_cannot_run_is_refused_at_start(settings, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig(model="m", **settings)


def role_command(folder, role):
    settings = afd(1, 2, 2, afd_role=role) | {
        "ips": ADDRESSES,
        "num_max_dispatch_tokens_per_rank": 8,
    }
    return sys.executable, "-c", GENERATE, folder, json.dumps(settings)


def test_roles_on_two_hosts_load_without_each_other(one_rank, start, tmp_path):
    ffn = start(1, *role_command(DEEPSEEK, "ffn"), path=in_ranks(tmp_path, NOTE_READS))
    log = tmp_path / "rank1"
    wait_until(lambda: log.exists() and "shared_experts.down_proj" in log.read_text())
    attention = start(0, *role_command(DEEPSEEK, "attention"))
    printed, errors = attention.communicate(timeout=300)
    assert (attention.returncode, ffn.wait(20)) == (0, 0), errors + ffn.stderr.read()
    assert printed == f"{one_rank}\n"


def test_a3_another_model_under_the_same_name_fails_the_handshake(start, tmp_path):
    for host in "01":
        shutil.copytree(DEEPSEEK, tmp_path / host / "model")
    edit_json(tmp_path / "1" / "model" / "config.json", rms_norm_eps=0.1)
    commands = (
        ("env", "-C", tmp_path / str(host), *role_command("model", role))
        for host, role in enumerate(["attention", "ffn"])
    )
    for process in [start(host, *command) for host, command in enumerate(commands)]:
        assert process.wait(120) == 1
        assert "ranks 0 and 1 differ in the digest of their config.json" in process.stderr.read()


@pytest.mark.parametrize(
    ("settings", "variables"),
    [
        (afd(1, 2, 2) | {"enable_eplb": True, "num_redundant_experts": 2}, {}),
        (afd(2, 1, 2), {"STANDIN_NO_IPC": "1"}),
    ],
    ids=["IPC", "RCCL"],
)
def test_rocm_ranks(settings, variables):
    check_on_rocm(DEEPSEEK, settings, ranks=3, **variables)
