"""`fastdeploy collect-env`: what a bug report needs. It prints no secret."""

import argparse
import os
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from fastdeploy_rocm import __version__
from fastdeploy_rocm.host import format_bytes, free_memory, usable_cores

PACKAGES = ("paddlepaddle", "numpy", "tokenizers", "safetensors", "huggingface_hub", "pydantic")


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    summary = "Describe this machine and installation."
    add_parser("collect-env", help=summary, description=summary).set_defaults(run=_run)


def _cpu_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _kernels() -> str:
    try:
        from fastdeploy_rocm.model_executor import ops
    except (ImportError, OSError, ValueError) as error:  # a broken installation is worth reporting
        return f"unavailable: {error}"
    return f"{ops.isa()} (this CPU runs {', '.join(ops.supported_isas())})"


def _gpu() -> str:
    try:
        from fastdeploy_rocm.model_executor import ops

        gpu = ops.find_gpu()
    except (ImportError, OSError, ValueError) as error:
        return str(error)
    return f"{gpu}, {format_bytes(gpu.free_memory())} free of {format_bytes(gpu.total_memory)}"


def _version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "not installed")


def _run(arguments: argparse.Namespace) -> int:
    huge_pages = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    facts = {
        "fastdeploy_rocm": __version__,
        "Python": platform.python_version(),
        **{package: _version(package) for package in PACKAGES},
        "System": platform.platform(),
        "CPU": _cpu_name(),
        "Threads": f"{usable_cores()} of {os.cpu_count()} CPUs",
        "Free memory": format_bytes(free_memory()),
        "Huge pages": huge_pages.read_text().strip() if huge_pages.exists() else "unavailable",
        "FD_CPU_ISA": os.environ.get("FD_CPU_ISA", "not set"),
        "Kernels": _kernels(),
        "GPU": _gpu(),
    }
    for name, value in facts.items():
        print(f"{name:<17}{value}")
    return 0
