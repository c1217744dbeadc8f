"""Which prompts may go before the one that is being read."""

from collections.abc import Callable, Sequence

from tierline.core.request import Request


def overtakers(
    head: Request,
    running: Sequence[Request],
    waiting: Sequence[Request],
    tokens_left: Callable[[Request], int],
    may_be_within: Callable[[Request, int], bool],
    short_first: bool,
) -> list[Request]:
    """The more urgent ones, and then perhaps those with half its tokens left; shortest first.

    `may_be_within` quickly rules out most of those with more tokens left than a given number.
    """
    if waiting and waiting[0].priority == head.priority and waiting[0].id < head.id:
        waiting = ()  # the head has itself overtaken that one, which must not go on for ever
    last = head.priority, (most := tokens_left(head) // 2)
    ranks = {
        request: (request.priority, tokens_left(request))
        for request in (*running, *waiting)
        if request.priority < head.priority
        or (short_first and request.priority == head.priority and may_be_within(request, most))
    }
    return sorted((request for request in ranks if ranks[request] <= last), key=ranks.__getitem__)
