import copy
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from fastdeploy_rocm.engine.chat_template import render_chat
from fastdeploy_rocm.entrypoints.openai.parsers import (
    FORCED_CALLS,
    REASONING_FORMATS,
    TOOL_FORMATS,
    CallArguments,
    CallStart,
    Content,
    Reasoning,
    ReplyParser,
    detect_reasoning_format,
    detect_tool_format,
    forced_calls_schema,
    template_messages,
)
from fastdeploy_rocm.entrypoints.openai.parsers.events import joined

FORMATS = TOOL_FORMATS | {"forced": FORCED_CALLS, None: None}
LAYOUTS = ["granite", "hermes", "deepseek-v3", "deepseek-v31", "mistral", "forced"]
NAMES = dict.fromkeys(["get", "get_time"])
BEGIN, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


def write(layout, calls):
    """Pairs of a name and argument text, as the model would write them."""
    objects = [f'{{"name": "{name}", "arguments": {text}}}' for name, text in calls]
    if layout == "hermes":
        return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in objects)
    openers = {"granite": "<|tool_call|>", "mistral": "[TOOL_CALLS] ", "forced": ""}
    if layout in openers:
        return f"{openers[layout]}[{', '.join(objects)}]"
    if layout == "deepseek-v3":
        body = "\n".join(f"{BEGIN}function{SEP}{n}\n```json\n{t}\n```{END}" for n, t in calls)
    else:
        body = "".join(f"{BEGIN}{name}{SEP}{text}{END}" for name, text in calls)
    return f"<｜tool▁calls▁begin｜>{body}<｜tool▁calls▁end｜>"


def run(pieces, tools=None, reasoning=None, state="off", names=NAMES):
    parser = ReplyParser(REASONING_FORMATS.get(reasoning), state, FORMATS[tools], names)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    return joined(events), parser.calls_are_whole


def parse(text, *args, **options):
    result = run([text], *args, **options)
    assert run(text, *args, **options) == result, "differs by the character"
    return result


def call_events(calls):
    pairs = [(CallStart(i, name), CallArguments(i, text)) for i, (name, text) in enumerate(calls)]
    return [event for pair in pairs for event in pair]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_calls_in_each_format_with_markers_as_data(layout):
    calls = [("get_time", json.dumps({"a": write(layout, [("get", "{}")])}, ensure_ascii=False))]
    calls.append(("get", '{"b": [1.5e-3, null, {}, []], "c": "\\u00e9}"}'))
    assert parse(write(layout, calls) + "\n", layout) == (call_events(calls), True)


@pytest.mark.parametrize("layout", LAYOUTS[:-1])
def test_text_around_calls_is_content(layout):
    text = f" One  moment.\n\n{write(layout, [('get', '{}')])}\nDone. "
    expected = [Content(" One  moment."), *call_events([("get", "{}")]), Content("Done. ")]
    assert parse(text, layout) == (expected, True)


@pytest.mark.parametrize("opener", ["<|tool_call|>", "<tool_call>", "", " \n"])
@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ('{"arguments": {"name": "x"}, "name": "get"}', '{"name": "x"}'),
        ('{"id": [1], "name": "get", "parameters": {"a": 1}}', '{"a": 1}'),
        ('{"name": "get", "arguments": "{\\"a\\": 1}"}', '{"a": 1}'),
        ('{"name": "get", "arguments": ""}', "{}"),
        ('{"name": "get", "arguments": null}', "{}"),
        ('{\n  "name" : "get"\n}', "{}"),
    ],
)
def test_spellings_of_a_call(opener, call, arguments):
    assert parse(f"{opener}[{call}]", "granite") == (call_events([("get", arguments)]), True)


@pytest.mark.parametrize("layout", ["deepseek-v3", "deepseek-v31"])
def test_deepseek_call_without_arguments(layout):
    assert parse(write(layout, [("get", "")]), layout) == (call_events([("get", "{}")]), True)


@pytest.mark.parametrize(
    "text",
    [" [1, 2] ", "[]", '[{"name": "Ada"}]', "a <tool_call> b", '<tool_call>{"name": 3}', "a <tool"],
)
def test_what_only_looks_like_a_call_is_content(text):
    assert parse(text, "granite") == ([Content(text)], False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unknown_tool_is_content_beside_known_ones(layout):
    text = write(layout, [("other", '{"a": 1}')])
    assert parse(text, layout) == ([Content(text)], False)
    events, whole = parse(write(layout, [("other", '{"a": 1}'), ("get", "{}")]), layout)
    assert '{"a": 1}' in events[0].text
    assert (events[1:], whole) == (call_events([("get", "{}")]), True)


@pytest.mark.parametrize("arguments", ['{"a": 01}', "{'a': 1}", '{"a": 1,}', "[1]", '"a"'])
def test_bad_arguments_are_kept_and_not_whole(arguments):
    events, whole = parse(write("hermes", [("get", arguments)]), "hermes")
    assert "".join(event.text for event in events[1:]).startswith(arguments)
    assert not whole


def test_unfinished_markup_of_a_call_is_not_content():
    assert parse('[{"name": "get", "argu', "forced") == ([CallStart(0, "get")], False)
    text = '<tool_call>{"name": "get", "arguments": {}</tool_call>'
    assert parse(text, "hermes") == (call_events([("get", "{}")]), True)


def test_text_and_arguments_come_at_once():
    parser = ReplyParser(None, "off", TOOL_FORMATS["hermes"], NAMES)
    assert parser.feed("Hi <tool") == [Content("Hi")]
    assert parser.feed('_call>{"name": "get"') == [CallStart(0, "get")]
    assert parser.feed(', "arguments": {"a": "b') == [CallArguments(0, '{"a": "b')]
    assert ReplyParser(None, "off", None, {}).feed(" <think> ") == [Content(" <think> ")]


VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(-1e30, 1e30) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)
ARGUMENTS = st.dictionaries(st.text(max_size=3), VALUES, max_size=3).map(json.dumps)
CALLS = st.lists(st.tuples(st.sampled_from(list(NAMES)), ARGUMENTS), min_size=1, max_size=3)


def split(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@given(st.sampled_from(LAYOUTS), CALLS, st.data())
def test_s5_any_split_joins_to_the_same_arguments(layout, calls, data):
    assert run(split(write(layout, calls), data), layout) == (call_events(calls), True)


@settings(max_examples=15)
@given(st.sampled_from(LAYOUTS), CALLS)
def test_s5_a_call_cut_short_is_not_whole(layout, calls):
    text = write(layout, calls)
    for end in range(len(text)):
        events, whole = run([text[:end]], layout)
        names = [event.name for event in events if isinstance(event, CallStart)]
        seen = {event.index: event.text for event in events if isinstance(event, CallArguments)}
        assert names == [name for name, _ in calls[: len(names)]]
        assert all(calls[index][1].startswith(part) for index, part in seen.items())
        complete = [seen.get(index) == calls[index][1] for index in range(len(names))]
        assert whole == (bool(names) and all(complete))


@pytest.mark.parametrize(
    ("state", "text", "expected"),
    [
        ("off", " <think>a</think> b", [Content(" <think>a</think> b")]),
        ("may_open", " a <think>b", [Content(" a <think>b")]),
        ("may_open", "\n<think>\na\n</think>\n\nb\n", [Reasoning("a"), Content("b\n")]),
        ("may_open", "<think>a b </thi", [Reasoning("a b </thi")]),
        ("may_open", "<think>\n\n</think>\n\nb", [Content("b")]),
        ("open", "a b", [Reasoning("a b")]),
        ("open", "\na\n</think>b</think>", [Reasoning("a"), Content("b</think>")]),
        ("open", "<think>a</think>b", [Reasoning("a"), Content("b")]),
    ],
)
def test_s6_reasoning_and_content_stay_apart(state, text, expected):
    assert parse(text, None, "qwen3", state) == (expected, False)


def test_s6_the_prompt_decides_where_a_reply_starts():
    state = REASONING_FORMATS["qwen3"].state
    assert state("assistant\n<think>\n", True) == state("<think>", False) == "open"
    assert state("<think>\n\n</think>\n\n", True) == state("assistant\n", False) == "off"
    assert state("user\n<think>\nassistant\n", True) == "may_open"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_calls_count_only_after_reasoning(layout):
    text = write(layout, [("get", "{}")])
    expected = [Reasoning(text), *call_events([("get", "{}")])]
    assert parse(f"{text}</think>\n{text}", layout, "qwen3", "open") == (expected, True)


def test_ernie_wraps_its_answer():
    text = "a\n</think>\n<response>\nb\n</response>\n"
    assert parse(text, "ernie-x1", "ernie-x1", "open") == ([Reasoning("a"), Content("b")], False)
    text += write("hermes", [("get", "{}")])
    expected = [Reasoning("a"), Content("b"), *call_events([("get", "{}")])]
    assert parse(text, "ernie45", "ernie45", "open") == (expected, True)


def in_pairs(name, arguments, gap="\n"):
    """As GLM's template writes a call."""
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items()}
    pairs = [f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>" for k, v in texts.items()]
    return gap.join([f"<tool_call>{name}", *pairs, "</tool_call>"])


TYPED = {
    "get": {
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "either": {"type": ["string", "integer"]},
            "optional": {"anyOf": [{"$ref": "#/$defs/grade"}, {"type": "null"}]},
            "loop": {"$ref": "#/properties/loop"},
        },
        "$defs": {"grade": {"enum": ["1", "2"]}},
    },
    "get_time": None,
}


@pytest.mark.parametrize("gap", ["\n", ""])
@pytest.mark.parametrize(
    "arguments",
    [
        {"text": "12", "count": 12, "either": 12, "optional": "1"},
        {"text": "", "count": "many", "either": "true", "optional": None},
        {"text": ' a < "b"\\\n</tool_call></arg_val 中\n', "loop": [1, {"a": "<"}]},
        {"free": 1.5, "quoted": '"a"', "odd": "NaN", "two": '1, "b": 2'},
    ],
)
def test_glm_values_take_their_types_from_the_schema(arguments, gap):
    text = (
        f"\n<think>a</think>\nb\n{in_pairs('get', arguments, gap)}\n{in_pairs('get_time', {}, gap)}"
    )
    calls = call_events([("get", json.dumps(arguments, ensure_ascii=False)), ("get_time", "{}")])
    expected = [Reasoning("a"), Content("b"), *calls]
    assert parse(text, "glm45", "glm45", "may_open", TYPED) == (expected, True)


def test_glm_strings_stream_and_only_closed_calls_to_known_tools_are_whole():
    text = in_pairs("get", {"count": 1, "text": "a<b"})
    parser = ReplyParser(None, "off", TOOL_FORMATS["glm45"], TYPED)
    assert parser.feed(text[: text.index("<b")]) == call_events(
        [("get", '{"count": 1, "text": "a')]
    )
    assert not any(parse(text[:end], "glm45", names=TYPED)[1] for end in range(len(text)))
    unknown = text.replace("get", "other")
    assert parse(unknown, "glm45") == ([Content(unknown)], False)
    events, whole = parse(unknown + in_pairs("get", {}), "glm45")
    assert (events, whole) == ([Content(unknown), *call_events([("get", "{}")])], True)


FRAGMENTS = sorted(
    {marker for form in TOOL_FORMATS.values() for marker in form.markers}
    | {*REASONING_FORMATS["ernie-x1"].markers, *'{}[]",:\\ \n<1', "```", "```json", "get"}
    | {'{"name": "get"', ', "arguments": ', f"<｜tool▁calls▁begin｜>{BEGIN}get{SEP}"}
)
NOISE = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=25).map("".join)


@settings(max_examples=200)
@given(
    NOISE,
    st.sampled_from([*LAYOUTS, "glm45"]),
    st.sampled_from(["off", "may_open", "open"]),
    st.data(),
)
def test_any_text_parses_alike_and_without_calls_is_unchanged(noise, layout, state, data):
    call = write(layout, [("get", '{"a": [1]}')] * 2)
    call = in_pairs("get", {"a": [1], "b": "c"}) * 2 if layout == "glm45" else call
    cut = data.draw(st.integers(0, len(call)))
    text = call[:cut] + noise + call[cut:]
    events, whole = parse(text, layout, "ernie-x1", state)
    assert run(split(text, data), layout, "ernie-x1", state) == (events, whole)
    for event in events if whole else ():
        assert not isinstance(event, CallArguments) or isinstance(json.loads(event.text), dict)
    assert parse(text, layout, names={}) == ([Content(text)], False)


@pytest.mark.parametrize(
    ("start", "unit"),
    [("", " "), ("", "<tool_call>"), ('[{"arguments": ', "["), ('[{"name":"get","a":"', "x")],
)
def test_time_is_linear(start, unit):
    def seconds(count):
        began = time.process_time()
        run([start, *[unit] * count, unit * count], "granite")
        return time.process_time() - began

    assert seconds(16000) < 24 * max(seconds(2000), 0.005)


TREE = {
    "$schema": "http://json-schema.org/draft-04/schema#",
    "properties": {"v": {"$ref": "#/definitions/v"}, "next": {"$ref": "#"}},
    "definitions": {"v": {"type": "integer"}},
    "additionalProperties": False,
}
WORD = {
    "$ref": "#/$defs/word",
    "$defs": {"word": {"properties": {"v": {"$ref": "#/$defs/v"}}}, "v": {"type": "string"}},
}
FUNCTIONS = [{"name": "a", "parameters": TREE}, {"name": "b", "parameters": WORD}, {"name": "c"}]


@pytest.mark.parametrize(
    ("calls", "parallel", "allowed"),
    [
        ([("a", '{"v": 1, "next": {"v": 2}}'), ("b", '{"v": "x"}'), ("c", "{}")], True, True),
        ([("c", "{}")], False, True),
        ([("c", "{}")] * 2, False, False),
        ([], True, False),
        ([("a", '{"next": {"v": "x"}}')], True, False),
        ([("b", '{"v": 1}')], True, False),
        ([("b", "1")], True, False),
        ([("c", '{"v": 1}')], True, False),
        ([("d", "{}")], True, False),
    ],
)
def test_llguidance_enforces_the_forced_schema(calls, parallel, allowed):
    grammar = LLMatcher.grammar_from_json_schema(forced_calls_schema(FUNCTIONS, parallel))
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    matcher.consume_tokens(list(write("forced", calls).encode()))
    assert (not matcher.is_error() and matcher.is_accepting()) == allowed


@pytest.mark.parametrize("parameters", [3, [], "object", {"type": "string"}, {"type": {}}])
def test_parameters_must_describe_an_object(parameters):
    with pytest.raises(ValueError, match="parameters of 'f'"):
        forced_calls_schema([{"name": "f", "parameters": parameters}], True)


def template(calls="", note=""):
    turn = "{{ m.role }}:{{ m.content or '' }}"
    return f"{{# {note} #}}{{% for m in messages %}}{turn}{calls};{{% endfor %}}"


def each_call(expression, condition="true"):
    return f"{{% for c in m.tool_calls if {condition} %}}{{{{ {expression} }}}}{{% endfor %}}"


def history(arguments='{"a": "é"}', content=None):
    call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": arguments}}
    return [
        {"role": "developer", "content": "s"},
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "r", "tool_call_id": "1"},
    ]


CALL = '{"name": "get", "arguments": {"a": "é"}}'


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(each_call("c.function.arguments | tojson")), '{"a": "é"};tool'),
        (template(each_call("'' + c.function.arguments")), '{"a": "é"};tool'),
        (template(each_call("c.function.arguments")), '{"a": "é"};tool'),
        (template(each_call("c.function.arguments", "m.content is none")), '{"a": "é"};tool'),
        (template(each_call("c.function.arguments.values() | join")), "é;tool"),
        (template(note="<|tool_call|>"), f"<|tool_call|>[{CALL}];tool_response"),
        (template(), f"<tool_call>\n{CALL}\n</tool_call>;tool"),
    ],
)
def test_a_round_trip_renders_in_each_kind_of_template(source, expected):
    messages = history()
    before = copy.deepcopy(messages)
    prompt = render_chat(source, template_messages(messages, source), {})
    assert prompt == f"system:s;assistant:{expected}:r;"
    assert messages == before


def test_role_and_content_lead_in_a_message_that_had_no_content():
    _, asked, _ = history()
    del asked["content"]
    source = template(each_call("c.function.arguments"))
    assert list(template_messages([asked], source)[0]) == ["role", "content", "tool_calls"]


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up():
    source = template(each_call("c.id ~ c.function.arguments | tojson"), note="[TOOL_CALLS]")
    _, asked, answered = template_messages(history(), source)
    short = asked["tool_calls"][0]["id"]
    assert (len(short), short.isalnum(), answered["tool_call_id"]) == (9, True, short)


@pytest.mark.parametrize(
    "arguments", ["", "{", '{"a": NaN}', '{"a": "\\ud800"}', pytest.param("[" * 10**5, id="deep")]
)
def test_unusable_arguments_stay_text(arguments):
    source = template(each_call("c.function.arguments | tojson"), note="'developer'")
    assert template_messages(history(arguments), source) == history(arguments, content="")


@pytest.mark.parametrize(
    ("source", "tools", "reasoning"),
    [
        ("respond with <|tool_call|>", "granite", None),
        ("<tool_call></tool_call><think>", "hermes", "qwen3"),
        ("<tool_call><think></think><response></response>", "ernie-x1", "ernie-x1"),
        (f"{SEP}```json", "deepseek-v3", None),
        (f"{SEP}</think>", "deepseek", "deepseek-v3"),
        ("<tool_call><function=", None, None),
        ("<think></think><tool_call><arg_key>", "glm45", "glm45"),
        ("[TOOL_CALLS] [", "mistral", None),
        ("[TOOL_CALLS][ARGS]", None, None),
    ],
)
def test_formats_are_detected(source, tools, reasoning):
    assert detect_tool_format(source) == FORMATS[tools]
    assert detect_reasoning_format(source) == REASONING_FORMATS.get(reasoning)
