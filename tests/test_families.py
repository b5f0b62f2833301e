"""ERNIE, Qwen3, GLM and Mixtral, on tiny checkpoints without tokenizers that transformers wrote."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from tiny import DATA, edit_json, edit_tensors, golden_errors, score

from fastdeploy_rocm import LLM
from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.model_executor.loader import stored
from fastdeploy_rocm.model_executor.models import read_family

FAMILIES = [
    "ernie",
    "ernie_moe",
    "qwen3",
    "qwen3_moe",
    "qwen3_moe_unnormalised",
    "glm4_moe_qk_norm",
    "mixtral",
]
TOKENS = list(range(0, 250, 3))


@pytest.fixture
def copy(tmp_path):
    return lambda family: shutil.copytree(DATA / f"tiny_{family}", tmp_path / family)


def scores(folder, **settings):
    return score(LLM(folder, **settings), TOKENS)


@pytest.mark.parametrize("family", FAMILIES)
def test_l5_token_ids_score_as_in_transformers_also_late(family):
    folder = DATA / f"tiny_{family}"
    llm = LLM(folder)
    errors = golden_errors(llm, folder)
    print(f"{family}: mean {errors.mean():.4f}, last 100 {errors[-100:].mean():.4f}")
    assert llm.tokenizer is None
    assert max(errors.mean(), errors[-100:].mean()) < 0.015


@pytest.mark.parametrize("family", ["ernie_moe", "qwen3_moe", "glm4_moe_qk_norm", "mixtral"])
def test_l1_l5_a_missing_tensor_is_named(copy, family):
    folder = copy(family)
    names = sorted(load_file(folder / "model.safetensors"))
    for word in ("experts.3.", "lm_head", "k_norm", "correction_bias"):
        for name in [name for name in names if word in name][-1:]:
            shutil.copy(DATA / f"tiny_{family}" / "model.safetensors", folder)
            edit_tensors(folder, lambda tensors, name=name: tensors.pop(name))
            with pytest.raises(ValueError, match=f"lacks tensor '{name}'"):
                LLM(folder)


@pytest.mark.parametrize("family", ["ernie_moe", "qwen3_moe", "glm4_moe_qk_norm", "mixtral"])
def test_l2_theta_is_found_in_either_place(copy, family):
    folder = copy(family)
    expected = scores(folder)
    edit_json(folder / "config.json", ["rope_parameters"], rope_theta=1e6, rope_scaling=None)
    assert scores(folder) == expected
    edit_json(folder / "config.json", rope_theta=1e4)
    assert scores(folder) != expected


@pytest.mark.parametrize("family", ["ernie", "mixtral"])
def test_l2_theta_defaults_to_the_familys(copy, family):
    edit_json((folder := copy(family)) / "config.json", ["rope_parameters"])
    assert scores(folder) == scores(DATA / f"tiny_{family}")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("GLM-4.5-Air", (128, 8, 1408, 128)),
        ("Mixtral-8x7B", (8, 2, 14336, 128)),
        ("Qwen3-30B-A3B", (128, 8, 768, 128)),
    ],
)
def test_published_configs_are_accepted(tmp_path, name, expected):
    shutil.copy(DATA / "published" / f"{name}.json", tmp_path / "config.json")
    config, _ = read_family(Checkpoint.open(str(tmp_path)))
    assert (config.moe.experts, config.moe.top_k, config.moe.width, config.head_size) == expected
    assert (config.rope_parameters.rope_theta, config.moe.renormalize) == (1e6, True)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"sliding_window": 1023}, "sliding_window of 1023"),
        ("qwen3_moe", {"sliding_window": 64, "use_sliding_window": True}, "sliding_window of 64"),
        ("ernie", {"use_bias": True}, "use_bias"),
        ("ernie_moe", {"moe_num_experts": [8, 8]}, "moe_num_experts"),
    ],
)
def test_refusals_come_before_weights_are_fetched(copy, monkeypatch, family, changes, message):
    monkeypatch.delattr(Checkpoint, "weight_files")
    edit_json((folder := copy(family)) / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        LLM(folder)


@pytest.mark.parametrize(("family", "window"), [("mixtral", 1024), ("qwen3", 64)])
def test_a_window_that_hides_nothing_is_accepted(copy, family, window):
    edit_json((folder := copy(family)) / "config.json", sliding_window=window)
    assert scores(folder) == scores(DATA / f"tiny_{family}")


def to_paddle(tensors, fuse=True, transpose=True):
    for fused, parts in [("qkv", ["q", "k", "v"]), ("up_gate", ["gate", "up"])] if fuse else ():
        first = f".{parts[0]}_proj"
        for name in [name for name in tensors if first in name]:
            joined = [tensors.pop(name.replace(first, f".{part}_proj")) for part in parts]
            tensors[name.replace(first, f".{fused}_proj")] = np.concatenate(joined)
    for name in list(tensors):
        values, turns = tensors.pop(name), transpose and "embed" not in name and "bias" not in name
        tensors[name.replace("model.", "ernie.")] = (values.T if turns else values).copy()


@pytest.mark.parametrize(
    ("family", "fuse", "transpose"),
    [
        ("ernie", True, True),
        ("ernie_moe", True, True),
        ("ernie_moe", False, True),
        ("ernie_moe", True, False),
    ],
)
def test_the_paddle_layout_gives_the_same_bits(copy, monkeypatch, family, fuse, transpose):
    expected = scores(folder := copy(family))
    edit_tensors(folder, lambda tensors: to_paddle(tensors, fuse, transpose))
    edit_tensors(folder, lambda t: t.update({"ernie.mtp_emb_norm.0.weight": np.ones(3)}))
    edit_json(folder / "config.json", ["dtype"], torch_dtype="bfloat16")
    if family == "ernie":
        edit_json(folder / "config.json", architectures=["Ernie4_5_ForCausalLM"])
    monkeypatch.setattr(stored, "CHUNK_ELEMENTS", 1)
    assert scores(folder) == expected


def test_ranks_take_their_slices_of_the_paddle_layout(copy):
    edit_tensors(folder := copy("ernie_moe"), to_paddle)
    with LLM(folder, tensor_parallel_size=2) as llm:
        assert golden_errors(llm, folder).mean() < 0.015


@pytest.mark.parametrize("turn", [np.transpose, np.asarray])
def test_l5_a_tied_head_in_the_paddle_layout_may_lie_either_way(copy, turn):
    expected = scores(folder := copy("ernie"))
    edit_tensors(folder, to_paddle)
    edit_tensors(
        folder, lambda t: t.update({"lm_head.weight": turn(t["ernie.embed_tokens.weight"]).copy()})
    )
    assert scores(folder) == expected


QKV = "ernie.layers.0.self_attn.qkv_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update({QKV: t[QKV].T.copy()}), rf"'{QKV}' has shape \[96, 48\]"),
        (lambda t: t.pop(QKV), "lacks tensor 'model.layers.0.self_attn.q_proj.weight' and 2 more"),
        (lambda t: t.update({QKV.replace("ernie", "model"): t[QKV]}), "q_proj.weight' again"),
        (lambda t: t.update({QKV.replace("0", "9"): t[QKV]}), "unexpected tensor 'model.layers.9"),
    ],
)
def test_l1_faults_in_the_paddle_layout(copy, change, message):
    edit_tensors(folder := copy("ernie_moe"), to_paddle)
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=message):
        LLM(folder)
