"""The order in which the disk tier evicts files, as far as this process knows it."""

import heapq
from collections.abc import Iterable

from tierline.core.retention import DEFAULT_PRIORITY
from tierline.storage.block_file import Recency


class Victims:
    """Any process may raise a file's rank unseen, so the first must be checked against its file."""

    def __init__(self, files: Iterable[tuple[str, Recency]] = ()) -> None:
        self._heap: list[tuple[tuple[int, int], str]] = []
        self._expiries: list[tuple[int, str]] = []
        self._watched: set[str] = set()
        for name, recency in files:
            self.add(name, recency)

    def add(self, name: str, recency: Recency) -> None:
        heapq.heappush(self._heap, (recency.rank, name))
        self.watch(name, recency)

    def watch(self, name: str, recency: Recency) -> None:
        """Notes when a high priority ends, which is the one way for a rank to fall."""
        priority, until = recency.standing
        if priority > DEFAULT_PRIORITY and until is not None and name not in self._watched:
            self._watched.add(name)
            heapq.heappush(self._expiries, (until, name))

    def pop(self, now: int) -> tuple[tuple[int, int], str] | None:
        """The rank that a file has at least, and its name."""
        while self._expiries and self._expiries[0][0] <= now:
            _, name = heapq.heappop(self._expiries)
            self._watched.remove(name)
            heapq.heappush(self._heap, ((DEFAULT_PRIORITY, 0), name))
        return heapq.heappop(self._heap) if self._heap else None
