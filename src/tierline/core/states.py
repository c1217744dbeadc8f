"""Holds each request's recurrent state, and saves it where a later request may resume."""

from collections.abc import Collection, Mapping

from tierline.core.block_table import StateTable
from tierline.core.cache import Cache
from tierline.core.groups import Recurrent
from tierline.core.keys import private_key, state_keys
from tierline.core.request import Request
from tierline.core.saves import queue_state_saves


class StateKeeper:
    """A request's steps end at each *stop*. Its working state then becomes its saved one, which is
    never written again, and the next step reads that and writes to new blocks. Nothing is copied.

    Every block boundary in an answer is a stop, since the answer may end before the next. Only
    the last of those is published.
    """

    def __init__(self, cache: Cache, group: Recurrent) -> None:
        self._cache, self.group, self._size = cache, group, group.block_tokens

    def keys_at(self, request: Request, position: int) -> list[bytes]:
        """Of the state before this position, which is the start of a block."""
        return state_keys(request.tables[0].keys[position // self._size - 1], self.group.blocks)

    def private_keys(self, request: Request, position: int) -> list[bytes]:
        return state_keys(private_key(request.id, position), self.group.blocks)

    def mark_at(self, request: Request, position: int) -> bytes:
        """Stands for the state there. It is the key of its first block."""
        return state_keys(request.tables[0].keys[position // self._size - 1], 1)[0]

    def marks_to_come(self, request: Request) -> list[bytes]:
        return [self.mark_at(request, at) for at in request.state.saves if at > request.computed]

    def peak(self, request: Request) -> int:
        return self.group.holds_at_most() - self.group.blocks * (request.root is None)

    def reserved(self, running: Collection[Request]) -> int:
        """The blocks that these requests may yet take. A shared state frees none when it goes."""
        # Two requests may share only some blocks of a state, if the others had been evicted.
        saved = set[int]().union(*(request.state.saved for request in running))
        held = len(saved) + sum(len(r.state.working) + len(r.state.spare) for r in running)
        return sum(map(self.peak, running)) - held

    def shortfall(self, request: Request) -> int:
        table = request.state
        return (
            (1 + self.group.has_spare) * self.group.blocks - len(table.working) - len(table.spare)
        )

    def start(self, request: Request, position: int, matched: int, blocks: list[int]) -> None:
        """`blocks` are held, and have or will have the state at this position."""
        table = request.state = StateTable(stopped=position)
        if request.root is None or position % self._size:
            table.working = blocks  # it was parked, so nobody else has it
        else:
            table.saved = blocks
        if request.root is not None:
            table.saves = self.group.saves(position, matched, request.prompt_length)

    def allocate(self, request: Request) -> int | None:
        """Gets the request a working state. Returns its next stop, if it has to make any."""
        table, size, interval = request.state, self._size, self.group.interval
        if not table.working:
            table.working = [self._cache.allocate() for _ in range(self.group.blocks)]
        if self.group.has_spare and not table.spare:
            table.spare = [self._cache.allocate() for _ in range(self.group.blocks)]
        if request.root is None:
            return None
        done = max(table.stopped, request.computed)
        stops = [*table.saves, (done // interval + 1) * interval]
        if len(request.tokens) > request.prompt_length:
            stops.append(len(request.tokens) // size * size)
        return min(stop for stop in stops if stop > done)

    def commit(self, request: Request) -> None:
        table, position = request.state, request.computed
        if request.root is None or position != request.allocated:
            return
        self._release(request, table.saved, table.stopped)
        table.saved, table.working, table.stopped = table.working, [], position
        table.is_published = False
        if position in table.saves or position % self.group.interval == 0:
            self.publish(request)

    def publish(self, request: Request) -> None:
        """Makes the saved state findable in memory, and saves or renews it on disk."""
        table = request.state
        if table.saved:
            keys = self.keys_at(request, table.stopped)
            self._publish(dict(zip(keys, table.saved, strict=True)))
            queue_state_saves(self._cache, request, keys)
            table.is_published = True

    def park(self, request: Request) -> list[bytes]:
        """Makes a preempted request's latest state findable by it alone, unless that is saved."""
        table = request.state
        if not request.computed or (table.saved and request.computed == table.stopped):
            return []
        keys = self.private_keys(request, request.computed)
        self._publish(dict(zip(keys, table.working, strict=True)))
        return keys

    def free(self, request: Request) -> None:
        table = request.state
        if not table.is_published and request.load is None and request.computed >= table.stopped:
            self.publish(request)
        self._release(request, table.saved, table.stopped)
        self._release(request, table.working + table.spare, request.computed)
        request.state = StateTable()

    def _publish(self, blocks: Mapping[bytes, int]) -> None:
        parent = None  # so that its blocks are evicted one after another
        for key, block in blocks.items():
            self._cache.publish(block, key, parent)
            parent = key

    def _release(self, request: Request, blocks: list[int], position: int) -> None:
        now = self._cache.now
        standing = request.standing(max(0, position - 1), now)
        for block in reversed(blocks):
            self._cache.pool.free(block, standing, now)
