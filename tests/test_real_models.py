"""Published checkpoints against transformers in fp32. scripts/make_goldens.py wrote the answers."""

import json

import numpy as np
import pytest
from tiny import DATA, bits

from fastdeploy_rocm import LLM, SamplingParams

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module", params=["smollm2", "granite"])
def golden(request):
    return json.loads((DATA / f"{request.param}.json").read_text("utf-8"))


@pytest.fixture(scope="module")
def llm(golden):
    return LLM(golden["model"])


def test_logprobs_and_greedy_tokens(llm, golden):
    # Fed the reference's tokens, so that one near tie does not change all later steps. Decoding
    # gives the same bits, which the last test checks.
    cases = golden["cases"]
    assert max(len(case["prompt"]) for case in cases) == 4000
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)
    outputs = llm.generate([case["prompt"] + case["tokens"] for case in cases], params)
    errors, missed_leads = [], []
    for case, output in zip(cases, outputs, strict=True):
        rows = output.prompt_logprobs[len(case["prompt"]) :]
        for row, token, logprob, lead in zip(
            rows, case["tokens"], case["logprobs"], case["leads"], strict=True
        ):
            errors.append(abs(row[token].logprob - logprob))
            missed_leads += [lead] * (row[token].rank > 1)
    error = np.mean(errors)
    share = len(missed_leads) / len(errors)
    lead = max(missed_leads, default=0)
    print(f"\n{golden['model']}: {len(errors)} steps, mean error {error:.4f}, ", end="")
    print(f"other token at {share:.2%}, largest lead there {lead:.3f}")
    assert error <= 0.02
    assert share < 0.03
    assert lead <= 0.5


def test_chat_prompts(llm, golden):
    date = {"strftime_now": lambda _: golden["date"]}
    for chat in golden["chats"]:
        options = {"tools": chat.get("tools"), "chat_template_kwargs": date}
        (output,) = llm.chat(chat["messages"], SamplingParams(max_tokens=1), **options)
        assert output.prompt_token_ids == chat["ids"]


def test_an_answer_ends_by_itself(llm):
    question = [{"role": "user", "content": "What is the capital of France? Answer in one line."}]
    answer = llm.chat(question, SamplingParams(temperature=0, max_tokens=100))[0].outputs
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
    assert answer.text == llm.tokenizer.decode(answer.token_ids)


def test_the_benchmarks_count_the_models_weights(llm, golden):
    cost = llm.core.facts.cost
    work = cost.step(tokens=1, sampled=1, experts_read=cost.picks)
    megabytes = 857 if "granite" in golden["model"] else 269
    assert round(work.bytes_read / 1e6) == round(work.flops / 1e6) == megabytes
    model, whole = llm.core.runner.model, cost.whole_step([range(11, 12)], 1, cost.picks)
    assert whole.bytes_read - work.bytes_read == 12 * model.cache_bytes_per_token()
    config = model.config
    assert whole.flops - work.flops == 12 * 4 * config.num_hidden_layers * config.hidden_size


def test_same_bits(llm, golden):
    prompts = [case["prompt"][:300] for case in golden["cases"][9:13]]
    common = {"max_tokens": 12, "logprobs": 5, "ignore_eos": True}
    params = [
        SamplingParams(temperature=0, **common),
        SamplingParams(seed=1, top_p=0.9, **common),
    ] * 2
    alone = [llm.generate(*request)[0] for request in zip(prompts, params, strict=True)]

    other = LLM(
        golden["model"],
        block_size=5,
        num_gpu_blocks_override=63,
        max_num_batched_tokens=37,
        num_threads=3,
    )
    assert list(map(bits, other.generate(prompts, params))) == list(map(bits, alone))

    output = alone[0].outputs
    scored = other.generate(
        prompts[0] + output.token_ids, SamplingParams(max_tokens=1, prompt_logprobs=5)
    )
    assert scored[0].prompt_logprobs[len(prompts[0]) :] == output.logprobs
