"""Whole models on a GPU: against the CPU, and against themselves bit for bit."""

import gc
import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from tiny import TINY_MODELS, bits, interrupt_after, make_fp8, score

from fastdeploy_rocm import LLM, SamplingParams
from fastdeploy_rocm.model_executor import ops

rng = random.Random(0)
LONG = rng.choices(range(256), k=530)  # spans three partitions of attention
PROMPTS = [LONG, [*LONG[:300], 1, 2, 3], [7], LONG[40:73]]
COMMON = {"max_tokens": 6, "logprobs": 3, "ignore_eos": True}
PARAMS = [
    SamplingParams(temperature=0, **COMMON),
    SamplingParams(seed=1, top_p=0.8, min_p=0.01, **COMMON),
    SamplingParams(seed=2, top_k=20, repetition_penalty=1.3, frequency_penalty=0.5, **COMMON),
    SamplingParams(seed=4, max_tokens=9, min_tokens=9, prompt_logprobs=2, logprobs=0),
]
models = pytest.mark.parametrize("name", TINY_MODELS)


def on_gpu(folder, **settings):
    small = {"num_gpu_blocks_override": 80, "max_num_seqs": 4, "max_num_batched_tokens": 600}
    return LLM(folder, device="rocm", **small | settings)


def run(llm, order):
    outputs = llm.generate([PROMPTS[i] for i in order], [PARAMS[i] for i in order])
    assert list(map(bits, outputs)) == [alone(llm.config.model)[i] for i in order]
    return outputs


@cache
def alone(folder):
    llm = on_gpu(folder, max_num_seqs=1, enable_prefix_caching=False, enforce_eager=True)
    return [bits(llm.generate(*request)[0]) for request in zip(PROMPTS, PARAMS, strict=True)]


@models
def test_matches_transformers_and_the_cpu(tiny, name):
    golden = json.loads((tiny[name] / "golden.json").read_text())
    gpu, cpu = on_gpu(tiny[name]), LLM(tiny[name], device="cpu")
    assert (gpu.core.runner.device.is_gpu, cpu.core.runner.device.is_gpu) == (True, False)
    scores = np.array(score(gpu, golden["tokens"]))
    limit = 0.03 if name == "tiny_glm4_moe" else 0.01  # The CPU is as far from its fp32 golden.
    assert np.abs(scores - golden["logprobs"]).mean() < limit
    assert np.abs(scores - score(cpu, golden["tokens"])).mean() < limit

    # Each greedy token of the GPU's is the CPU's best, or as good within rounding.
    tokens = gpu.generate(LONG, PARAMS[0])[0].outputs.token_ids
    rows = cpu.generate(LONG + tokens, SamplingParams(max_tokens=1, prompt_logprobs=1))[0]
    for row, token in zip(rows.prompt_logprobs[len(LONG) :], tokens, strict=True):
        assert row[token].logprob > max(entry.logprob for entry in row.values()) - 0.05


@models
@pytest.mark.parametrize(("rows", "block_size"), [(1, 64), (16, 1), (17, 7), (300, 16)])
def test_chunks_of_any_size(tiny, name, rows, block_size):
    blocks = -(-1000 // block_size)
    settings = {"block_size": block_size, "num_gpu_blocks_override": blocks}
    llm = on_gpu(tiny[name], max_num_batched_tokens=rows, **settings)
    run(llm, [3, 2] if rows == 1 else [3, 0, 2, 1])


@models
@pytest.mark.parametrize("sequences", [1, 16, 17, 300])
def test_decode_graphs_of_any_size(tiny, name, sequences):
    settings = {"block_size": 16, "num_gpu_blocks_override": 400, "max_num_batched_tokens": 900}
    llm = on_gpu(tiny[name], max_num_seqs=max(sequences, 24), **settings)
    run(llm, [0] + [2] * (sequences - 1))


@pytest.mark.parametrize("caching", [False, True])
def test_preemption_and_cache_hits(tiny, caching):
    settings = {"block_size": 4, "num_gpu_blocks_override": 136, "max_num_seqs": 16}
    llm = on_gpu(tiny["tiny_granite_moe"], enable_prefix_caching=caching, **settings)
    outputs = run(llm, [3] * 15 + [1, 0])
    assert llm.core.scheduler.preemptions > 0
    assert any(output.num_cached_tokens for output in outputs) == caching


def test_two_models_on_two_threads(tiny):
    def work(name):
        run(on_gpu(tiny[name]), [3, 2, 2])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, TINY_MODELS * 2))


def test_an_interrupted_step_harms_no_later_one(tiny):
    llm = on_gpu(tiny["tiny_llama"], max_num_batched_tokens=100, block_size=16)
    interrupt_after(llm, 2)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, PARAMS)
    run(llm, [3, 1])


def test_the_cache_follows_gpu_memory_utilization(tiny):
    gpu = ops.find_gpu()

    def share_taken(utilization):
        gpu.release_unused_memory()
        before = gpu.free_memory()
        llm = LLM(tiny["tiny_llama"], gpu_memory_utilization=utilization, max_num_seqs=2)
        run(llm, [3])
        return (before - gpu.free_memory()) / gpu.total_memory

    margin = (300 << 20) / gpu.total_memory
    for utilization in (0.2, 0.4):
        assert utilization - margin < share_taken(utilization) <= utilization
    with pytest.raises(ValueError, match=r"too little memory.*gpu_memory_utilization=0.0001"):
        share_taken(0.0001)


def test_a_deleted_model_returns_its_memory(tiny):
    gpu = ops.find_gpu()
    alone(str(tiny["tiny_granite_moe"]))
    gpu.release_unused_memory()
    before = gpu.free_memory()
    run(on_gpu(tiny["tiny_granite_moe"], num_gpu_blocks_override=4000), [2])
    gc.collect()
    gpu.release_unused_memory()
    assert gpu.free_memory() >= before - (2 << 20)


@pytest.mark.parametrize("method", ["wint4", "fp8"])
def test_quantised_models_match_the_cpu(moe_copy, method):
    folder = make_fp8(moe_copy, (16, 32)) if method == "fp8" else moe_copy
    gpu, cpu = on_gpu(folder, quantization="wint4"), LLM(folder, device="cpu", quantization="wint4")
    assert np.abs(np.subtract(score(gpu, LONG[:80]), score(cpu, LONG[:80]))).mean() < 0.02
