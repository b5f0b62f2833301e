"""One rank's process. It runs what its supervisor sends, and exits when their connection closes."""

import os
import select
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import psutil

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.messages import Channel, Failed, explain
from fastdeploy_rocm.engine.tokenizer import count_tokens
from fastdeploy_rocm.host import require_room_for_paddle, take_share_of_cores, usable_cores

from . import protocol
from .launch import connect
from .protocol import Beat, Begin, Hello, Loaded, Measure, Measured, Port, Run, Stepped

if TYPE_CHECKING:
    from mpi4py import MPI


class _Rank:
    def __init__(self, supervisor: str, source: str, first_rank: str) -> None:
        self._place, self._launcher = int(os.environ["PMI_RANK"]), os.getppid()
        self._rank = int(first_rank) + self._place
        self._channel = Channel(connect(supervisor, source), protocol.ToRank)
        self._busy = False

    def main(self) -> NoReturn:
        self._channel.send(Hello(self._rank, os.getpid()))
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            self._run()
        except EOFError:
            self._end()
        except BaseException as error:
            self._channel.send(Failed(explain(error)))
        threading.Event().wait()  # for the supervisor, which ends all ranks together
        raise AssertionError

    def _watch(self) -> None:
        """Shows that a busy rank is alive, and notices the supervisor's end at any time."""
        hangup = select.poll()
        hangup.register(self._channel.socket, select.POLLRDHUP)
        while not hangup.poll(1000 * protocol.BEAT_SECONDS):
            if self._busy:
                self._channel.send(Beat())
        self._end()

    def _end(self) -> NoReturn:
        # With the host's other ranks, since one of them may be frozen.
        with suppress(psutil.Error):
            if os.getppid() == self._launcher:
                launcher = psutil.Process(self._launcher)
                for process in (launcher, *launcher.children()):
                    with suppress(psutil.Error):
                        if process.pid != os.getpid():
                            process.kill()
        os._exit(0)

    def _join_hosts(self, world_size: int) -> "MPI.Intracomm":
        """Each host has started a job of its own. They connect to the first in any order."""
        from mpi4py import MPI

        comm = MPI.COMM_WORLD.Dup()
        if comm.Get_size() == world_size:
            return comm
        if self._rank == 0:
            self._channel.send(Port(MPI.Open_port()))
        port = self._channel.receive()
        assert isinstance(port, Port)
        if self._rank != self._place:
            comm = comm.Connect(port.name).Merge(high=True)
        while comm.Get_size() < world_size:
            comm = comm.Accept(port.name).Merge(high=False)
        if self._rank == 0:
            MPI.Close_port(port.name)
        return MPI.Intracomm(comm.Split(0, self._rank))

    def _run(self) -> NoReturn:
        begin = self._channel.receive()
        assert isinstance(begin, Begin)
        # The launcher answers one rank's death with these, which would hide whose it was.
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        self._busy, config = True, EngineConfig(**begin.settings)
        per_host = config.world_size // config.hosts
        cores = max(1, usable_cores() // per_host)
        if (config.num_threads or cores) <= cores:
            take_share_of_cores(self._place, per_host)
        config.num_threads = config.num_threads or cores
        require_room_for_paddle()
        comm = self._join_hosts(config.world_size)

        from fastdeploy_rocm.distributed.groups import join
        from fastdeploy_rocm.worker.model_runner import ModelRunner

        groups = join(config, comm, per_host, config.device, self._place)
        checkpoint = Checkpoint.open(config.model, config.revision)
        runner = ModelRunner(config, checkpoint, groups, begin.serving, begin.experts)
        runner.mask_spare_logits(partial(count_tokens, config, checkpoint))
        reply: protocol.Reply = Loaded(runner.facts)
        while True:
            runner.device.synchronize()
            self._busy = False
            self._channel.send(reply)
            message = self._channel.receive()
            self._busy = True
            match message:
                case Run(chunks, move):
                    if balanced := runner.balanced:
                        balanced.obey(move)
                    results = (
                        [] if chunks is None else runner.step([each.unpack() for each in chunks])
                    )
                    report = balanced.report() if balanced else None
                    reply = Stepped(results, runner.experts_read(), report)
                case Measure():
                    reply = Measured(runner.measure_rates())


if __name__ == "__main__":
    _Rank(*sys.argv[1:]).main()
