"""Compiles a target's code object, and reads its kernels' resources and code."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fd_build import hip, host
from fd_check.assembly import Instruction, parse_listing
from fd_check.toolchain import Toolchain


@dataclass(frozen=True)
class Kernel:
    arch: str
    name: str
    vgprs: int  # with the accumulation registers, which share their file
    sgprs: int
    lds: int  # bytes for a workgroup
    threads: int  # the most in a workgroup
    wave: int
    spills: int
    scratch: int  # bytes for a lane
    dynamic_stack: bool
    code: Sequence[Instruction]


def kernel_names(symbols: Sequence[str]) -> list[str]:
    """Name<...> for each mangled fd::gpu::run<Name<...>>."""
    names = host.run(["c++filt", *symbols]).splitlines() if symbols else []
    return [re.sub(r"^void run<(.*?) ?>\(.*", r"\1", n.replace("fd::gpu::", "")) for n in names]


def parse_metadata(notes: str) -> list[dict[str, str]]:
    """Each kernel's own fields. Those of its arguments are indented further."""
    entries = re.split(r"^  - (?=\.)", notes, flags=re.MULTILINE)[1:]
    return [dict(re.findall(r"^(?:    )?\.(\w+): +(\S+)", each, re.MULTILINE)) for each in entries]


def parse_kernels(arch: str, notes: str, listing: str) -> list[Kernel]:
    entries, code = parse_metadata(notes), parse_listing(listing)
    names = kernel_names([entry["name"] for entry in entries])
    kernels = [
        Kernel(
            arch=arch,
            name=name,
            vgprs=int(entry["vgpr_count"]),
            sgprs=int(entry["sgpr_count"]),
            lds=int(entry["group_segment_fixed_size"]),
            threads=int(entry["max_flat_workgroup_size"]),
            wave=int(entry["wavefront_size"]),
            spills=int(entry["vgpr_spill_count"]) + int(entry["sgpr_spill_count"]),
            scratch=int(entry["private_segment_fixed_size"]),
            dynamic_stack=entry["uses_dynamic_stack"] == "true",
            code=code[entry["name"]],
        )
        for name, entry in zip(names, entries, strict=True)
    ]
    return sorted(kernels, key=lambda kernel: kernel.name)


def compile_kernels(toolchain: Toolchain, arch: str, out: Path) -> list[Kernel]:
    path = out / arch / f"{hip.KERNELS.stem}.co"
    path.parent.mkdir(parents=True, exist_ok=True)
    device_only = ["--cuda-device-only", "--no-gpu-bundle-output"]
    host.run([*toolchain.compiler.for_archs([arch]), *device_only, "-c", hip.KERNELS, "-o", path])
    notes = host.run([toolchain.llvm_tool("llvm-readelf"), "--notes", path])
    return parse_kernels(arch, notes, host.run([toolchain.llvm_tool("llvm-objdump"), "-d", path]))
