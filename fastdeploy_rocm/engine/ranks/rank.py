"""One rank's process. It runs what its supervisor sends, and exits when their connection closes."""

import os
import select
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import msgspec
import psutil

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.engine.channel import Channel, Failed, explain
from fastdeploy_rocm.engine.tokenizer import Tokenizer
from fastdeploy_rocm.host import require_room_for_paddle, take_share_of_cores, usable_cores

from . import protocol
from .launch import RankError, reach
from .protocol import Beat, Begin, Hello, Loaded, Measure, Measured, Port, Run, Stepped

if TYPE_CHECKING:
    from mpi4py import MPI

    from fastdeploy_rocm.worker.model_runner import ModelRunner


class _Rank:
    def __init__(self, supervisor: str, source: str, first_rank: str, early: str) -> None:
        """`early` holds the settings if the rank is to load before it hears from the supervisor."""
        self._place, self._launcher = int(os.environ["PMI_RANK"]), os.getppid()
        self._rank, self._early = int(first_rank) + self._place, early
        self._address, self._starter = (supervisor, source), psutil.Process(self._launcher).ppid()
        self._connected, self._busy = threading.Event(), True

    def main(self) -> NoReturn:
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            self._run()
        except EOFError:
            self._end()
        except BaseException as error:
            if not self._connected.wait(1):
                print(f"fastdeploy: rank {self._rank}: {explain(error)}", file=sys.stderr)
                self._end()
            self._busy = False
            self._channel.send(Failed(explain(error)))
        threading.Event().wait()  # for the supervisor, which ends all ranks together
        raise AssertionError

    def _require_starter(self) -> None:
        if psutil.Process(os.getppid()).ppid() != self._starter:
            raise RankError

    def _watch(self) -> None:
        """Shows that a busy rank is alive, and notices the supervisor's end at any time."""
        try:
            self._channel = Channel(reach(*self._address, self._require_starter), protocol.ToRank)
        except (RankError, psutil.Error):
            self._end()
        self._channel.send(Hello(self._rank, os.getpid()))
        self._connected.set()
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

    def _await_begin(self) -> Begin:
        self._connected.wait()
        begin = self._channel.receive()
        # The launcher answers one rank's death with these, which would hide whose it was.
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        return begin

    def _load(self) -> "ModelRunner":
        begin = msgspec.json.decode(self._early, type=Begin) if self._early else self._await_begin()
        config = EngineConfig(**begin.settings)
        host_of = config.host_of
        per_host = host_of.count(host_of[self._rank])
        cores = max(1, usable_cores() // per_host)
        if (config.num_threads or cores) <= cores:
            take_share_of_cores(self._place, per_host)
        config.num_threads = config.num_threads or cores
        require_room_for_paddle()

        from fastdeploy_rocm.distributed.groups import take_place
        from fastdeploy_rocm.worker.model_runner import ModelRunner
        from fastdeploy_rocm.worker.waits import WaitMeter

        groups = take_place(config, self._rank, host_of, config.device)
        self._waits = WaitMeter(groups.world.job) if config.afd_config else None

        def meet() -> None:
            if self._early:
                self._await_begin()
            groups.meet(self._join_hosts(config.world_size))

        if not self._early:
            meet()
        checkpoint = Checkpoint.open(config.model, config.revision)
        runner = ModelRunner(
            config,
            checkpoint,
            groups,
            begin.serving,
            begin.experts,
            meet if self._early else None,
            begin.budget,
        )
        if runner.masks_spare_logits and (tokenizer := Tokenizer.of(config, checkpoint)):
            runner.mask_logits_from(tokenizer.size)
        return runner

    def _step(self, runner: "ModelRunner", run: Run) -> Stepped:
        began, balanced = time.monotonic(), runner.balanced
        if balanced:
            balanced.obey(run.move)
        results = [] if run.chunks is None else runner.step([each.unpack() for each in run.chunks])
        runner.device.synchronize()
        busy = time.monotonic() - began - self._waits.take() if self._waits else 0
        report = balanced.report() if balanced else None
        return Stepped(results, runner.experts_read(), report, max(0.0, busy))

    def _run(self) -> NoReturn:
        runner = self._load()
        runner.device.synchronize()
        reply: protocol.Reply = Loaded(runner.facts)
        while True:
            self._busy = False
            self._channel.send(reply)
            message = self._channel.receive()
            self._busy = True
            match message:
                case Run():
                    reply = self._step(runner, message)
                case Measure():
                    reply = Measured(runner.measure_rates())


if __name__ == "__main__":
    _Rank(*sys.argv[1:]).main()
