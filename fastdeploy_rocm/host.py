"""The cores and memory that this process may use, inside a container too."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

# Mapped but hardly touched, so these matter only under `ulimit -v`.
PADDLE_ADDRESS_SPACE = 1_300_000_000
THREAD_ADDRESS_SPACE = 600_000_000  # stacks and malloc arenas of the loader's threads


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """The process's control group and its ancestors, all of whose limits apply (v1 and v2)."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(folder: Path, *names: str) -> list[int]:
    """The whole numbers in these files. 'max' and -1, which mean no limit, are left out."""
    return [int(word) for name in names for word in _read(folder / name).split() if word.isdigit()]


def usable_cores(root: Path = Path("/")) -> int:
    """The CPUs in the affinity mask, or the cgroup quota if that is less."""
    cores = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders("cpu", root):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                # Rounded down: threads that spin past the quota are throttled in mid-step.
                cores = min(cores, max(1, math.floor(quota / period)))
    return cores


def take_share_of_cores(place: int, ranks: int) -> None:
    """Confines this process to its share of neighbouring cores, which are near the same memory."""
    allowed = os.sched_getaffinity(0)

    def position(cpu: int) -> list[int]:
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        return [*_numbers(topology, "physical_package_id", "core_id"), cpu]

    if size := len(allowed) // ranks:
        os.sched_setaffinity(0, sorted(allowed, key=position)[place * size : (place + 1) * size])


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that can still be allocated, counting file cache that the system would drop."""
    free = psutil.virtual_memory().available
    for folder in _cgroup_folders("memory", root):
        limit = _numbers(folder, "memory.max", "memory.limit_in_bytes")
        used = _numbers(folder, "memory.current", "memory.usage_in_bytes")
        if limit and used:
            stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            lists = ("active_file", "inactive_file")
            cache = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in lists)
            free = min(free, limit[0] - used[0] + cache)
    return max(0, min(free, _address_space_left() - THREAD_ADDRESS_SPACE))


def _address_space_left() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return (
        sys.maxsize
        if limit == resource.RLIM_INFINITY
        else limit - psutil.Process().memory_info().vms
    )


def require_room_for_paddle() -> None:
    """Under a tight `ulimit -v`, importing Paddle crashes or claims to be badly installed."""
    left = _address_space_left()
    if "paddle" not in sys.modules and left < PADDLE_ADDRESS_SPACE:
        raise ValueError(
            f"too little memory: starting needs {format_bytes(PADDLE_ADDRESS_SPACE)} of address "
            f"space, and ulimit -v leaves {format_bytes(max(0, left))}"
        )


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
