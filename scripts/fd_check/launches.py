"""Records what the real launchers queue on an MI300X for DeepSeek-V3's large decode shapes."""

from dataclasses import dataclass
from pathlib import Path

from fd_build import host
from fd_check.code_object import kernel_names
from fd_check.toolchain import Toolchain

ARCH, WAVE, COMPUTE_UNITS = "gfx942", 64, 304
RECORDER = Path(__file__).with_name("record_launches.cc")

MATRICES = [
    (2112, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (36864, 7168),
    (7168, 18432),
    (4096, 7168),
    (7168, 2048),
    (129280, 7168),
]
# The recorder's arguments, by the name of the case.
CASES: dict[str, tuple[str | int, ...]] = {
    **{f"{m} x {n} x {k}": ("linear", m, n, k) for n, k in MATRICES for m in (1, 16)},
    "experts, 1 token": ("experts", 1, 8, 256, 7168, 2048),
}


@dataclass(frozen=True)
class Launch:
    kernel: str
    workgroups: int
    threads: int


def parse_launches(output: str) -> list[Launch]:
    rows = [line.split() for line in output.splitlines()]
    names = kernel_names([row[0] for row in rows])
    return [Launch(name, int(row[1]), int(row[2])) for name, row in zip(names, rows, strict=True)]


def record(toolchain: Toolchain, library: Path) -> dict[str, list[Launch]]:
    program = library.with_name(RECORDER.stem)
    host.run([*toolchain.host_command(), RECORDER, library, "-o", program])
    return {
        case: parse_launches(host.run([program, *map(str, (WAVE, COMPUTE_UNITS, *arguments))]))
        for case, arguments in CASES.items()
    }
