"""The engine as a process of its own, whose first argument is a socket's descriptor.

It listens on nothing, and exits when the other end of that socket closes, whatever it is doing.
"""

import logging
import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig

from . import messages
from .admission import ModelFiles
from .channel import Channel, Failed, explain
from .core import Done
from .engine import load_core
from .messages import Abort, Add, Administer, Administered, Heartbeat, Progress, Ready, Start
from .scheduler import Step
from .sequence import Sequence


class _EngineProcess:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._inbox: SimpleQueue[Abort | Administer | dict[int, Sequence]] = SimpleQueue()
        self._by_id: dict[int, Sequence] = {}
        self._ids: dict[Sequence, int] = {}
        self._unannounced: set[Sequence] = set()
        self._is_loaded = self._is_closing = False
        self._step_deadline = math.inf

    def run(self) -> NoReturn:
        start = self._channel.receive()
        assert isinstance(start, Start)
        threading.Thread(target=self.guarded, args=(self._listen,), daemon=True).start()
        config = EngineConfig(**start.settings)
        checkpoint = Checkpoint.open(config.model, config.revision)
        files = ModelFiles.read(config, checkpoint)
        self._core = core = load_core(
            config, checkpoint, files.tokenizer, True, self._notice_failure
        )
        self._is_loaded, facts = True, core.facts
        self._grammars = files.grammars(facts.vocab_size)
        with suppress(ValueError):
            self._grammars.vocabulary  # noqa: B018  (or the first constrained request would wait)
        self._channel.send(
            Ready(facts.hardware, facts.vocab_size, facts.max_model_len, facts.num_blocks)
        )
        threading.Thread(target=self.guarded, args=(self._beat,), daemon=True).start()

        while True:
            self._take_messages()
            self._step_deadline = time.monotonic() + config.step_timeout
            done = core.advance(self._announce)
            self._step_deadline = math.inf
            self._report(done)
            if not done:
                self._send_health()

    def guarded(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except EOFError:
            self._is_closing = True
            if self._is_loaded:
                self._core.close()
            os._exit(0)
        except BaseException as error:
            if self._is_closing:  # which broke off a step, and exits when it has finished
                threading.Event().wait()
            self._channel.send(Failed(explain(error)))
        os._exit(1)

    def _listen(self) -> None:
        """Grammars compile here, beside the steps."""
        while True:
            match self._channel.receive():
                case Add(first_id, job):
                    self._inbox.put(dict(enumerate(job.sequences(self._grammars), first_id)))
                    self._core.wake()
                case Abort() | Administer() as message:
                    self._inbox.put(message)

    def _notice_failure(self) -> None:
        self._channel.send(Heartbeat(False))
        self._inbox.put({})

    def _send_health(self) -> None:
        self._channel.send(
            Heartbeat(self._core.is_ready and time.monotonic() < self._step_deadline)
        )

    def _beat(self) -> None:
        while True:
            self._send_health()
            time.sleep(messages.HEARTBEAT_SECONDS)

    def _is_idle(self) -> bool:
        core = self._core
        return not self._by_id and core.is_ready and not (core.balancer and core.balancer.is_busy)

    def _administer(self, call: Administer) -> None:
        assert self._core.balancer
        try:
            reply = Administered(
                call.id, self._core.balancer.administer(call.action, call.data), None
            )
        except ValueError as error:
            reply = Administered(call.id, None, str(error))
        self._channel.send(reply)

    def _take_messages(self) -> None:
        while self._is_idle() or not self._inbox.empty():
            message = self._inbox.get()
            if isinstance(message, Administer):
                self._administer(message)
            elif isinstance(message, Abort):
                self._abort(message.ids)
            else:
                self._add(message)

    def _add(self, sequences: dict[int, Sequence]) -> None:
        for index, sequence in sequences.items():
            self._by_id[index], self._ids[sequence] = sequence, index
            self._unannounced.add(sequence)
            self._core.add(sequence)

    def _abort(self, ids: list[int]) -> None:
        unfinished = [self._by_id[index] for index in ids if index in self._by_id]
        for sequence in unfinished:
            sequence.abort()
            self._forget(sequence)
        self._core.drop(unfinished)
        self._send()

    def _forget(self, sequence: Sequence) -> None:
        del self._by_id[self._ids.pop(sequence)]
        self._unannounced.discard(sequence)

    def _announce(self, step: Step) -> None:
        if new := [sequence for sequence, _ in step if sequence in self._unannounced]:
            self._unannounced.difference_update(new)
            self._send(admitted=[(self._ids[each], each.cached_tokens or 0) for each in new])

    def _report(self, done: Done) -> None:
        numbered, faults = [], []
        for sequence, _, result in done:
            if sequence not in self._ids:  # aborted during its step
                continue
            if result.prompt_scores or result.token_id is not None:
                numbered.append((self._ids[sequence], result))
            sequence.scores.clear()
            if sequence.finish_reason:
                if sequence.rules and sequence.rules.fault:
                    faults.append((self._ids[sequence], sequence.rules.fault))
                self._forget(sequence)
        self._send(results=numbered, faults=faults)

    def _send(self, **news: Any) -> None:
        state: dict[str, Any] = {"admitted": [], "results": [], "faults": []} | news
        stats = self._core.balancer.stats if self._core.balancer else None
        self._channel.send(
            Progress(**state, **self._core.load._asdict(), eplb=stats, roles=self._core.roles)
        )


if __name__ == "__main__":
    # A signal to the whole group must leave the front end time to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    log = logging.getLogger("fastdeploy_rocm")
    log.setLevel(logging.INFO)
    log.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("fastdeploy: %(message)s"))
    process = _EngineProcess(Channel(socket.socket(fileno=int(sys.argv[1])), messages.ToEngine))
    process.guarded(process.run)
