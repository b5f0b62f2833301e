"""`fastdeploy serve` and `fastdeploy run-batch`."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, ByteSize

from fastdeploy_rocm.config import EngineConfig, read_settings
from fastdeploy_rocm.entrypoints.openai import peer_flags
from fastdeploy_rocm.entrypoints.openai.settings import ReplyConfig, ServerConfig
from fastdeploy_rocm.validation import Settings

from .flags import add_engine_flags, add_flags, given
from .terminal import notify, show

_PEER_SETTINGS = [*peer_flags.NO_JOB, *peer_flags.MISSING]


def _has_a_unit(size: ByteSize) -> ByteSize:
    if size < 1 << 20:
        raise ValueError("is too small; give a unit, as in 192GB")
    return size


class _DryRun(Settings):
    dry_run: bool = False
    """Print each rank's memory, from config.json alone, and exit."""

    device_memory: Annotated[ByteSize, AfterValidator(_has_a_unit)] | None = None
    """Plan for GPUs of this size, such as 192GB; for hosts with --device cpu. Default: this one."""


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "Serve a model over OpenAI's HTTP API."
    serve = add_parser("serve", help=summary, description=summary)
    serve.set_defaults(run=_serve)
    add_flags(serve, "server", ServerConfig)
    add_flags(serve, "memory plan", _DryRun)

    summary = "Answer a JSONL file in OpenAI's batch format."
    batch = add_parser("run-batch", help=summary, description=summary)
    batch.set_defaults(run=_run_batch)
    batch.add_argument("-i", "--input-file", type=Path, required=True, metavar="FILE")
    batch.add_argument("-o", "--output-file", type=Path, required=True, metavar="FILE")
    add_flags(batch, "replies", ReplyConfig)

    for parser in (serve, batch):
        parser.add_argument("model_tag", nargs="?", metavar="MODEL", help="The same as --model.")
        add_engine_flags(parser)
        for name in (name for name in _PEER_SETTINGS if name not in EngineConfig.model_fields):
            flags = filter(None, ("--" + name.replace("_", "-"), peer_flags.SHORT_FLAGS.get(name)))
            kind: dict[str, Any] = (
                {"action": argparse.BooleanOptionalAction}
                if name in peer_flags.SWITCHES
                else {"nargs": "?", "const": True}
            )
            parser.add_argument(*flags, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **kind)


def _settings[Config: ReplyConfig](
    arguments: argparse.Namespace, own: type[Config]
) -> tuple[EngineConfig, Config]:
    # One file serves both commands.
    known = [*EngineConfig.model_fields, *ServerConfig.model_fields, *_PEER_SETTINGS]
    flags = {name: value for name, value in vars(arguments).items() if name in known}
    if (
        arguments.model_tag
        and flags.setdefault("model", arguments.model_tag) != arguments.model_tag
    ):
        raise ValueError(f"two models are given: {arguments.model_tag!r} and {flags['model']!r}")
    values = (read_settings(arguments.config, known) if arguments.config else {}) | flags
    values = peer_flags.without_peer_settings(values, notify)
    if "model" not in values:
        raise ValueError("a model is required: a Hugging Face Hub name, or a folder")
    if "api_key" not in values and (keys := os.environ.get("FD_API_KEY")):
        values["api_key"] = keys.split(",")
    elif "api_key" not in values and (key := os.environ.get("VLLM_API_KEY")):
        values["api_key"] = [key]  # or a deployment that comes from vLLM would be open

    def of(kind: Any) -> Any:
        return kind(**{name: value for name, value in values.items() if name in kind.model_fields})

    return of(EngineConfig), of(own)


def _serve(arguments: argparse.Namespace) -> int:
    engine, config = _settings(arguments, ServerConfig)
    plan = _DryRun(**given(arguments, _DryRun))
    if plan.dry_run:
        from fastdeploy_rocm.worker.dry_run import dry_run

        for line in dry_run(engine, plan.device_memory):
            show(f"{line}\n")
        return 0
    if plan.device_memory:
        raise ValueError("--device-memory is for --dry-run")
    from fastdeploy_rocm.engine.ranks.meeting import follow, follows
    from fastdeploy_rocm.entrypoints.openai.server import serve

    if follows(engine):
        follow(engine, serving=True)
    else:
        serve(engine, config, notify)
    return 0


def _run_batch(arguments: argparse.Namespace) -> int:
    engine, options = _settings(arguments, ReplyConfig)
    from fastdeploy_rocm.engine.ranks.meeting import follow, follows
    from fastdeploy_rocm.entrypoints.openai.batch import run_batch

    if follows(engine):
        follow(engine, serving=True)
        return 0
    target: Path = arguments.output_file
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"--output-file: {target} is a folder, or lies in none")
    with arguments.input_file.open("rb") as source:
        if target.is_file() and target.samefile(arguments.input_file):
            raise ValueError("the output file is the input file")
        total, failed = run_batch(engine, options, source, lambda: target.open("wb"))
    notify(
        f"{total - failed} of {total} lines answered"
        + (f"; see the errors in {target}" if failed else "")
    )
    return 1 if failed else 0
