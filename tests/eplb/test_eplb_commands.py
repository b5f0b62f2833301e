"""Load files, traces, and the commands that read them."""

import json
import os
import re
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastdeploy_rocm import LLM
from fastdeploy_rocm.eplb import initial_placement, load_file, trace
from fastdeploy_rocm.eplb.load_file import LoadFile
from record_routing import record

LOAD = np.array([[60, 20, 10, 10], [0, 0, 0, 0]])
SAVED = LoadFile("<script>é", 2, [1, 3], LOAD, initial_placement(2, 4, 4, 2))


@pytest.fixture
def saved(tmp_path):
    SAVED.write(tmp_path / "load.json")
    return tmp_path / "load.json"


def write_trace(folder, ids):
    np.savez(folder / "trace.npz", topk_ids=ids)
    return folder / "trace.npz"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_load_file_reads_back(saved, encoding):
    assert json.loads(saved.read_text())["version"] == 1
    saved.write_text(saved.read_text(), encoding)
    for name, value in vars(LoadFile.read(saved)).items():
        assert_array_equal(value, getattr(SAVED, name))


def test_a_failed_write_leaves_the_old_file_alone(saved, monkeypatch):
    def full(_):
        raise OSError("no space")

    with pytest.raises(ValueError, match="nearest valid"):
        replace(SAVED, ranks=3).write(saved)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="no space"):
        replace(SAVED, model="new").write(saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert LoadFile.read(saved).model == SAVED.model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version is 2, but this release reads only the number 1"),
        ({"ranks": 0}, "ranks must be at least 1"),
        ({"model": None}, "model: should be a valid string"),
        ({"moe_layers": [1, 1]}, "a layer twice"),
        ({"moe_layers": [1]}, "load has 2 rows, but moe_layers names 1"),
        ({"load": [[1] * 4, [1] * 3]}, "rows of load differ in length"),
        ({"load": [[1] * 4, [1, -1, 1, 1]]}, r"load\.1\.1: should be greater"),
        ({"load": [[np.nan] * 4] * 2}, r"load\.0\.0: should be"),
        ({"slot_to_expert": [[0, 1, 2, 2]] * 2}, "no slot for expert 3"),
        ({"slot_to_expert": [[0, 1, 2, 10**30]] * 2}, r"slot_to_expert\.0\.3: should be less"),
        (b"", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b"[1]", 'object with a "version"'),
        (b" " * (load_file.MAX_BYTES + 1), "at most 16 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_load_file_is_refused(saved, change, message):
    if isinstance(change, dict):
        change = json.dumps(json.loads(saved.read_text()) | change).encode()
    saved.write_bytes(change)
    with pytest.raises(ValueError, match=rf"load\.json: .*{message}"):
        LoadFile.read(saved)


def test_simulate_gives_figures_that_can_be_worked_out(cli, tmp_path):
    # Every token picks both experts of rank 0. The first half picks nothing else to plan from.
    ids = np.tile([0, 1], (3, 8200, 1))
    words = "eplb", "simulate", write_trace(tmp_path, ids), "--ep-size", 4, "--num-experts", 8
    status, output, _ = cli(*words, "--json")
    result = json.loads(output)
    assert (status, result["prefill_steps"], result["decode_steps"]) == (0, 2, 60)
    assert result["unbalanced_prefill_balancedness"] == 0.25
    assert result["prefill_balancedness"] == 0.5
    assert (result["unbalanced_decode_max_experts"], result["decode_max_experts"]) == (2, 1)
    output = cli(*words, "--num-redundant-experts", 4, "--decode-tokens", 1)[1]
    assert re.search(r"0\.250 +1\.000\n.* 2\.00 +1\.00\n", output)


def test_simulate_replays_only_the_second_half(cli, tmp_path):
    # The plan parts experts 0 and 1, and the tokens replayed pick only one of them.
    path = write_trace(tmp_path, np.array([[[0, 1]] * 10 + [[0, -1]] * 10]))
    result = json.loads(cli("eplb", "simulate", path, "--ep-size", 2, "--json")[1])
    assert (result["prefill_balancedness"], result["prefill_tokens"]) == (0.5, 10)


def test_balancing_beats_none_on_skewed_routing(cli, tmp_path):
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 0.8, (4, 1, 64)) + rng.gumbel(size=(4, 4096, 64))
    words = "eplb", "simulate", write_trace(tmp_path, np.argsort(-scores)[..., :6]), "--json"
    words += "--ep-size", 8, "--num-redundant-experts", 8
    plain, tuned = (json.loads(cli(*words, "--plan-for", aim)[1]) for aim in ("prefill", "decode"))
    assert plain["unbalanced_prefill_balancedness"] < 0.8 < 0.99 < plain["prefill_balancedness"]
    assert tuned["decode_max_experts"] < plain["decode_max_experts"]
    assert plain["decode_max_experts"] < 0.95 * plain["unbalanced_decode_max_experts"]


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("a trace was unpickled",)


@pytest.mark.parametrize(
    ("ids", "flags", "message"),
    [
        (np.array([[[Unpickled()]]]), [], "not a routing trace"),
        (np.zeros((2, 2), int), [], r"must be integers \[layers, tokens, K\]"),
        (np.zeros((2, 2, 2)), [], "not float64"),
        (np.zeros((2, 0, 2), int), [], "must be integers"),
        ([[[0], [-2]]], [], "holds -2"),
        ([[[0], [1 << 40]]], [], "ids must lie in -1 to 4095"),
        ([[[-1], [-1]]], [], "no picks"),
        ([[[7]]], [], "at least 2 tokens"),
        ([[[0], [7]]], ["--num-experts", 4], "holds 7"),
        ([[[0], [7]]], ["--ep-size", 0], "ep_size: should be greater"),
        ([[[0], [7]]], ["--ep-size", 3, "--num-redundant-experts", 0], "redundant experts is 1"),
    ],
)
def test_a_bad_trace_or_layout_is_refused(cli, tmp_path, ids, flags, message):
    status, output, errors = cli("eplb", "simulate", write_trace(tmp_path, ids), *flags)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert re.search(message, errors)


def test_a_damaged_or_huge_trace_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "trace.npz"
    np.savez(path, other=[1])
    with pytest.raises(ValueError, match="no array named topk_ids"):
        trace.read_trace(path)
    np.savez_compressed(path, topk_ids=np.zeros((1, 1000, 1), int))
    whole = path.read_bytes()
    for damaged in (b"", whole[:-30], whole[:70] + bytes(20) + whole[90:]):
        (tmp_path / "damaged.npz").write_bytes(damaged)
        with pytest.raises(ValueError, match="not a routing trace"):
            trace.read_trace(tmp_path / "damaged.npz")
    monkeypatch.setattr(trace, "MAX_BYTES", 1000)
    with pytest.raises(ValueError, match="larger than"):
        trace.read_trace(path)


@pytest.mark.parametrize(
    ("flags", "figures", "caption"),
    [
        ([], ["0.625", "0.714"], "25% of slots move"),
        (["--num-redundant-experts", 2], ["0.625", "1.000"], "2 redundant experts; planned afresh"),
        (["--ep-size", 4], ["0.417", "0.417"], "4 ranks; experts in order"),
    ],
)
def test_a_report_of_a_load_file(cli, saved, flags, figures, caption):
    output = saved.with_name("page.html")
    assert cli("eplb", "report", saved, "-o", output, *flags)[0] == 0
    page = output.read_text("utf-8")
    assert re.findall(r"<b>(.*?)</b>", page) == figures
    for words in (
        caption,
        "&lt;script&gt;é",
        "layer 1, expert 0: 60 picks, 2.40",
        "layer 3, rank 1",
    ):
        assert words in page
    assert not re.search(r"<script|src=|href=|url\(|\bnan\b", page)


def test_a_report_does_not_overwrite_its_source(cli, saved):
    assert "would overwrite" in cli("eplb", "report", saved, "-o", saved)[2]
    assert LoadFile.read(saved).ranks == 2


def test_a_recorded_trace_holds_every_token_and_can_be_drawn(cli, tiny, tmp_path):
    llm = LLM(tiny["tiny_granite_moe"], enforce_eager=True, enable_prefix_caching=False)
    ids = record(llm, [[5, 6, 7, 8, 9], [5, 6, 7]])
    assert ids.shape[:2] == (llm.core.runner.model.config.num_hidden_layers, 8)
    assert_array_equal(ids[:, :3], ids[:, 5:])
    output = tmp_path / "page.html"
    assert cli("eplb", "report", write_trace(tmp_path, ids), "-o", output, "--ep-size", 2)[0] == 0
    assert f"and {ids.size} picks" in output.read_text("utf-8")
