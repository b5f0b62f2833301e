"""Requests on several ranks, against one rank and against transformers."""

import os
import shutil
import time

import pytest
from tiny import edit_tensors

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.parallel_config import ModelShape

from . import layer_cases
from .jobs import EP, alone, call_on_ranks, golden_error, in_ranks, layout, ranks_under, together
from .rocm_cases import check_on_rocm

# Small steps and a small cap put ranks on both exchanges, and in different phases.
SMALL = {"max_num_batched_tokens": 40, "num_max_dispatch_tokens_per_rank": 4, "block_size": 8}


@pytest.fixture(scope="module")
def glm(tiny):
    return tiny["tiny_glm4_moe"]


@pytest.fixture(scope="module")
def one_rank(glm):
    return together(LLM(glm))


@pytest.mark.parametrize(
    "settings",
    [layout(dp=2), layout(dp=2, **EP), layout(dp=8, **EP)],
    ids=["DP 2", "EP 2", "EP 8"],
)
def test_p1_p2_p7_replicas_give_the_bits_of_one_rank(glm, one_rank, settings):
    with LLM(glm, **settings, **SMALL) as llm:
        assert together(llm) == one_rank
        assert alone(llm, count=3) == alone(LLM(glm), count=3)


@pytest.mark.parametrize(
    "settings",
    [
        layout(tp=4),
        layout(tp=2, dp=2, **EP, logits_tp_size=4, dense_mlp_tp_size=1),
        layout(tp=2, dp=2, **EP, moe_comm="all_reduce", logits_tp_size=1, dense_mlp_tp_size=4),
        layout(tp=2, dp=2, **EP, moe_comm="reduce_scatter", dense_mlp_tp_size=4),
    ],
    ids=["TP 4", "all2all", "all_reduce", "reduce_scatter"],
)
def test_p7_sliced_layers_match_transformers_with_the_same_bits_in_any_batch(glm, settings):
    with LLM(glm, **settings, **SMALL) as llm:
        assert golden_error(llm, glm) < 0.03
        assert together(llm) == alone(llm)


def test_a_dense_model_with_biases_on_two_ranks(tiny):
    folder = tiny["tiny_llama"]
    with LLM(folder, **layout(tp=2, moe_comm="reduce_scatter")) as llm:
        assert golden_error(llm, folder) < 0.01
        # Norms are whole on each rank, and the padding of packed weights counts.
        assert llm.core.facts.weight_bytes < 0.55 * LLM(folder).core.facts.weight_bytes


def test_fp8_dispatch_is_close_and_the_same_on_both_exchanges(glm, one_rank):
    with LLM(glm, **layout(dp=2, **EP, enable_fp8_dispatch=True), **SMALL) as llm:
        assert golden_error(llm, glm) < 0.04
        assert together(llm) == alone(llm) != one_rank


NOTE_CALLS = """
from pathlib import Path
from fastdeploy_rocm.model_executor.layers.moe import ep

def note(runner, name):
    method = getattr(runner, name)
    def call(*arguments, **options):
        Path(__file__).with_name(f"{runner.__name__}.{name}").touch()
        return method(*arguments, **options)
    setattr(runner, name, call)

for runner in (ep.EPPrefillRunner, ep.EPDecoderRunner):
    for name in ("moe_select", "dispatch", "combine"):
        note(runner, name)
"""


def test_requests_pass_through_both_runners_and_idle_ranks_sleep(glm, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", in_ranks(tmp_path, NOTE_CALLS))
    with LLM(glm, **layout(dp=2, **EP), **SMALL) as llm:
        assert not list(tmp_path.glob("EP*"))
        llm.generate(list(range(20)), SamplingParams(max_tokens=3, ignore_eos=True))
        assert len(list(tmp_path.glob("EP*"))) == 6

        ranks = ranks_under(os.getpid())
        assert not any(each.net_connections("inet") for each in ranks)
        time.sleep(0.2)
        before = [sum(each.cpu_times()[:2]) for each in ranks]
        time.sleep(1)
        assert [sum(each.cpu_times()[:2]) for each in ranks] == pytest.approx(before, abs=0.03)
    assert not ranks_under(os.getpid())
    with pytest.raises(ValueError, match="closed"):
        llm.generate("Hi")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (layout(dp=2, moe_comm="all2all"), "needs enable_expert_parallel"),
        (layout(tp=2, enable_fp8_dispatch=True), "needs the all-to-all"),
        (layout(tp=2, dp=3, logits_tp_size=3), "use 1 or 2 or 6"),
        (layout(dp=3, ips="10.0.0.1, 10.0.0.2"), "data_parallel_size=4 can"),
        (layout(dp=2, ips="10.0.0.1,10.0.0.1"), "listed twice"),
        (layout(dp=2, ips="first,second"), "ips: Expected 4 octets"),
        (layout(tp=64, dp=64), "the limit is 1024"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig(model="m", **settings)


def test_a_layout_that_cannot_work_is_refused_before_loading_with_one_that_can(llama_copy):
    next(llama_copy.glob("*.safetensors")).unlink()
    with pytest.raises(ValueError, match=r"^the model has no experts .* --data-parallel-size 2$"):
        LLM(llama_copy, **layout(dp=2, **EP))
    for settings, message in [
        (layout(tp=4), r"6 attention heads .* --tensor-parallel-size 2 --data-parallel-size 2$"),
        (
            layout(dp=4, **EP),
            r"6 experts .*redundant-experts 2; .* --data-parallel-size 3 --enable-expert-parallel$",
        ),
        (layout(dp=32, dense_mlp_tp_size=32), "too narrow"),
    ]:
        with pytest.raises(ValueError, match=message):
            EngineConfig(model="m", **settings).require_fit(ModelShape(6, 2, 6, 20, 261))


def test_l1_every_rank_notices_a_missing_expert(glm, tmp_path):
    folder = shutil.copytree(glm, tmp_path / "glm")
    name = "model.layers.2.mlp.experts.15.up_proj.weight"
    edit_tensors(folder, lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"^the checkpoint lacks tensor '{name}'"):
        LLM(folder, **layout(dp=2, **EP))
    assert not ranks_under(os.getpid())


@pytest.mark.parametrize(
    ("settings", "variables"),
    [(layout(dp=2, **EP), {}), (layout(tp=2, **EP), {"STANDIN_NO_IPC": "1"}), (layout(tp=2), {})],
    ids=["EP over IPC", "TP and EP over RCCL", "TP"],
)
def test_two_rocm_ranks(glm, settings, variables):
    check_on_rocm(glm, settings, **variables)


def test_r3_p7_scaling_and_the_shared_expert_count_once_on_every_path(glm):
    call_on_ranks(4, layer_cases.every_path, MODEL=str(glm))
