"""How a supervisor meets its ranks and its other hosts, and what those hosts do."""

import logging
import os
import secrets
import socket
import struct
import time
from contextlib import ExitStack, suppress

import msgspec

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.channel import Channel, Failed
from fastdeploy_rocm.version import __version__

from . import protocol
from .launch import JOIN_SECONDS, HostRanks, RankError, keep_alive, loads_early, own_host, reach
from .protocol import Accepted, Hello, Join, Stop

GREETING_SECONDS, MAX_GREETING_BYTES = 2, 1 << 20

_log = logging.getLogger("fastdeploy_rocm")


def _shared_settings(config: EngineConfig) -> dict[str, str]:
    settings = config.model_dump()
    if config.has_roles:
        settings["afd_config"]["afd_role"] = "one for each host"
    return {"release": __version__} | {name: str(value) for name, value in settings.items()}


class Meeting:
    """Listens until every rank has connected: on one host to this user, else to `ips`."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self.ranks: dict[int, Channel] = {}
        self.pids: dict[int, int] = {}
        self.hosts: dict[int, Channel] = {}
        if config.ips and config.hosts > 1:
            self.address = f"{config.ips[0]}:{config.master_port}"
            try:
                self._listener = socket.create_server(
                    (config.ips[0], config.master_port), backlog=1024
                )
            except OSError as error:
                cause = str(error.strerror).partition(" (")[0]
                raise ValueError(
                    f"cannot listen on master_port at {self.address}: {cause}"
                ) from None
            _log.warning("Waiting for the same command on %s", ", ".join(config.ips[1:]))
        else:
            self.address = f"fastdeploy-{secrets.token_hex(8)}"
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind("\0" + self.address)
            self._listener.listen(1024)

    def gather(self, own_ranks: HostRanks) -> None:
        config, deadline = self._config, time.monotonic() + JOIN_SECONDS
        with self._listener as listener:
            listener.settimeout(0.2)
            while len(self.ranks) < config.world_size or len(self.hosts) < config.hosts - 1:
                with suppress(TimeoutError):
                    self._greet(*listener.accept())
                self._check_arrivals()
                own_ranks.require_alive()
                if time.monotonic() > deadline:
                    missing = min({*range(config.world_size + 1)} - self.ranks.keys())
                    raise RankError(f"rank {missing} has not joined in {JOIN_SECONDS} s")

    def _check_arrivals(self) -> None:
        for host, channel in self.hosts.items():
            if channel.is_readable():
                raise RankError(f"host {(self._config.ips or ())[host]} has left")
        for rank, channel in self.ranks.items():
            try:
                while channel.is_readable():
                    if isinstance(message := channel.receive(), Failed):
                        raise RankError(f"rank {rank}: {message.message}")
            except EOFError:
                raise RankError(f"rank {rank} died as it started") from None

    def _is_allowed(self, connection: socket.socket, source: tuple[str, int] | str) -> bool:
        if isinstance(source, tuple):
            return source[0] in (self._config.ips or ())
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return struct.unpack("iII", credentials)[1] == os.geteuid()

    def _greet(self, connection: socket.socket, source: tuple[str, int] | str) -> None:
        config = self._config
        channel = Channel(keep_alive(connection), protocol.ToSupervisor)
        greeting = None
        if self._is_allowed(connection, source):
            connection.settimeout(GREETING_SECONDS)
            with suppress(EOFError, msgspec.DecodeError):
                greeting = channel.receive(MAX_GREETING_BYTES)
            # A frozen rank must not hold up a send for ever.
            connection.settimeout(config.step_timeout)
        match greeting:
            case Hello(rank, pid) if 0 <= rank < config.world_size and rank not in self.ranks:
                self.ranks[rank], self.pids[rank] = channel, pid
            case Hello(rank, pid):
                fault = "has joined already" if rank in self.ranks else "is not in the layout"
                raise RankError(f"process {pid} claims rank {rank}, which {fault}")
            case Join(host, settings) if host in self.hosts:
                channel.send(Stop("this host has joined already"))
                connection.close()
            case Join(host, settings):
                self.hosts[host] = channel
                for name, own in _shared_settings(config).items():
                    if settings.get(name) != own:
                        raise RankError(
                            f"the hosts must run the same command, but {name} is {own} on the "
                            f"first and {settings.get(name)} on {source[0]}"
                        )
                channel.send(Accepted())
            case _:
                connection.close()


def follows(config: EngineConfig) -> bool:
    """Whether this is one of `ips` other than the first, which only lends its ranks."""
    return own_host(config) > 0


def follow(config: EngineConfig, serving: bool) -> None:
    """Runs this host's ranks until the first host stops. Raises ValueError if it failed."""
    assert config.ips
    host, first = own_host(config), f"{config.ips[0]}:{config.master_port}"
    _log.warning("Joining %s, which takes the requests", first)
    with ExitStack() as stack:

        def start_ranks() -> HostRanks:
            ranks = HostRanks(config, host, first, serving)
            stack.callback(ranks.kill)
            return ranks

        ranks = start_ranks() if loads_early(config) else None
        connection = reach(first, config.ips[host], ranks.require_alive if ranks else lambda: None)
        channel = Channel(stack.enter_context(connection), protocol.ToHost)
        try:
            channel.send(Join(host, _shared_settings(config)))
            if isinstance(message := channel.receive(), Accepted):
                ranks = ranks or start_ranks()
                # If they end, the first host says why.
                while not channel.is_readable(2):
                    if ranks.process.poll() is not None and not channel.is_readable(2):
                        ranks.require_alive()
                message = channel.receive()
        except EOFError:
            raise ValueError(f"the connection to the first host, {first}, was lost") from None
    if isinstance(message, Stop) and message.error:
        raise ValueError(message.error)
