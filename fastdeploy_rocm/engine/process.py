"""The engine as a process of its own, whose first argument is a socket's descriptor.

It listens on nothing, and exits when the other end of that socket closes, whatever it is doing.
"""

import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

import msgspec

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.host import require_room_for_paddle
from fastdeploy_rocm.worker.step import ChunkResult

from . import messages
from .admission import ModelFiles
from .engine import load_engine
from .messages import Abort, Add, Failed, Heartbeat, Progress, Ready, Start
from .scheduler import Step
from .sequence import Sequence


class _Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._file, self._lock = self._socket.makefile("rb"), threading.Lock()
        self._decoder = msgspec.msgpack.Decoder(messages.ToEngine)

    def _read(self, size: int) -> bytes:
        with suppress(OSError):
            if len(data := self._file.read(size)) == size:
                return data
        os._exit(0)

    def receive(self) -> messages.ToEngine:
        (size,) = messages.LENGTH.unpack(self._read(messages.LENGTH.size))
        return self._decoder.decode(self._read(size))

    def send(self, message: messages.FromEngine) -> None:
        with self._lock, suppress(OSError):
            self._socket.sendall(messages.frame(message))


class _EngineProcess:
    def __init__(self, channel: _Channel) -> None:
        self._channel = channel
        self._inbox: SimpleQueue[Abort | dict[int, Sequence]] = SimpleQueue()
        self._by_id: dict[int, Sequence] = {}
        self._ids: dict[Sequence, int] = {}
        self._unannounced: set[Sequence] = set()
        self._step_began: float | None = None

    def run(self) -> NoReturn:
        start = self._channel.receive()
        assert isinstance(start, Start)
        for loop in (self._listen, self._beat):
            threading.Thread(target=self.guarded, args=(loop,), daemon=True).start()
        config = EngineConfig(**start.settings)
        require_room_for_paddle()
        checkpoint = Checkpoint.open(config.model, config.revision)
        files = ModelFiles.read(config, checkpoint)
        runner, self._scheduler = load_engine(config, checkpoint, serving=True)
        budget, vocab_size = runner.budget, runner.model.config.vocab_size
        self._grammars = files.grammars(vocab_size)
        with suppress(ValueError):
            self._grammars.vocabulary  # noqa: B018  (or the first constrained request would wait)
        self._channel.send(
            Ready(str(runner.device), vocab_size, budget.max_model_len, budget.num_blocks)
        )

        while True:
            self._take_messages()
            step = self._scheduler.schedule()
            self._announce(step)
            if step:
                self._step_began = time.monotonic()
                results = runner.step([chunk for _, chunk in step])
                self._step_began = None
                self._scheduler.complete(step, results)
                self._report(step, results)

    def guarded(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except (ValueError, OSError, ImportError) as error:
            self._channel.send(Failed(str(error)))
        except MemoryError:
            self._channel.send(Failed("too little memory"))
        except BaseException as error:
            traceback.print_tb(error.__traceback__)
            self._channel.send(Failed(f"the engine raised {type(error).__name__}: {error}"))
        os._exit(1)

    def _listen(self) -> None:
        """Grammars compile here, beside the steps."""
        while True:
            match self._channel.receive():
                case Add(first_id, job):
                    self._inbox.put(dict(enumerate(job.sequences(self._grammars), first_id)))
                case Abort() as abort:
                    self._inbox.put(abort)

    def _beat(self) -> None:
        while True:
            began = self._step_began
            self._channel.send(Heartbeat(0 if began is None else time.monotonic() - began))
            time.sleep(messages.HEARTBEAT_SECONDS)

    def _take_messages(self) -> None:
        """Waits only while there is nothing to run."""
        while not self._by_id or not self._inbox.empty():
            message = self._inbox.get()
            if isinstance(message, Abort):
                for sequence in filter(None, map(self._by_id.get, message.ids)):
                    sequence.abort()
                    self._forget(sequence)
                self._scheduler.drop_aborted()
                self._send()
                continue
            for index, sequence in message.items():
                self._by_id[index], self._ids[sequence] = sequence, index
                self._unannounced.add(sequence)
                self._scheduler.add(sequence)

    def _forget(self, sequence: Sequence) -> None:
        del self._by_id[self._ids.pop(sequence)]
        self._unannounced.discard(sequence)

    def _announce(self, step: Step) -> None:
        if new := [sequence for sequence, _ in step if sequence in self._unannounced]:
            self._unannounced.difference_update(new)
            self._send(admitted=[(self._ids[each], each.cached_tokens or 0) for each in new])

    def _report(self, step: Step, results: list[ChunkResult]) -> None:
        numbered, faults = [], []
        for (sequence, _), result in zip(step, results, strict=True):
            if result.prompt_scores or result.token_id is not None:
                numbered.append((self._ids[sequence], result))
            sequence.scores.clear()
            if sequence.finish_reason:
                if sequence.rules and sequence.rules.fault:
                    faults.append((self._ids[sequence], sequence.rules.fault))
                self._forget(sequence)
        self._send(results=numbered, faults=faults)

    def _send(self, **news: Any) -> None:
        scheduler = self._scheduler
        state: dict[str, Any] = {"admitted": [], "results": [], "faults": []} | news
        self._channel.send(
            Progress(
                running=scheduler.num_running,
                waiting=scheduler.num_waiting,
                free_blocks=scheduler.blocks.num_free,
                **state,
            )
        )


if __name__ == "__main__":
    # A signal to the whole group must leave the front end time to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    process = _EngineProcess(_Channel(int(sys.argv[1])))
    process.guarded(process.run)
