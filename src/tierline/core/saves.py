"""Decides which of a request's blocks go to the stores, and how long they stay there."""

from tierline.core.cache import Cache
from tierline.core.request import Request
from tierline.core.retention import ORDINARY
from tierline.core.transfers import Save


def queue_saves(cache: Cache, request: Request, indices: range) -> None:
    """Saves or renews the blocks that the request holds at these indices, which must be full."""
    if not (cache.tiers.has_store and indices and request.root is not None):
        return
    # A store does not know a block's parent. So a parent gets a later stamp than its
    # children, and no lower a standing than any of them will have.
    size, now = cache.tiers.block_tokens, cache.now
    standings = dict.fromkeys(indices, ORDINARY)
    if request.retention:
        highest = None
        for index in reversed(range(indices.start, (request.max_length - 1) // size)):
            claimed = request.standing(index * size, now)
            highest = standings[index] = claimed.or_higher(highest or claimed, now)
    for index in indices:
        for table in request.tables:
            if index >= table.first and cache.may_offload(request.standing(index * size, now)):
                key, block = table.keys[index], table.blocks[index]
                cache.queue(Save(key, block, standings[index], request.started - index))


def queue_state_saves(cache: Cache, request: Request, keys: list[bytes]) -> None:
    """Saves or renews the request's saved state, which ranks with the block that it follows."""
    table = request.state
    standing = request.standing(table.stopped - 1, cache.now)
    stamp = request.started - table.stopped // cache.tiers.block_tokens
    for key, block in zip(keys, table.saved, strict=True) if cache.tiers.has_store else ():
        if cache.may_offload(standing):
            cache.queue(Save(key, block, standing, stamp))
