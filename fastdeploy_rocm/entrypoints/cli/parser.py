"""The command line's grammar."""

import argparse
import difflib
from typing import Any, NoReturn

from fastdeploy_rocm import __version__

from . import bench, check_device, collect_env, eplb, generate, serve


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
    for module in (serve, generate, bench, eplb, check_device, collect_env):
        module.register(commands.add_parser)
    return parser
