"""DeepSeek's tiny checkpoints against transformers, and its published settings."""

import json
import random
import shutil

import numpy as np
import pytest
from tiny import DATA, bits, edit_json, edit_tensors, golden_errors, score

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.model_executor.layers.rotary import RopeConfig
from fastdeploy_rocm.model_executor.models.deepseek import DeepseekV2Config, DeepseekV3Config
from fastdeploy_rocm.worker.cost import cost_of

V2, V3 = DATA / "tiny_deepseek_v2", DATA / "tiny_deepseek_v3"
both = pytest.mark.parametrize("folder", [V2, V3], ids=["v2", "v3"])


def errors(folder):
    return golden_errors(LLM(folder), folder)


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


def edited(folder, target, **changes):
    edit_json(shutil.copytree(folder, target, dirs_exist_ok=True) / "config.json", **changes)
    return target


@both
def test_l3_matches_transformers_at_late_positions_too(folder, isa):
    found = errors(folder)
    assert max(found.mean(), found[-200:].mean()) < 0.03


@pytest.mark.parametrize(
    ("folder", "change"),
    [
        (V3, {"mscale": 0.6}),
        (V3, {"mscale": 0, "mscale_all_dim": 0, "attention_factor": 1.074}),
        (V2, {"attention_factor": 1}),
        (V2, {"beta_fast": 32, "beta_slow": 1}),
    ],
)
def test_l3_the_goldens_notice_each_part_of_yarn(folder, change, tmp_path):
    rope = settings_of(folder)["rope_parameters"] | change
    assert errors(edited(folder, tmp_path, rope_parameters=rope)).mean() > 0.03


@pytest.mark.parametrize(
    ("family", "mscale", "factor"), [(DeepseekV2Config, 0.707, 1.590), (DeepseekV3Config, 1, 1.874)]
)
def test_l3_the_published_factors(family, mscale, factor):
    scaling = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    scaling |= {"mscale": mscale, "mscale_all_dim": mscale}
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    config = family(
        **settings_of(V3)
        | sizes
        | {"rope_parameters": None, "rope_scaling": scaling, "norm_topk_prob": False}
    )
    assert config.rope_parameters.table_factor == 1
    assert config.softmax_scale * 192**0.5 == pytest.approx(factor, abs=5e-4)
    stretch = RopeConfig().frequencies(64) / config.rope_parameters.frequencies(64)
    assert stretch[:11] == pytest.approx(1)
    assert stretch[23:] == pytest.approx(40)


def test_v2s_greedy_routing_ignores_groups_and_is_scaled_but_not_normalised(tmp_path):
    def scores(**changes):
        return score(LLM(edited(V2, tmp_path, **changes)), list(range(99)))

    assert scores(topk_method="greedy") == scores(topk_group=4) != scores()


def test_rotary_pairs_may_be_halves(tmp_path):
    def regroup(tensors):
        for name, values in tensors.items():
            if "q_b_proj" in name or "kv_a_proj" in name:
                heads = values.reshape(8 if "q_b" in name else 1, -1, *values.shape[1:])
                heads[:, -16:] = heads[:, np.r_[-16:0:2, -15:0:2]]

    edit_tensors(edited(V3, tmp_path, rope_interleave=False), regroup)
    assert (errors(tmp_path) == errors(V3)).all()


def test_only_the_mtp_layer_is_skipped(tmp_path):
    extra = {"model.layers.3.eh_proj.weight": np.ones((72, 144), np.float32)}
    edit_tensors(edited(V3, tmp_path), lambda tensors: tensors.update(extra))
    LLM(tmp_path)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(ValueError, match=r"unexpected tensor 'model\.layers\.3\.eh_proj"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("folder", "key", "value"),
    [
        (V2, "norm_topk_prob", True),
        (V2, "topk_method", "noaux_tc"),
        (V3, "scoring_func", "softmax"),
        (V3, "moe_layer_freq", 2),
        (V3, "kv_lora_rank", 1024),
        (V3, "qk_rope_head_dim", 12),
    ],
)
def test_other_variants_are_refused_by_name(folder, key, value, tmp_path):
    with pytest.raises(ValueError, match=key):
        LLM(edited(folder, tmp_path, **{key: value}))


@both
def test_the_cache_holds_only_latents_and_the_cost_counts_every_matrix(folder, tmp_path):
    model, config, sizes = LLM(folder).core.runner.model, settings_of(folder), {}
    row = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    assert model.cache_bytes_per_token() == 2 * row * config["num_hidden_layers"]
    edit_tensors(
        edited(folder, tmp_path),
        lambda t: sizes.update({n: t[n].size for n in t if t[n].ndim == 2}),
    )
    dense = [size for name, size in sizes.items() if "layers" in name and ".experts." not in name]
    assert cost_of(model).dense == sum(dense)


@both
def test_same_bits(folder, isa):
    long = random.Random(0).choices(range(256), k=560)  # spans three partitions of attention
    prompts = [long, [*long[:300], 1, 2, 3], [7], long[:250]]
    params = SamplingParams(seed=1, max_tokens=12, logprobs=3, ignore_eos=True)

    def outputs(**settings):
        return list(map(bits, LLM(folder, **settings).generate(prompts, params)))

    alone = outputs(max_num_seqs=1, enable_prefix_caching=False, enforce_eager=True, num_threads=1)
    assert outputs(block_size=7, max_num_batched_tokens=17, num_threads=3) == alone
    assert outputs(block_size=16, num_gpu_blocks_override=36, num_threads=2) == alone
