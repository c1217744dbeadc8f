"""Who holds each block of the first tier, and which blocks can be found again by key."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is held, cached (not held, but still findable) or empty."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.touched = 0  # blocks from here on have never been used, so they take no memory
        self._empty: list[int] = []
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.capacity - len(self._holders)

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def count_held(self, blocks: Iterable[int]) -> int:
        return sum(block in self._holders for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self) -> int:
        """An empty block, or else the least recently used cached one. One must be available."""
        if self._empty:
            block = self._empty.pop()
        elif self.touched < self.capacity:
            block = self.touched
            self.touched += 1
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Makes a full, committed block findable, unless an equal one already is."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def release(self, blocks: Sequence[int]) -> None:
        # Tail first, so that a prefix outlives its suffixes.
        for block in reversed(blocks):
            if self._holders[block] > 1:
                self._holders[block] -= 1
                continue
            del self._holders[block]
            if block in self._key_of:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def forget(self) -> None:
        """Makes every block unfindable."""
        self._empty.extend(self._cached)
        self._cached.clear()
        self._block_of.clear()
        self._key_of.clear()
