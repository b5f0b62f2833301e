"""Granite on several ranks."""

import json

import pytest
from tiny import DATA

from fastdeploy_rocm import LLM

from .jobs import EP, EPLB, afd, layout, together

pytestmark = pytest.mark.real_model

MODEL = json.loads((DATA / "granite.json").read_text("utf-8"))["model"]
SIZES = {"count": 6, "longest": 100}
SMALL = {"max_num_batched_tokens": 48, "num_max_dispatch_tokens_per_rank": 16, "max_model_len": 256}


@pytest.fixture(scope="module")
def one_rank():
    llm = LLM(MODEL, max_model_len=256)
    return together(llm, **SIZES), llm.core.facts.weight_bytes


def test_two_ranks_hold_half_each_and_give_the_bits_of_one(one_rank):
    with LLM(MODEL, **layout(dp=2, **EP), **SMALL) as llm:
        assert together(llm, **SIZES) == one_rank[0]
        assert llm.core.facts.weight_bytes < 0.56 * one_rank[1]


def test_four_ranks_give_them_while_they_rebalance_in_every_step(one_rank):
    settings = layout(dp=4, **EPLB, num_redundant_experts=4, eplb_step_interval=1)
    with LLM(MODEL, **settings, **SMALL, enable_prefix_caching=False) as llm:
        for _ in range(2):
            assert together(llm, **SIZES) == one_rank[0]
        assert llm.eplb_stats.moved_experts > 0


def test_two_attention_ranks_hold_little_and_give_them_with_one_ffn_rank(one_rank):
    with LLM(MODEL, **afd(2, 1, 2), **SMALL) as llm:
        assert together(llm, **SIZES) == one_rank[0]
        assert llm.core.facts.weight_bytes < 0.15 * one_rank[1]
