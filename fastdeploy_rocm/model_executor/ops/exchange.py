"""Ops that write rows into peers' memory and take out what has arrived. None waits for the host.

Each rank has a window of flags and planes, and a plane has `capacity` rows for each peer. `windows`
is int64 [peers]: their addresses here, or 0 for a peer whose rows go to the `outbox` instead.
"""

from collections.abc import Sequence

from paddle import Tensor

from .library import run_op
from .rows import new_rows

FLAG_BYTES = 64


def post_tokens(
    outbox: Tensor,
    windows: Tensor,
    own: int,
    capacity: int,
    offsets: Sequence[int],
    planes: Sequence[Tensor],
    first_peers_slots: range,
    sent: Tensor | None = None,
) -> None:
    """`planes` are int64 ids [T, K], the tokens' rows and perhaps their scales.

    Each peer gets all the ids, padded with -1, and the rows of the tokens that pick its slots.
    `sent`, bool [T, peers], is filled with which those were.
    """
    ids, rows, scales = (*planes, None)[:3]
    slots = first_peers_slots.start, len(first_peers_slots)
    run_op(
        "fd_post_tokens", outbox, windows, ids, rows, scales, sent, own, capacity, offsets, *slots
    )


def post_picks(
    outbox: Tensor,
    windows: Tensor,
    own: int,
    offset: int,
    rows: Tensor,
    marks: Tensor,
    marks_are_rows: bool,
) -> None:
    """Sends a row for each mark, int64 [peers * tokens, K], that is not negative."""
    run_op("fd_post_picks", outbox, windows, rows, marks, own, offset, marks_are_rows)


def raise_flags(windows: Tensor, own: int, offset: int) -> None:
    """Adds one to this rank's flag in every mapped window."""
    run_op("fd_flags", windows, None, own, offset, 0.0)


def await_flags(
    windows: Tensor, own: int, offset: int, seconds: float, clock: Tensor | None = None
) -> None:
    """Holds up later ops until every mapped peer has raised its flag as often as this rank.

    `clock` is int64 [2]: the wait is added to the first, and the second is set to the time.
    """
    run_op("fd_flags", windows, clock, own, offset, float(seconds))


def collect(
    planes: Sequence[Tensor],
    outs: Sequence[Tensor],
    slots: range,
    places: Tensor | None = None,
    hosts: int = 1,
    capacity: int = 0,
) -> None:
    """Copies the tokens that pick these slots, to their own rows or to the `places` of their picks.

    The first plane holds ids, which come out counted from the first slot, with -1 for other picks.
    Tokens that were relayed from several `hosts` are put in the order of their ranks.
    """
    (ids, rows, scales), (local, rows_out, scales_out) = (
        (*each, None, None)[:3] for each in (planes, outs)
    )
    tensors = local, ids, places, rows, rows_out, scales, scales_out
    run_op("fd_collect", *tensors, slots.start, len(slots), hosts, capacity)


def localize(ids: Tensor, slots: range) -> Tensor:
    local = new_rows(ids, ids.shape[0])
    collect([ids], [local], slots)
    return local


def place_picks(ids: Tensor, counts: Tensor, capacity: int) -> Tensor:
    """Each pick's row in [experts, capacity], or -1. Fills int32 `counts` [experts]."""
    return run_op("fd_place_picks", ids, counts, capacity)[0]
