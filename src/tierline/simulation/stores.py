"""The disk tier and the remote tier, as keys without their blocks."""

import heapq


class Store:
    """Evicts the block with the lowest stamp."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._stamps: dict[bytes, int] = {}
        self._order: list[tuple[int, bytes]] = []  # a heap, with stamps that may have risen since

    def __contains__(self, key: bytes) -> bool:
        return key in self._stamps

    def save(self, key: bytes, stamp: int) -> bool:
        """Returns whether the block had to be written, and not only renewed."""
        stamps = self._stamps
        if key in stamps:
            stamps[key] = max(stamps[key], stamp)
            return False
        stamps[key] = stamp
        heapq.heappush(self._order, (stamp, key))
        while len(stamps) > self._capacity:
            noted, victim = heapq.heappop(self._order)
            if stamps[victim] == noted:
                del stamps[victim]
            else:
                heapq.heappush(self._order, (stamps[victim], victim))
        return True
