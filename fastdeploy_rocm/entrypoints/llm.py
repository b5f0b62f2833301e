"""FastDeploy's offline API."""

import os
from collections import deque
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Literal, overload

from tqdm import tqdm

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.admission import Admission, ModelFiles
from fastdeploy_rocm.engine.chat_template import plain_messages, template_source
from fastdeploy_rocm.engine.engine import Engine, load_core
from fastdeploy_rocm.engine.outputs import RequestOutput
from fastdeploy_rocm.engine.ranks.meeting import follow, follows
from fastdeploy_rocm.engine.request import Request
from fastdeploy_rocm.eplb.orders import Stats

from .arguments import Conversation, Params, Prompt, list_conversations, list_params, list_prompts
from .frontend import ChatPrompt, chat_prompt, choose_template, render
from .openai.parsers import detect_reasoning_format

Stream = Generator[RequestOutput]


class LLM:
    """A loaded model. Keywords are the fields of `EngineConfig`.

    Calls from several threads, and streams that are open together, share the engine's steps.
    On a host of `ips` other than the first, it lends its ranks until the first ends, and exits.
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
        if follows(config):
            follow(config, serving=False)
            raise SystemExit
        checkpoint = Checkpoint.open(config.model, config.revision)
        self._files = ModelFiles.read(config, checkpoint)
        self.tokenizer = self._files.tokenizer
        self.core = load_core(config, checkpoint, self.tokenizer)
        self.engine, facts = Engine(self.core), self.core.facts
        self.max_model_len = facts.max_model_len
        cache_tokens = facts.num_blocks * config.block_size
        self._admission = Admission(self._files, facts.vocab_size, self.max_model_len, cache_tokens)

    @property
    def eplb_stats(self) -> Stats | None:
        """With `enable_eplb`: the latest step's balancedness, and what has been moved so far."""
        return replace(self.core.balancer.stats) if self.core.balancer else None

    def close(self) -> None:
        """Ends the processes of several ranks, as dropping this object or exiting also does."""
        self.core.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        return self._run(list_prompts(prompts), sampling_params, use_tqdm, stream)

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
        given = template_source(os.fspath(chat_template)) if chat_template else None
        source = choose_template(tokenizer, given or self._files.chat_template, bool(tools))
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise ValueError("chat_template_kwargs must be a dict")
        options, reasoning = chat_template_kwargs or {}, detect_reasoning_format(source)
        texts = (
            render(tokenizer, source, plain_messages(each), tools, options)
            for each in list_conversations(messages)
        )
        prompts = [chat_prompt(tokenizer, text, options, reasoning) for text in texts]
        return self._run(prompts, sampling_params, use_tqdm, stream)

    def _run(
        self,
        prompts: Sequence[str | Iterable[int] | ChatPrompt],
        params: Params,
        use_tqdm: bool,
        stream: bool,
    ) -> list[RequestOutput] | Stream:
        requests = []
        for index, (prompt, each) in enumerate(
            zip(prompts, list_params(params, len(prompts)), strict=True)
        ):
            try:
                if isinstance(prompt, ChatPrompt):
                    request = self._admission.request(
                        index, prompt.text, each, True, prompt.thinking
                    )
                else:
                    request = self._admission.request(index, prompt, each)
                requests.append(request)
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
