"""Compiles the GPU kernels for AMD's targets and checks the machine code. It needs no GPU."""

import argparse
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fd_build import hip, host, libraries
from fd_check import launches, rules, streaming, toolchain
from fd_check.code_object import Kernel, compile_kernels
from fd_check.occupancy import waves_per_simd


def check_host_side(tools: toolchain.Toolchain) -> dict[str, list[launches.Launch]]:
    """Holds our declarations and undefined symbols against HIP's, and records the launches."""
    host.run([*tools.host_command(), "-fsyntax-only", libraries.ABI_CHECK])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        library = folder / "libfd_gpu.so"
        kernels = libraries.gpu_kernels(tools.compiler, [launches.ARCH])
        objects = libraries.build({library: kernels}, folder)[library]
        libraries.link(objects, [str(tools.runtime), "-Wl,-z,defs"], folder / "resolved.so")
        return launches.record(tools, library)


def print_kernels(arch: str, kernels: Sequence[Kernel]) -> None:
    row = "{:<30}{:>8}{:>7}{:>7}{:>8}{:>8}{:>9}{:>12}{:>8}{:>17}".format
    resources = "threads", "VGPRs", "SGPRs", "LDS", "spills", "scratch"
    print("\n" + row(arch, *resources, "waves/SIMD", "matrix", "loads in flight"))
    for each in kernels:
        used = each.threads, each.vgprs, each.sgprs, each.lds, each.spills, each.scratch
        waves = f"{waves_per_simd(each, each.threads):g}"
        matrix = sum(instruction.is_matrix for instruction in each.code)
        loads = min(map(streaming.loads_in_flight, streaming.main_loops(each.code)), default="")
        print(row(each.name, *used, waves, matrix or "", loads).rstrip())


def print_launches(cases: Mapping[str, Sequence[launches.Launch]]) -> None:
    print(f"\nWorkgroups x threads on {launches.COMPUTE_UNITS} compute units, for M x N x K")
    for case, queued in cases.items():
        grids = (f"{each.kernel} {each.workgroups} x {each.threads}" for each in queued)
        print(f"{case:<22}{'; '.join(grids)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="receives <arch>/*.co"
    )
    parser.add_argument(
        "--archs",
        type=hip.parse_archs,
        metavar="LIST",
        help=f"the targets (default: {','.join(hip.ARCHS)})",
    )
    parser.add_argument(
        "--toolchain",
        type=Path,
        default=toolchain.default_cache(),
        metavar="DIR",
        help="where a toolchain is installed if there is no ROCm or HIPCXX (default: %(default)s)",
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    archs = arguments.archs or hip.ARCHS
    tools = toolchain.obtain(archs, arguments.toolchain.resolve())
    print(f"HIPCXX={shlex.quote(shlex.join(tools.compiler.command))}", flush=True)

    with ThreadPoolExecutor(1) as pool:
        host_side = pool.submit(check_host_side, tools)
        compiled = host.in_parallel(lambda arch: compile_kernels(tools, arch, arguments.out), archs)
    kernels, cases = dict(zip(archs, compiled, strict=True)), host_side.result()

    failures: list[str] = []
    for arch in archs:
        print_kernels(arch, kernels[arch])
        failures += rules.check_target(arch, kernels[arch])
    print_launches(cases)
    for case, queued in cases.items():
        failures += rules.check_launches(case, queued, kernels.get(launches.ARCH, []))

    print(f"\n{libraries.ABI_CHECK.name} compiles against {tools.include}.")
    print(f"The kernels link against {tools.runtime}.")
    print("\n".join(f"FAILED {failure}" for failure in failures) or "All checks passed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
