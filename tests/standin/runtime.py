"""Builds the device plugin and the stand-in libraries under it, when their sources change."""

import contextlib
import fcntl
import functools
import hashlib
import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path

from fd_build import libraries

HERE = Path(__file__).resolve().parent
CUSTOM_OPS = HERE.parents[1] / "custom_ops"
CACHE = HERE.parents[1] / "build" / "standin"

OUR_FLAGS = [f"-I{CUSTOM_OPS}", "-fvisibility=hidden", "-Wall"]
PADDLE_FLAGS = [*libraries.paddle_flags(), *libraries.plugin_links()]


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(p).digest() for p in parts)).hexdigest()[:16]


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{shlex.join(command)}\n{done.stderr}")
    return done.stdout


def _files_read(command: list[str]) -> list[str]:
    words = re.findall(r"(?:\\ |\S)+", _run([*command, "-M"]).replace("\\\n", " "))
    return sorted({os.path.abspath(w.replace("\\ ", " ")) for w in words if not w.endswith(":")})


def _contents_digest(files: list[str]) -> str:
    return _digest(path.read_bytes() if path.exists() else b"" for path in map(Path, files))


def compile_cached(output_name: str, sources: Iterable[Path | str], flags: Iterable[str]) -> Path:
    """A shared library of `sources`, alone in its folder.

    `flags` come after `-std=c++17 -O2 -fPIC -shared` and the sources, so they may name libraries.
    """
    compiler = shlex.split(os.environ.get("CXX", "g++"))
    command = [*compiler, "-std=c++17", "-O2", "-fPIC", "-shared", *map(str, [*sources, *flags])]
    folder = CACHE / f"{output_name}-{_digest(word.encode() for word in command)}"
    folder.mkdir(parents=True, exist_ok=True)
    # Asking the compiler what it reads takes seconds. The last answer holds until one of those
    # files changes, and then it leads to no library.
    listing = folder / "files"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        files = listing.read_text().splitlines() if listing.exists() else []
        output = folder / _contents_digest(files) / output_name
        if not output.exists():
            files = _files_read(command)
            listing.write_text("\n".join(files))
            output = folder / _contents_digest(files) / output_name
        if not output.exists():
            _run([*command, "-o", str(folder / "partial")])
            output.parent.mkdir(exist_ok=True)
            (folder / "partial").replace(output)
    return output


@functools.cache
def _plugin() -> Path:
    sources = sorted(p for p in (CUSTOM_OPS / "device").glob("*.cc") if p.name != "abi_check.cc")
    return compile_cached("libfd_rocm.so", sources, [*OUR_FLAGS, *PADDLE_FLAGS])


@functools.cache
def _rocm_path() -> Path:
    built = [
        compile_cached(name, sorted(HERE.glob(pattern)), [*OUR_FLAGS, "-pthread"])
        for name, pattern in [("libamdhip64.so", "hip*.cc"), ("librccl.so", "rccl*.cc")]
    ]
    root = CACHE / f"rocm-{_digest(map(bytes, built))}"
    (root / "lib").mkdir(parents=True, exist_ok=True)
    for library in built:
        with contextlib.suppress(FileExistsError):
            (root / "lib" / library.name).symlink_to(library)
    return root


def environment(arch: str = "gfx942", devices: int = 1) -> dict[str, str]:
    """The variables to add to a child's, for it to see stand-in GPUs through the real plugin."""
    return {
        "ROCM_PATH": str(_rocm_path()),
        "CUSTOM_DEVICE_ROOT": str(_plugin().parent),
        "STANDIN_ARCH": arch,
        "STANDIN_DEVICES": str(devices),
        "FLAGS_enable_api_kernel_fallback": "0",
    }
