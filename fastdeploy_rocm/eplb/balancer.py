"""Follows the load, plans, and orders the moves. It sits beside the scheduler, and has no tensors.

A round plans a few layers in each step, while the ranks are busy. It then moves one layer at a
time, a few experts in each step, and has all ranks switch that layer before the same step.
"""

import logging
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastdeploy_rocm.eplb_config import EplbConfig
from fastdeploy_rocm.host import format_bytes

from .load_file import LoadFile
from .orders import ExpertFacts, Move, Report, Start, Stats
from .placement import Array, balancedness, invert_placement, rank_loads
from .planner import rebalance_experts
from .window import LoadWindow

LAYERS_PLANNED_AT_ONCE = 8
# A step's waves are to take a tenth of the step before, at these bytes a second.
MOVING_SHARE, CPU_RATE, GPU_RATE, NETWORK_RATE = 0.1, 4e9, 40e9, 1e9

_log = logging.getLogger("fastdeploy_rocm")


def saved_start(config: EplbConfig) -> Start | None:
    if not config.load_file:
        return None
    path = Path(config.load_file).expanduser()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        return None
    saved = LoadFile.read(path)
    return Start(saved.moe_layers, saved.slot_to_expert.tolist(), saved.load.tolist())


class Balancer:
    def __init__(
        self,
        config: EplbConfig,
        facts: ExpertFacts,
        model: str,
        ranks: int,
        is_gpu: bool,
    ) -> None:
        self._config, self._facts, self._model = config, facts, model
        self._ranks, self._hosts = ranks, facts.hosts
        self._rate = GPU_RATE if is_gpu else CPU_RATE if facts.hosts == 1 else NETWORK_RATE
        self.placement, self.stats = np.array(facts.placement), Stats()
        self.window = LoadWindow(len(facts.layers), facts.experts, config.window_size)
        self._steps = self._steps_saved = 0
        self._next_round, self._next_save = (
            config.step_interval,
            time.monotonic() + config.save_interval,
        )
        self._load: Array | None = None  # of the round under way
        self._moves: deque[tuple[int, Array]] = deque()
        self.restart()
        slots = self.placement.shape[1]
        _log.info(
            "EPLB: a rank holds on average %s of redundant experts, and a transfer buffer of %s",
            format_bytes((slots - facts.experts) * len(facts.layers) * facts.expert_bytes / ranks),
            format_bytes(slots // ranks * facts.expert_bytes),
        )

    def restart(self) -> Start:
        """New ranks load the placement in force, and the layer that was moving starts again."""
        self._states: set[str | None] = {None}
        self._deadline = np.inf
        return Start(self._facts.layers, self.placement.tolist())

    @property
    def is_busy(self) -> bool:
        return self._load is not None

    def begin_round(self, load: Array | None = None) -> None:
        """For the window's load, or for a given one, which need not be counts of picks."""
        self._is_counted, self._planned = load is None, 0
        self._before = self.placement.copy(), self.stats.pause_seconds
        self._load = self.window.total() if load is None else load

    def order(self, step_seconds: float | None) -> Move | None:
        """For the coming step. `step_seconds` is the last one's, or None if this has no tokens."""
        if not self._moves:
            return None
        index, row = self._moves[0]
        waves = 0
        if "sending" not in self._states:
            self._deadline, waves = time.monotonic() + self._config.transfer_timeout, len(row)
            if step_seconds is not None:
                waves = max(
                    1, int(MOVING_SHARE * step_seconds * self._rate / self._facts.expert_bytes)
                )
        return Move(self._facts.layers[index], row.tolist(), waves, self._states == {"arrived"})

    def work(self) -> None:
        """What can be done while the ranks run a step."""
        if self._load is None and self._config.rebalance and self._steps >= self._next_round:
            self.begin_round()
        if self._load is not None and self._planned < len(self.placement):
            part = slice(self._planned, self._planned + LAYERS_PLANNED_AT_ONCE)
            sizes = self.placement.shape[1], self._facts.groups, self._hosts, self._ranks
            old = self.placement[part]
            new, *_ = rebalance_experts(
                self._load[part], *sizes, old, ignore_noise=self._is_counted
            )
            self._moves += [
                (part.start + i, new[i]) for i in np.flatnonzero((new != old).any(1)).tolist()
            ]
            self._planned = part.stop
        if self._load is not None and self._planned >= len(self.placement) and not self._moves:
            self._end_round(self._load)
        if time.monotonic() > self._next_save:
            self.save()

    def hear(self, reports: Sequence[Report]) -> None:
        """Every rank's, after a step."""
        self._states = {report.state for report in reports}
        self.stats.pause_seconds += max(report.pause_seconds for report in reports)
        if self._states == {"switched"}:
            index, row = self._moves.popleft()
            self.stats.moved_experts += int((self.placement[index] != row).sum())
            self.placement[index] = row
        elif "sending" in self._states and time.monotonic() > self._deadline:
            late = [str(rank) for rank, report in enumerate(reports) if report.state == "sending"]
            layer, seconds = self._facts.layers[self._moves[0][0]], self._config.transfer_timeout
            _log.warning(
                "EPLB: layer %d's transfer is past its %g s on ranks %s",
                layer,
                seconds,
                ", ".join(late),
            )
            self.stats.overdue_transfers += 1
            self._deadline = np.inf
        picks = np.sum([np.frombuffer(each.picks, np.uint32) for each in reports if each.picks], 0)
        if picks.any():
            self._count(picks.astype(np.int64).reshape(len(self.placement), -1))

    def _count(self, picks: Array) -> None:
        layers, experts = len(self.placement), self._facts.experts
        if self._facts.counts_slots or self.placement.shape[1] == experts:
            index = self.placement + experts * np.arange(layers)[:, None]
            if self._facts.counts_slots:
                by_slot = picks
                picks = (
                    np.bincount(index.ravel(), picks.ravel()).astype(np.int64).reshape(layers, -1)
                )
            else:
                by_slot = picks.ravel()[index]
            loads = by_slot.reshape(layers, self._ranks, -1).sum(2)
        else:
            loads = rank_loads(picks, self.placement, self._ranks)
        self.window.add(picks)
        self._steps += 1
        mean, most = loads.sum() / self._ranks, loads.max(1).sum()
        self.stats.balancedness = float(mean / most)
        if (
            self._config.log_balancedness
            and self._steps % self._config.log_balancedness_interval == 0
        ):
            _log.warning(
                "EPLB step %d: avg_tokens=%.2f, max_tokens=%d, balancedness=%.4f",
                *(self._steps, mean, most, mean / most),
            )

    def _end_round(self, load: Array) -> None:
        (old, paused), stats = self._before, self.stats
        self._load, self._next_round = None, self._steps + self._config.step_interval
        stats.rebalances += 1
        if moved := int((old != self.placement).sum()):
            before, after = (
                balancedness(rank_loads(load, each, self._ranks)) for each in (old, self.placement)
            )
            _log.info(
                "EPLB: moved %d experts, with %.1f ms of pauses; balancedness %.3f to %.3f",
                *(moved, 1000 * (stats.pause_seconds - paused), before, after),
            )

    def save(self) -> None:
        self._next_save = time.monotonic() + self._config.save_interval
        if self._config.load_file and self._steps_saved < self._steps:
            self._steps_saved = self._steps
            saved = LoadFile(
                self._model, self._ranks, self._facts.layers, self.window.total(), self.placement
            )
            try:
                saved.write(Path(self._config.load_file).expanduser())
            except OSError as error:
                _log.warning("EPLB: the load cannot be saved: %s", error)

    def administer(self, action: str, data: Any = None) -> Any:
        """Serves the admin routes. Their tables have a row for every layer, dense ones too."""
        facts = self._facts

        def all_layers(table: Array, dense: int) -> list[Any]:
            whole = np.full((facts.all_layers, *table.shape[1:]), dense)
            whole[facts.layers] = table
            return whole.tolist()

        if action == "rearrange":
            if self.is_busy:
                raise ValueError("a rearrangement is under way")
            shape = facts.all_layers, facts.experts
            if data is not None and [len(row) for row in data] != [shape[1]] * shape[0]:
                raise ValueError(f"data must be {shape[0]} layers of {shape[1]} loads")
            self.begin_round(None if data is None else np.array(data)[facts.layers])
            return None
        if action == "status":
            return "DOING" if self.is_busy else "DONE" if self.stats.rebalances else "FREE"
        picks = all_layers(self.window.since_cleared, 0)
        if action == "tables":
            width = self.placement.shape[1] - facts.experts + 1
            slots, copies = invert_placement(self.placement, facts.experts, width)
            return {
                "tokens_per_expert_stats_list": picks,
                "ep_rank_to_expert_id_list": all_layers(self.placement, -1),
                "expert_id_to_ep_rank_array": all_layers(slots, -1),
                "expert_in_rank_num_list": all_layers(copies, 0),
            }
        if action == "take picks":
            self.window.since_cleared[:] = 0
        return picks
