"""The host's C++ compiler, and the running of compilers in general."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "custom_ops"
COMMON_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall", f"-I{SOURCES}"]

Command = Sequence[str | Path]


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(command[0]) is None:
        raise SystemExit(f"No C++ compiler '{command[0]}' was found: install g++, or set CXX.")
    return command


def run(command: Command) -> str:
    """Returns the command's output. Its diagnostics go to the user."""
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        raise SystemExit(f"{done.stdout}This command failed: {shlex.join(map(str, command))}")
    return done.stdout


def in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    # The cap is for memory: a unit that includes Paddle's headers takes most of a gigabyte.
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        return list(pool.map(function, items))
