"""Compiles custom_ops into one shared library. Paddle is located, never imported."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path("custom_ops")
KERNELS = ROOT / "cpu" / "kernels.cc"

# No flag names the building machine's CPU: the kernels are compiled for each instruction set and
# chosen at run time. Keep these from lowest to highest. The linker takes the first copy of an
# inline function that several objects hold, so that copy has to run wherever any of them does.
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512, "avx512_bf16": [*AVX512, "-mavx512bf16"]}

COMMON_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall"]
KERNEL_FLAGS = ["-ffp-contract=off", "-fno-math-errno"]
PADDLE_DEFINES = ["-DPADDLE_WITH_CUSTOM_KERNEL", "-DPADDLE_NO_PYTHON", "-D_GLIBCXX_USE_CXX11_ABI=1"]


def paddle_folder() -> Path:
    spec = importlib.util.find_spec("paddle")
    if spec is None or spec.origin is None:
        raise SystemExit("Building fastdeploy_rocm needs the headers of paddlepaddle: install it.")
    return Path(spec.origin).parent


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(command[0]) is None:
        raise SystemExit(f"No C++ compiler '{command[0]}' was found: install g++, or set CXX.")
    return command


class BuildOps(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        paddle, cxx = paddle_folder(), compiler()
        headers = [paddle / "include", paddle / "include" / "third_party"]
        op_flags = [*PADDLE_DEFINES, f"-I{ROOT}", *(f"-isystem{folder}" for folder in headers)]
        units = [(Path(source), op_flags) for source in ext.sources if Path(source) != KERNELS]
        for name, flags in INSTRUCTION_SETS.items():
            units.append((KERNELS, [*KERNEL_FLAGS, f"-DFD_ISA={name}", *flags]))

        library = Path(self.get_ext_fullpath(ext.name))
        for folder in (Path(self.build_temp), library.parent):
            folder.mkdir(parents=True, exist_ok=True)
        objects = [str(Path(self.build_temp) / f"{index}.o") for index in range(len(units))]
        commands = [
            [*cxx, *COMMON_FLAGS, *flags, "-c", str(source), "-o", target]
            for (source, flags), target in zip(units, objects, strict=True)
        ]
        with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(subprocess.check_call, commands))

        # Paddle's libraries are loaded before this one, so it needs no search path.
        libraries = [f"-L{paddle / 'libs'}", "-lphi_core", "-lcommon"]
        subprocess.check_call([*cxx, "-shared", "-pthread", *objects, *libraries, "-o", library])


class PlatformWheel(bdist_wheel):
    """The library does not use Python's C API, so one wheel serves every Python version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension(
                "fastdeploy_rocm.model_executor.ops.libfd_ops",
                sources=sorted(map(str, ROOT.glob("*/*.cc"))),
                depends=sorted(map(str, ROOT.glob("*/*.h"))),
            )
        ],
        cmdclass={"build_ext": BuildOps, "bdist_wheel": PlatformWheel},
    )
