"""The three shared libraries: their sources, flags and links. Paddle is located, never imported."""

import importlib.util
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fd_build import hip, host

CPU_KERNELS = host.SOURCES / "cpu" / "kernels.cc"
ABI_CHECK = host.SOURCES / "device" / "abi_check.cc"

# No flag names the building machine's CPU: the kernels are compiled for each instruction set and
# chosen at run time. Keep these from lowest to highest. The linker takes the first copy of an
# inline function that several objects hold, so that copy has to run wherever any of them does.
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
AVX512_BF16 = [*AVX512, "-mavx512bf16", "-mavx512vnni"]
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": AVX512_BF16}

HOST_FLAGS = [*host.COMMON_FLAGS, "-O2", "-pthread"]
CPU_KERNEL_FLAGS = ["-ffp-contract=off", "-fno-math-errno"]
PADDLE_DEFINES = [
    "-DPADDLE_WITH_CUSTOM_DEVICE",
    "-DPADDLE_WITH_CUSTOM_KERNEL",
    "-DPADDLE_NO_PYTHON",
    "-D_GLIBCXX_USE_CXX11_ABI=1",
]


@dataclass(frozen=True)
class Library:
    units: list[host.Command]  # one for each object, without -c and -o
    links: list[str]


def paddle_folder() -> Path:
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        raise SystemExit("Building fastdeploy_rocm needs the headers of paddlepaddle: install it.")
    return Path(spec.origin).parent


def paddle_flags() -> list[str]:
    include = paddle_folder() / "include"
    return [*PADDLE_DEFINES, f"-isystem{include}", f"-isystem{include / 'third_party'}"]


def paddle_units(*folders: str, without: Path) -> list[host.Command]:
    sources = [path for name in folders for path in sorted((host.SOURCES / name).glob("*.cc"))]
    command = [*host.compiler(), *HOST_FLAGS, *paddle_flags()]
    return [[*command, source] for source in sources if source != without]


def paddle_links() -> list[str]:
    # Paddle's libraries are loaded before ours, which therefore need no search path.
    return [f"-L{paddle_folder() / 'libs'}", "-lphi_core", "-lcommon", "-ldl"]


def ops() -> Library:
    units = paddle_units("cpu", "ops", without=CPU_KERNELS)
    command = [*host.compiler(), *HOST_FLAGS, *CPU_KERNEL_FLAGS]
    for name, flags in INSTRUCTION_SETS.items():
        units.append([*command, f"-DFD_ISA={name}", *flags, CPU_KERNELS])
    return Library(units, paddle_links())


def plugin_links() -> list[str]:
    return [f"-L{paddle_folder() / 'base'}", "-l:libpaddle.so", *paddle_links()]


def plugin() -> Library:
    return Library(paddle_units("device", without=ABI_CHECK), plugin_links())


def gpu_kernels(compiler: hip.Compiler, archs: Sequence[str]) -> Library:
    # The HIP runtime is loaded first and is not linked, so no release's soname is recorded.
    return Library([[*compiler.for_archs(archs), hip.KERNELS]], links=[])


def link(objects: Sequence[Path], links: Sequence[str], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    host.run([*host.compiler(), "-shared", "-pthread", *objects, *links, "-o", path])


def build(libraries: Mapping[Path, Library], temporary: Path) -> dict[Path, list[Path]]:
    """Compiles the units of all libraries side by side, links each, and returns their objects."""
    temporary.mkdir(parents=True, exist_ok=True)
    objects: dict[Path, list[Path]] = {path: [] for path in libraries}
    commands: list[host.Command] = []
    for path, library in libraries.items():
        for index, unit in enumerate(library.units):
            objects[path].append(temporary / f"{path.stem}.{index}.o")
            commands.append([*unit, "-c", "-o", objects[path][-1]])
    host.in_parallel(host.run, commands)
    for path, library in libraries.items():
        link(objects[path], library.links, path)
    return objects
