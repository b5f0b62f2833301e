"""Parses the command line, and turns a failure into one line and an exit status."""

import argparse
import difflib
import os
import signal
import sys
from typing import Any, NoReturn

from fastdeploy_rocm import __version__

from . import bench, collect_env, generate
from .flags import with_dashes
from .terminal import report


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fastdeploy: error: {message}\n")

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        parsed, rest = super().parse_known_args(*arguments, **options)
        if rest:
            close = difflib.get_close_matches(rest[0], self._option_string_actions, 1, 0.75)
            hint = f"; did you mean {close[0]}?" if close else f"; see {self.prog} --help"
            self.error(f"unknown argument {rest[0]!r}{hint}")
        return parsed, rest


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastdeploy", description="Mixture-of-Experts inference on PaddlePaddle.")
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, title="commands")
    for module in (generate, bench, collect_env):
        module.register(commands.add_parser)
    return parser


def main() -> int:
    # The default action ends the process at once, inside a kernel or a download too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = build_parser().parse_args(with_dashes(sys.argv[1:]))
    try:
        return arguments.run(arguments)
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # or the last flush fails too
        return 1
    except (ValueError, OSError, ImportError, MemoryError) as error:
        report(error)
        return 1
