"""What the balancer, beside the scheduler, and the ranks tell each other. Plain data only."""

from dataclasses import dataclass
from typing import Literal

Table = list[list[int]]


@dataclass(frozen=True)
class Start:
    """How ranks place their experts as they load: as before a restart, or for a saved load."""

    layers: list[int]
    placement: Table
    load: list[list[float]] | None = None


@dataclass(frozen=True)
class ExpertFacts:
    all_layers: int
    layers: list[int]  # those with experts
    experts: int
    groups: int
    hosts: int  # that hold experts
    placement: Table
    expert_bytes: int
    counts_slots: bool  # picks are reported for each slot by one rank, else for each expert by all


@dataclass(frozen=True)
class Move:
    """Towards one layer's new row. In a wave, a rank receives at most one expert."""

    layer: int
    row: list[int]
    waves: int  # to begin in this step
    switch: bool  # before this step


MoveState = Literal["sending", "paused", "arrived", "switched"]


@dataclass(frozen=True)
class Report:
    picks: bytes  # uint32 [MoE layers, slots or experts] since the last report; or none
    state: MoveState | None
    pause_seconds: float


@dataclass
class Stats:
    balancedness: float = 0.0  # of the latest step
    rebalances: int = 0
    moved_experts: int = 0
    pause_seconds: float = 0.0  # that steps have spent on moving
    overdue_transfers: int = 0
