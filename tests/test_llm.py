import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
from tiny import EOS, VOCAB, edit_json, score

from fastdeploy_rocm import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hi"}]


def tokens(llm, prompt="abc", **options):
    return llm.generate(prompt, SamplingParams(**{"max_tokens": 12} | options))[0].outputs.token_ids


def test_every_form_of_prompt(llm):
    forms = [
        "ab",
        [97, 98],
        (97, 98),
        np.array([97, 98]),
        {"prompt": "ab"},
        {"prompt_token_ids": [97, 98]},
    ]
    outputs = [llm.generate(form, GREEDY)[0] for form in forms] + llm.generate(forms, GREEDY)
    assert all(output.outputs == outputs[0].outputs and output.finished for output in outputs)
    assert (outputs[0].prompt, outputs[0].prompt_token_ids) == ("ab", [97, 98])
    assert (len(outputs[0].outputs.token_ids), outputs[0].outputs.finish_reason) == (8, "length")
    assert len({output.request_id for output in outputs}) == len(outputs)


def test_chat(llm):
    first, second = llm.chat([HELLO, HELLO * 2], GREEDY)
    assert first.prompt == "<|role|>user\nHi<|end|><|role|>assistant\n"
    assert second.prompt_token_ids.count(EOS) == 2
    assert llm.chat(HELLO, GREEDY)[0].outputs == llm.generate(first.prompt, GREEDY)[0].outputs
    options = {"chat_template": "{{ tools[0].name }}{{ x }}", "chat_template_kwargs": {"x": 1}}
    assert llm.chat(HELLO, GREEDY, tools=[{"name": "f"}], **options)[0].prompt == "f1"


def test_streams_add_up_to_the_whole(llm):
    params = SamplingParams(n=3, seed=5, max_tokens=20, logprobs=2, prompt_logprobs=1, stop="e")
    wholes, joined, finished = llm.generate(["ab", "cde"], params), {}, []
    for output in llm.generate(["ab", "cde"], params, stream=True):
        key = output.prompt_index, output.outputs.index
        if key in joined:
            joined[key].extend(output.outputs)
        else:
            joined[key] = output.outputs
            assert output.prompt_logprobs == (None if key[1] else wholes[key[0]].prompt_logprobs)
        finished += [output.prompt_index] * output.finished
    assert [joined[key] for key in sorted(joined)] == wholes[0].choices + wholes[1].choices
    assert sorted(finished) == [0, 1]
    assert len({tuple(choice.token_ids) for choice in wholes[0].choices}) == 3


def test_closing_a_stream_aborts_it(llm):
    stream = llm.generate(["ab"] * 100, SamplingParams(ignore_eos=True), stream=True)
    next(stream)
    blocks = llm.core.scheduler.blocks
    assert blocks.num_free < blocks.num_blocks
    stream.close()
    tokens(llm, max_tokens=1)
    assert blocks.num_free == blocks.num_blocks


def test_logprobs_hold_the_chosen_token_and_equal_those_of_a_prompt(llm):
    params = [
        SamplingParams(temperature=5, seed=1, max_tokens=20, logprobs=k) for k in (2, 0, None)
    ]
    two, none_more, off = (output.outputs for output in llm.generate(["ab"] * 3, params))
    assert off.logprobs is None
    assert [list(row) for row in none_more.logprobs] == [[token] for token in two.token_ids]
    chosen = [row[token] for row, token in zip(two.logprobs, two.token_ids, strict=True)]
    assert max(each.rank for each in chosen) > 2
    for row, own in zip(two.logprobs, chosen, strict=True):
        assert {each.rank for each in row.values()} == {1, 2, own.rank}
    assert [each.logprob for each in chosen] == score(llm, [97, 98, *two.token_ids])[1:]


def test_seeds(llm):
    assert tokens(llm, seed=1) == tokens(llm, seed=1) != tokens(llm, seed=2)
    assert tokens(llm, ignore_eos=True) != tokens(llm, ignore_eos=True)


def test_penalties_reach_the_sampler(llm):
    assert len(set(tokens(llm, temperature=0, max_tokens=60, ignore_eos=True))) < 60
    penalised = tokens(llm, temperature=0, max_tokens=60, ignore_eos=True, repetition_penalty=1e5)
    assert len(set(penalised) - set(b"abc")) == 60


def test_min_tokens_masks_the_end_token_and_ignore_eos_does_not(moe_copy):
    free = tokens(LLM(moe_copy), temperature=0)
    edit_json(moe_copy / "generation_config.json", eos_token_id=[free[0]])
    llm = LLM(moe_copy)
    assert tokens(llm, temperature=0) == free[:1]
    assert tokens(llm, temperature=0, ignore_eos=True) == free
    held = tokens(llm, temperature=0, min_tokens=5)
    assert len(held) > 5
    assert free[0] not in held[:5]


def test_defaults_come_from_generation_config(moe_copy, llm):
    path = moe_copy / "generation_config.json"
    values = {"temperature": 0.5, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.2}
    edit_json(path, do_sample=True, **values)
    assert tokens(LLM(moe_copy), seed=1) == tokens(llm, seed=1, **values) != tokens(llm, seed=1)
    assert tokens(LLM(moe_copy), seed=1, top_k=2) == tokens(llm, seed=1, **values | {"top_k": 2})
    path.write_text('{"do_sample": false}')
    assert tokens(LLM(moe_copy)) == tokens(llm, temperature=0)
    path.unlink()
    assert tokens(LLM(moe_copy), seed=1) == tokens(llm, seed=1, top_p=0.7)


def test_output_ends_with_the_context_or_the_cache(moe_copy):
    assert len(tokens(LLM(moe_copy, max_model_len=10), ignore_eos=True)) == 7
    small = LLM(moe_copy, max_model_len=100, block_size=4, num_gpu_blocks_override=2)
    assert len(tokens(small, ignore_eos=True, max_tokens=None)) == 5
    with pytest.raises(ValueError, match="3 tokens and 12 of output exceed the KV cache of 8"):
        tokens(small)


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ("", None, "empty"),
        ([], None, "empty"),
        (["a", ""], None, "prompt 1: the prompt is empty"),
        ("a" * 1024, None, "1024 tokens .* max_model_len of 1024"),
        pytest.param("a" * 10**7, None, "10000000 characters", id="huge"),
        ("a" * 1000, SamplingParams(min_tokens=30), "at least 30"),
        ("\ud800", None, "not valid Unicode"),
        ([1, VOCAB], None, "holds 261"),
        ([-1], None, "holds -1"),
        ([1.5], None, "holds 1.5"),
        ([True], None, "holds True"),
        (None, None, "a prompt is"),
        (b"ab", None, "a prompt is"),
        ({"text": "a"}, None, "a prompt is"),
        ("a", SamplingParams(stop_token_ids=[VOCAB]), "stop_token_ids holds 261"),
        ("a", [GREEDY, GREEDY], "2 sampling_params for 1"),
        ("a", {"max_tokens": 1}, "must be SamplingParams"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_bad_input_leaves_the_engine_working(llm, prompts, params, message, stream):
    expected = tokens(llm, seed=1)
    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, params, stream=stream)
    assert tokens(llm, seed=1) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": -2},
        {"top_k": True},
        {"n": 0},
        {"max_tokens": 0},
        {"seed": -1},
        {"logprobs": 21},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"min_tokens": 3, "max_tokens": 2},
        {"best_of": 2},
    ],
)
def test_a_bad_parameter_is_named_in_one_line(options):
    with pytest.raises(ValueError, match=rf"\A.*{next(iter(options))}.*\Z"):
        SamplingParams(**options)


def test_parameters_are_checked_when_they_are_changed(llm):
    params = SamplingParams(max_tokens=3, ignore_eos=True)
    for name, value in (("max_tokens", 0), ("max_token", 2), ("min_tokens", 4)):
        with pytest.raises(ValueError, match=rf"\A.*{name}.*\Z"):
            setattr(params, name, value)
    params.max_tokens = 2
    assert len(llm.generate("a", params)[0].outputs.token_ids) == 2
    params.stop.append("")
    with pytest.raises(ValueError, match="stop"):
        llm.generate("a", params)


def test_an_unknown_keyword_gets_a_suggestion(moe_copy):
    for kind in (TypeError, ValueError):
        with pytest.raises(kind, match="'max_model_length'; did you mean 'max_model_len'"):
            LLM(moe_copy, max_model_length=5)


def test_dropping_an_llm_frees_its_weights(moe_copy):
    llm = LLM(moe_copy)
    tokens(llm)
    model = weakref.ref(llm.core.runner.model)
    del llm
    gc.collect()
    assert model() is None


def test_a_model_loaded_by_another_thread_before_paddle_runs_in_the_main_one(tiny):
    script = (
        "import sys; from concurrent.futures import ThreadPoolExecutor; "
        "from fastdeploy_rocm import LLM, SamplingParams; "
        "llm = ThreadPoolExecutor(1).submit(LLM, sys.argv[1]).result(); "
        "print(llm.generate('a', SamplingParams(max_tokens=2))[0].finished)"
    )
    command = [sys.executable, "-c", script, tiny["tiny_llama"]]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "True\n"
