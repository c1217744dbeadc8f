"""Which requests run in each step, and the statuses that they pass through."""

from array import array

import pytest

from tests.core.driving import add, commit, scheduler_with, steps, transfers
from tierline.core.cache import Cache, Tiers
from tierline.core.request import Request, Status
from tierline.core.scheduler import Scheduler
from tierline.core.step import Policy
from tierline.core.transfers import Load


def queued(prompts, outputs=1, blocks=100, **settings):
    scheduler = scheduler_with(blocks, **settings)
    for index, prompt in enumerate(prompts):
        add(scheduler, index, prompt, outputs)
    return scheduler


def test_chunks_fill_the_budget_beside_decode():
    scheduler = queued([[1] * 3, [2] * 9], outputs=3, max_num_tokens=5)
    assert steps(scheduler)[:3] == [
        [(0, 0, 3), (1, 0, 2)],
        [(0, 3, 1), (1, 2, 4)],
        [(0, 4, 1), (1, 6, 3)],
    ]


def test_without_chunking_a_prompt_waits_for_room():
    scheduler = queued([[1] * 3, [2] * 4], max_num_tokens=5, chunk_prompts=False)
    assert steps(scheduler) == [[(0, 0, 3)], [(1, 0, 4)]]


def test_a_shared_prefix_is_computed_once_and_holds_no_one_else_up():
    prompts = [[1] * 9, [1] * 9, [2] * 9]
    assert steps(queued(prompts)) == [[(0, 0, 9), (2, 0, 9)], [(1, 8, 1)]]
    assert steps(queued(prompts, wait_for_prefixes=False)) == [[(0, 0, 9), (1, 0, 9), (2, 0, 9)]]


def test_a_prefix_outlives_its_suffix():
    scheduler = queued([[1] * 13, [2] * 8, [1] * 13], blocks=4, max_batch_size=1)
    assert steps(scheduler)[-1] == [(2, 8, 5)]


def test_a_step_looks_no_further_into_the_queue_than_the_batch():
    scheduler = queued([[1] * 9] * 1000)
    scheduler.schedule()
    assert [request.id for request in scheduler.waiting.values() if request.tables] == [
        *range(1, 8)
    ]


def test_requests_are_spread_over_the_plans_of_a_pipeline():
    scheduler = queued([[i] * 3 for i in range(5)], outputs=9, plans_in_flight=2)
    flights, seen = [scheduler.schedule()], []
    for _ in range(4):
        flights.append(scheduler.schedule())
        plan = flights.pop(0)
        seen.append([span.request_id for span in plan.spans])
        scheduler.commit(plan, dict.fromkeys(seen[-1], 0))
    assert seen == [[0, 1, 2], [3, 4]] * 2


def test_a_prefix_is_loaded_once_while_others_go_on():
    scheduler = queued([[1] * 9, [1] * 9, [2] * 3], outputs=3, blocks=20, on_disk=lambda key: True)
    steps(scheduler)
    assert [load.request_id for load in transfers(scheduler, Load)] == [0]
    assert (list(scheduler.running), list(scheduler.waiting)) == ([0], [1])
    scheduler.finish_load(0, 2)
    assert [(s.request_id, s.position) for s in scheduler.schedule().spans] == [(0, 8), (1, 8)]


def test_a_request_waits_loads_runs_and_finishes():
    scheduler = scheduler_with(20, on_disk=lambda key: True)
    request = add(scheduler, 0, [1] * 9)
    assert request.status is Status.WAITING
    scheduler.schedule()
    assert request.status is Status.LOADING
    scheduler.finish_load(0, 2)
    assert request.status is Status.RUNNING
    steps(scheduler)
    assert request.status is Status.FINISHED


def test_the_newest_request_is_preempted_and_waits_at_the_front():
    scheduler = scheduler_with(2)
    requests = [add(scheduler, index, [index] * 4, outputs=3) for index in range(3)]
    commit(scheduler, scheduler.schedule())
    scheduler.schedule()
    assert [r.status for r in requests] == [Status.RUNNING, Status.WAITING, Status.WAITING]
    assert [r.preemptions for r in requests] == [0, 1, 0]
    assert list(scheduler.waiting) == [1, 2]


@pytest.mark.parametrize("loads", [False, True])
def test_an_aborted_request_keeps_its_blocks_while_they_are_in_use(loads):
    scheduler = scheduler_with(20, on_disk=lambda key: loads)
    request = add(scheduler, 0, [1] * 9)
    plan = scheduler.schedule()
    scheduler.abort(0)
    assert (request.status, scheduler.cache.pool.held) == (Status.DRAINING, 3)
    assert request.finished
    if loads:
        scheduler.finish_load(0, 2)
    else:
        commit(scheduler, plan)
    assert (request.status, scheduler.cache.pool.held) == (Status.FINISHED, 0)


class EagerRemote:
    def is_worth_asking(self, tokens):
        return True

    def is_quicker(self, blocks, tokens):
        return True


def test_a_request_keeps_its_room_during_a_look_up_and_asks_again_when_that_is_stale():
    scheduler = Scheduler(Policy(8, 64), Cache(Tiers(4, 4, remote=EagerRemote())))
    for number in range(2):
        scheduler.add(Request(number, array("i", [number] * 9), 10, root=b"root"))
    assert not scheduler.schedule().spans and not scheduler.schedule().spans
    [asked] = scheduler.cache.look_ups
    scheduler.finish_look_up(0, frozenset())
    scheduler.cache.now += 2_000_000
    assert not scheduler.schedule().spans and scheduler.cache.look_ups == [asked] * 2
    scheduler.finish_look_up(0, frozenset(asked.keys))
    scheduler.cache.now += 2_000_000
    scheduler.schedule()
    [load] = (one for one in scheduler.cache.take_transfers() if isinstance(one, Load))
    assert (load.keys, load.remote) == (asked.keys, (0, 1))
    scheduler.finish_load(0, 1)
    assert scheduler.schedule().spans[0].position == scheduler.counters.remote_hit_tokens == 4
