import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import TINY_MODELS, bits, interrupt_after

from fastdeploy_rocm import LLM, SamplingParams

rng = random.Random(0)
SHARED = rng.choices(range(256), k=560)  # spans three partitions of attention
PROMPTS = [SHARED, [*SHARED[:300], 1, 2, 3], SHARED[:255], [7], SHARED[40:73], SHARED[:300]]
COMMON = {"max_tokens": 24, "logprobs": 3, "ignore_eos": True}
PARAMS = [
    SamplingParams(temperature=0, **COMMON),
    SamplingParams(seed=1, top_p=0.8, prompt_logprobs=2, **COMMON),
    SamplingParams(seed=2, top_k=20, n=2, repetition_penalty=1.3, **COMMON),
    SamplingParams(seed=3, min_p=0.05, frequency_penalty=0.5, presence_penalty=0.5, **COMMON),
    SamplingParams(seed=4, max_tokens=40, min_tokens=9, stop=["a", "b"], prompt_logprobs=0),
    SamplingParams(temperature=0, **COMMON),
]


@cache
def alone(folder, isa):
    llm = LLM(
        folder, max_num_seqs=1, enable_prefix_caching=False, enforce_eager=True, num_threads=1
    )
    return [bits(llm.generate(*request)[0]) for request in zip(PROMPTS, PARAMS, strict=True)]


@pytest.mark.parametrize("name", TINY_MODELS)
@settings(max_examples=12)
@given(
    order=st.permutations(range(len(PROMPTS))),
    block_size=st.sampled_from([1, 2, 7, 16, 48, 64, 1000]),
    max_num_batched_tokens=st.sampled_from([1, 5, 17, 256, 2048]),
    max_num_seqs=st.integers(1, 8),
    num_threads=st.integers(1, 5),
    enable_prefix_caching=st.booleans(),
    cache_tokens=st.sampled_from([584, 700, 4000]),
)
def test_any_batch_and_any_settings(
    tiny,
    name,
    isa,
    order,
    cache_tokens,
    block_size,
    max_num_batched_tokens,
    max_num_seqs,
    num_threads,
    enable_prefix_caching,
):
    llm = LLM(
        tiny[name],
        block_size=block_size,
        num_gpu_blocks_override=-(-cache_tokens // block_size),
        max_num_batched_tokens=max_num_batched_tokens,
        max_num_seqs=max_num_seqs,
        num_threads=num_threads,
        enable_prefix_caching=enable_prefix_caching,
    )
    outputs = llm.generate([PROMPTS[i] for i in order], [PARAMS[i] for i in order])
    assert list(map(bits, outputs)) == [alone(tiny[name], isa)[i] for i in order]


@pytest.mark.parametrize("caching", [False, True])
def test_preemption_and_cache_hits_really_happen(tiny, isa, caching):
    folder = tiny["tiny_granite_moe"]
    llm = LLM(folder, block_size=4, num_gpu_blocks_override=146, enable_prefix_caching=caching)
    order = [3, 4] * 12 + [5, 2, 1, 0]  # short ones are all admitted, and then outgrow the cache
    outputs = llm.generate([PROMPTS[i] for i in order], [PARAMS[i] for i in order])
    assert list(map(bits, outputs)) == [alone(folder, isa)[i] for i in order]
    assert llm.core.scheduler.preemptions > 0
    assert any(output.num_cached_tokens for output in outputs) == caching


def test_calls_from_several_threads(tiny, isa):
    llm = LLM(tiny["tiny_llama"])
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(llm.generate, PROMPTS * 3, PARAMS * 3))
    assert [bits(output) for (output,) in outputs] == alone(tiny["tiny_llama"], isa) * 3


@pytest.mark.parametrize("after", [0, 1, 5])
def test_an_interrupted_call_harms_neither_the_cache_nor_an_open_stream(tiny, isa, after):
    llm = LLM(tiny["tiny_llama"], max_num_batched_tokens=200, block_size=16)
    stream = llm.generate(PROMPTS[3], PARAMS[3], stream=True)
    received = next(stream).outputs
    interrupt_after(llm, after)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, PARAMS)
    for output in stream:
        received.extend(output.outputs)
    expected = alone(tiny["tiny_llama"], isa)
    assert [received] == expected[3][0]
    assert list(map(bits, llm.generate(PROMPTS, PARAMS))) == expected
