import numpy as np
import pytest
from tiny import edit_json, edit_tensors

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.model_executor.ops import device

EXPERTS = "model.layers.1.block_sparse_moe.output_linear.weight"


def refusal(folder, **settings):
    with pytest.raises(ValueError, match=r"\A.+\Z") as caught:  # one line
        LLM(folder, **settings)
    return str(caught.value)


def test_l1_a_missing_shard(llama_copy):
    shard = sorted(llama_copy.glob("*.safetensors"))[1]
    shard.unlink()
    assert shard.name in refusal(llama_copy)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_l1_a_truncated_shard(llama_copy, keep):
    shard = sorted(llama_copy.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:keep])
    assert f"{shard.name} is damaged" in refusal(llama_copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(EXPERTS), f"lacks tensor '{EXPERTS}'"),
        (lambda t: t.update({EXPERTS: t[EXPERTS][1:]}), f"'{EXPERTS}' has shape [5, 72, 20]"),
        (lambda t: t.update({EXPERTS: t[EXPERTS].astype(np.int8)}), f"'{EXPERTS}' is I8"),
        (lambda t: t.update({"model.extra": t[EXPERTS]}), "unexpected tensor 'model.extra'"),
    ],
)
def test_l1_a_missing_misshapen_or_extra_tensor(moe_copy, change, message):
    edit_tensors(moe_copy, change)
    assert message in refusal(moe_copy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "unsupported architecture 'GPT2LMHeadModel'"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quantization": "w4a8"}}, "w4a8"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "llama3"}, "rope_parameters": None}, "needs factor"),
        ({"intermediate_size": 1 << 24, "num_local_experts": 1024}, "too little memory"),
    ],
)
def test_a_config_that_cannot_run_is_refused_before_weights_are_fetched(
    moe_copy, monkeypatch, changes, message
):
    monkeypatch.delattr(Checkpoint, "weight_files")
    edit_json(moe_copy / "config.json", **changes)
    assert message in refusal(moe_copy)


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_json_file_may_have_a_bom_but_not_be_cut_short(moe_copy, file):
    content = (moe_copy / file).read_bytes()
    (moe_copy / file).write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    assert LLM(moe_copy).tokenizer.encode("a") == [97]
    (moe_copy / file).write_bytes(content[:30])
    assert file in refusal(moe_copy)


def test_paths_that_hold_no_checkpoint(moe_copy, tmp_path):
    assert "neither a folder nor" in refusal(tmp_path / "absent")
    assert "is a file" in refusal(moe_copy / "config.json")
    assert "has no config.json" in refusal(tmp_path)
    (moe_copy / "model.safetensors").rename(moe_copy / "pytorch_model.bin")
    assert "only safetensors" in refusal(moe_copy)


def test_l1_a_broken_link_to_an_optional_file(moe_copy):
    (moe_copy / "generation_config.json").unlink()
    (moe_copy / "generation_config.json").symlink_to("../blobs/gone")
    assert "generation_config.json is a broken link" in refusal(moe_copy)


def test_an_index_cannot_point_outside_its_folder(llama_copy):
    edit_json(llama_copy / "model.safetensors.index.json", weight_map={"a": "../other.safetensors"})
    assert "outside its folder" in refusal(llama_copy)


def test_too_little_memory(moe_copy, monkeypatch):
    monkeypatch.setattr(device, "free_memory", lambda: 10**6)
    assert "too little memory" in refusal(moe_copy)


def test_weights_with_nan_fail_only_the_requests_that_meet_them(llama_copy):
    def poison(tensors):
        if "model.embed_tokens.weight" in tensors:
            tensors["model.embed_tokens.weight"][ord("!")] = np.nan

    edit_tensors(llama_copy, poison)
    llm, params = LLM(llama_copy), SamplingParams(max_tokens=1, temperature=0, logprobs=1)
    expected = llm.generate("abc", params)[0].outputs
    with pytest.raises(ValueError, match="not finite"):
        llm.generate("abc!", params)
    assert llm.generate("abc", params)[0].outputs == expected


def test_a_folder_without_a_tokenizer_takes_token_ids(moe_copy, tiny):
    (moe_copy / "tokenizer.json").unlink()
    llm, params = LLM(moe_copy), SamplingParams(max_tokens=3, ignore_eos=True)
    assert len(llm.generate([1, 2], params)[0].outputs.token_ids) == 3
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        llm.generate("text")
    borrowing = LLM(moe_copy, tokenizer=tiny["tiny_llama"])
    assert borrowing.generate("a", params)[0].prompt_token_ids == [97]


def test_a_tokenizer_that_would_truncate_does_not(moe_copy):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(moe_copy / "tokenizer.json", truncation=truncation)
    assert len(LLM(moe_copy).tokenizer.encode("abcdefgh")) == 8
