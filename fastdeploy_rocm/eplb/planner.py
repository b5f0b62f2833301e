"""Decides which experts get copies, and which rank holds each."""

import numpy as np
from numpy.typing import ArrayLike

from .packing import EMPTY, Packing
from .placement import (
    Array,
    as_placement,
    check_layout,
    invert_placement,
    rank_loads,
    repeats,
    tally,
)

# Loads are scaled so that the mean rank's is 1. All but the last figure apply given `current`.
TOLERANCE = 0.015  # ranks this close to the best possible are left alone
PRICE = 0.1  # moving a tenth of a layer's slots must lighten its busiest rank by 1%
GROUP_GAIN = 0.03  # the least for which two groups change nodes, per rank
COPY_GAIN = 0.25  # a copy goes to another expert if that one's copies are this much busier
FAR = 0.1  # ranks this far above it are worth spreading the copies anew for
PRECISION = 2e-4  # smaller gains are not looked for


def rebalance_experts(
    weight: ArrayLike,
    num_replicas: int,
    num_groups: int,
    num_nodes: int,
    num_gpus: int,
    current: ArrayLike | None = None,
    *,
    decode_picks: int | None = None,
    ignore_noise: bool = False,
) -> tuple[Array, Array, Array]:
    """Plans `num_replicas` slots on `num_gpus` ranks for the load `weight` [layers, E].

    Returns int32 slot -> expert [layers, P], expert -> slots [layers, E, most copies] padded with
    -1, and the numbers of copies [layers, E]. No rank holds an expert twice. Each group of
    consecutive experts stays on one node, if groups, ranks and copies can be divided so.

    Given `current` [layers, P], only what pays is moved, and an expert that stays on its rank stays
    in its slot. With `ignore_noise`, weights are counts of picks, and a layer is left alone if
    chance explains its imbalance. Given `decode_picks`, the tokens times top-k of a decode step,
    the plan evens out the experts that such a step wakes, and not the picks.
    """
    load = _as_load(weight)
    layers, experts = load.shape
    check_layout(experts, num_replicas, num_gpus)
    if num_groups < 1 or num_nodes < 1:
        raise ValueError(f"groups and nodes must be at least 1; got {num_groups} and {num_nodes}")
    if decode_picks is not None and decode_picks < 1:
        raise ValueError(f"decode_picks must be at least 1; got {decode_picks}")
    divides = not (num_groups % num_nodes or experts % num_groups or num_gpus % num_nodes)
    if not divides or num_replicas * num_nodes > experts * num_gpus:
        num_groups = num_nodes = 1

    picks = load.sum(1)
    # A trace of load everywhere spreads the copies that no expert needs.
    load = _shares(_shares(load) + 1e-9)
    if decode_picks:
        load = _shares(-np.expm1(-decode_picks * load))
    load *= num_gpus

    if current is None:
        empty = np.full((layers, num_replicas), EMPTY)
        table = _plan(load, empty, num_groups, num_nodes, num_gpus, sparing=False)
    else:
        old = as_placement(current, layers, experts, num_replicas, "current")
        table = _plan(load, old, num_groups, num_nodes, num_gpus, sparing=True)
        table = _keeping_slots(old, table, experts, num_gpus)
        before, after = (rank_loads(load, plan, num_gpus).max(1) for plan in (old, table))
        pays = before / after - 1 > np.maximum(PRICE * (table != old).mean(1), TOLERANCE / 3)
        # The expected largest of N counts, and one standard deviation more.
        noise = (1 + np.sqrt(2 * np.log(num_gpus))) * np.sqrt(num_gpus / np.maximum(picks, 1))
        pays &= (before > 1 + TOLERANCE + ignore_noise * noise) & (picks > 0)
        stays = ~pays & _follows_rules(old, experts, num_groups, num_nodes, num_gpus)
        table[stays] = old[stays]
    return table.astype(np.int32), *invert_placement(table, experts)


def _as_load(weight: ArrayLike) -> Array:
    load = np.asarray(weight)
    if load.dtype.kind not in "iuf" or load.ndim != 2 or not load.size:
        raise ValueError(f"weight must be numbers [layers, experts], not {load.dtype} {load.shape}")
    if not (np.isfinite(load) & (load >= 0)).all():
        raise ValueError("weight must be finite and not negative")
    return load.astype(np.float64)


def _shares(load: Array) -> Array:
    return load / np.maximum(load.sum(1, keepdims=True), np.finfo(float).tiny)


def _group_slots(table: Array, experts: int, groups: int, nodes: int) -> Array:
    """[layers, nodes, groups]: the slots that each group has on each node."""
    by_node = table.reshape(len(table) * nodes, -1) // (experts // groups)
    return tally(by_node, groups).reshape(len(table), nodes, groups)


def _follows_rules(table: Array, experts: int, groups: int, nodes: int, ranks: int) -> Array:
    """[layers]: whether each node holds its share of whole groups, and no rank an expert twice."""
    held = np.count_nonzero(_group_slots(table, experts, groups, nodes), 2)
    twice = repeats(table.reshape(len(table), ranks, -1)).any((1, 2))
    return (held == groups // nodes).all(1) & ~twice


def _plan(load: Array, old: Array, groups: int, nodes: int, ranks: int, sparing: bool) -> Array:
    """A table that keeps what it can of `old`, whose slots may be empty."""
    layers = len(load)
    # From here each node of each layer is a row.
    belongs = _share_groups(load, old, groups, nodes, ranks // nodes, sparing)
    held = old.reshape(layers * nodes, ranks // nodes, -1)
    allowed = belongs[np.arange(len(held))[:, None, None], held] & (repeats(held) == 0)
    held = np.where(allowed, held, EMPTY)
    weight = load.repeat(nodes, 0) * belongs
    counts = _count_copies(weight, held, sparing)
    packing = Packing(held, weight, counts)
    goal = packing.floor().reshape(layers, nodes).max(1).repeat(nodes)
    if (far := (packing.loads().max(1) > goal * (1 + FAR)) | (not sparing)).any():
        # A step can only shift work between ranks that hold copies, so every rank should hold some.
        spread = Packing(packing.held, counts * (counts > 1) + 1e-3 * weight, counts)
        spread.even_out(np.where(far, 0, np.inf), least_gain=0.5)
        packing = Packing(spread.held, weight, counts)
    packing.even_out(goal * (1 + (TOLERANCE if sparing else PRECISION)), PRECISION)
    return packing.held.reshape(layers, -1)


def _share_groups(
    load: Array, old: Array, groups: int, nodes: int, node_ranks: int, sparing: bool
) -> Array:
    """[layers * nodes, E]: whether an expert belongs on a node."""
    layers, experts = load.shape
    if nodes == 1:
        return np.ones(load.shape, bool)
    size, held = experts // groups, np.full((layers, nodes, groups // nodes), EMPTY)
    if sparing:
        home = _group_slots(old, experts, groups, nodes).argmax(1)
        place = repeats(home)
        layer, group = np.nonzero(place < groups // nodes)
        held[layer, home[layer, group], place[layer, group]] = group
    weight = load.reshape(layers, groups, size).sum(2) / node_ranks
    packing = Packing(held, weight, np.ones(weight.shape, int))
    packing.even_out(np.ones(layers), GROUP_GAIN if sparing else PRECISION)
    return tally(packing.held.reshape(layers * nodes, -1), groups).repeat(size, 1) > 0


def _count_copies(weight: Array, held: Array, sparing: bool) -> Array:
    """[rows, E]: starting from `held`, gives spare slots to the experts with the busiest copies."""
    rows, ranks, places = held.shape
    each = np.arange(rows)
    counts: Array = np.maximum(tally(held.reshape(rows, -1), weight.shape[1]), weight > 0)
    spare = ranks * places - counts.sum(1)
    while True:
        sizes = np.where(counts < ranks, weight / np.maximum(counts, 1), 0)
        taker = sizes.argmax(1)
        takes, gives, giver = spare > 0, spare < 0, taker
        if sparing:
            without = np.where(counts > 1, weight / np.maximum(counts - 1, 1), np.inf)
            giver, busiest = without.argmin(1), sizes[each, taker]
            # No swap can make up for a copy that nearly fills a rank by itself.
            margin = np.where(busiest > 0.8, TOLERANCE, COPY_GAIN)
            passes = (spare == 0) & (busiest > (1 + margin) * without[each, giver])
            takes, gives = takes | passes, gives | passes
        if not (takes | gives).any():
            return counts
        counts[each, taker] += takes
        counts[each, giver] -= gives
        spare -= np.sign(spare)


def _keeping_slots(old: Array, new: Array, experts: int, ranks: int) -> Array:
    """`new`, with each rank's experts ordered so that those it had are where they were."""
    was, now = (table.reshape(len(old) * ranks, -1) for table in (old, new))
    stays = (np.take_along_axis(tally(now, experts), was, 1) > 0) & (repeats(was) == 0)
    result = was.copy()
    result[~stays] = now[np.take_along_axis(tally(was, experts), now, 1) == 0]
    return result.reshape(old.shape)
