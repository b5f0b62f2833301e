"""Builds the GPU kernels for the host, over the emulation in wave_host.h."""

import subprocess
import sys
from pathlib import Path

from standin import runtime
from standin.runtime import CUSTOM_OPS, HERE, OUR_FLAGS, compile_cached

# One for each matrix layout: its macro and its wave size. gfx90a's is that of gfx942.
ARCHS = {
    "gfx942": ("__gfx942__", 64),
    "gfx950": ("__gfx950__", 64),
    "gfx1100": ("__GFX11__", 32),
    "gfx1201": ("__GFX12__", 32),
}
EXACT = ["-ffp-contract=off", "-fno-strict-aliasing", "-Wno-psabi"]


def library(arch: str, *flags: str) -> Path:
    sources = [CUSTOM_OPS / "gpu" / "kernels.cc", HERE / "fibers.cc"]
    target = [f"-D{ARCHS[arch][0]}", f'-DFD_ARCHS="{arch}"', f"-I{HERE}"]
    # x86 takes a wide access at any address, and a GPU does not.
    strict = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    return compile_cached("libfd_gpu.so", sources, [*flags, *OUR_FLAGS, *EXACT, *strict, *target])


def environment(arch: str = "gfx942", devices: int = 1) -> dict[str, str]:
    """The variables under which a child Python runs these kernels on stand-in GPUs."""
    return runtime.environment(arch, devices) | {"FD_ROCM_KERNELS": str(library(arch))}


def check(kernels: Path, wave: int) -> subprocess.CompletedProcess:
    """Runs the cases of custom_ops/check on a library of kernels."""
    cpu = [CUSTOM_OPS / "cpu" / f"{name}.cc" for name in ("kernels", "buffers", "thread_pool")]
    sources = [HERE / "check_main.cc", CUSTOM_OPS / "check" / "check.cc", *cpu]
    flags = [f"-I{CUSTOM_OPS}", *EXACT, "-DFD_ISA=portable", "-pthread", "-ldl"]
    program = (
        "import ctypes, sys; checker = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL); "
        f"sys.exit(checker.check_library(sys.argv[2].encode(), {wave}))"
    )
    command = [sys.executable, "-c", program, compile_cached("check.so", sources, flags), kernels]
    return subprocess.run(command, capture_output=True, text=True)
