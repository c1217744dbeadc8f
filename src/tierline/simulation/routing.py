"""Which replica gets a request, by the rules and the default thresholds of vllm-router."""

import random
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate, count, takewhile

Router = Callable[["array[int]", Sequence[int]], int]  # from a prompt and each one's open requests

POLICIES = "cache_aware", "round_robin"
_LEAST_MATCH = 0.3  # of a prompt, for it to follow its prefix
_IMBALANCE_REQUESTS, _IMBALANCE_RATIO = 64, 1.5  # beyond both, only the load counts


class _CacheAware:
    def __init__(self, block_tokens: int, seed: int) -> None:
        self._size = block_tokens
        self._last_sent: dict[int, int] = {}  # the replica, by the hash of a prefix
        self._random = random.Random(seed)

    def __call__(self, prompt: "array[int]", loads: Sequence[int]) -> int:
        size, least, most = self._size, min(loads), max(loads)
        blocks = (prompt[at : at + size].tobytes() for at in range(0, len(prompt), size))
        prefixes = list(accumulate(map(hash, blocks), lambda key, block: hash((key, block))))
        known = list(takewhile(self._last_sent.__contains__, prefixes))
        is_uneven = most - least > _IMBALANCE_REQUESTS and most > least * _IMBALANCE_RATIO
        follows = not is_uneven and len(known) * size > _LEAST_MATCH * len(prompt)
        if follows:
            chosen = self._last_sent[known[-1]]
        else:
            chosen = self._random.choice([n for n, load in enumerate(loads) if load == least])
        self._last_sent.update(dict.fromkeys(prefixes, chosen))
        return chosen


def is_random(policy: str, replicas: int) -> bool:
    return policy == "cache_aware" and replicas > 1


def router_for(policy: str, replicas: int, block_tokens: int, seed: int = 0) -> Router:
    if is_random(policy, replicas):
        return _CacheAware(block_tokens, seed)
    turns = count()
    return lambda prompt, loads: next(turns) % replicas
