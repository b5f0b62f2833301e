"""How many waves of a kernel fit on a SIMD."""

import math
from dataclasses import dataclass

from fd_check.code_object import Kernel

# In a CDNA compute unit, and in the workgroup processor that HIP schedules onto on RDNA.
SIMDS = 4


@dataclass(frozen=True)
class Limits:
    waves: int  # on a SIMD
    vgprs: int  # for a lane of a SIMD
    vgpr_step: int
    sgprs: int | None  # on a SIMD; RDNA has enough for all its waves
    lds: int  # bytes for all the SIMDs
    lds_step: int


CDNA = Limits(waves=8, vgprs=512, vgpr_step=8, sgprs=800, lds=64 << 10, lds_step=512)
CDNA4 = Limits(waves=8, vgprs=512, vgpr_step=8, sgprs=800, lds=160 << 10, lds_step=1280)
RDNA = Limits(waves=16, vgprs=1536, vgpr_step=24, sgprs=None, lds=128 << 10, lds_step=1024)
LIMITS = {"gfx90a": CDNA, "gfx942": CDNA, "gfx950": CDNA4, "gfx1100": RDNA, "gfx1201": RDNA}


def allocations(total: int, size: int, step: int) -> int:
    return total // (max(1, math.ceil(size / step)) * step)


def waves_per_simd(kernel: Kernel, threads: int) -> float:
    """The mean over the SIMDs, with as many whole workgroups of `threads` resident as fit."""
    limits = LIMITS[kernel.arch]
    waves = min(limits.waves, allocations(limits.vgprs, kernel.vgprs, limits.vgpr_step))
    if limits.sgprs:
        waves = min(waves, allocations(limits.sgprs, kernel.sgprs, 1))
    group_waves = math.ceil(threads / kernel.wave)
    groups = min(waves * SIMDS // group_waves, allocations(limits.lds, kernel.lds, limits.lds_step))
    return groups * group_waves / SIMDS
