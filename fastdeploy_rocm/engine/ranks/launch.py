"""Starts and ends one host's ranks, and the connections over which they are supervised."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata

import msgspec
import psutil

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.channel import python_command

from .protocol import Begin

# Unlike Hydra it listens on no port, and each host starts only its own ranks anyway.
LAUNCHER = "mpiexec.gforker"
# A host that has gone silent, as when it loses power, is given up within this time.
SILENT_HOST_SECONDS = 8
EXIT_SECONDS = 10
# For the other hosts' commands to be started.
JOIN_SECONDS = 1800


class RankError(ValueError):
    """The job cannot go on."""


def _launcher() -> str:
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("mpich") or ():
            if file.name == LAUNCHER:
                return os.path.normpath(str(file.locate()))
    if found := shutil.which(LAUNCHER):
        return found
    raise ValueError(f"several ranks need MPICH's {LAUNCHER}: pip install mpich")


def own_host(config: EngineConfig) -> int:
    """The place of this machine's address among `ips`."""
    own = []
    for index, address in enumerate(config.ips or ()):
        with socket.socket() as probe, suppress(OSError):
            probe.bind((address, 0))
            own.append(index)
    if config.ips and len(own) != 1:
        raise ValueError(
            f"ips must hold exactly one address of this machine, and {', '.join(config.ips)} "
            f"hold{'s' * (config.hosts == 1)} {len(own)}"
        )
    host = own[0] if own else 0
    if config.afd_config and (given := config.afd_config.afd_role):
        role = "attention" if config.ranks_by_host[host].start < config.attention_ranks else "ffn"
        if given != role:
            raise ValueError(
                f"afd_role is {given}, but this host's place in ips makes it {role}: list the "
                "attention hosts first"
            )
    return host


def loads_early(config: EngineConfig) -> bool:
    """Whether ranks load before the other hosts have come. A saved load is on the first alone."""
    return config.has_roles and not config.eplb.load_file


def keep_alive(connection: socket.socket) -> socket.socket:
    if connection.family == socket.AF_INET:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in {
            socket.TCP_NODELAY: 1,
            socket.TCP_KEEPIDLE: 2,
            socket.TCP_KEEPINTVL: 1,
            socket.TCP_USER_TIMEOUT: 1000 * SILENT_HOST_SECONDS,
        }.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def _connect(address: str, source: str) -> socket.socket:
    """To `host:port` from the address `source`, or, without one, to an abstract Unix socket."""
    if not source:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect("\0" + address)
        return connection
    host, _, port = address.rpartition(":")
    connection = socket.create_connection((host, int(port)), SILENT_HOST_SECONDS, (source, 0))
    connection.settimeout(None)
    return keep_alive(connection)


def reach(address: str, source: str, check: Callable[[], None]) -> socket.socket:
    """Keeps trying, since the first host may start later. `check` raises to give up."""
    deadline = time.monotonic() + (JOIN_SECONDS if source else 0)
    while True:
        try:
            return _connect(address, source)
        except OSError as error:
            if time.monotonic() > deadline:
                raise RankError(f"the supervisor at {address} cannot be reached: {error}") from None
        check()
        time.sleep(0.2)


def _transport_defaults(source: str) -> dict[str, str]:
    if not source:
        return {"UCX_TLS": "self,sm"}  # or each rank would listen on every interface
    interfaces = psutil.net_if_addrs().items()
    own = (name for name, found in interfaces if any(each.address == source for each in found))
    return (
        dict.fromkeys(["FI_TCP_IFACE", "NCCL_SOCKET_IFNAME"], name)
        if (name := next(own, ""))
        else {}
    )


class HostRanks:
    def __init__(self, config: EngineConfig, host: int, supervisor: str, serving: bool) -> None:
        count = len(config.ranks_by_host[host])
        source = config.ips[host] if config.ips and config.hosts > 1 else ""
        begin = Begin(config.model_dump(exclude_unset=True), serving, None)
        early = msgspec.json.encode(begin).decode() if loads_early(config) else ""
        first = str(config.ranks_by_host[host].start)
        rank = python_command("fastdeploy_rocm.engine.ranks.rank", supervisor, source, first, early)
        self.process = subprocess.Popen(
            [_launcher(), "-n", str(count), *rank],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=_transport_defaults(source) | dict(os.environ),
            start_new_session=True,  # a terminal's Ctrl-C is for the supervisor alone
        )

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            raise RankError("this host's ranks have ended")

    def kill(self) -> None:
        """Returns once their memory is free."""
        ranks = []
        if self.process.poll() is None:
            with suppress(psutil.Error):
                ranks = psutil.Process(self.process.pid).children(recursive=True)
        # The launcher goes first, or it would report each of them.
        self.process.kill()
        self.process.wait()
        for process in ranks:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + EXIT_SECONDS
        while any(map(_is_alive, ranks)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
