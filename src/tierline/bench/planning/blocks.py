"""A workload as blocks: the trace's own, or those that the engine would keep."""

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, groupby, pairwise, repeat, takewhile

from tierline.bench.planning.hit_curve import HitCurve, Span
from tierline.bench.workloads.sample import Sample, TracePrompt, conversations_of
from tierline.runtime import CacheGroups


def _chained(ids: Sequence[int | str]) -> list[int]:
    """A key for each prefix of the ids, the empty one first."""
    return list(accumulate(ids, lambda key, name: hash((key, str(name))), initial=0))


def with_chained_ids(prompts: Sequence[TracePrompt]) -> list[TracePrompt]:
    """Some traces hash each block alone, but a block can hit only after the same prefix."""
    return [replace(prompt, ids=_chained(prompt.ids)[1:]) for prompt in prompts]


def trace_curve(prompts: Sequence[TracePrompt]) -> tuple[HitCurve, int]:
    """By the ids alone, a partial block counting as one. Also returns the count of all blocks."""
    curve, total = HitCurve(tail_first=False), 0
    uses = Counter(chain.from_iterable(prompt.ids for prompt in prompts))
    for prompt in prompts:
        blocks, shared = -(-prompt.recorded_length // prompt.block), len(prompt.ids)
        while shared and uses[prompt.ids[shared - 1]] == 1:
            shared -= 1
        spans: list[Span] = list(zip(prompt.ids[:shared], repeat(1)))
        if blocks > shared:
            spans.append(((prompt.row,), blocks - shared))
        curve.add(spans, blocks)
        total += blocks
    return curve, total


def _runs(prompts: Sequence[TracePrompt], size: int) -> Iterator[list[tuple[int, int]]]:
    """Each prompt's runs of ids that always come together: a key, and the blocks that end within.

    A key covers all the ids before it too.
    """
    keys = [_chained(prompt.ids) for prompt in prompts]
    uses = Counter(chain.from_iterable(keys))
    for prompt, prefixes in zip(prompts, keys, strict=True):
        runs, ids, blocks = [], 0, 0
        for _, run in groupby(map(uses.__getitem__, prefixes[1:])):
            ids += len(list(run))
            if (more := prompt.end_of(ids) // size - blocks) > 0:
                runs.append((prefixes[ids], more))
                blocks += more
        yield runs


def _trace_spans(prompts: Sequence[TracePrompt], size: int) -> Iterator[list[Span]]:
    # A run can end early in one prompt and go on in another, so it is cut wherever it ever ends.
    each, cuts = list(_runs(prompts, size)), defaultdict[int, set[int]](set)
    for key, blocks in chain.from_iterable(runs[-1:] for runs in each):
        cuts[key].add(blocks)
    for runs in each:
        spans: list[Span] = []
        for key, blocks in runs:
            ends = [0, *sorted(cut for cut in cuts.get(key, ()) if cut < blocks), blocks]
            spans += ((key + start, end - start) for start, end in pairwise(ends))
        yield spans


def _token_spans(tokens: "array[int]", size: int) -> list[Span]:
    key, spans = 0, list[Span]()
    for end in range(size, len(tokens) + 1, size):
        key = hash((key, tokens[end - size : end].tobytes()))
        spans.append((key, 1))
    return spans


def blocks_of_state(groups: CacheGroups) -> int:
    return -(-groups.recurrent.blocks // len(groups.tables)) if groups.recurrent else 0


class _SavedStates:
    """Where a cache without limits would have recurrent states, as requests pass one by one."""

    def __init__(self, groups: CacheGroups) -> None:
        assert groups.recurrent is not None
        self._group, self._blocks = groups.recurrent, blocks_of_state(groups)
        self._within: dict[Hashable, set[int]] = {}  # by span: after how many of all the blocks

    def add(self, curve: HitCurve, sample: Sample, spans: list[Span], reusable: int) -> None:
        size, ends = self._group.block_tokens, list(accumulate(blocks for _, blocks in spans))

        def state_after(blocks: int) -> Span:
            return (spans[bisect_left(ends, blocks)][0], blocks), self._blocks

        known = list(takewhile(self._within.__contains__, (key for key, _ in spans)))
        matched = min(reusable, ends[len(known) - 1]) if known else 0
        saved = {n: state_after(n) for key in known for n in self._within[key] if n <= matched}
        resumed = max(saved, default=0) * size
        stops = self._group.saves(resumed, matched * size, sample.input_tokens)
        stops.update(range(0, sample.length, self._group.interval))
        if (last := (sample.length - 1) // size * size) >= sample.input_tokens:
            stops.add(last)
        used = sorted(stop // size for stop in {resumed, *stops} if stop >= max(resumed, 1))
        curve.add_with_states(spans, saved, list(map(state_after, used)))
        states = [self._within.setdefault(key, set()) for key, _ in spans]
        for blocks in used:
            states[bisect_left(ends, blocks)].add(blocks)


def engine_curve(samples: Sequence[Sample], groups: CacheGroups) -> HitCurve:
    """Only full blocks stay, an output's too, and a prompt's last token is always computed."""
    size, states = groups.block_tokens, _SavedStates(groups) if groups.recurrent else None
    growing = {
        number: turns[0].number
        for turns in conversations_of(samples)
        if any(turn.sample.history_tokens for turn in turns)
        for number, _ in turns
    }
    prompts = (sample.prompt for number, sample in enumerate(samples) if number not in growing)
    traced = _trace_spans([prompt for prompt in prompts if isinstance(prompt, TracePrompt)], size)
    curve, histories = HitCurve(tail_first=True), dict[int | None, "array[int]"]()
    for number, sample in enumerate(samples):
        kept = (sample.length - 1) // size
        if isinstance(sample.prompt, TracePrompt) and number not in growing:
            spans = next(traced)
            if unshared := kept - sum(blocks for _, blocks in spans):
                spans.append(((number,), unshared))
        else:
            # Made-up tokens stand for the answer, which a later turn then finds.
            tokens = histories[growing[number]] if sample.history_tokens else array("i")
            tokens = tokens + sample.tokens + array("i", [~number]) * sample.output_tokens
            histories[growing.get(number)] = tokens
            spans = _token_spans(tokens, size)[:kept]
        reusable = (sample.input_tokens - 1) // size
        if states:
            states.add(curve, sample, spans, reusable)
        else:
            curve.add(spans, reusable)
    return curve
