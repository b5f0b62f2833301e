"""A model's core, stepped by whichever thread is waiting for tokens."""

import threading
from collections.abc import Callable, Iterable

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.host import require_room_for_paddle

from .core import Core, LocalCore
from .ranks.core import RankCore
from .scheduler import Scheduler
from .sequence import Sequence
from .tokenizer import Tokenizer


def load_core(
    config: EngineConfig,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    serving: bool = False,
    on_failure: Callable[[], None] | None = None,
) -> Core:
    if config.world_size > 1:
        return RankCore(config, checkpoint, serving, on_failure)
    # Paddle is slow to import, so callers check all that they can first.
    require_room_for_paddle()
    from fastdeploy_rocm.distributed import Groups
    from fastdeploy_rocm.model_executor.ops import open_device
    from fastdeploy_rocm.worker.model_runner import ModelRunner

    runner = ModelRunner(
        config, checkpoint, Groups.alone(open_device(config.device), config), serving
    )
    if runner.masks_spare_logits and tokenizer:
        runner.mask_logits_from(tokenizer.size)
    return LocalCore(runner, Scheduler.of(config, runner.facts))


class Engine:
    def __init__(self, core: Core) -> None:
        self.core = core
        # A lock alone is not fair, and a thread that steps in a loop would keep the others out.
        self._turn = threading.Condition(threading.Lock())
        self._stepping = False
        self._arrivals: list[Sequence] = []

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._turn:
            self._arrivals += sequences
        self.core.wake()

    def advance_until(self, ready: Callable[[], object]) -> None:
        """Steps all sequences, or waits for the thread that is doing so, until `ready()`."""
        while True:
            mine = False
            try:
                with self._turn:
                    self._turn.wait_for(lambda: ready() or not self._stepping)
                    if ready():
                        return
                    mine = self._stepping = True
                    for sequence in self._arrivals:
                        self.core.add(sequence)
                    self._arrivals.clear()
                self.core.advance()
            except BaseException:
                if mine:
                    self.core.restart()
                raise
            finally:
                if mine:
                    with self._turn:
                        self._stepping = False
                        self._turn.notify_all()
