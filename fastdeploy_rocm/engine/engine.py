"""The scheduler and the worker, stepped by whichever thread is waiting for tokens."""

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Protocol

from fastdeploy_rocm.checkpoint import Checkpoint
from fastdeploy_rocm.config import EngineConfig
from fastdeploy_rocm.worker.step import Chunk, ChunkResult

from .blocks import BlockPool
from .scheduler import Scheduler
from .sequence import Sequence

if TYPE_CHECKING:
    from fastdeploy_rocm.worker.model_runner import ModelRunner

# In a server a prompt's chunk holds up every stream, so by default it lasts about a second or less.
SERVING_TOKENS_ON_CPU, SERVING_TOKENS_ON_GPU = 256, 4096


def load_engine(
    config: EngineConfig, checkpoint: Checkpoint, serving: bool = False
) -> tuple["ModelRunner", Scheduler]:
    # Paddle is slow to import, so callers check all that they can first.
    from fastdeploy_rocm.model_executor.ops import open_device
    from fastdeploy_rocm.worker.model_runner import ModelRunner

    device = open_device(config.device)
    if serving and "max_num_batched_tokens" not in config.model_fields_set:
        tokens = SERVING_TOKENS_ON_GPU if device.is_gpu else SERVING_TOKENS_ON_CPU
        config = config.revalidated(max_num_batched_tokens=max(tokens, 2 * config.max_num_seqs))
    runner = ModelRunner(config, checkpoint, device)
    blocks = BlockPool(runner.budget.num_blocks, config.block_size, config.enable_prefix_caching)
    return runner, Scheduler(blocks, config.max_num_seqs, config.max_num_batched_tokens)


class Worker(Protocol):
    def step(self, chunks: list[Chunk]) -> list[ChunkResult]: ...


class Engine:
    def __init__(self, worker: Worker, scheduler: Scheduler) -> None:
        self.worker, self.scheduler = worker, scheduler
        # A lock alone is not fair, and a thread that steps in a loop would keep the others out.
        self._turn = threading.Condition(threading.Lock())
        self._stepping = False
        self._arrivals: list[Sequence] = []

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._turn:
            self._arrivals += sequences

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
                        self.scheduler.add(sequence)
                    self._arrivals.clear()
                if step := self.scheduler.schedule():
                    results = self.worker.step([chunk for _, chunk in step])
                    self.scheduler.complete(step, results)
            except BaseException:
                if mine:
                    self.scheduler.restart()
                raise
            finally:
                if mine:
                    with self._turn:
                        self._stepping = False
                        self._turn.notify_all()
