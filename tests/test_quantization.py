"""FP8 checkpoints, wint8 and wint4 in whole models."""

import json
import shutil

import numpy as np
import pytest
from safetensors import deserialize
from tiny import DATA, TINY_MODELS, bits, edit_json, edit_tensors, golden_errors, make_fp8, score

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.model_executor.layers.linear import Linear
from fastdeploy_rocm.model_executor.loader import stored
from fastdeploy_rocm.model_executor.loader.plan import LoadPlan
from fastdeploy_rocm.model_executor.loader.quantization import Quantization
from fastdeploy_rocm.model_executor.ops.coding import Format

TOKENS = np.random.default_rng(0).integers(256, size=150).tolist()
GATE, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "down"))


@pytest.fixture
def wide(tiny, tmp_path):
    """Makes copies of the tiny GLM, with FFNs whose halves start within a block."""
    widths = {43: 320, 11: 64, 22: 128}

    def widen(tensors):
        for name, values in tensors.items():
            shape = tuple(widths.get(size, size) for size in values.shape)
            if shape != values.shape:
                drawn = np.random.default_rng(list(name.encode())).choice(values.ravel(), shape)
                tensors[name] = drawn / 2

    def copy(name="wide"):
        folder = shutil.copytree(tiny["tiny_glm4_moe"], tmp_path / name)
        edit_json(folder / "config.json", intermediate_size=320, moe_intermediate_size=64)
        edit_tensors(folder, widen)
        return folder

    return copy


def difference(llm, other):
    return np.abs(np.subtract(score(llm, TOKENS), score(other, TOKENS))).mean()


@pytest.mark.parametrize("block", [(128, 128), (24, 96), (16, 10)])
def test_fp8_slices_and_permutations_keep_their_values(wide, llm, monkeypatch, block):
    monkeypatch.setattr(stored, "CHUNK_ELEMENTS", 1000)
    checkpoint = Checkpoint.open(str(make_fp8(wide(), block)))
    meant = make_fp8(wide("meant"), block, dequantised=True) / "model.safetensors"
    weights = np.frombuffer(dict(deserialize(meant.read_bytes()))[DOWN]["data"], np.float32)
    weights, whole = weights.reshape(72, 320), stored.Part(DOWN, (72, 320))
    order = np.random.default_rng(0).permutation(72).tolist()
    for columns in (range(320), range(96, 290), range(160, 161), range(43, 200)):
        plan = LoadPlan(llm.core.runner.groups, quantization=Quantization.of(checkpoint, None))
        plan.ignore("")
        parts = [whole.with_rows(rows).with_columns(columns) for rows in (order[:21], range(5, 70))]
        layer, read = Linear(plan, parts), []
        plan.expect(parts[:1], lambda found, read=read: read.append(found[0].read(2, 21)))
        plan.run(checkpoint.weight_files(), 1)
        expected = weights[[*order[:21], *range(5, 70)]][:, columns]
        np.testing.assert_array_equal(read[0], expected[2:21])
        one_byte = block[1] % 32 == columns.start % 32 == 0
        assert (layer.weight.coding.format is Format.FP8) == one_byte
        found = ops.embedding(ops.share_array(np.arange(86, dtype=np.int32)), layer.weight)
        expected = expected if one_byte else ops.to_array(ops.bf16_tensor(expected))
        np.testing.assert_array_equal(ops.to_array(found), expected)


def test_an_fp8_model_alone_and_sliced(wide):
    # One tensor is left in floats without notice, and one module with it.
    plain = ["layers.1.self_attn.k_proj", "layers.2.mlp.shared_experts"]
    listed = ["layers.2.mlp.shared_experts"]
    folder = make_fp8(wide(), plain=plain, modules_to_not_convert=listed)
    meant, llm = LLM(make_fp8(wide("meant"), dequantised=True)), LLM(folder, quantization="wint4")
    assert difference(llm, meant) < 0.02
    assert llm.core.facts.weight_bytes < 0.75 * meant.core.facts.weight_bytes
    assert difference(LLM(folder, tensor_parallel_size=2), meant) < 0.02


@pytest.mark.parametrize("name", ["tiny_granite_moe", "tiny_deepseek_v3"])
def test_fp8_stacks_of_experts_and_latent_attention(tmp_path, name):
    fp8, meant = (shutil.copytree(DATA / name, tmp_path / each) for each in ("fp8", "meant"))
    make_fp8(meant, (16, 32), dequantised=True)
    assert difference(LLM(make_fp8(fp8, (16, 32))), LLM(meant)) < 0.03


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f"{GATE}_scale_inv", f"{GATE}_scale_INV", f"lacks tensor '{GATE}_scale_inv'"),
        ('"shape":[3,1]', '"shape":[1,3]', r"_scale_inv' has shape \[1, 3\]"),
    ],
)
def test_l1_a_missing_or_misshapen_scale(wide, old, new, message):
    file = make_fp8(wide()) / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(ValueError, match=message):
        LLM(file.parent)


@pytest.mark.parametrize(
    "settings", [{"fmt": "e5m2"}, {"activation_scheme": "static"}, {"weight_block_size": None}]
)
def test_other_kinds_of_fp8_are_refused_before_weights_are_read(moe_copy, settings):
    (make_fp8(moe_copy, **settings) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=f"quantization_config.{next(iter(settings))}"):
        LLM(moe_copy)


@pytest.mark.parametrize("name", TINY_MODELS)
@pytest.mark.parametrize(("method", "most"), [("wint8", 0.06), ("wint4", 0.4)])
def test_rounded_models_are_near_and_keep_their_bits(tiny, name, method, most):
    llm = LLM(tiny[name], quantization=method)
    assert most / 30 < golden_errors(llm, tiny[name]).mean() < most
    prompts = [TOKENS, TOKENS[3:20], [7]]
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=2, prompt_logprobs=0)
    other = LLM(tiny[name], quantization=method, num_threads=3, max_num_batched_tokens=11)
    alone = [bits(llm.generate(prompt, params)[0]) for prompt in prompts]
    assert list(map(bits, other.generate(prompts, params))) == alone


def test_the_flag(cli):
    words = "complete", "--model", "MODEL", "-q", "a", "--max-tokens", 1, "--quantization"
    assert [cli(*words, method)[0] for method in ("WINT8", "None")] == [0, 0]
    assert "'wint8' or 'wint4'" in cli(*words, "wint2")[2]


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("method", "most", "megabytes"), [("wint8", 0.05, 443), ("wint4", 0.3, 278)]
)
def test_granite(method, most, megabytes):
    golden = json.loads((DATA / "granite.json").read_text("utf-8"))
    llm, errors = LLM(golden["model"], quantization=method), []
    for case in [case for case in golden["cases"] if len(case["prompt"]) < 100][:6]:
        found = score(llm, case["prompt"] + case["tokens"])[len(case["prompt"]) - 1 :]
        errors += np.abs(np.subtract(found, case["logprobs"])).tolist()
    print(f"\n{method}: {len(errors)} steps, mean error {np.mean(errors):.4f}")
    assert np.mean(errors) <= most
    cost = llm.core.facts.cost
    assert round(cost.step(1, 1, cost.picks).bytes_read / 1e6) == megabytes
    held = cost.step(1, 1, 24 * 32).bytes_read
    assert held < llm.core.facts.weight_bytes < 1.01 * held
