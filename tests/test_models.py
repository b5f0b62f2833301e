"""Tiny checkpoints that transformers wrote, against its fp32 log-probabilities."""

import json

import numpy as np
import pytest
from tiny import TINY_MODELS, edit_json, edit_tensors, golden_errors, score

from fastdeploy_rocm import LLM
from fastdeploy_rocm.model_executor.loader import stored

TOKENS = list(range(250)) * 2


def golden_error(folder):
    return golden_errors(LLM(folder), folder).mean()


@pytest.mark.parametrize("name", TINY_MODELS)
def test_l5_tied_and_untied_models_match_transformers(tiny, name, isa):
    assert golden_error(tiny[name]) < (0.02 if "glm" in name else 0.01)


def test_l5_an_untied_model_needs_its_head(llama_copy):
    edit_tensors(llama_copy, lambda tensors: tensors.pop("lm_head.weight", None))
    with pytest.raises(ValueError, match=r"lacks tensor 'lm_head\.weight'"):
        LLM(llama_copy)


def test_l5_a_tied_head_may_be_stored_again_if_it_is_equal(moe_copy):
    edit_tensors(moe_copy, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]}))
    assert golden_error(moe_copy) < 0.01
    edit_tensors(moe_copy, lambda t: t.update({"lm_head.weight": -t["lm_head.weight"]}))
    with pytest.raises(ValueError, match=r"ties tensor 'lm_head\.weight'"):
        LLM(moe_copy)


def test_l2_every_spelling_of_rope_gives_the_same_bits(llama_copy):
    path = llama_copy / "config.json"
    scaling = json.loads(path.read_text())["rope_parameters"]
    theta, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
    assert theta == 1e6
    expected = score(LLM(llama_copy), TOKENS)
    for key in ("type", "rope_type"):
        edit_json(path, ["rope_parameters"], rope_theta=theta, rope_scaling={key: kind, **scaling})
        assert score(LLM(llama_copy), TOKENS) == expected
        nested = {key: kind, "rope_theta": theta, **scaling}
        edit_json(path, ["rope_theta"], rope_scaling=None, rope_parameters=nested)
        assert score(LLM(llama_copy), TOKENS) == expected

    for plain in ({"rope_theta": theta}, {"rope_type": kind, **scaling}):
        edit_json(path, rope_parameters=plain)
        assert golden_error(llama_copy) > 0.05
    edit_json(path, rope_parameters={"type": "spiral"})
    with pytest.raises(ValueError, match=r"rope_type.*'spiral'"):
        LLM(llama_copy)


def test_fp32_weights_are_rounded_to_the_nearest_bf16(moe_copy):
    def widen(tensors):
        for name, values in tensors.items():
            stays_fp32 = "norm" in name or "router" in name
            tensors[name] = values.astype(np.float32) * np.float32(1 if stays_fp32 else 1 - 2**-11)

    expected = score(LLM(moe_copy), TOKENS)
    edit_tensors(moe_copy, widen)
    assert score(LLM(moe_copy, dtype="bfloat16"), TOKENS) == expected


@pytest.mark.parametrize("name", TINY_MODELS)
def test_weights_read_in_many_slices_are_the_same(tiny, name, monkeypatch):
    expected = score(LLM(tiny[name]), TOKENS)
    monkeypatch.setattr(stored, "CHUNK_ELEMENTS", 1)
    assert score(LLM(tiny[name]), TOKENS) == expected
