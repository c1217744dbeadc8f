from array import array

from tierline.core.cache import Cache, Tiers
from tierline.core.keys import extend_keys
from tierline.core.request import Request
from tierline.core.scheduler import Policy, Scheduler


def scheduler_with(prompts, outputs=1, blocks=100, **policy):
    defaults = {"max_batch_size": 8, "max_num_tokens": 100}
    scheduler = Scheduler(Policy(**{**defaults, **policy}), Cache(Tiers(4, blocks)))
    for index, prompt in enumerate(prompts):
        scheduler.add(Request(index, array("i", prompt), len(prompt) + outputs, root=b""))
    return scheduler


def steps(scheduler):
    """Each step's request ids, positions and token counts."""
    result = []
    while (plan := scheduler.schedule()).spans:
        result.append([(span.request_id, span.position, len(span.tokens)) for span in plan.spans])
        scheduler.commit(plan, {span.request_id: 0 for span in plan.spans})
    return result


def test_chunks_fill_the_budget_beside_generation():
    scheduler = scheduler_with([[1] * 3, [2] * 9], outputs=3, max_num_tokens=5)
    assert steps(scheduler)[:3] == [
        [(0, 0, 3), (1, 0, 2)],
        [(0, 3, 1), (1, 2, 4)],
        [(0, 4, 1), (1, 6, 3)],
    ]


def test_without_chunking_a_prompt_waits_for_room():
    scheduler = scheduler_with([[1] * 3, [2] * 4], max_num_tokens=5, chunk_prompts=False)
    assert steps(scheduler) == [[(0, 0, 3)], [(1, 0, 4)]]


def test_a_shared_prefix_is_computed_once_and_holds_no_one_else_up():
    prompts = [[1] * 9, [1] * 9, [2] * 9]
    assert steps(scheduler_with(prompts)) == [[(0, 0, 9), (2, 0, 9)], [(1, 8, 1)]]
    assert steps(scheduler_with(prompts, wait_for_prefixes=False)) == [
        [(0, 0, 9), (1, 0, 9), (2, 0, 9)]
    ]


def test_a_prefix_outlives_its_suffix():
    scheduler = scheduler_with([[1] * 13, [2] * 8, [1] * 13], blocks=4, max_batch_size=1)
    assert steps(scheduler)[-1] == [(2, 8, 5)]


def test_a_key_covers_the_tokens_before_it():
    first, second = [], []
    extend_keys(first, b"", array("i", [1, 2, 5, 6, 7]), 2)
    extend_keys(second, b"", array("i", [3, 4, 5, 6]), 2)
    assert len({*first, *second}) == 4


def test_a_step_looks_no_further_into_the_queue_than_the_batch():
    scheduler = scheduler_with([[1] * 9] * 1000)
    scheduler.schedule()
    assert [request.id for request in scheduler.waiting.values() if request.keys] == [*range(1, 8)]


def test_requests_are_spread_over_the_plans_of_a_pipeline():
    scheduler = scheduler_with([[i] * 3 for i in range(5)], outputs=9, plans_in_flight=2)
    flights, seen = [scheduler.schedule()], []
    for _ in range(4):
        flights.append(scheduler.schedule())
        plan = flights.pop(0)
        seen.append([span.request_id for span in plan.spans])
        scheduler.commit(plan, dict.fromkeys(seen[-1], 0))
    assert seen == [[0, 1, 2], [3, 4]] * 2
