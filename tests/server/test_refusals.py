"""A client's mistake is a 4xx that names its field, and harms nothing."""

import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from server.running import CHAT, COMPLETIONS, HELLO, started, wait_until
from tiny import VOCAB

from fastdeploy_rocm.entrypoints.openai.protocol import ChatBody, CompletionBody

BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
}
FUNCTION = {"type": "function", "function": {"name": "f"}}


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": content}}}


def assert_refused(reply, param, status=400):
    assert reply[0] == status, reply
    assert reply[1]["error"].keys() == {"message", "type", "param", "code"}
    assert reply[1]["error"]["param"] == param, reply


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temprature": 1}, "temprature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"min_tokens": 3}, "min_tokens"),
        ({"n": 257}, "n"),
        ({"n": 1.5}, "n"),
        ({"best_of": 2}, "best_of"),
        ({"seed": 2**64}, "seed"),
        ({"stop": 5}, "stop"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop": "x" * 1025}, "stop.0"),
        ({"stream_options": {"usage": True}}, "stream_options.usage"),
        ({"logits_processors_args": {"a": 1}}, "logits_processors_args"),
        ({"bad_words_token_ids": [*range(VOCAB)]}, "bad_words"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "a", "min_tokens": 1}, "min_tokens"),
    ],
)
def test_fields(server, path, fields, param):
    assert_refused(server.call(path, BODIES[path] | fields), param)


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages.0"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages.0.content"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content",
        ),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"top_logprobs": 1}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": "any"}, "tool_choice"),
        (CHAT, {"tools": [FUNCTION]}, "tool_choice"),
        (CHAT, {"tools": [{"type": "code"}]}, "tools.0.type"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", [1]]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 5, "n": 256}, "n"),
        (COMPLETIONS, {"prompt": "x" * 999, "n": 99, "echo": True, "logprobs": 20}, "echo"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
    ],
)
def test_fields_of_one_route(server, path, fields, param):
    assert_refused(server.call(path, BODIES[path] | fields), param)


@pytest.mark.parametrize("token", [-1, VOCAB, 2**70, "x"])
@pytest.mark.parametrize(
    "field", ["logit_bias", "stop_token_ids", "bad_words_token_ids", "prompt", "prompt_token_ids"]
)
def test_s8_token_ids(server, field, token):
    good = BODIES[COMPLETIONS] | {"seed": 0, "max_tokens": 20}
    expected, running = server.call(COMPLETIONS, good)[1]["choices"], server.send(COMPLETIONS, good)
    value = {str(token): 1} if field == "logit_bias" else [1, token]
    status, reply = server.call(COMPLETIONS, good | {field: value})
    assert (status, reply["error"]["param"].split(".")[0]) == (400, field)
    assert json.load(running.getresponse())["choices"] == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (schema({"type": "strung"}), "response_format"),
        (schema({"$ref": "#/$defs/absent"}), "response_format"),
        (schema({"$ref": "file:///schema.json"}), "response_format"),
        (schema({"$ref": "#"}), "response_format"),
        (schema({"type": "array", "uniqueItems": True}), "response_format"),
        (
            schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
            "response_format",
        ),
        (schema({"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
        (schema({"description": "x" * 300_000}), "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": "[" * 100_000}, "guided_json"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_grammar": "start: absent"}, "guided_grammar"),
        ({"structural_tag": {"structures": 1}}, "structural_tag"),
        (
            {
                "tools": [
                    {"type": "function", "function": {"name": "f", "parameters": {"properties": 1}}}
                ],
                "tool_choice": "required",
            },
            "tools",
        ),
    ],
)
def test_s9_grammars(server, fields, param):
    assert_refused(server.call(CHAT, BODIES[CHAT] | fields | {"stream": True}), param)
    assert server.call("/health")[0] == 200


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"top_p": NaN}',
        b"[" * 10**6,
        b'{"a":' * 66 + b"1" + b"}" * 66,
    ],
)
def test_bodies(server, data):
    assert_refused(server.call(COMPLETIONS, data), None)


def test_a_grammar_that_fails_midway_names_its_field(server):
    wide = {"properties": {f"k{number}": {} for number in range(3000)}, "type": "object"}
    assert_refused(
        server.call(CHAT, {"messages": HELLO, "guided_json": wide, "max_tokens": 9}), "guided_json"
    )


def test_a_byte_order_mark_nulls_and_decimal_points_change_nothing(server):
    body = BODIES[CHAT] | {"seed": 0}
    padded = (
        codecs.BOM_UTF8
        + json.dumps(dict.fromkeys(ChatBody.model_fields) | body | {"max_tokens": 2.0}).encode()
    )
    assert server.call(CHAT, padded)[1]["choices"] == server.call(CHAT, body)[1]["choices"]


def test_routes_that_do_not_exist(server):
    assert_refused(server.call("/v1/embeddings", {}), None, 404)
    assert_refused(server.call(CHAT), None, 405)


ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.integers()
    | st.floats(-3, 3)
    | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "function", "1"]), inner)
    ),
    max_leaves=5,
)


@pytest.mark.parametrize(("path", "kind"), [(CHAT, ChatBody), (COMPLETIONS, CompletionBody)])
@settings(max_examples=300)
@given(data=st.data())
def test_no_value_is_a_server_error(server, path, kind, data):
    names = st.sampled_from(sorted(kind.model_fields.keys() - {"max_tokens"}))
    status, reply = server.call(
        path, BODIES[path] | data.draw(st.dictionaries(names, ANY_JSON, max_size=2))
    )
    assert status == 200 or (status == 400 and reply["error"]["param"]), reply


@pytest.fixture(scope="module")
def small(tiny):
    limits = (
        "--num-gpu-blocks-override 8 --max-model-len 512 --max-concurrency 3 --max-body-bytes 5000"
    )
    more = "--served-model-name m --max-num-seqs 1 --max-waiting-time 3"
    with started(tiny["tiny_llama"], *limits.split(), *more.split()) as server:
        yield server


def test_s7_a_prompt_that_can_never_fit(small):
    reply = small.call(COMPLETIONS, {"prompt": "x" * 600, "stream": True})
    assert_refused(reply, "prompt")
    assert all(count in reply[1]["error"]["message"] for count in ("600", "512"))
    assert small.call(COMPLETIONS, BODIES[COMPLETIONS])[0] == 200


def test_size_and_model(small):
    assert_refused(small.call(COMPLETIONS, {"prompt": "x" * 5000}), None, 413)
    assert_refused(small.call(COMPLETIONS, iter([b" " * 3000] * 2)), None, 413)
    assert_refused(small.call(COMPLETIONS, {"model": "other"}), "model", 404)
    assert small.call(COMPLETIONS, BODIES[COMPLETIONS] | {"model": "m"})[0] == 200


def test_a_full_queue(small):
    long = {"prompt": "x", "ignore_eos": True, "stream": True}
    many = small.send(COMPLETIONS, long | {"n": 256})
    stream = many.getresponse()
    assert_refused(small.call(COMPLETIONS, long), None, 429)
    stream.close()
    many.close()
    wait_until(lambda: small.call(COMPLETIONS, BODIES[COMPLETIONS])[0] == 200)

    small.engine.suspend()
    try:
        assert "max_waiting_time" in small.call(COMPLETIONS, long)[1]["error"]["message"]
    finally:
        small.engine.resume()
    wait_until(small.is_idle)
