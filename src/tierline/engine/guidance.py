"""Keeps grammars in step with their outputs. A slow one holds back only its own request."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from tierline.core.request import Request
from tierline.errors import TierlineError
from tierline.text.grammar.compiler import Grammar, Guide, Pending, masks_of
from tierline.text.grammar.matcher import Step

Guided = tuple[Request, Guide]
Wake = Callable[[], None]  # called, on any thread, when a grammar has answered


def _next_step(request: Request, guide: Guide) -> Step:
    tokens = request.tokens[request.prompt_length + guide.taken :]
    guide.taken += len(tokens)
    return Step(guide.choice, tuple(tokens), request.drafts)


class Guidance:
    """Belongs to the engine's thread."""

    def __init__(self) -> None:
        self._due = defaultdict[Grammar, list[Guided]](list)
        self._advancing: dict[Grammar, list[Guided]] = {}
        self._answered: deque[tuple[Grammar, Pending]] = deque()

    @property
    def is_waiting(self) -> bool:
        return bool(self._advancing)

    def start(self, guided: Iterable[Guided], wake: Wake) -> None:
        """Each guide takes its request's new tokens. The request is held until `take_done`."""
        for request, guide in guided:
            request.held = True
            self._due[guide.grammar].append((request, guide))
        self._advance_due(wake)

    def take_done(self, wake: Wake) -> Iterator[tuple[Request, str | None]]:
        """Each with an error, if its output cannot go on."""
        while self._answered:
            grammar, answer = self._answered.popleft()
            choices, error = self._advancing.pop(grammar), None
            try:
                for (request, guide), joined in zip(choices, masks_of(answer), strict=True):
                    size = len(guide.masks[0])
                    guide.masks = [joined[at : at + size] for at in range(0, len(joined), size)]
                    request.drafts = request.drafts[: len(guide.masks) - 1]
            except TierlineError as fault:
                error = f"the grammar cannot be followed further: {fault}"
            for request, _ in choices:
                request.held = False
                yield request, error
            if not self._answered:
                self._advance_due(wake)

    def _advance_due(self, wake: Wake) -> None:
        """A grammar takes one call at a time, so its other choices may have to wait."""
        steps = {}
        for grammar in self._due.keys() - self._advancing.keys():
            choices = self._advancing[grammar] = self._due.pop(grammar)
            steps[grammar] = [_next_step(request, guide) for request, guide in choices]
        if steps:
            for grammar, answer in zip(steps, Grammar.advance_all(steps), strict=True):
                answer.add_done_callback(partial(self._on_answer, grammar, wake))

    def _on_answer(self, grammar: Grammar, wake: Wake, answer: Pending) -> None:
        self._answered.append((grammar, answer))
        wake()
