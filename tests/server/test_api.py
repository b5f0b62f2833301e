"""Replies, through the official client, against the offline API."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from server.running import CHAT, COMPLETIONS, HELLO, started
from tiny import EOS, TEMPLATE

from fastdeploy_rocm import GuidedDecodingParams, SamplingParams

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "東京"]}, "days": {"$ref": "#/$defs/days"}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ("weather", "tides")
]
CASES = [
    {"temperature": 0},
    {"seed": 1, "n": 3, "top_p": 0.9},
    {"seed": 2, "stop": ["a", "b"], "presence_penalty": 1.0, "min_tokens": 4},
    {"seed": 3, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2, "ignore_eos": True},
    {"seed": 4, "logit_bias": {"65": 5, "66": 5}, "bad_words": ["AB"], "stop_token_ids": [67]},
]


def joined(events, field):
    texts = {}
    for choice in (choice for event in events for choice in event["choices"]):
        piece = choice.get("delta", choice).get(field) or ""
        texts[choice["index"]] = texts.get(choice["index"], "") + piece
    return [texts[index] for index in sorted(texts)]


def test_streamed_unstreamed_and_offline_agree_under_load(server, llm):
    def ask(case):
        options = {"model": "any", "max_tokens": 40, "extra_body": case}
        whole = server.client.completions.create(prompt="Once", logprobs=0, **options)
        chat = server.client.chat.completions.create(messages=HELLO, **options)
        chunks = server.client.chat.completions.create(messages=HELLO, stream=True, **options)
        return whole, chat, joined([chunk.model_dump() for chunk in chunks], "content")

    with ThreadPoolExecutor(15) as pool:
        replies = list(pool.map(ask, CASES * 3))
    for case, (whole, chat, streamed) in zip(CASES * 3, replies, strict=True):
        params = SamplingParams(max_tokens=40, logprobs=0, **case)
        for ours, offline in zip(
            whole.choices, llm.generate("Once", params)[0].choices, strict=True
        ):
            assert (ours.text, ours.finish_reason) == (offline.text, offline.finish_reason)
            assert ours.logprobs.token_logprobs == [
                next(iter(row.values())).logprob for row in offline.logprobs
            ]
        expected = [choice.text for choice in llm.chat(HELLO, params)[0].choices]
        assert [choice.message.content for choice in chat.choices] == streamed == expected


def test_bias_and_bad_words(server):
    def text(**fields):
        body = {
            "prompt": "x",
            "max_tokens": 4,
            "temperature": 0,
            "logit_bias": {"65": 90, "66": 60, "67": 30},
        }
        return server.call(COMPLETIONS, body | fields)[1]["choices"][0]["text"]

    assert text() == "AAAA"
    assert text(bad_words=["AA"]) == "ABAB"
    assert text(bad_words=["AAA", "xA"]) == "BAAB"
    assert text(bad_words=["A"], bad_words_token_ids=[66]) == "CCCC"


def test_batched_and_token_prompts(server):
    options = {"model": "any", "max_tokens": 5, "n": 2, "seed": 7}
    both = server.client.completions.create(prompt=["ab", "c"], **options)
    ids = server.client.completions.create(prompt=[[97, 98], [99]], **options)
    alone = server.client.completions.create(prompt=[99], **options)
    assert [choice.index for choice in both.choices] == [0, 1, 2, 3]
    assert both.choices == ids.choices
    assert [c.text for c in both.choices[2:]] == [c.text for c in alone.choices]
    assert both.usage.prompt_tokens == 3


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(server, llm, max_tokens):
    reply = server.client.completions.create(
        model="any", prompt="aé b", echo=True, logprobs=2, max_tokens=max_tokens, temperature=0
    )
    (choice,), table = reply.choices, reply.choices[0].logprobs
    rows = llm.generate("aé b", SamplingParams(max_tokens=1, prompt_logprobs=2))[0].prompt_logprobs
    assert choice.text.startswith("aé b")
    assert reply.usage.completion_tokens == max_tokens == len(table.tokens) - 5
    assert table.tokens[:5] == ["a", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert table.text_offset[:5] == [0, 1, 2, 2, 3]
    assert table.token_logprobs[:5] == [None, *(next(iter(r.values())).logprob for r in rows[1:])]
    assert sorted(table.top_logprobs[1].values()) == sorted(e.logprob for e in rows[1].values())


def test_chat_logprobs_and_their_variants(server):
    def first(**extra):
        reply = server.client.chat.completions.create(
            model="any",
            messages=HELLO,
            logprobs=True,
            top_logprobs=20,
            max_tokens=1,
            extra_body=extra,
            temperature=0.5,
            top_p=0.2,
        )
        return [entry.logprob for entry in reply.choices[0].logprobs.content[0].top_logprobs]

    raw = first()
    scaled = first(temp_scaled_logprobs=True)
    nucleus = first(top_p_normalized_logprobs=True)
    assert raw == sorted(raw, reverse=True)
    assert scaled[0] - scaled[19] == pytest.approx(2 * (raw[0] - raw[19]), rel=1e-4)
    kept = sum(value > -9999 for value in nucleus)
    assert sum(map(math.exp, nucleus)) == pytest.approx(1)
    assert sum(map(math.exp, raw[: kept - 1])) < 0.2 <= sum(map(math.exp, raw[:kept]))


def test_content_parts_cached_tokens_and_fastdeploys_fields(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("x" * 70, "y")]}]
    plain = [{"role": "user", "content": "x" * 70 + "\ny"}]
    options = {
        "max_tokens": 9,
        "seed": 0,
        "return_token_ids": True,
        "request_id": "r1",
        "metadata": {"min_tokens": 9, "user": "label"},
    }
    first, second = (server.call(CHAT, {"messages": m} | options)[1] for m in (parts, plain))
    message = first["choices"][0]["message"]
    assert first["choices"] == second["choices"]
    assert (first["id"], len(message["completion_token_ids"])) == ("chatcmpl-r1", 9)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 80
    for raw in (
        {"prompt_token_ids": message["prompt_token_ids"]},
        {
            "messages": [{"role": "user", "content": message["prompt_tokens"]}],
            "disable_chat_template": True,
        },
    ):
        assert (
            server.call(CHAT, raw | options)[1]["choices"][0]["message"]["content"]
            == message["content"]
        )


def test_s1_characters_that_span_tokens(server):
    body = {"prompt": "x", "guided_choice": ["東京🙂"]}
    assert joined(server.events(COMPLETIONS, body), "text") == ["東京🙂"]
    assert server.call(COMPLETIONS, body | {"max_tokens": 8})[1]["choices"][0]["text"] == "東京"


def test_s2_no_part_of_a_stop_string_is_sent(server):
    body = {
        "prompt": "x",
        "max_tokens": 30,
        "seed": 5,
        "top_p": 1,
        "logit_bias": dict.fromkeys(map(str, range(97, 123)), 50),
    }
    text = server.call(COMPLETIONS, body)[1]["choices"][0]["text"]
    stop, at = text[10:14], text.index(text[10:14])
    events = server.events(COMPLETIONS, body | {"stop": stop})
    assert joined(events, "text") == [text[:at]]
    assert events[-1]["choices"][0]["finish_reason"] == "stop"
    assert joined(server.events(COMPLETIONS, body | {"stop": text[-2:] + "!"}), "text") == [text]
    kept = server.events(COMPLETIONS, body | {"stop": stop, "include_stop_str_in_output": True})
    assert joined(kept, "text") == [text[: at + 4]]


@pytest.mark.parametrize(
    ("path", "prompt"), [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": "Hi"})]
)
def test_s3_usage_is_counted_once(server, path, prompt):
    body = prompt | {"n": 2, "max_tokens": 7, "ignore_eos": True}
    server.call(path, body)  # so that both of the next find the same prefix cached
    usage = server.call(path, body)[1]["usage"]
    *events, last = server.events(path, body | {"stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]) == ([], usage)
    assert usage["total_tokens"] == usage["prompt_tokens"] + 14
    assert all(event["usage"] is None and "arrival_time" in event["choices"][0] for event in events)


@pytest.mark.parametrize("seed", range(3))
def test_s9_constrained_replies_are_valid(server, llm, seed):
    def ask(**fields):
        body = {"messages": HELLO, "seed": seed, "max_tokens": 300, "stop": "O", "ignore_eos": True}
        (choice,) = server.call(CHAT, body | fields)[1]["choices"]
        assert choice["finish_reason"] == "stop"
        return choice["message"]["content"]

    text = ask(
        response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    )
    jsonschema.validate(json.loads(text), SCHEMA)
    params = SamplingParams(seed=seed, guided_decoding=GuidedDecodingParams(json=SCHEMA))
    assert text == ask(guided_json=json.dumps(SCHEMA)) == llm.chat(HELLO, params)[0].outputs.text
    assert ask(response_format={"type": "json_object"}, logit_bias={"125": 100}) == "{}"
    assert re.fullmatch(r"[0-9]{3}-é", ask(guided_regex=r"[0-9]{3}-é"))
    assert ask(guided_choice=['a\n"', "🙂"]) in ('a\n"', "🙂")
    assert ask(guided_choice=[f"c{number}" for number in range(5000)]).startswith("c")
    assert ask(guided_choice=["", "x"]) in ("", "x")
    assert ask(guided_grammar='root ::= "x" ("y" | "z")') in ("xy", "xz")
    tag = {"triggers": ["@"], "structures": [{"begin": "@f", "schema": {"const": 1}, "end": ";"}]}
    body = {"prompt": "x", "structural_tag": tag, "logit_bias": {"64": 100}, "max_tokens": 8}
    assert server.call(COMPLETIONS, body)[1]["choices"][0]["text"] == "@f1;@f1;"


def test_s5_forced_tool_calls(server):
    options = {"model": "any", "messages": HELLO, "tools": TOOLS, "seed": 0}
    create = server.client.chat.completions.create
    named = {"type": "function", "function": {"name": "tides"}}
    (choice,) = create(tool_choice=named, **options).choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert choice.message.content is None
    assert call.function.name == "tides"
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)

    chunks = list(create(tool_choice=named, stream=True, **options))
    deltas = [each for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert len(deltas) > 5
    assert "".join(delta.function.arguments for delta in deltas) == call.function.arguments
    assert create(tool_choice=named, max_tokens=40, **options).choices[0].finish_reason == "length"

    commas = {"44": 100}
    calls = (
        create(tool_choice="required", logit_bias=commas, max_tokens=200, **options)
        .choices[0]
        .message.tool_calls
    )
    assert len({each.id for each in calls}) == len(calls) > 1
    one = create(tool_choice="required", logit_bias=commas, parallel_tool_calls=False, **options)
    assert len(one.choices[0].message.tool_calls) == 1

    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "low"}]
    reply = create(
        **options | {"messages": history},
        tool_choice="none",
        max_tokens=1,
        extra_body={"return_token_ids": True},
    )
    assert '"tides"' in reply.choices[0].message.prompt_tokens


def test_s6_reasoning(tiny):
    template = (
        TEMPLATE
        + "{% if enable_thinking is false %}<think></think>{% elif not closed %}<think>{% endif %}"
    )
    with started("--model", tiny["tiny_llama"], "--chat-template", template) as server:

        def ask(**fields):
            body = {
                "messages": HELLO,
                "seed": 0,
                "max_tokens": 90,
                "top_p": 1,
                "logit_bias": {"120": 100},
            } | fields
            reply, events = server.call(CHAT, body)[1], server.events(CHAT, body)
            message = reply["choices"][0]["message"]
            parts = [message.get(name, "") for name in ("reasoning_content", "content")]
            assert joined(events, "reasoning_content") + joined(events, "content") == parts
            return *parts, reply["usage"]["completion_tokens_details"]["reasoning_tokens"]

        assert ask(max_tokens=5) == ("xxxxx", "", 5)
        assert ask(max_tokens=5, chat_template_kwargs={"enable_thinking": False}) == (
            "",
            "xxxxx",
            0,
        )
        assert ask(max_tokens=13, reasoning_max_tokens=3) == ("xxx", "xx", 3)

        # The grammar waits for the reasoning, which cannot end the reply by itself.
        eager = {"120": 50, str(EOS): 100}
        reasoning, answer, _ = ask(guided_json=SCHEMA, reasoning_max_tokens=4, logit_bias=eager)
        assert reasoning == "xxxx"
        jsonschema.validate(json.loads(answer), SCHEMA)
        optional = {
            "guided_choice": ["yes"],
            "chat_template_kwargs": {"closed": True},
            "reasoning_max_tokens": 9,
        }
        assert ask(**optional, logit_bias={"121": 100}) == ("", "yes", 0)
        assert (
            ask(**optional, logit_bias={"60": 100, "120": 100}, bad_words=None, seed=1)[1] == "yes"
        )


def test_models_and_metrics(server):
    (model,) = server.client.models.list()
    assert (model.max_model_len, model.owned_by) == (1024, "FastDeploy")
    assert server.client.models.retrieve(model.id).id == model.id
    before = server.metrics()
    server.call(COMPLETIONS, {"prompt": "abc", "n": 2, "max_tokens": 5, "ignore_eos": True})
    grown = {name: value - before[name] for name, value in server.metrics().items()}
    expected = {
        "prompt_tokens_total": 3,
        "generation_tokens_total": 10,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "time_per_output_token_seconds_count": 8,
        "request_generation_tokens_sum": 10,
    }
    assert {name: grown[name] for name in expected} == expected
