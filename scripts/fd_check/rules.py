"""What the kernels and their launches must meet. Each rule yields its complaints."""

from collections.abc import Iterator, Sequence

from fd_check import streaming
from fd_check.code_object import Kernel
from fd_check.launches import COMPUTE_UNITS, Launch
from fd_check.occupancy import waves_per_simd

# A kernel falls under a rule by having one of these in its name.
GEMM, ATTENTION, SKINNY = "Gemm", "Attention", "SkinnyGemm"
CODED = "Coded"  # its weights are codes, which it must convert
MIN_WAVES, MIN_LOADS = 2, 4


def stays_in_registers(kernel: Kernel) -> Iterator[str]:
    if kernel.spills:
        yield f"spills {kernel.spills} registers"
    if kernel.scratch:
        yield f"uses {kernel.scratch} bytes of scratch"
    if kernel.dynamic_stack:
        yield "uses scratch for a stack of unknown size"


def has_enough_waves(kernel: Kernel, threads: int) -> Iterator[str]:
    if (waves := waves_per_simd(kernel, threads)) < MIN_WAVES:
        yield f"fits {waves:g} waves per SIMD, fewer than {MIN_WAVES}"


def streams_weights(kernel: Kernel) -> Iterator[str]:
    loops = streaming.main_loops(kernel.code)
    if not loops:
        yield "has no loop with nontemporal 16-byte loads"
    for loop in loops:
        if not any(each.is_matrix and "bf16" in each.name for each in loop):
            yield "has no bf16 matrix instruction in its main loop"
        if CODED not in kernel.name and (found := streaming.conversions(loop)):
            yield f"converts loaded data in its main loop: '{found[0]}' at {found[0].address:#x}"
        if (loads := streaming.loads_in_flight(loop)) < MIN_LOADS:
            yield f"has {loads} weight loads in flight, fewer than {MIN_LOADS}"


def check_kernel(kernel: Kernel) -> Iterator[str]:
    yield from stays_in_registers(kernel)
    if GEMM in kernel.name or ATTENTION in kernel.name:
        if not any(each.is_matrix for each in kernel.code):
            yield "has no matrix instructions"
        yield from has_enough_waves(kernel, kernel.threads)
    if SKINNY in kernel.name:
        yield from streams_weights(kernel)


def check_target(arch: str, kernels: Sequence[Kernel]) -> Iterator[str]:
    for word in (ATTENTION, SKINNY):
        if not any(word in kernel.name for kernel in kernels):
            yield f"{arch}: no kernel has {word} in its name, so its rules were not applied"
    for kernel in kernels:
        yield from (f"{arch}: {kernel.name} {complaint}" for complaint in check_kernel(kernel))


def check_launches(
    case: str, launches: Sequence[Launch], kernels: Sequence[Kernel]
) -> Iterator[str]:
    gemms = [launch for launch in launches if GEMM in launch.kernel]
    if not gemms:
        yield f"{case}: no GEMM kernel is launched"
    for launch in gemms:
        subject = f"{case}: {launch.kernel}"
        if launch.workgroups < COMPUTE_UNITS:
            yield f"{subject} has {launch.workgroups} workgroups, fewer than {COMPUTE_UNITS}"
        # A workgroup below the kernel's largest still takes all of its LDS.
        for kernel in kernels:
            if kernel.name == launch.kernel:
                yield from (f"{subject} {c}" for c in has_enough_waves(kernel, launch.threads))
