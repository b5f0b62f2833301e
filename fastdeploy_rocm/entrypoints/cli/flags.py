"""Command-line flags made from a settings class, so that each setting is defined once."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_origin

from pydantic_core import PydanticUndefined

from fastdeploy_rocm.config import EngineConfig, read_settings
from fastdeploy_rocm.parallel_config import ParallelConfig
from fastdeploy_rocm.validation import Settings

SHORT_FLAGS = {"tensor_parallel_size": "-tp", "data_parallel_size": "-dp"}


def add_flags(
    parser: argparse.ArgumentParser, title: str, settings: type[Settings], names: Iterable[str] = ()
) -> None:
    """Values stay text until the settings class validates them. Flags not given stay absent."""
    group = parser.add_argument_group(title)
    for name in names or settings.model_fields:
        field = settings.model_fields[name]
        text = field.description or ""
        if field.default not in (None, PydanticUndefined) and "Default:" not in text:
            text += f" Default: {field.default}."
        options: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if field.annotation is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif get_origin(field.annotation) is list:
            options |= {"action": "append"}
        flags = filter(None, ("--" + name.replace("_", "-"), SHORT_FLAGS.get(name)))
        group.add_argument(*flags, default=argparse.SUPPRESS, help=text, **options)


def given(arguments: argparse.Namespace, settings: type[Settings]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in settings.model_fields}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="Engine settings in YAML. Flags win."
    )
    own = [name for name in EngineConfig.model_fields if name not in ParallelConfig.model_fields]
    add_flags(parser, "engine", EngineConfig, own)
    add_flags(parser, "ranks", ParallelConfig)


def engine_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    settings = read_settings(arguments.config) if arguments.config else {}
    settings |= given(arguments, EngineConfig)
    if "model" not in settings:
        raise ValueError("--model is required: a Hugging Face Hub name, or a folder")
    return settings


def with_dashes(words: list[str]) -> list[str]:
    """Reads --max_model_len as --max-model-len."""

    def respell(word: str) -> str:
        flag, equals, value = word.partition("=")
        return (
            flag.replace("_", "-") + equals + value
            if flag[2:].replace("-", "_").isidentifier()
            else word
        )

    return [respell(word) if word.startswith("--") else word for word in words]
