"""Runs a scheduler with no model: blocks have four tokens, and every sampled token is 0."""

from array import array

from tierline.core.cache import Cache, Tiers
from tierline.core.groups import FullAttention
from tierline.core.request import Request
from tierline.core.retention import Claim, Retention
from tierline.core.scheduler import Scheduler
from tierline.core.step import Policy

FULL = FullAttention()


def scheduler_with(primary, host=0, on_disk=None, groups=(FULL,), recurrent=None, **policy):
    policy = Policy(**{"max_batch_size": 8, "max_num_tokens": 100, **policy})
    return Scheduler(policy, Cache(Tiers(4, primary, host, on_disk, 30)), groups, recurrent)


def add(scheduler, request_id, prompt, outputs=1, root=b"", **fields):
    request = Request(request_id, array("i", prompt), len(prompt) + outputs, root=root, **fields)
    scheduler.add(request)
    return request


def commit(scheduler, plan):
    scheduler.commit(plan, {span.request_id: 0 for span in plan.spans})


def steps(scheduler, budget=None):
    """Runs until nothing is scheduled. Gives each step's request ids, positions and lengths."""
    result = []
    while (plan := scheduler.schedule(budget)).spans:
        result.append([(span.request_id, span.position, len(span.tokens)) for span in plan.spans])
        commit(scheduler, plan)
    return result


def run(scheduler, token, blocks=2, *ranges):
    """Runs a prompt of this many blocks and one token. Returns the tokens found in the cache."""
    retention = Retention(ranges, Claim()) if ranges else None
    request = add(scheduler, 0, [token] * (4 * blocks + 1), retention=retention)
    steps(scheduler)
    return request.cached_tokens


def transfers(scheduler, kind):
    """Takes all the transfers, and gives those of one kind."""
    return [transfer for transfer in scheduler.cache.take_transfers() if isinstance(transfer, kind)]
