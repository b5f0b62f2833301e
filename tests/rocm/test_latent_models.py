"""DeepSeek on a GPU."""

import pytest
from tiny import DATA, bits, golden_errors

from fastdeploy_rocm import LLM, SamplingParams


def on_gpu(name, **settings):
    small = {"num_gpu_blocks_override": 80, "max_num_seqs": 4, "max_num_batched_tokens": 300}
    return LLM(DATA / name, device="rocm", **small | settings)


@pytest.mark.parametrize(("name", "length"), [("tiny_deepseek_v2", 300), ("tiny_deepseek_v3", 100)])
def test_matches_transformers(name, length):
    assert golden_errors(on_gpu(name), DATA / name, length).mean() < 0.03


def test_padded_graphs_and_chunks_give_the_same_bits():
    prompts = [list(range(40)), [7], list(range(90, 99))]
    params = SamplingParams(seed=1, max_tokens=4, logprobs=3, ignore_eos=True)

    def outputs(**settings):
        return list(map(bits, on_gpu("tiny_deepseek_v3", **settings).generate(prompts, params)))

    alone = outputs(max_num_seqs=1, enforce_eager=True)
    assert outputs(block_size=7, max_num_batched_tokens=17) == alone
