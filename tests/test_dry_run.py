"""Memory plans from config.json alone, and random weights."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from tiny import DATA, edit_json, score

from fastdeploy_rocm import LLM

PRESETS = Path(__file__).parents[1] / "configs"
# The sizes of DeepSeek-R1, on the tiny checkpoint's other settings.
R1 = {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "tie_word_embeddings": False,
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.fixture
def config_only(tmp_path):
    def copy(name, **changes):
        edit_json(Path(shutil.copy(DATA / name / "config.json", tmp_path)), **changes)
        return tmp_path

    return copy


def sizes(report, name):
    found = re.findall(rf"{name} +([\d,.]+) ([MG])B", report)
    return [
        float(number.replace(",", "")) * (1e9 if unit == "G" else 1e6) for number, unit in found
    ]


def test_deepseek_r1_fits_its_preset_and_one_gpu_is_told_what_to_change(cli, config_only):
    folder = config_only("tiny_deepseek_v3", **R1, **FP8)
    common = "serve", folder, "--dry-run", "--device-memory", "192GB"
    status, report, _ = cli(*common, "--config", PRESETS / "deepseek-r1-8xmi300x.yaml")
    expert = 3 * 7168 * 2048 * (1 + 4 / 128)
    assert status == 0
    assert sizes(report, "redundant experts") == pytest.approx([2 * 58 * expert], rel=0.01)
    assert sizes(report, "weights") == pytest.approx([32 * 58 * expert + 20.6e9], rel=0.02)
    assert "Each of ranks 0 to 7" in report
    assert "max_model_len 65,536" in report

    status, report, error = cli(*common)
    assert (status, sizes(report, "weights")) == (1, pytest.approx([695e9], rel=0.01))
    assert "It fits with --tensor-parallel-size " in error
    assert "--enable-expert-parallel" in error


def test_each_role_has_its_plan_which_is_what_loading_takes(cli, config_only):
    folder = config_only("tiny_glm4_moe", hidden_size=1024, moe_intermediate_size=512)
    roles = json.dumps({"num_attention_ranks": 2, "num_ffn_ranks": 1})
    _, report, _ = cli("serve", folder, "--dry-run", "--afd-config", roles)
    assert "ranks 0 to 1 (attention)" in report
    assert "Rank 2 (ffn)" in report
    attention, ffn = sizes(report, "weights")
    assert attention < ffn / 10
    assert attention + ffn == pytest.approx(
        LLM(folder, load_format="dummy").core.facts.weight_bytes, rel=0.01
    )


@pytest.mark.parametrize(
    ("changes", "quantization"), [({}, None), ({}, "wint8"), ({}, "wint4"), (FP8, None)]
)
def test_dummy_weights_run_a_config_in_every_format(config_only, changes, quantization):
    folder = config_only("tiny_deepseek_v3", **changes)
    llm = LLM(folder, load_format="dummy", quantization=quantization)
    scores = score(llm, list(range(40)))
    assert np.isfinite(scores).all()
    assert np.std(scores) > 0.1
    assert llm.core.experts_read() > 8
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        LLM(folder)
