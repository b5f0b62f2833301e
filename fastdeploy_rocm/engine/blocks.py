"""Which sequence holds which KV block, and the prefix cache over them."""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count

# The identity of the prefix before a block, and the block's tokens. Keys are compared in full, so
# no hash collision can hand one prompt another's cache.
_Key = tuple[int, bytes]
_EMPTY_PREFIX = 0


@dataclass(slots=True)
class BlockTable:
    ids: "array[int]" = field(default_factory=lambda: array("i"))
    published: int = 0  # leading blocks that the prefix cache knows
    prefix: int = _EMPTY_PREFIX  # the identity of their tokens


class BlockPool:
    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self._prefix_caching = prefix_caching
        self.clear()

    def clear(self) -> None:
        """Forgets every holder and every cached prefix."""
        self._holders: dict[int, int] = {}
        self._untouched = 0  # blocks from here on have never been used, and take no memory
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, oldest first
        self._cached: dict[_Key, tuple[int, int]] = {}  # -> block, identity of the longer prefix
        self._keys: dict[int, _Key] = {}
        self._identities = count(_EMPTY_PREFIX + 1)

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    def _find_prefix(self, tokens: "array[int]", reusable: int) -> BlockTable:
        table = BlockTable()
        while (table.published + 1) * self.block_size <= reusable:
            hit = self._cached.get(self._next_key(table, tokens))
            if hit is None:
                break
            block, table.prefix = hit
            table.ids.append(block)
            table.published += 1
        return table

    def cached_length(self, tokens: "array[int]", reusable: int) -> int:
        return self._find_prefix(tokens, reusable).published * self.block_size

    def admit(self, tokens: "array[int]", reusable: int) -> BlockTable | None:
        """Blocks for all the tokens, or None if they do not fit now.

        Up to `reusable` leading tokens come from the cache; `published` counts those blocks.
        """
        table = self._find_prefix(tokens, reusable)
        shared = sum(block in self._holders for block in table.ids)
        if self._blocks_for(len(tokens)) - shared > self.num_free:
            return None
        for block in table.ids:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        self.grow(table, len(tokens))
        return table

    def grow(self, table: BlockTable, length: int) -> bool:
        """Extends the table to hold `length` tokens, if there is room."""
        missing = self._blocks_for(length) - len(table.ids)
        if missing > self.num_free:
            return False
        for _ in range(missing):
            table.ids.append(self._take())
        return True

    def publish(self, table: BlockTable, tokens: "array[int]", length: int) -> None:
        """Offers the full blocks among the first `length` tokens to other sequences."""
        while self._prefix_caching and (table.published + 1) * self.block_size <= length:
            key = self._next_key(table, tokens)
            if key not in self._cached:
                block = table.ids[table.published]
                self._cached[key] = block, next(self._identities)
                self._keys[block] = key
            table.prefix = self._cached[key][1]
            table.published += 1

    def release(self, table: BlockTable) -> None:
        # Last block first, so that a prefix is evicted only after what continues it.
        for block in reversed(table.ids):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.num_blocks:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._cached[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def _blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def _next_key(self, table: BlockTable, tokens: "array[int]") -> _Key:
        start = table.published * self.block_size
        return table.prefix, tokens[start : start + self.block_size].tobytes()
