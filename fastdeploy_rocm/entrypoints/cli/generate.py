"""`fastdeploy chat` and `fastdeploy complete`, with a model in this process or on a server."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, redirect_stdout
from urllib.parse import urlsplit

import fastdeploy_rocm
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.sampling_params import SamplingParams

from .flags import add_engine_flags, add_flags, engine_settings, given
from .terminal import notify, read_prompts, report, show

DEFAULT_URL = "http://localhost:8000/v1"
SAMPLING_FLAGS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "seed",
    "max_tokens",
)

Prompt = str | list[dict[str, str]]
"""A text to continue, or the messages of a chat."""


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    for name, summary in (("chat", "Talk to a model."), ("complete", "Continue a text.")):
        parser = add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=_run, is_chat=name == "chat", system_prompt=None)
        parser.add_argument(
            "-q",
            "--quick",
            metavar="TEXT",
            help="Answer this and exit. Default: each line of input.",
        )
        if name == "chat":
            parser.add_argument("--system-prompt", metavar="TEXT", help="The system message.")
        server = parser.add_argument_group("server (instead of loading a model)")
        server.add_argument(
            "--url", help=f"An OpenAI-compatible API. Default without --model: {DEFAULT_URL}."
        )
        server.add_argument(
            "--model-name", metavar="NAME", help="The model to ask. Default: the first listed."
        )
        server.add_argument(
            "--api-key", metavar="KEY", help="Default: OPENAI_API_KEY, else FD_API_KEY."
        )
        add_flags(parser, "sampling (defaults are the model's)", SamplingParams, SAMPLING_FLAGS)
        add_engine_flags(parser)


class _Answer:
    """Prints an answer as it comes, with its reasoning on standard error."""

    def __init__(self) -> None:
        self.text = ""
        self.tokens: int | None = None
        self.finish_reason: str | None = None
        self._reasoning_line_open = False

    def add(self, text: str, reasoning: str = "") -> None:
        if reasoning:
            self._show_reasoning(reasoning)
        if text:
            self._end_reasoning()
            show(text)
            self.text += text

    def end(self, complete: bool) -> None:
        self._end_reasoning()
        if complete or self.text:
            show("\n")

    def _show_reasoning(self, text: str) -> None:
        with redirect_stdout(sys.stderr):
            show(text)
        self._reasoning_line_open = not text.endswith("\n")

    def _end_reasoning(self) -> None:
        if self._reasoning_line_open:
            self._show_reasoning("\n")


class _Local:
    length_limit = "the context is full"

    def __init__(self, arguments: argparse.Namespace) -> None:
        if arguments.model_name is not None or arguments.api_key is not None:
            raise ValueError("--model-name and --api-key are for a server: add --url")
        self._llm = fastdeploy_rocm.LLM(**engine_settings(arguments))

    def ask(self, prompt: Prompt, params: SamplingParams, answer: _Answer) -> None:
        if isinstance(prompt, str):
            stream = self._llm.generate(prompt, params, stream=True)
        else:
            stream = self._llm.chat(prompt, params, stream=True)
        answer.tokens = 0
        for output in stream:
            answer.add(output.outputs.text)
            answer.tokens += len(output.outputs.token_ids)
            answer.finish_reason = output.outputs.finish_reason


class _Remote:
    """Imports the HTTP libraries late, because they would slow every other command's start."""

    length_limit = "it reached the server's length limit"

    def __init__(self, arguments: argparse.Namespace) -> None:
        import uvloop

        engine = given(arguments, EngineConfig)
        model = engine.pop("model", None)
        if unused := "config" if arguments.config else next(iter(engine), None):
            flag = "--" + unused.replace("_", "-")
            raise ValueError(f"{flag} is for a model loaded here, so it cannot go with --url")
        if model and arguments.model_name not in (None, model):
            raise ValueError("with --url, --model and --model-name both name the model: give one")
        self._is_default, self._api_key = arguments.url is None, arguments.api_key
        self._url = (DEFAULT_URL if self._is_default else arguments.url).rstrip("/")
        if not urlsplit(self._url).path:
            self._url += "/v1"
        with self._hint():
            self._model = arguments.model_name or model or uvloop.run(self._first_model())

    def ask(self, prompt: Prompt, params: SamplingParams, answer: _Answer) -> None:
        import uvloop

        with self._hint():
            uvloop.run(self._stream(prompt, params, answer))

    @contextmanager
    def _hint(self) -> Iterator[None]:
        try:
            yield
        except ConnectionRefusedError as error:
            if not self._is_default:
                raise
            hint = "start a server, name one with --url, or load a model here with --model"
            raise ConnectionRefusedError(f"{error}; {hint}") from None

    async def _first_model(self) -> str:
        from fastdeploy_rocm.entrypoints.client import Client

        async with aclosing(Client(self._api_key)) as client:
            return await client.first_model(self._url)

    async def _stream(self, prompt: Prompt, params: SamplingParams, answer: _Answer) -> None:
        from fastdeploy_rocm.entrypoints.client import Client, request_body, route

        is_chat = not isinstance(prompt, str)
        fields = params.model_dump(include=set(SAMPLING_FLAGS), exclude_none=True)
        body = request_body(self._model, prompt, is_chat, fields)
        async with (
            aclosing(Client(self._api_key)) as client,
            aclosing(client.stream(self._url + route(is_chat), body)) as chunks,
        ):
            async for chunk in chunks:
                for choice in chunk.choices or ():
                    answer.add(choice.content, choice.reasoning)
                    answer.finish_reason = choice.finish_reason or answer.finish_reason
                if chunk.usage:
                    answer.tokens = chunk.usage.completion_tokens


def _run(arguments: argparse.Namespace) -> int:
    params = SamplingParams(**given(arguments, SamplingParams))
    if arguments.quick is not None and not arguments.quick.strip():
        raise ValueError("the prompt is empty")
    is_local = arguments.url is None and (arguments.config or given(arguments, EngineConfig))
    model = _Local(arguments) if is_local else _Remote(arguments)
    history = []
    if arguments.system_prompt is not None:
        history.append({"role": "system", "content": arguments.system_prompt})

    status, preamble = 0, len(history)
    for prompt in read_prompts() if arguments.quick is None else [arguments.quick]:
        if arguments.is_chat and arguments.quick is None and prompt.strip() == "/clear":
            del history[preamble:]
            continue
        question = {"role": "user", "content": prompt}
        try:
            if arguments.is_chat:
                answer = _turn(model, [*history, question], params)
                history += question, {"role": "assistant", "content": answer}
            else:
                _turn(model, prompt, params)
        except BrokenPipeError:
            raise  # from standard output, so nobody is reading
        except (ValueError, ConnectionError) as error:
            # The conversation goes on without this turn.
            hint = " (earlier turns are part of the prompt; /clear drops them)"
            may_help = isinstance(error, ValueError) and len(history) > preamble
            report(ValueError(f"{error}{hint}") if may_help else error)
            status = 1
    return status


def _turn(model: _Local | _Remote, prompt: Prompt, params: SamplingParams) -> str:
    answer, complete = _Answer(), False
    try:
        model.ask(prompt, params, answer)
        complete = True
    finally:
        answer.end(complete)
    as_asked = params.max_tokens is not None and answer.tokens in (None, params.max_tokens)
    if answer.finish_reason == "length" and not as_asked:
        notify(f"the answer ends here because {model.length_limit}")
    return answer.text
