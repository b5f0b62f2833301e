"""What agents need, from a published model through the official client."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel
from server.running import started

pytestmark = pytest.mark.real_model
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


class Capital(BaseModel):
    city: str
    is_in_europe: bool


def readme_command(start):
    lines = (Path(__file__).parents[2] / "README.md").read_text().splitlines()
    return shlex.split(next(line for line in lines if line.startswith(start)))


@pytest.fixture(scope="module")
def served():
    """The installed command, which does not see the source tree."""
    program, *words = readme_command("fastdeploy serve")
    with started(
        "--num-threads", "2", command=(Path(sys.executable).with_name(program), *words)
    ) as server:
        yield server


@pytest.fixture
def chat(served):
    return served.client.chat.completions


def test_i2_the_readmes_commands_reach_a_completion(served):
    _, url, _, body = readme_command("curl")
    form = {"content-type": "application/x-www-form-urlencoded"}
    status, reply = served.call(url[url.index("/") :], body.encode(), **form)
    assert (status, reply["choices"][0]["finish_reason"]) == (200, "stop")


def test_a_tool_call_round_trip(chat):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    options = {
        "model": MODEL,
        "temperature": 0,
        "max_tokens": 80,
        "tools": [{"type": "function", "function": WEATHER}],
    }
    (choice,) = chat.create(messages=messages, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    with chat.stream(messages=messages, **options) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    messages += (
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 23, "sky": "clear"}'},
    )
    assert "23" in chat.create(messages=messages, **options).choices[0].message.content


def test_json_that_fits_a_schema(chat):
    messages = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    reply = chat.parse(model=MODEL, messages=messages, response_format=Capital, temperature=0)
    assert reply.choices[0].message.parsed == Capital(city="Paris", is_in_europe=True)
