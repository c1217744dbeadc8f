"""Which block each slot of the host tier holds."""

from tierline.core.eviction import Entry, EvictionOrder


class HostPool:
    """Holds only what the first tier does not, so that their capacities add up."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free: list[int] = []
        self._touched = 0
        self._slot_of: dict[bytes, int] = {}
        self._order = EvictionOrder()

    def __contains__(self, key: bytes) -> bool:
        return key in self._slot_of

    def __len__(self) -> int:
        return len(self._slot_of)

    @property
    def full(self) -> bool:
        return not self._free and self._touched == self.capacity

    def admit(self, entry: Entry, now: int) -> int | None:
        """The slot to copy the block to, or None if everything here ranks above it."""
        self._order.add(entry)
        if self.full:
            victim = self._order.pop(now)
            if victim.key == entry.key:
                return None
            slot = self._slot_of.pop(victim.key)
        elif self._free:
            slot = self._free.pop()
        else:
            slot = self._touched
            self._touched += 1
        self._slot_of[entry.key] = slot
        return slot

    def take(self, key: bytes) -> tuple[int, Entry]:
        """Removes the block, but leaves its slot alone until `free` is called."""
        return self._slot_of.pop(key), self._order.remove(key)

    def free(self, slot: int) -> None:
        self._free.append(slot)

    def forget(self) -> None:
        self._free.extend(self._slot_of.values())
        self._slot_of.clear()
        self._order = EvictionOrder()
