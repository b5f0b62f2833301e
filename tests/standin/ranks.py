"""Runs a test's body on several ranks, each with a stand-in GPU. They talk through files."""

import os
import time
from collections.abc import Callable
from pathlib import Path

from standin import kernels
from standin.child import finish, start

PATIENCE_S = 60


def run_on_ranks(body: Callable[[], None], size: int, folder: Path, **variables: str) -> str:
    """What the ranks printed."""
    variables |= {
        "FD_ROCM_KERNELS": str(kernels.library("gfx942")),
        "GLOG_minloglevel": "1",
        "RANKS_FOLDER": str(folder),
    }
    ranks = [start(body, size, FLAGS_selected_rocms=str(r), **variables) for r in range(size)]
    return finish(*ranks)


class Rank:
    """In a child: its place among the ranks."""

    def __init__(self) -> None:
        self.rank = int(os.environ["FLAGS_selected_rocms"])  # noqa: SIM112
        self.size = int(os.environ["STANDIN_DEVICES"])
        self._round = 0

    def gather(self, message: bytes = b"") -> list[bytes]:
        """Every rank's message, once all have sent theirs."""
        self._round += 1
        paths = [Path(os.environ["RANKS_FOLDER"], f"{self._round}-{r}") for r in range(self.size)]
        draft = paths[self.rank].with_suffix(".draft")
        draft.write_bytes(message)
        draft.rename(paths[self.rank])
        deadline = time.monotonic() + PATIENCE_S
        while not all(path.exists() for path in paths):
            assert time.monotonic() < deadline, "a rank never came"
            time.sleep(0.005)
        return [path.read_bytes() for path in paths]
