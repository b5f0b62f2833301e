"""Finds ROCm's compiler, chooses the targets, and holds the GPU kernels' flags."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fd_build import host

ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
KERNELS = host.SOURCES / "gpu" / "kernels.cc"
PRIMITIVES = host.SOURCES / "gpu" / "wave.h"
FLAGS = ["-x", "hip", *host.COMMON_FLAGS, "-O3", "-ffp-contract=off", "-fno-strict-aliasing"]
DEFAULT_ROOT = Path("/opt/rocm")


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    def for_archs(self, archs: Sequence[str]) -> list[str]:
        """The command line, up to the input and output."""
        targets = [f"--offload-arch={arch}" for arch in archs]
        return [*self.command, *FLAGS, *targets, f'-DFD_ARCHS="{" ".join(archs)}"']

    def objection(self, arch: str) -> str | None:
        """Why the compiler cannot build for `arch`, if it cannot.

        An old compiler may know a target and still lack a type or builtin, so it is tried on the
        header that holds all of those.
        """
        probe = ["--cuda-device-only", "-fsyntax-only", str(PRIMITIVES)]
        done = subprocess.run([*self.for_archs([arch]), *probe], capture_output=True, text=True)
        if done.returncode == 0:
            return None
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        return errors[0] if errors else done.stderr.strip() or f"exit status {done.returncode}"

    def objections(self, archs: Sequence[str]) -> dict[str, str]:
        reasons = host.in_parallel(self.objection, archs)
        return {arch: reason for arch, reason in zip(archs, reasons, strict=True) if reason}


def compiler_under(root: Path) -> Compiler | None:
    for place in ("bin/amdclang++", "lib/llvm/bin/clang++", "llvm/bin/clang++"):
        if shutil.which(root / place):
            return Compiler((str(root / place), f"--rocm-path={root}"))
    return None


def compiler_on_path() -> Compiler | None:
    # Linux distributions package ROCm with hipcc alone.
    found = shutil.which("amdclang++") or shutil.which("hipcc")
    return Compiler((found,)) if found else None


def find_compiler() -> Compiler | None:
    if command := shlex.split(os.environ.get("HIPCXX", "")):
        if shutil.which(command[0]) is None:
            raise SystemExit(f"HIPCXX names '{command[0]}', which was not found.")
        return Compiler(tuple(command))
    root = os.environ.get("ROCM_PATH")
    named = compiler_under(Path(root)) if root else None
    return named or compiler_on_path() or compiler_under(DEFAULT_ROOT)


def parse_archs(text: str) -> list[str]:
    names = re.findall(r"[^,;\s]+", text)
    if unknown := [name for name in names if name not in ARCHS]:
        raise SystemExit(
            f"There are no kernels for '{unknown[0]}'. The targets are {', '.join(ARCHS)}."
        )
    return [arch for arch in ARCHS if arch in names]


def choose_build() -> tuple[Compiler, list[str]] | None:
    """The compiler and targets that the environment asks for, or None for no GPU kernels."""
    setting = os.environ.get("FD_ROCM_ARCHS", "")
    if setting.strip() == "none":
        return None
    asked, compiler = parse_archs(setting), find_compiler()
    if compiler is None:
        if asked:
            raise SystemExit(
                "FD_ROCM_ARCHS is set, but ROCm's compiler is not under $ROCM_PATH, on PATH or "
                f"under {DEFAULT_ROOT}. Install ROCm, or set HIPCXX to a HIP compiler's command."
            )
        return None
    objections = compiler.objections(asked or ARCHS)
    for arch, reason in objections.items():
        message = f"{compiler.command[0]} cannot build for {arch}: {reason}"
        if asked:
            raise SystemExit(f"FD_ROCM_ARCHS cannot be met. {message}")
        print(f"warning: a GPU target is left out. {message}", file=sys.stderr)
    archs = [arch for arch in asked or ARCHS if arch not in objections]
    return (compiler, archs) if archs else None
