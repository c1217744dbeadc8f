"""The search for a prefix, against one that tries every position."""

import random
from array import array

import pytest

from tests.core.window import first_read, random_groups
from tierline.core.cache import Cache, Tiers
from tierline.core.manager import CacheManager
from tierline.core.request import Request
from tierline.core.retention import ORDINARY


def furthest(groups, keys, length, size, is_found):
    """The last start of a block, short of the last token, whose token finds all that it reads."""
    return max(
        position
        for position in range(0, length, size)
        if all(
            is_found(chain[token // size])
            for group, chain in zip(groups, keys, strict=True)
            for token in range(first_read(group, position), position)
        )
    )


def hits(seed, disk_has_memory):
    """Scatters a request's blocks over the tiers, and compares the hits with the naive ones."""
    rng, disk, asked = random.Random(seed), set(), []

    def on_disk(key):
        asked.append(key)
        return key in disk

    size, length = rng.choice([1, 2, 4]), rng.randint(1, 60)
    groups, cache = random_groups(rng, size), Cache(Tiers(size, 200, on_disk=on_disk))
    manager = CacheManager(cache, groups)
    request = Request(0, array("i", range(length)), length + 1, root=b"")
    keys = manager.find_in_memory(request).keys
    for chain in keys:
        in_memory, stored = rng.choices([0, 0.5, 0.9, 1], k=2)
        for key in chain:
            if rng.random() < in_memory:
                cache.publish(block := cache.allocate(), key, None)
                cache.pool.free(block, ORDINARY, 0)
            if rng.random() < stored or (disk_has_memory and cache.in_memory(key)):
                disk.add(key)

    near = manager.find_in_memory(request)
    assert near.tokens == furthest(groups, keys, length, size, cache.in_memory)
    assert not asked
    far = manager.find_in_stores(request, near)
    assert len(asked) == len(set(asked))
    assert far.to_load <= disk
    best = furthest(groups, keys, length, size, lambda key: key in disk or cache.in_memory(key))
    found = furthest(groups, keys, length, size, lambda k: k in far.to_load or cache.in_memory(k))
    assert near.tokens <= far.tokens <= found
    # Once a group's run of blocks has gone to the disk, the rest of that run must be there too.
    assert far.tokens == best if disk_has_memory else far.tokens <= best
    return near.tokens, far.tokens, (length - 1) // size * size


@pytest.mark.parametrize("disk_has_memory", [False, True])
def test_a_prefix_hits_as_far_as_every_group_can_resume(disk_has_memory):
    results = [hits(seed, disk_has_memory) for seed in range(400)]
    assert sum(0 < near < far < most for near, far, most in results) > 10
