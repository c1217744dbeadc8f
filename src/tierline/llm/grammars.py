"""Structured output for the Python API."""

import os
import threading
from collections.abc import Iterator
from dataclasses import replace

from tierline.errors import InputError
from tierline.outputs import FinishReason
from tierline.runtime import GenerationRequest, Model
from tierline.text.grammar.compiler import Compiler, Grammar, Guide, masks_of
from tierline.text.grammar.matcher import Source
from tierline.text.grammar.rules import answer_grammar

_MOST_AT_ONCE = 64


class _Shared:
    """A grammar for all of a call's choices that have it. It is closed when they have ended."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar, self.choices, self._ended = grammar, 0, 0
        [self.mask] = masks_of(grammar.compile())

    def end(self, choice: int) -> None:
        self.grammar.ended.append(choice)
        self._ended += 1
        if self._ended == self.choices:
            self.grammar.close()


class _Ending:
    def __init__(self, shared: _Shared, choice: int) -> None:
        self._shared, self._choice = shared, choice

    def on_token(self) -> None:
        pass

    def on_finish(self, reason: FinishReason, queued_ns: int, started_ns: int | None) -> None:
        self._shared.end(self._choice)


def _source(request: GenerationRequest) -> Source | None:
    wanted = request.params.structured_outputs
    return request.turn.grammar if request.turn else answer_grammar(wanted) if wanted else None


def _guided(request: GenerationRequest, shared: _Shared) -> GenerationRequest:
    choices = range(shared.choices, shared.choices + request.params.n)
    shared.choices, endings = choices.stop, (_Ending(shared, choice) for choice in choices)
    guides = [Guide(shared.grammar, choice, [shared.mask]) for choice in choices]
    return replace(request, guides=guides, make_observer=endings.__next__)


class Grammars:
    """Starts no process until a request has a grammar."""

    def __init__(self) -> None:
        self._compiler: Compiler | None = None
        self._starting, self._process = threading.Lock(), os.getpid()

    def in_groups(
        self, requests: list[GenerationRequest], model: Model
    ) -> Iterator[list[GenerationRequest]]:
        """The same requests with their grammars compiled, and all checked before the first group.

        Each grammar takes a process, so a group has to end before the next one is taken.
        """
        sources = list(map(_source, requests))
        groups, known = [list[int]()], set[str]()
        for index, source in enumerate(sources):
            known |= {repr(source)} if source else set()
            if len(known) > _MOST_AT_ONCE:
                groups, known = [*groups, []], {repr(source)}
            groups[-1].append(index)
        for group in groups[1:]:
            for shared in set(self._compiled(requests, sources, group, model).values()):
                shared.grammar.close()
        for group in groups:
            found = self._compiled(requests, sources, group, model)
            yield [_guided(requests[i], found[i]) if i in found else requests[i] for i in group]

    def _compiled(
        self,
        requests: list[GenerationRequest],
        sources: list[Source | None],
        indices: list[int],
        model: Model,
    ) -> dict[int, _Shared]:
        opened, by_source, found = list[Grammar](), dict[str, _Shared](), {}
        for index in indices:
            if not (source := sources[index]):
                continue
            try:
                if requests[index].params.ignore_eos or requests[index].params.min_tokens:
                    raise InputError("it ends the output, so drop ignore_eos and min_tokens")
                if (key := repr(source)) not in by_source:
                    opened.append(self._started().open(source, model.token_table()))
                    by_source[key] = _Shared(opened[-1])
            except InputError as error:
                for grammar in opened:
                    grammar.close()
                where = f"request {index}: " if index else ""
                raise InputError(f"{where}the grammar cannot be enforced: {error}") from None
            found[index] = by_source[key]
        return found

    def close(self) -> None:
        if self._compiler and os.getpid() == self._process:  # a forked child leaves them alone
            self._compiler.close()

    def _started(self) -> Compiler:
        with self._starting:
            self._compiler = self._compiler or Compiler()
            return self._compiler
