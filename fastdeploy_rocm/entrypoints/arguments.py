"""The offline API takes one of a thing or a list of them. These functions always give a list."""

import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastdeploy_rocm.engine.sampling_params import SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _prompt(prompt: Any) -> str | Iterable[int]:
    if isinstance(prompt, Mapping) and list(prompt) in (["prompt"], ["prompt_token_ids"]):
        (prompt,) = prompt.values()
    if isinstance(prompt, str) or _is_list(prompt):
        return prompt
    raise ValueError(
        "a prompt is a string, a list of token ids, or a dict with only 'prompt' or only "
        f"'prompt_token_ids'; got {reprlib.repr(prompt)}"
    )


def list_prompts(prompts: Any) -> list[str | Iterable[int]]:
    if not _is_list(prompts):
        return [_prompt(prompts)]
    items = list(prompts)
    # An empty list is an empty prompt, and is refused as one.
    if not items or isinstance(items[0], numbers.Number):
        return [items]
    return [_prompt(item) for item in items]


def list_conversations(messages: Any) -> list[Any]:
    is_batch = isinstance(messages, list | tuple) and messages and _is_list(messages[0])
    return list(messages) if is_batch else [messages]


def list_params(params: Any, prompts: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [(params or SamplingParams()).revalidated()] * prompts
    if not isinstance(params, list | tuple) or not all(
        isinstance(p, SamplingParams) for p in params
    ):
        raise ValueError(f"sampling_params must be SamplingParams; got {reprlib.repr(params)}")
    if len(params) != prompts:
        raise ValueError(f"there are {len(params)} sampling_params for {prompts} prompts")
    return [each.revalidated() for each in params]
