"""FastDeploy's offline API."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal, overload

from tqdm import tqdm

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.admission import Admission
from fastdeploy_rocm.engine.blocks import BlockPool
from fastdeploy_rocm.engine.chat_template import compile_template, render_chat, template_source
from fastdeploy_rocm.engine.engine import Engine
from fastdeploy_rocm.engine.outputs import RequestOutput
from fastdeploy_rocm.engine.request import Request
from fastdeploy_rocm.engine.sampling_params import GenerationConfig
from fastdeploy_rocm.engine.scheduler import Scheduler
from fastdeploy_rocm.engine.tokenizer import Tokenizer
from fastdeploy_rocm.host import require_room_for_paddle

from .arguments import Conversation, Params, Prompt, list_conversations, list_params, list_prompts

Stream = Generator[RequestOutput, None, None]


class LLM:
    """A loaded model. Keywords are the fields of `EngineConfig`.

    Calls from several threads, and streams that are open together, share the engine's steps.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        enable_logprob: bool = False,
        chat_template: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        named: dict[str, Any] = {"model": model, "revision": revision, "tokenizer": tokenizer}
        named |= {"enable_logprob": enable_logprob, "chat_template": chat_template}
        self.config = config = EngineConfig(**named, **settings)
        self._template = template_source(config.chat_template) if config.chat_template else None
        if self._template:
            compile_template(self._template)

        require_room_for_paddle()
        checkpoint = Checkpoint.open(config.model, config.revision)
        defaults = GenerationConfig.of(checkpoint)
        self.tokenizer = None
        if config.tokenizer:
            self.tokenizer = Tokenizer(Checkpoint.open(config.tokenizer))
        elif checkpoint.has("tokenizer.json"):
            self.tokenizer = Tokenizer(checkpoint)

        # Paddle is slow to import, so the checks above come first.
        from fastdeploy_rocm.worker.model_runner import ModelRunner

        self.runner = ModelRunner(config, checkpoint)
        num_blocks, self.max_model_len = (
            self.runner.budget.num_blocks,
            self.runner.budget.max_model_len,
        )
        blocks = BlockPool(num_blocks, config.block_size, config.enable_prefix_caching)
        scheduler = Scheduler(blocks, config.max_num_seqs, config.max_num_batched_tokens)
        self.engine = Engine(self.runner, scheduler)
        self._admission = Admission(
            self.tokenizer,
            defaults,
            self.runner.model.config.vocab_size,
            self.max_model_len,
            cache_tokens=num_blocks * config.block_size,
        )

    @overload
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        stream: Literal[False] = False,
    ) -> list[RequestOutput]: ...

    @overload
    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        stream: Literal[True],
    ) -> Stream: ...

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        stream: bool = False,
    ) -> list[RequestOutput] | Stream:
        """Completes a string, a list of token ids, a dict with `prompt`, or a list of these.

        Returns one output for each prompt, in order. With `stream`, returns an iterator over what
        each step adds; closing it aborts what is left.
        """
        return self._run(list_prompts(prompts), sampling_params, False, use_tqdm, stream)

    @overload
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        stream: Literal[False] = False,
    ) -> list[RequestOutput]: ...

    @overload
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        stream: Literal[True],
        **options: Any,
    ) -> Stream: ...

    def chat(  # type: ignore[misc]
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        stream: bool = False,
    ) -> list[RequestOutput] | Stream:
        """As `generate`, for one conversation or a list of them."""
        tokenizer = self._admission.require_tokenizer("chat")
        templates = tokenizer.chat_templates
        source = template_source(os.fspath(chat_template)) if chat_template else self._template
        source = source or templates.get(
            "tool_use" if tools and "tool_use" in templates else "default"
        )
        if source is None:
            raise ValueError(
                "the model has no chat template: give chat_template, or use completion"
            )
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise ValueError("chat_template_kwargs must be a dict")
        variables = {**tokenizer.special_tokens, "tools": tools, **(chat_template_kwargs or {})}
        prompts = [render_chat(source, each, variables) for each in list_conversations(messages)]
        return self._run(prompts, sampling_params, True, use_tqdm, stream)

    def _run(
        self,
        prompts: Sequence[str | Iterable[int]],
        params: Params,
        templated: bool,
        use_tqdm: bool,
        stream: bool,
    ) -> list[RequestOutput] | Stream:
        requests = []
        for index, pair in enumerate(zip(prompts, list_params(params, len(prompts)), strict=True)):
            try:
                requests.append(self._admission.request(index, *pair, templated))
            except ValueError as error:
                raise ValueError(
                    f"prompt {index}: {error}" if len(prompts) > 1 else str(error)
                ) from None
        outputs = self._stream(requests)
        if stream:
            return outputs
        hidden = None if use_tqdm else True  # None: unless on a terminal
        bar = tqdm(
            desc="Generating", total=len(requests), unit="prompt", leave=False, disable=hidden
        )
        with bar, closing(outputs):
            for output in outputs:
                if output.finished:
                    bar.update()
        return [request.result() for request in requests]

    def _stream(self, requests: list[Request]) -> Stream:
        advanced: deque[tuple[Request, int]] = deque()
        sequences = []
        for request in requests:
            for choice, sequence in enumerate(request.sequences):
                sequence.on_progress = partial(advanced.append, (request, choice))
                sequences.append(sequence)
        unfinished = len(requests)
        try:
            self.engine.add(sequences)
            while unfinished:
                self.engine.advance_until(advanced.__len__)
                request, choice = advanced.popleft()
                if output := request.read(choice):
                    unfinished -= output.finished
                    yield output
        finally:
            for sequence in sequences:
                sequence.abort()
                sequence.on_progress = None
