"""A draft model's cache, which follows the requests that the scheduler runs."""

from collections.abc import Sequence

from tierline.core.cache import Cache
from tierline.core.groups import CacheGroup, Recurrent
from tierline.core.manager import CacheManager
from tierline.core.plan import Span
from tierline.core.request import Request, Status


class Mirrors:
    """A mirror shares its request's tokens, and computes them only when it is asked to.

    Guesses are computed past its end and never committed, so nothing has to be wound back.
    """

    def __init__(
        self, cache: Cache, groups: Sequence[CacheGroup], recurrent: Recurrent | None
    ) -> None:
        self.cache, self._manager = cache, CacheManager(cache, groups, recurrent)
        self._mirrors: dict[int, Request] = {}

    def unread(self, request: Request) -> int:
        mirror = self._mirror(request)
        if mirror.status is Status.WAITING:
            return len(mirror.tokens) - self._manager.find_in_memory(mirror).tokens
        return len(mirror.tokens) - mirror.computed

    def read(self, request: Request, most: int) -> Span | None:
        """Its next known tokens, if there are blocks for them. Run and commit that at once."""
        manager, mirror = self._manager, self._mirror(request)
        if mirror.status is Status.WAITING:
            hit = manager.find_in_memory(mirror)
            if manager.cost(mirror, hit, len(mirror.tokens)) > self.cache.pool.available:
                return None
            manager.start(mirror, hit)
            mirror.status = Status.RUNNING
        elif manager.can_allocate(mirror):
            manager.allocate(mirror)
        else:
            self.free(request)
            return None
        start = mirror.computed
        end = min(start + most, mirror.allocated, len(mirror.tokens))
        tables, firsts = manager.tables_from(mirror, start)
        tokens = tuple(mirror.tokens[start:end])
        return Span(request.id, start, tokens, tables, end == len(mirror.tokens), 0, (), firsts)

    def commit(self, span: Span) -> None:
        mirror = self._mirrors[span.request_id]
        mirror.scheduled = mirror.computed = span.position + len(span.tokens)
        self._manager.commit(mirror, span.position)

    def guess(self, request: Request, drafts: Sequence[int]) -> Span | None:
        """The last of these. All known tokens, and the drafts before it, must have been run."""
        mirror = self._mirrors[request.id]
        if self._manager.make_room(mirror, len(drafts)) < len(drafts):
            return None
        position = len(mirror.tokens) + len(drafts) - 1
        tables, firsts = self._manager.tables_from(mirror, position, has_drafts=True)
        return Span(request.id, position, (drafts[-1],), tables, True, 0, (), firsts)

    def free(self, request: Request) -> None:
        if (mirror := self._mirrors.pop(request.id, None)) and mirror.status is Status.RUNNING:
            self._manager.free(mirror)

    def _mirror(self, request: Request) -> Request:
        if request.id not in self._mirrors:
            mirror = Request(request.id, request.tokens, request.max_length, root=request.root)
            mirror.prompt_length = request.prompt_length
            self._mirrors[request.id] = mirror
        return self._mirrors[request.id]
