"""Grammars, each in a process of its own.

llguidance is native code that recurses, and a client's schema decides how deep, for how long and in
how much memory. A process can be held to limits on all three, and be killed with its request.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from tierline.errors import InputError
from tierline.sandbox.limits import Limits
from tierline.sandbox.supervisor import Supervisor
from tierline.sandbox.worker import Worker
from tierline.text.grammar.matcher import Matchers, Source, Step
from tierline.text.grammar.token_table import TokenTable

LIMITS = Limits(seconds=20, stack_bytes=8 << 20, bytes_each=512 << 20, bytes_in_all=1 << 30)

Pending = Future[list[bytes] | InputError]


def masks_of(done: Pending) -> list[bytes]:
    """Raises InputError if the grammar is at fault, and EngineError after a shutdown."""
    if isinstance(masks := done.result(), InputError):
        raise masks
    return masks


@dataclass(eq=False)
class Grammar:
    """One request's. Compile it, then advance it one call at a time, and close it in any case."""

    source: Source
    supervisor: Supervisor
    worker: Worker
    ended: deque[int] = field(default_factory=deque)  # choices that its worker may forget

    def compile(self) -> Pending:
        """Gives the mask of the first token."""
        return self.supervisor.call(self.worker, self.source)

    @staticmethod
    def advance_all(steps: Mapping["Grammar", Sequence[Step]]) -> list[Pending]:
        """Gives masks for each step. It waits for a moment, in which ordinary grammars finish."""
        supervisor = next(iter(steps)).supervisor
        messages = {}
        for grammar, (first, *others) in steps.items():
            ended = [grammar.ended.popleft() for _ in range(len(grammar.ended))]
            messages[grammar.worker] = [first._replace(ended=ended), *others]
        return supervisor.call_all(messages)

    def close(self) -> None:
        self.worker.end(InputError("its request has ended"))


@dataclass(slots=True)
class Guide:
    """One output's place in a grammar."""

    grammar: Grammar
    choice: int
    masks: list[bytes]  # as a Draw takes them: for the next token, and for that after each draft
    taken: int = 0  # how many of the output's tokens it has followed


class Compiler:
    """For one tokenizer."""

    def __init__(self, lanes: int = 1, limits: Limits = LIMITS) -> None:
        """`lanes` is the most processors that compiling and slow grammars take."""
        self._supervisor = Supervisor(Matchers.__module__, limits, lanes)

    def open(self, source: Source, table: TokenTable) -> Grammar:
        """Blocks, the first time for a moment."""
        worker = self._supervisor.start_worker(partial(Matchers, table))
        return Grammar(source, self._supervisor, worker)

    def close(self) -> None:
        self._supervisor.close()
