"""Packs items into bins that hold equally many, evening out the bins' loads.

Items are experts and bins are ranks, or items are groups and bins are nodes. Every row is a problem
of its own, and all rows advance together.
"""

from typing import Any

import numpy as np

from .placement import Array, repeats, tally

EMPTY = -1
APART = 0.25  # of a copy's size: how much heavier a bin it takes in order to join new bins
RELUCTANCE = 0.25  # the worth of a gain that moves a copy, since copies are placed to join bins


class Packing:
    """`held` is [rows, bins, places]. No bin ever holds an item twice.

    Item i of a row is to have `counts[row, i]` copies, which share its weight.
    """

    def __init__(self, held: Array, weight: Array, counts: Array) -> None:
        rows, bins, _ = held.shape
        self.held, self._counts, self._rows = held.copy(), counts, np.arange(rows)
        # A last item that weighs nothing is the one that EMPTY indexes.
        self._sizes = np.pad(weight / np.maximum(counts, 1), ((0, 0), (0, 1)))
        self._drop_surplus()
        self._has = np.zeros((rows, bins, weight.shape[1] + 1), bool)
        np.put_along_axis(self._has, self.held, True, 2)
        self._fill()

    def loads(self) -> Array:
        return self._sizes[self._rows[:, None, None], self.held].sum(2)

    def floor(self) -> Array:
        """[rows]: a load that the heaviest bin cannot go below."""
        sizes = np.sort(np.take_along_axis(self._sizes, self._flat(), 1))
        with_largest = sizes[:, -1] + sizes[:, : self.held.shape[2] - 1].sum(1)
        return np.maximum(sizes.sum(1) / self.held.shape[1], with_largest)

    def even_out(self, goal: Array, least_gain: float) -> None:
        """Swaps items out of each row's heaviest bin until it meets the goal, or no swap gains."""
        loads, rows = self.loads(), self._rows
        while (rows := rows[loads[rows].max(1) > goal[rows]]).size:
            heavy = loads[rows].argmax(1)
            worth = self._swaps(rows, heavy, loads[rows], least_gain)
            flat = worth.reshape(len(rows), -1)
            pays = flat.max(1) > 0
            rows, heavy = rows[pays], heavy[pays]
            mine, other, theirs = np.unravel_index(flat.argmax(1)[pays], worth.shape[1:])
            given, taken = self.held[rows, heavy, mine], self.held[rows, other, theirs]
            loads[rows, heavy] += self._put(rows, heavy, mine, taken)
            loads[rows, other] += self._put(rows, other, theirs, given)

    def _swaps(self, rows: Array, heavy: Array, loads: Array, least_gain: float) -> Array:
        """The worth of each swap, by row, place in the heavy bin, other bin, and place in that.

        A swap gains what it takes off the heavier of its two bins.
        """
        held, at, own = self.held[rows], rows[:, None, None], (np.arange(len(rows)), heavy)
        sizes, loads = self._sizes[at, held].astype(np.float32), loads.astype(np.float32)
        top = loads[own][:, None, None]
        # Swaps that would put an item into a bin twice come out as losses.
        incoming = np.where(self._has[at, heavy[:, None, None], held], 2 * top, sizes)
        closed = self._has[at, np.arange(held.shape[1]), held[own][..., None]]
        shed = sizes[own][..., None, None] - incoming[:, None]
        gains = np.minimum(shed, np.where(closed, 0, top - loads[:, None])[..., None] - shed)
        # Rounding must never pass for a gain, or the swaps would not end.
        gains *= gains > least_gain + 1e-6 * top[..., None]
        ease = np.where(self._counts[at, held] > 1, np.float32(RELUCTANCE), np.float32(1))
        gains *= ease[own][..., None, None] * ease[:, None]
        return gains

    def _flat(self) -> Array:
        return self.held.reshape(len(self.held), -1)

    def _put(self, rows: Array, bins: Array, places: Array, items: Array) -> Array:
        """Returns the load that the bins gain."""
        before = self.held[rows, bins, places]
        self.held[rows, bins, places] = items
        self._has[rows, bins, before] = False
        self._has[rows, bins, items] = True
        return self._sizes[rows, items] - self._sizes[rows, before]

    def _drop_surplus(self) -> None:
        """Items that have too many copies lose those in the heaviest bins."""
        if (tally(self._flat(), self._counts.shape[1]) <= self._counts).all():
            return
        at = self._rows[:, None], np.argsort(self.loads(), kind="stable")
        items = self.held[at].reshape(len(self.held), -1)
        items[repeats(items) >= np.take_along_axis(self._counts, items, 1)] = EMPTY
        self.held[at] = items.reshape(self.held.shape)

    def _missing(self) -> Array:
        """[rows, most missing]: the copies that are in no bin, largest first, then EMPTY."""
        missing = self._counts - tally(self._flat(), self._counts.shape[1])
        order = np.argsort(-self._sizes[:, :-1], kind="stable")
        totals = missing.sum(1)
        queue = np.full((len(order), totals.max()), EMPTY)
        copies = np.take_along_axis(missing, order, 1)
        queue[np.arange(queue.shape[1]) < totals[:, None]] = order.ravel().repeat(copies.ravel())
        return queue

    def _fill(self) -> None:
        """Puts each missing copy into the lightest bin with room.

        Work can flow between bins that share an item. So the copies of one item prefer bins that no
        other copies have joined yet: left alone, they would join a few pairs again and again.
        """
        count, bins, _ = self.held.shape
        free = np.argsort(self.held != EMPTY, kind="stable")
        room = (self.held == EMPTY).sum(2)
        loads = np.where(room > 0, self.loads(), np.inf)
        islands = np.tile(np.arange(bins), (count, 1))
        for column in self._missing().T:
            rows = np.flatnonzero(column != EMPTY)
            items = column[rows]
            costs = loads[rows]
            if (self._counts[rows, items] > 1).any():
                homes, island = self._has[rows, :, items], islands[rows]
                home = island[np.arange(len(rows)), homes.argmax(1), None]
                joined = (island == home) & homes.any(1, keepdims=True)
                costs += joined * (APART * self._sizes[rows, items, None])
                costs[homes] = np.inf
                for stuck in np.flatnonzero(costs.min(1) == np.inf):
                    items[stuck] = self._displace(rows[stuck], items[stuck], room[rows[stuck]])
                    costs[stuck] = np.arange(bins) != room[rows[stuck]].argmax()
                chosen = island[np.arange(len(rows)), costs.argmin(1), None]
                islands[rows] = np.where(joined, chosen, island)
            targets = costs.argmin(1)
            room[rows, targets] = left = room[rows, targets] - 1
            gained = self._put(rows, targets, free[rows, targets, left], items)
            loads[rows, targets] += np.where(left > 0, gained, np.inf)

    def _displace(self, row: Any, item: Any, room: Array) -> Any:
        """For an item that every bin with room holds: puts it into a full bin, and returns what it
        pushed out. The roomiest bin lacks that item, as it must lack one of any full bin's."""
        held, has = self.held[row], self._has[row]
        possible = ~has[:, item, None] & ~has[room.argmax(), held]
        unlike = np.where(possible, abs(self._sizes[row, held] - self._sizes[row, item]), np.inf)
        full, place = np.divmod(unlike.argmin(), held.shape[1])
        displaced = held[full, place]
        self._put(row, full, place, item)
        return displaced
