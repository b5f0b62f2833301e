"""Placements: tables [layers, P] of the expert in each slot."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def check_layout(experts: int, slots: int, ranks: int) -> None:
    """Raises ValueError, naming the nearest valid redundancy, unless the ranks can hold a plan."""
    if experts < 1 or ranks < 1:
        raise ValueError(f"experts and ranks must be at least 1; got {experts} and {ranks}")
    redundant, most = slots - experts, experts * (ranks - 1)
    if redundant > most:
        raise ValueError(
            f"{redundant} redundant experts would put two copies of an expert on one rank: "
            f"{experts} experts on {ranks} ranks allow at most {most}"
        )
    if redundant < 0 or slots % ranks:
        nearest = max((slots + ranks // 2) // ranks * ranks - experts, -experts % ranks)
        raise ValueError(
            f"{experts} experts and {redundant} redundant ones cannot be shared evenly among "
            f"{ranks} ranks; the nearest valid number of redundant experts is {nearest}"
        )


def as_placement(table: ArrayLike, layers: int, experts: int, slots: int, name: str) -> Array:
    """A checked int32 copy."""
    array = np.asarray(table)
    if array.dtype.kind not in "iu" or array.shape != (layers, slots):
        raise ValueError(
            f"{name} must be integers of shape {(layers, slots)}, not {array.dtype} {array.shape}"
        )
    if (outside := array[(array < 0) | (array >= experts)]).size:
        raise ValueError(f"{name} holds {outside[0]}, but experts are 0 to {experts - 1}")
    array = array.astype(np.int32)
    if (absent := np.argwhere(tally(array, experts) == 0)).size:
        raise ValueError(f"{name} has no slot for expert {absent[0, 1]} in row {absent[0, 0]}")
    return array


def initial_placement(layers: int, experts: int, slots: int, ranks: int) -> Array:
    """int32 [layers, P] for an unknown load. With R = 0, slot e holds expert e.

    Spare slots repeat the next rank's first experts, so that the copies join the ranks in a ring.
    """
    check_layout(experts, slots, ranks)
    held = (np.arange(ranks)[:, None] * experts // ranks + np.arange(slots // ranks)) % experts
    return np.tile(held.ravel().astype(np.int32), (layers, 1))


def invert_placement(table: Array, experts: int, width: int | None = None) -> tuple[Array, Array]:
    """Each expert's slots [layers, E, width], ascending and padded with -1, and how many they are.

    The width defaults to the largest count.
    """
    counts = tally(table, experts).astype(np.int32)
    slots = np.full((len(table), experts, width or counts.max(initial=1)), -1, np.int32)
    slots[np.arange(len(table))[:, None], table, repeats(table)] = np.arange(table.shape[1])
    return slots, counts


def rank_loads(load: Array, table: Array, ranks: int) -> Array:
    """[layers, N]: what the ranks get of a load [layers, E], split evenly among copies."""
    return sum_by_rank(np.take_along_axis(load / tally(table, load.shape[1]), table, 1), ranks)


def sum_by_rank(per_slot: Array, ranks: int) -> Array:
    """[layers, P] -> [layers, N]. Slots that do not divide are shared as evenly as they can be."""
    slots = per_slot.shape[1]
    totals = np.pad(per_slot.cumsum(1), ((0, 0), (1, 0)))
    return np.diff(totals[:, np.arange(ranks + 1) * slots // ranks])


def balancedness(loads: Array) -> float:
    """Of loads [layers, N]: the mean rank's over the busiest's, each summed over the layers."""
    busiest = loads.max(1).sum()
    return float(loads.mean(1).sum() / busiest) if busiest else 0.0


def tally(ids: Array, size: int) -> Array:
    """[rows, n] -> [rows, size]: how often each id occurs in each row. Skips -1."""
    bins = ids + 1 + (size + 1) * np.arange(len(ids))[:, None]
    return np.bincount(bins.ravel(), minlength=len(ids) * (size + 1)).reshape(-1, size + 1)[:, 1:]


def repeats(ids: Array) -> Array:
    """For each id, how often it has occurred before along the last axis."""
    order = np.argsort(ids, kind="stable")
    ordered, places = np.take_along_axis(ids, order, -1), np.arange(ids.shape[-1])
    starts = np.where(ordered != np.roll(ordered, 1, -1), places, 0)
    result = np.empty_like(order)
    np.put_along_axis(result, order, places - np.maximum.accumulate(starts, -1), -1)
    return result
