"""From a body to its reply, with no engine."""

import pytest
from tiny import TEMPLATE, VOCAB, edit_json

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.messages import Ready
from fastdeploy_rocm.entrypoints.openai.backend import Backend
from fastdeploy_rocm.entrypoints.openai.service import CHAT, Service
from fastdeploy_rocm.entrypoints.openai.settings import ReplyConfig
from fastdeploy_rocm.worker.step import ChunkResult


@pytest.mark.parametrize(
    "prompt",
    [
        {"prompt_token_ids": list(b"Hi<think>")},
        {"messages": [{"role": "user", "content": "Hi<think>"}], "disable_chat_template": True},
    ],
    ids=["ids", "text"],
)
def test_the_given_template_tells_the_formats_for_a_raw_prompt(llama_copy, prompt):
    edit_json(llama_copy / "tokenizer_config.json", ["chat_template"])
    config = EngineConfig(model=llama_copy, chat_template=TEMPLATE + "{# <think><tool_call> #}")
    ready = Ready("cpu", VOCAB, max_model_len=128, num_blocks=2)
    service = Service(config, ReplyConfig(), Backend.read_files(config), ready)
    tools = [{"type": "function", "function": {"name": "f"}}]
    reply = service.prepare(CHAT, prompt | {"tools": tools})
    (request,) = reply.requests
    for token in b'a</think><tool_call>{"name": "f"}</tool_call>':
        request.sequences[0].accept(ChunkResult([], token))
    reply.add(request.read(0))
    message = reply.whole()["choices"][0]["message"]
    assert message["reasoning_content"] == "a"
    assert message["tool_calls"][0]["function"] == {"name": "f", "arguments": "{}"}
