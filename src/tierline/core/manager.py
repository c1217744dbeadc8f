"""Gives each request the blocks that its cache groups need, and frees those that they do not."""

from collections.abc import Callable, Collection, Sequence, Set
from itertools import islice

from tierline.core.block_table import NO_BLOCK, BlockTable
from tierline.core.cache import Cache
from tierline.core.groups import CacheGroup, Recurrent
from tierline.core.keys import extend_keys, group_key, private_key
from tierline.core.prefix import Hit, PrefixFinder
from tierline.core.request import Parked, PendingLoad, Request
from tierline.core.saves import queue_saves
from tierline.core.states import StateKeeper
from tierline.core.transfers import Load, LookUp

_FRESH_MICROSECONDS = 1_000_000  # a request that has waited longer asks the remote tier once more


class CacheManager:
    """The scheduler's only way to blocks. Whoever allocates must first see that there is room."""

    def __init__(
        self, cache: Cache, groups: Sequence[CacheGroup], recurrent: Recurrent | None = None
    ) -> None:
        self._cache, self._groups = cache, groups
        self._size = cache.tiers.block_tokens
        self._states = StateKeeper(cache, recurrent) if recurrent else None
        self._finder = PrefixFinder(cache, groups, self._states)
        self._sliding = [number for number, group in enumerate(groups) if group.slides]

    def find_in_memory(self, request: Request) -> Hit:
        self._extend_keys(request)
        return self._finder.in_memory(request)

    def may_hit(self, request: Request, tokens: int) -> bool:
        self._extend_keys(request)
        return self._finder.may_reach(request, tokens)

    def awaits_look_up(self, request: Request, hit: Hit) -> bool:
        """Asks the remote tier, if that is due. It is for a request that is about to start."""
        remote, now = self._cache.tiers.remote, self._cache.now
        is_stale = request.look_ups == 1 and now > request.answered + _FRESH_MICROSECONDS
        is_due = (is_stale or not request.look_ups) and not request.is_looking_up
        if remote and is_due and hit.awaits:
            request.is_looking_up = remote.is_worth_asking(len(request.tokens) - hit.tokens)
            if request.is_looking_up:
                keys = self._finder.possible_keys(request)
                self._cache.look_ups.append(LookUp(request.id, tuple(keys)))
        return request.is_looking_up

    def find_in_stores(self, request: Request, hit: Hit) -> Hit:
        """Costs a look at the disk, so it is for a request that is about to start."""
        return self._finder.with_stores(request, hit)

    def keys_to_come(self, running: Collection[Request]) -> set[bytes]:
        """Has one of the `awaits` of every Hit that these requests are going to lengthen."""
        keys = {key for r in running for key in r.tables[0].keys[r.computed // self._size :]}
        return keys.union(*map(self._states.marks_to_come, running)) if self._states else keys

    def can_ever_fit(self, request: Request, tokens: int) -> bool:
        return self._peak(request, tokens) <= self._cache.pool.capacity

    def cost(self, request: Request, hit: Hit, tokens: int) -> int:
        """The headroom that a request takes, to start from this hit and grow to this length."""
        blocks = self._peak(request, tokens)
        if end := self._blocks_for(hit.tokens):
            for group, keys in zip(self._groups, hit.keys, strict=True):
                if not group.slides:
                    blocks -= self._cache.pool.count_held(keys[:end])
        return blocks

    def headroom(self, running: Collection[Request], length: Callable[[Request], int]) -> int:
        """The blocks that stay available while these requests grow to their lengths."""
        blocks = self._cache.pool.available
        for request in running:
            end = self._blocks_for(length(request))
            for table in request.tables:
                blocks -= table.shortfall(end)
        for number in self._sliding:
            # A request that slides past a shared block needs a new one, and frees none.
            tables = [request.tables[number] for request in running]
            holds = [block for table in tables for block in table.blocks[table.first :]]
            blocks -= len(holds) - len(set(holds))
        return blocks - self._states.reserved(running) if self._states else blocks

    def can_allocate(self, request: Request) -> bool:
        end = self._blocks_for(len(request.tokens))
        state = self._states.shortfall(request) if self._states else 0
        return state + sum(t.shortfall(end) for t in request.tables) <= self._cache.pool.available

    def allocate(self, request: Request) -> None:
        """Gets blocks for the request's known tokens, as far ahead as each group holds them."""
        end = self._blocks_for(len(request.tokens))
        request.allocated = self._grow(request, end) * self._size
        if self._states and (stop := self._states.allocate(request)):
            request.allocated = min(request.allocated, stop)

    def make_room(self, request: Request, count: int) -> int:
        """For guesses after the known tokens, if blocks are to spare. Returns how many fit."""
        end = self._blocks_for(len(request.tokens) + count)
        needed = sum(table.shortfall(end) for table in request.tables)
        if 0 < needed <= self._cache.pool.available:
            self._grow(request, end)
        reach = min(len(table.blocks) for table in request.tables)
        return min(count, reach * self._size - len(request.tokens))

    def make_room_for_drafts(self, request: Request, count: int) -> int:
        """Drafts that are accepted must not carry a recurrent state past its next stop."""
        if self._states:
            return min(count, request.allocated - len(request.tokens))
        return self.make_room(request, count)

    def take_drafts(self, request: Request, all_right: bool) -> bool:
        """Whether what a step with drafts has computed can stay. A state cannot be wound back."""
        table = request.state
        if all_right:
            table.working, table.spare = table.spare, table.working
        return all_right or not self._states

    def tables_from(
        self, request: Request, position: int, has_drafts: bool = False
    ) -> tuple[tuple[tuple[int, ...], ...], tuple[int, ...]]:
        """The `block_tables` and `first_blocks` of a Span that starts here."""
        if not self._states:
            return request.block_tables, request.first_blocks
        state = request.state.blocks_from(position)
        if has_drafts:
            spare = tuple(request.state.spare)
            state = state[0] if position == request.computed else spare, spare
        return (*request.block_tables, *state), (*request.first_blocks, 0, 0)

    def start(self, request: Request, hit: Hit) -> None:
        """Gives a request its hit and allocates for the rest. It may then have a `load` pending."""
        cache, tokens, load = self._cache, hit.tokens, None
        request.started, request.load_limit = cache.now, None
        restored = self._attach(request, hit)
        if hit.to_load:
            request.load, load = self._plan_load(request, hit)
            # A state stands for all the tokens before it.
            is_whole = hit.to_load.isdisjoint(hit.state_keys)
            tokens = request.load.indices[0] * self._size if is_whole else 0
        self._count_hits(hit, tokens, restored)
        self.allocate(request)
        request.scheduled = request.computed = tokens
        missed = self._blocks_for(len(request.tokens)) - self._blocks_for(tokens)
        cache.counters.missed_blocks += missed
        queue_saves(cache, request, range(tokens // self._size))
        if load:
            cache.queue(load)
        elif self._states:
            self._states.publish(request)  # renews it in the stores

    def finish_load(self, request: Request, arrived: int) -> bool:
        """Takes in a Load's leading blocks. If False, the request must be freed and start again."""
        assert request.load is not None
        (indices, end, first_writable, remote), since = request.load, request.computed
        if is_short := arrived < len(indices):
            end = indices[arrived]
        request.load = None
        request.scheduled = request.computed = end * self._size
        self._commit_blocks(request, since)
        lacks_blocks = any(t.group.needs(end).start < t.first for t in request.tables)
        if end < first_writable or lacks_blocks or (is_short and self._states):
            request.load_limit = end
            return False
        if self._states:
            self._states.publish(request)
        from_remote = self._size * sum(index in remote for index in range(since // self._size, end))
        self._cache.counters.remote_hit_tokens += from_remote
        self._cache.counters.disk_hit_tokens += request.computed - since - from_remote
        self._cache.counters.missed_blocks -= end - since // self._size
        return True

    def commit(self, request: Request, since: int) -> None:
        """Call this when the request has computed more tokens than it had."""
        self._commit_blocks(request, since)
        if self._states:
            self._states.commit(request)

    def _commit_blocks(self, request: Request, since: int) -> None:
        """Publishes the blocks that have filled since this position, and frees any left behind."""
        start, end = since // self._size, request.computed // self._size
        if start == end:
            return
        if request.root is not None:
            self._extend_keys(request)
            for table in request.tables:
                self._publish(table, table.keys, range(start, end))
            queue_saves(self._cache, request, range(start, end))
        for number in self._sliding:
            table = request.tables[number]
            self._free_before(request, table, table.group.needs(end).start)
        if self._sliding:
            self._snapshot(request)

    def free(self, request: Request) -> None:
        """No Plan or Load in flight may use the request's blocks."""
        if request.retention:  # its durations start now
            known = len(request.tables[0].keys)
            queue_saves(self._cache, request, range(min(request.computed // self._size, known)))
        if self._states:  # first, since a state is of no use once any of the blocks is evicted
            self._states.free(request)
        for table in reversed(request.tables):
            self._free_before(request, table, len(table.blocks))
            table.blocks, table.first = [], 0
        request.block_tables, request.allocated, request.load = (), 0, None

    def park(self, request: Request) -> None:
        """Keeps a request's unshared blocks findable too, if there is a host tier for them."""
        if not self._cache.tiers.host_blocks:
            return
        size, computed = self._size, request.computed
        self._extend_keys(request)
        private = range(0 if request.root is None else computed // size, self._blocks_for(computed))
        names = [private_key(request.id, min((index + 1) * size, computed)) for index in private]
        state_keys = self._states.park(request) if self._states else ()
        request.parked = Parked([], private.start, computed, state_keys)
        for number, table in enumerate(request.tables):
            keys = table.keys[: private.start] + [group_key(name, number) for name in names]
            self._publish(table, keys, private)
            request.parked.keys.append(keys)

    def unpark(self, request: Request) -> None:
        if parked := request.parked:
            for keys in parked.keys:
                for key in keys[parked.first_private :]:
                    self._cache.withdraw(key)
            for key in parked.state_keys:
                self._cache.withdraw(key)
        request.parked = None

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _peak(self, request: Request, tokens: int) -> int:
        blocks, state = self._blocks_for(tokens), self._states.peak(request) if self._states else 0
        return state + sum([group.holds_at_most(blocks) for group in self._groups])

    def _extend_keys(self, request: Request) -> None:
        if not request.tables:
            for number, group in enumerate(self._groups):
                root = None if request.root is None else group_key(request.root, number)
                request.tables.append(BlockTable(group, root))
        for table in request.tables:
            if table.root is not None:
                extend_keys(table.keys, table.root, request.tokens, self._size)

    def _grow(self, request: Request, end: int) -> int:
        """Returns how far towards this many blocks every table has come."""
        for table in request.tables:
            table.blocks += [self._cache.allocate() for _ in range(table.shortfall(end))]
        self._snapshot(request)
        return min(end, *(len(table.blocks) for table in request.tables))

    def _snapshot(self, request: Request) -> None:
        request.block_tables = tuple([tuple(t.blocks[t.first :]) for t in request.tables])
        request.first_blocks = tuple([table.first for table in request.tables])

    def _attach(self, request: Request, hit: Hit) -> Set[bytes]:
        """Fills the tables as far as the hit. Returns the keys that came from the host tier."""
        cache, end = self._cache, self._blocks_for(hit.tokens)
        needed = [*self._finder.needed_keys(hit), *hit.state_keys]
        held, restored = cache.hold([key for key in needed if key not in hit.to_load])
        self.unpark(request)  # before any block is allocated, since it may empty some
        blocks = iter([held[key] if key in held else cache.allocate() for key in needed])
        for table in request.tables:
            table.first = table.group.needs(hit.tokens // self._size).start
            table.blocks = [NO_BLOCK] * table.first + list(islice(blocks, end - table.first))
        if self._states:
            self._states.start(request, hit.tokens, hit.matched, list(blocks))
        return restored

    def _plan_load(self, request: Request, hit: Hit) -> tuple[PendingLoad, Load]:
        """Orders the blocks by position, so that a Load cut short still lengthens the prefix."""
        end, first_writable = hit.tokens // self._size, 0
        indices, keys, blocks = [], [], []
        for index in range(end):
            for table in request.tables:
                if index < table.first:
                    continue
                if table.keys[index] in hit.to_load:
                    indices.append(index)
                    keys.append(table.keys[index])
                    blocks.append(table.blocks[index])
                else:
                    first_writable = index + 1
        for key, block in zip(hit.state_keys, request.state.saved, strict=True):
            if key in hit.to_load:
                indices.append(end - 1)
                keys.append(key)
                blocks.append(block)
        places = tuple(place for place, key in enumerate(keys) if key in hit.remote)
        has_state = not hit.remote.isdisjoint(hit.state_keys)
        remote = set(range(end) if has_state else (indices[place] for place in places))
        load = Load(request.id, tuple(keys), tuple(blocks), places)
        return PendingLoad(indices, end, first_writable, remote), load

    def _count_hits(self, hit: Hit, tokens: int, restored: Set[bytes]) -> None:
        size, counters, from_host = self._size, self._cache.counters, 0
        if not restored.isdisjoint(hit.state_keys):
            from_host = tokens
        elif restored:
            end = self._blocks_for(tokens)
            indices = {i for keys in hit.keys for i in range(end) if keys[i] in restored}
            from_host = sum(min(size, tokens - index * size) for index in indices)
        counters.state_miss_tokens += hit.matched - hit.tokens
        counters.recomputed_remote_tokens += hit.passed_over
        counters.host_hit_tokens += from_host
        counters.primary_hit_tokens += tokens - from_host

    def _publish(self, table: BlockTable, keys: list[bytes], indices: range) -> None:
        # A parent outlives its children. Where a group slides, they are of use without it.
        chained = not table.group.slides
        for index in range(max(indices.start, table.first), indices.stop):
            parent = keys[index - 1] if index and chained else None
            self._cache.publish(table.blocks[index], keys[index], parent)

    def _free_before(self, request: Request, table: BlockTable, stop: int) -> None:
        pool, now = self._cache.pool, self._cache.now
        # Tail first, so that a prefix is younger than its suffixes.
        for index in reversed(range(table.first, stop)):
            pool.free(table.blocks[index], request.standing(index * self._size, now), now)
            table.blocks[index] = NO_BLOCK
        table.first = max(table.first, stop)
