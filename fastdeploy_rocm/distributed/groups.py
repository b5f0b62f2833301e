"""Joins the ranks of a job, and gives each its groups."""

import os
import socket
import sys
from collections.abc import Sequence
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
    """Ranks are numbered by replica, and under AFD the FFN ranks follow. In `ep` they lead."""

    def __init__(self, config: ParallelConfig, world: Group) -> None:
        self.config, self.world, self.device = config, world, world.device
        self.lockstep, self.ep = world.block(config.lockstep_size), world.block(config.ep_size)
        self.has_attention = world.rank < config.attention_ranks
        self.has_ffns = not (config.afd_config and self.has_attention)
        attention = world.ranks[: config.attention_ranks]
        ffn = world.ranks[config.attention_ranks :]
        if ffn:
            self.ep = Group(world.job, [*ffn, *attention])
        self.role = Group(world.job, attention if self.has_attention else ffn)
        among = self.role if self.has_attention else world.block(1)
        self.tp = among.block(config.tensor_parallel_size)
        self.logits = among.block(config.logits_size)
        self.dense = among.block(1 if ffn else config.dense_size)
        # The ranks at this one's place in each replica.
        self.dp = Group(world.job, among.ranks[self.tp.rank :: self.tp.world_size])
        self._unchecked: dict[str, str] = {}

    @classmethod
    def alone(cls, device: ops.Device, config: ParallelConfig | None = None) -> "Groups":
        return cls(config or ParallelConfig(), Group.alone(device))

    def require_agreement(self, what: str, text: str) -> None:
        """Before the ranks have met, it is checked when they do."""
        if self.world.job.channel is None:
            self._unchecked[what] = text
            return
        own = np.frombuffer(text.encode(), np.uint8)
        found = self.world.send_arrays([own] * self.world.world_size)()
        first, *others = (each.tobytes().decode() for each in found)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(f"ranks 0 and {rank} differ in {what}: {first} and {other}")

    def meet(self, comm: "MPI.Intracomm") -> None:
        from .mpi import MpiChannel

        world, job, ips = self.world, self.world.job, self.config.ips
        job.channel = MpiChannel(comm, job.seconds, self.device.synchronize)
        for what, text in self._unchecked.items():
            self.require_agreement(what, text)
        job.shares_memory = _can_share_memory(world)
        if self.device.is_gpu:
            from .rccl import RcclLink, open_store

            master = ips[0] if ips else "127.0.0.1"
            if world.hosts > 1 and not ips:
                master = world.gather_arrays(np.array(socket.gethostname(), "S255"))[0].decode()
            size = world.world_size
            store = open_store(
                job.rank, size, master, lambda port: int(world.gather_arrays(port)[0])
            )
            job.link = RcclLink(store, "world", job.rank, size, self.device)
            store.close()
        world.barrier()
        _unlink_shared_files()


def current() -> Groups:
    if _current is None:
        raise ValueError("several ranks need their groups: call distributed.init() under mpiexec")
    return _current


def init(device: str = "auto", **layout: Any) -> Groups:
    """The groups of a script under mpiexec. Keywords are those of `LLM` for ranks.

    By default every rank is a replica, under expert parallelism. On a GPU, the n-th rank of a host
    makes rocm:n Paddle's device; on the CPU, a host's ranks share out its cores. An uncaught
    exception on one rank then ends them all.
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
    places = np.empty((size, 2), np.int64)
    comm.Allgather(np.array([host.Get_size(), host.Get_rank()], np.int64), places)
    per_host = host.Get_size()
    if places.tolist() != [[per_host, rank % per_host] for rank in range(size)]:
        raise ValueError("each host must run the same number of ranks, numbered in one run")
    _abort_after_errors()
    _current = take_place(config, comm.Get_rank(), [n // per_host for n in range(size)], device)
    _current.meet(comm.Dup())
    return _current


def _abort_after_errors() -> None:
    """Or a rank that raised would wait, as it exits, for the others, which wait for it."""
    from mpi4py.run import set_abort_status

    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        set_abort_status(1)
        report(kind, error, traceback)

    sys.excepthook = hook


def take_place(
    config: ParallelConfig, rank: int, host_of: Sequence[int], device_name: str
) -> Groups:
    """Opens this rank's device. It can then load its weights, before it meets the others."""
    device = ops.open_device(device_name, rank - host_of.index(host_of[rank]))
    paddle.set_device(device.place)
    # Longer than a supervisor waits, which can tell a frozen rank from those that wait for it.
    job = Job(device, rank, host_of, 2 * config.step_timeout + 10)
    groups = Groups(config, Group(job, range(len(host_of))))
    kernels = device.arch if isinstance(device, ops.Gpu) else ops.isa()
    groups.require_agreement("their release and kernels", f"{__version__} on {kernels}")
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
