"""Which prompts may go before the one that is being read."""

from collections.abc import Callable, Sequence

from tierline.core.request import Request


def overtakers(
    head: Request,
    running: Sequence[Request],
    waiting: Sequence[Request],
    tokens_left: Callable[[Request], int],
    short_first: bool,
) -> list[Request]:
    """The more urgent ones, and then perhaps those with half its tokens left; shortest first."""
    if waiting and waiting[0].priority == head.priority and waiting[0].id < head.id:
        waiting = ()  # the head has itself overtaken that one, which must not go on for ever
    least_urgent = head.priority if short_first else head.priority - 1
    ranks = {
        request: (request.priority, tokens_left(request))
        for request in (*running, *waiting)
        if request.priority <= least_urgent
    }
    last = head.priority, tokens_left(head) // 2
    return sorted((request for request in ranks if ranks[request] <= last), key=ranks.__getitem__)
