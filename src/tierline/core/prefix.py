"""Finds the furthest position of a request at which every cache group can resume."""

from collections.abc import Callable, Iterator, Sequence, Set
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from tierline.core.cache import Cache
from tierline.core.groups import CacheGroup
from tierline.core.request import Request
from tierline.core.states import StateKeeper

_CountFound = Callable[[list[bytes]], int]  # how many leading keys of a run are there


class Hit(NamedTuple):
    """Holds no block, so it is good only until the cache next changes."""

    tokens: int
    keys: list[list[bytes]]  # by group and index; only the blocks that it needs were found
    state_keys: Sequence[bytes] = ()  # of the recurrent state there
    matched: int = 0  # how far the groups that keep every block could resume, or else `tokens`
    awaits: Sequence[bytes] = ()  # keys that would lengthen it; none if nothing could
    to_load: Set[bytes] = frozenset()  # the other keys are in memory
    remote: Set[bytes] = frozenset()  # those of them that are not on disk
    passed_over: int = 0  # further tokens in the remote tier, which are quicker to compute


class PrefixFinder:
    """Changes nothing. The keys in a request's tables must be up to date."""

    def __init__(
        self, cache: Cache, groups: Sequence[CacheGroup], states: StateKeeper | None
    ) -> None:
        self._cache, self._states, self._size = cache, states, cache.tiers.block_tokens
        self._groups = list(enumerate(groups))
        self._lasting = [(number, group) for number, group in self._groups if not group.slides]

    def in_memory(self, request: Request) -> Hit:
        keys, reusable = [table.keys for table in request.tables], self._reusable_blocks(request)
        hit = self._best(request, keys, reusable * self._size, self._count_in_memory)
        if parked := self._parked(request, hit):
            return parked
        indices = {hit.tokens // self._size, hit.matched // self._size}
        awaits = [keys[0][index] for index in indices if index < reusable]
        if self._states:
            missed = range(hit.tokens + self._size, hit.matched + 1, self._size)
            awaits += (self._states.mark_at(request, position) for position in missed)
        return hit._replace(awaits=awaits)

    def may_reach(self, request: Request, tokens: int) -> bool:
        """False only if its hit in memory is shorter than this. It looks at a single block."""
        if tokens <= 0 or request.parked or not self._lasting:
            return True
        keys, index = request.tables[self._lasting[0][0]].keys, (tokens - 1) // self._size
        return index < len(keys) and self._cache.in_memory(keys[index])

    def possible_keys(self, request: Request) -> list[bytes]:
        """Of every block that a hit could have. Those in memory may be evicted before it starts."""
        end = self._reusable_blocks(request)
        keys = [key for table in request.tables for key in table.keys[:end]]
        if states := self._states:  # a state's mark stands for all its blocks
            keys += (states.mark_at(request, self._size * n) for n in range(1, end + 1))
        return keys

    def with_stores(self, request: Request, hit: Hit) -> Hit:
        """A hit in memory, taken as much further as the disk and the remote tier seem to allow."""
        tiers = self._cache.tiers
        if not (tiers.has_store and hit.awaits):
            return hit
        on_disk = cache(tiers.on_disk) if tiers.on_disk else lambda key: False
        near = self._extended(request, hit, on_disk) if tiers.on_disk else hit
        if not (tiers.remote and request.remote_keys):
            return near
        found = {*request.remote_keys, *self._marked_states(request, request.remote_keys)}
        far = self._extended(request, hit, lambda key: key in found or on_disk(key))
        if far.tokens <= near.tokens:
            return near._replace(matched=max(near.matched, far.matched))
        remote = {key for key in far.to_load if not on_disk(key)}
        if tiers.remote.is_quicker(len(remote), far.tokens - near.tokens):
            return far._replace(remote=remote)
        return near._replace(passed_over=far.tokens - near.tokens)

    def _marked_states(self, request: Request, found: Set[bytes]) -> Iterator[bytes]:
        if states := self._states:
            for position in range(self._reusable_blocks(request) * self._size, 0, -self._size):
                if states.mark_at(request, position) in found:
                    yield from states.keys_at(request, position)

    def _extended(self, request: Request, hit: Hit, is_stored: Callable[[bytes], bool]) -> Hit:
        stored = set[bytes]()

        def count_found(keys: list[bytes]) -> int:
            in_memory = self._count_in_memory(keys)
            following = list(takewhile(is_stored, keys[in_memory:]))
            stored.update(following)
            return in_memory + len(following)

        limit = self._reusable_blocks(request) if request.load_limit is None else request.load_limit
        far = self._best(request, hit.keys, limit * self._size, count_found)
        if far.tokens <= hit.tokens:
            return hit._replace(matched=max(hit.matched, far.matched))
        return far._replace(to_load=stored & {*self.needed_keys(far), *far.state_keys})

    def needed_keys(self, hit: Hit) -> list[bytes]:
        """Of the blocks in the tables, group by group."""
        index, end = hit.tokens // self._size, -(-hit.tokens // self._size)
        runs = (hit.keys[number][group.needs(index).start : end] for number, group in self._groups)
        return [key for run in runs for key in run]

    def _parked(self, request: Request, hit: Hit) -> Hit | None:
        """What the request itself left when it was preempted, if that goes further."""
        if not (parked := request.parked) or hit.tokens > parked.first_private * self._size:
            return None
        resumed = self._furthest(self._groups, parked.keys, parked.tokens, self._count_in_memory)
        if self._states:
            has_state = parked.state_keys and all(map(self._cache.in_memory, parked.state_keys))
            if not (has_state and hit.tokens < resumed == parked.tokens):
                return None
        elif resumed <= parked.first_private * self._size:
            return None
        return Hit(resumed, parked.keys, parked.state_keys, resumed)

    def _best(
        self, request: Request, keys: list[list[bytes]], limit: int, count_found: _CountFound
    ) -> Hit:
        matched = tokens = self._furthest(self._lasting or self._groups, keys, limit, count_found)
        if 0 < len(self._lasting) < len(self._groups):
            tokens = self._furthest(self._groups, keys, tokens, count_found)
        if not (states := self._states):
            return Hit(tokens, keys, (), matched)
        for position in range(tokens, 0, -self._size):
            if not count_found([states.mark_at(request, position)]):
                continue
            state_keys = states.keys_at(request, position)
            is_whole = count_found(state_keys) == len(state_keys)
            if is_whole and self._furthest(self._groups, keys, position, count_found) == position:
                return Hit(position, keys, state_keys, matched)
        return Hit(0, keys, (), matched)

    def _reusable_blocks(self, request: Request) -> int:
        if request.root is None:
            return 0
        # A token whose logits are needed has to be computed, in a block that is not shared.
        return (request.scored if request.awaits_scores else len(request.tokens) - 1) // self._size

    def _count_in_memory(self, keys: list[bytes]) -> int:
        return len(list(takewhile(self._cache.in_memory, keys)))

    def _furthest(
        self,
        groups: Sequence[tuple[int, CacheGroup]],
        keys: list[list[bytes]],
        tokens: int,
        count_found: _CountFound,
    ) -> int:
        """`tokens`, or else the last start of a block before it, at which no group lacks one."""
        size, end = self._size, -(-tokens // self._size)
        found_from = [end] * len(groups)  # each group has all from here to `end`
        turn = 0
        while tokens and turn < len(groups):
            number, group = groups[turn]
            start = group.needs(tokens // size).start
            run = keys[number][start : min(found_from[turn], end)]
            found_from[turn] = start
            if run and (found := count_found(run)) < len(run):
                # Every later position needs the missing block too. An earlier one may need others.
                end = start + found
                tokens, turn = end * size, 0
            else:
                turn += 1
        return tokens
