"""One life of all the ranks: starts them, hears their replies, and names the first that fails."""

import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.channel import Failed

from .launch import HostRanks, RankError
from .meeting import Meeting
from .protocol import BEAT_SECONDS, Beat, Begin, Loaded, Port, Reply, Stop, ToRank

# Importing Paddle keeps a rank from showing life, for this long at the very worst.
LOADING_SILENCE_SECONDS = 60
# When a rank cannot load, the others have this long to show that the fault is not its own.
SHARED_FAULT_SECONDS = 3


class RankJob:
    """A thread notes what arrives, so a caller that is interrupted while it waits loses nothing."""

    def __init__(
        self, config: EngineConfig, serving: bool, on_failure: Callable[[str], None]
    ) -> None:
        self._config, self._on_failure = config, on_failure
        self._meeting, self._changed = Meeting(config), threading.Condition()
        self._ranks = HostRanks(config, 0, self._meeting.address, serving)
        self.failure: str | None = None
        self.replies: list[Reply | None] = [None] * config.world_size
        self._asked = [0.0] * config.world_size
        self._heard = [0.0] * config.world_size
        self._load_faults: dict[int, str] = {}  # by rank, in the order in which they came
        self._is_loaded = self._is_closed = False

    def load(self, begin: Begin) -> Loaded:
        everyone = range(self._config.world_size)
        self._meeting.gather(self._ranks)
        threading.Thread(target=self._listen, daemon=True).start()
        self.ask(dict.fromkeys(everyone, begin))
        if self._config.hosts > 1:
            self.wait(lambda: self.has_replies([0]))
            port = self.replies[0]
            assert isinstance(port, Port)
            self.ask(dict.fromkeys(everyone, port))
        self.wait(lambda: self.has_replies(everyone))
        self._is_loaded = True
        loaded = self.replies[0]
        assert isinstance(loaded, Loaded)
        return loaded

    @property
    def is_ready(self) -> bool:
        return self._is_loaded and not self.failure

    @property
    def pids(self) -> list[int]:
        return [pid for _, pid in sorted(self._meeting.pids.items())]

    def name(self, rank: int) -> str:
        config, where = self._config, ""
        if config.ips and config.hosts > 1:
            hosts = zip(config.ips, config.ranks_by_host, strict=True)
            where = next(f" on {address}" for address, ranks in hosts if rank in ranks)
        if config.afd_config:
            where += ", attention" if rank < config.attention_ranks else ", ffn"
        return f"rank {rank} (pid {self._meeting.pids[rank]}{where})"

    def ask(self, messages: Mapping[int, ToRank]) -> None:
        try:
            for rank, message in messages.items():
                self.replies[rank] = None
                self._asked[rank] = self._heard[rank] = time.monotonic()
                self._meeting.ranks[rank].send(message)
        except BaseException:
            self._fail("the ranks were interrupted as they were given a step")
            raise

    def has_replies(self, ranks: Iterable[int]) -> bool:
        return all(self.replies[rank] is not None for rank in ranks)

    def notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait(self, is_ready: Callable[[], object]) -> None:
        """Raises RankError if the job fails first."""
        with self._changed:
            self._changed.wait_for(lambda: self.failure or is_ready())
        if self.failure:
            raise RankError(self.failure)

    def _fail(self, cause: str) -> None:
        with self._changed:
            is_first, self.failure = self.failure is None, self.failure or cause
            if is_first and self._is_loaded and not self._is_closed:
                self._on_failure(cause)
            self._changed.notify_all()

    def _listen(self) -> None:
        with selectors.DefaultSelector() as selector, suppress(OSError, ValueError):
            for rank, channel in self._meeting.ranks.items():
                selector.register(channel.socket, selectors.EVENT_READ, partial(self._hear, rank))
            for host, channel in self._meeting.hosts.items():
                gone = f"host {(self._config.ips or ())[host]} has left"
                selector.register(channel.socket, selectors.EVENT_READ, partial(str, gone))
            while not self.failure:
                heard = [key.data() for key, _ in selector.select(1)]
                if faults := list(filter(None, heard)):
                    # A death can make other ranks fail, and never the other way round.
                    self._fail(min(faults, key=lambda text: not text.endswith("died")))
                elif self._load_faults:
                    self._check_load_faults()
                else:
                    self._check_deadlines()

    def _hear(self, rank: int) -> str | None:
        try:
            message = self._meeting.ranks[rank].receive()
        except EOFError:
            return f"{self.name(rank)} died"
        self._heard[rank] = time.monotonic()
        if isinstance(message, Failed):
            if self._is_loaded:
                return f"{self.name(rank)}: {message.message}"
            self._load_faults[rank] = message.message
        elif not isinstance(message, Beat):
            self.replies[rank] = message
            self.notify()
        return None

    def _check_load_faults(self) -> None:
        """One that all ranks share, such as a layout that the model refuses, names no rank."""
        rank, fault = next(iter(self._load_faults.items()))
        differ = len(set(self._load_faults.values())) > 1
        if not differ and len(self._load_faults) == self._config.world_size:
            self._fail(fault)
        elif differ or time.monotonic() > self._heard[rank] + SHARED_FAULT_SECONDS:
            self._fail(f"rank {rank}: {fault}")

    def _check_deadlines(self) -> None:
        now, limit = time.monotonic(), self._config.step_timeout
        busy = [
            rank for rank, reply in enumerate(self.replies) if reply is None and self._asked[rank]
        ]
        if not busy:
            return
        quietest = min(busy, key=self._heard.__getitem__)
        silence = now - self._heard[quietest]
        if not self._is_loaded:
            if silence > max(limit, LOADING_SILENCE_SECONDS):
                self._fail(f"{self.name(quietest)} froze while loading")
        elif now - min(self._asked[rank] for rank in busy) > limit:
            timeout = f"step_timeout of {limit:g} s"
            if silence > 3 * BEAT_SECONDS:
                self._fail(f"{self.name(quietest)} is frozen: it has not answered within {timeout}")
            else:
                self._fail(
                    f"ranks {', '.join(map(str, busy))} have not finished a step within {timeout}"
                )

    def close(self, error: str | None = None) -> None:
        """Other hosts exit with the `error`, if there is one."""
        self._is_closed = True
        self._fail("the ranks were stopped")
        for channel in self._meeting.hosts.values():
            channel.send(Stop(error))
        self._ranks.kill()
        for channel in (*self._meeting.hosts.values(), *self._meeting.ranks.values()):
            with suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)
            channel.socket.close()
