"""Budgets, overtaking and priorities."""

from itertools import count

from tests.core.driving import add, commit, scheduler_with, steps
from tierline.core.prefix import PrefixFinder
from tierline.core.step import Budget

FLAT = 1 << 20  # so much work for each token that its position does not count


def tokens_worth(tokens):
    return Budget(tokens * FLAT - FLAT // 2, FLAT)


def step(scheduler, budget=None):
    commit(scheduler, plan := scheduler.schedule(budget))
    return {span.request_id: len(span.tokens) for span in plan.spans}


def test_a_budget_limits_prompts_and_never_generation():
    scheduler = scheduler_with(99)
    add(scheduler, 0, [1], outputs=9)
    step(scheduler)
    add(scheduler, 1, [2] * 50)
    assert step(scheduler, Budget(0, FLAT)) == {0: 1}
    assert step(scheduler, tokens_worth(10)) == {0: 1, 1: 10}
    assert step(scheduler, Budget(1, FLAT)) == {0: 1, 1: 1}


def test_chunks_shrink_as_attention_grows():
    scheduler = scheduler_with(99, max_num_tokens=1000)
    add(scheduler, 0, [1] * 300)
    sizes = [size for [(_, _, size)] in steps(scheduler, Budget(5000, 50))]
    assert sizes[:5] == [62, 39, 31, 26, 23]


def test_max_num_tokens_caps_a_larger_budget():
    scheduler = scheduler_with(99, max_num_tokens=7)
    add(scheduler, 0, [1] * 50)
    assert step(scheduler, tokens_worth(20)) == {0: 7}


def test_a_threshold_leaves_room_for_the_next_prompt():
    scheduler = scheduler_with(99, longest_chunk=30)
    add(scheduler, 0, [1] * 200)
    add(scheduler, 1, [2] * 10)
    assert step(scheduler) == {0: 30, 1: 10}


def test_the_shortest_prompts_overtake_with_half_of_a_step():
    scheduler = scheduler_with(999, max_num_tokens=20, short_first=True)
    add(scheduler, 0, [1] * 400)
    step(scheduler)
    for request_id, length in (1, 300), (2, 50), (3, 4):
        add(scheduler, request_id, [request_id + 1] * length)
    assert step(scheduler) == {3: 4, 2: 6, 0: 10}
    add(scheduler, 4, [9] * 3)
    assert step(scheduler) == {4: 3, 2: 7, 0: 10}


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    scheduler = scheduler_with(999, max_num_tokens=20, short_first=True)
    add(scheduler, 0, [5] * 300)
    steps(scheduler)
    add(scheduler, 1, [1] * 200)
    step(scheduler)
    add(scheduler, 2, [5] * 303)
    assert step(scheduler) == {2: 3, 1: 17}


def test_long_prompts_in_the_queue_are_not_searched_for_in_every_step(monkeypatch):
    scheduler = scheduler_with(999, max_num_tokens=20, short_first=True)
    for request_id in range(4):
        add(scheduler, request_id, [request_id + 1] * 200)
    step(scheduler)
    monkeypatch.delattr(PrefixFinder, "in_memory")
    assert step(scheduler) == {0: 20}


def test_no_flood_of_short_prompts_starves_long_ones():
    scheduler, ids = scheduler_with(60, max_num_tokens=20, short_first=True), count(2)
    long_ones = [add(scheduler, number, [number] * 200) for number in range(2)]
    for _ in range(2 * 200 // 10):
        step(scheduler)
        for request_id in (next(ids) for _ in range(5)):
            add(scheduler, request_id, [request_id] * 3, outputs=3)
    assert all(request.finished for request in long_ones)


def test_the_urgent_start_first_and_overtake():
    scheduler = scheduler_with(999, max_num_tokens=20)
    for request_id, priority in enumerate([2, 1, 1]):
        add(scheduler, request_id, [request_id] * 40, priority=priority)
    assert step(scheduler) == {1: 20}
    add(scheduler, 3, [3] * 40, priority=0)
    assert [step(scheduler) for _ in range(3)] == [{1: 20}, {3: 20}, {3: 20}]
    assert step(scheduler) == {2: 20}
    add(scheduler, 4, [4] * 200, priority=1)
    step(scheduler), step(scheduler)
    add(scheduler, 5, [5] * 500, priority=0)
    assert [step(scheduler) for _ in range(2)] == [{5: 10, 4: 10}, {5: 20}]


def test_the_least_urgent_is_preempted_however_old():
    scheduler = scheduler_with(4)
    old = add(scheduler, 0, [1] * 4, outputs=9, priority=1)
    step(scheduler)
    new = add(scheduler, 1, [2] * 4, outputs=9)
    steps(scheduler)
    assert old.finished and new.finished
    assert (old.preemptions, new.preemptions) == (1, 0)
