"""Joins the ranks of a job, and gives each its groups."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
import psutil

from fastdeploy_rocm.host import usable_cores
from fastdeploy_rocm.model_executor import ops
from fastdeploy_rocm.parallel_config import ParallelConfig
from fastdeploy_rocm.version import __version__

from .group import Group, Job
from .windows import Windows

if TYPE_CHECKING:
    from mpi4py import MPI

_current: "Groups | None" = None


class Groups:
    """Ranks are numbered by replica, and each group is a run of neighbours."""

    def __init__(self, config: ParallelConfig, world: Group) -> None:
        self.config, self.world, self.device = config, world, world.device
        self.tp = world.block(config.tensor_parallel_size)
        self.ep = world.block(config.ep_size)
        self.logits = world.block(config.logits_size)
        self.dense = world.block(config.dense_size)
        self.lockstep = world.block(config.lockstep_size)
        # The ranks at this one's place in each replica.
        self.dp = Group(world.job, world.ranks[self.tp.rank :: self.tp.world_size])

    @classmethod
    def alone(cls, device: ops.Device, config: ParallelConfig | None = None) -> "Groups":
        return cls(config or ParallelConfig(), Group.alone(device))

    def require_agreement(self, what: str, text: str) -> None:
        own = np.frombuffer(text.encode(), np.uint8)
        found = self.world.send_arrays([own] * self.world.world_size)()
        first, *others = (each.tobytes().decode() for each in found)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(f"ranks 0 and {rank} differ in {what}: {first} and {other}")


def current() -> Groups:
    if _current is None:
        raise ValueError("several ranks need their groups: call distributed.init() under mpiexec")
    return _current


def init(device: str = "auto", **layout: Any) -> Groups:
    """The groups of a script under mpiexec. Keywords are those of `LLM` for ranks.

    By default every rank is a replica, under expert parallelism. On a GPU, the n-th rank of a host
    makes rocm:n Paddle's device; on the CPU, a host's ranks share out its cores.
    """
    from mpi4py import MPI

    global _current
    if device not in ("auto", "cpu", "rocm"):
        raise ValueError(f"device must be auto, cpu or rocm, not {device!r}")
    comm = MPI.COMM_WORLD
    size = comm.Get_size()
    tp = ParallelConfig(tensor_parallel_size=layout.get("tensor_parallel_size", 1)).world_size
    defaults: dict[str, Any] = {
        "data_parallel_size": max(1, size // tp),
        "enable_expert_parallel": True,
    }
    config = ParallelConfig(**defaults | layout)
    if config.world_size != size:
        raise ValueError(f"TP x DP is {config.world_size} ranks, but mpiexec started {size}")
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    ops.set_num_threads(max(1, usable_cores() // host.Get_size()))
    _current = join(config, comm.Dup(), host.Get_size(), device, host.Get_rank())
    return _current


def join(
    config: ParallelConfig, comm: "MPI.Intracomm", per_host: int, device_name: str, place: int
) -> Groups:
    """`place` is this rank's among the `per_host` on its host."""
    from .mpi import MpiChannel

    device = ops.open_device(device_name, place)
    paddle.set_device(device.place)
    # Longer than a supervisor waits, which can tell a frozen rank from those that wait for it.
    channel = MpiChannel(comm, 2 * config.step_timeout + 10)
    job = Job(device, channel.rank, per_host, channel.seconds, channel)
    groups = Groups(config, world := Group(job, range(channel.size)))
    kernels = device.arch if isinstance(device, ops.Gpu) else ops.isa()
    groups.require_agreement("their release and kernels", f"{__version__} on {kernels}")
    if any(
        found != [per_host, rank % per_host]
        for rank, found in enumerate(world.gather_arrays([per_host, place]).tolist())
    ):
        raise ValueError("each host must run the same number of ranks, numbered in one run")
    job.shares_memory = _can_share_memory(world)
    if device.is_gpu:
        from .rccl import RcclLink, open_store

        master = config.ips[0] if config.ips else "127.0.0.1"
        if world.hosts > 1 and not config.ips:
            master = world.gather_arrays(np.array(socket.gethostname(), "S255"))[0].decode()
        store = open_store(
            job.rank, channel.size, master, lambda port: int(world.gather_arrays(port)[0])
        )
        job.link = RcclLink(store, "world", job.rank, channel.size, device)
        store.close()
    world.barrier()
    _unlink_shared_files()
    return groups


def _can_share_memory(world: Group) -> bool:
    """Whether the ranks of every host can write into each other's memory."""
    if not world.gather_arrays(os.environ.get("FD_PEER_MEMORY") != "0").all():
        return False
    try:
        Windows(world, 4096).close()
    except OSError:
        return False
    return True


def _unlink_shared_files() -> None:
    """MPICH removes its files only at a clean end. By now every rank has mapped them."""
    for mapping in psutil.Process().memory_maps():
        if mapping.path.startswith("/dev/shm/mpich_shm_"):
            with suppress(OSError):
                Path(mapping.path).unlink()
