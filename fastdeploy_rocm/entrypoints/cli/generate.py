"""`fastdeploy chat` and `fastdeploy complete`."""

import argparse
import sys
from collections.abc import Callable, Iterable

import fastdeploy_rocm
from fastdeploy_rocm.engine.outputs import RequestOutput
from fastdeploy_rocm.engine.sampling_params import SamplingParams

from .flags import add_engine_flags, add_flags, engine_settings, given
from .terminal import read_prompts, report, show

SAMPLING_FLAGS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "seed",
    "max_tokens",
)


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
        add_flags(parser, "sampling (defaults are the model's)", SamplingParams, SAMPLING_FLAGS)
        add_engine_flags(parser)


def _run(arguments: argparse.Namespace) -> int:
    params = SamplingParams(**given(arguments, SamplingParams))
    if arguments.quick is not None and not arguments.quick.strip():
        raise ValueError("the prompt is empty")
    llm = fastdeploy_rocm.LLM(**engine_settings(arguments))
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
                answer = _print(llm.chat([*history, question], params, stream=True), params)
                history += question, {"role": "assistant", "content": answer}
            else:
                _print(llm.generate(prompt, params, stream=True), params)
        except ValueError as error:
            # The conversation goes on without this turn.
            hint = " (earlier turns are part of the prompt; /clear drops them)"
            report(ValueError(f"{error}{hint}") if len(history) > preamble else error)
            status = 1
    return status


def _print(stream: Iterable[RequestOutput], params: SamplingParams) -> str:
    text, tokens = "", 0
    for output in stream:
        show(output.outputs.text)
        text += output.outputs.text
        tokens += len(output.outputs.token_ids)
    show("\n")
    if output.outputs.finish_reason == "length" and tokens != params.max_tokens:
        print("fastdeploy: the answer ends here because the context is full", file=sys.stderr)
    return text
