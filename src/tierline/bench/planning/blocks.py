"""A workload as blocks: the trace's own, or those that the engine would keep."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from tierline.bench.planning.hit_curve import HitCurve, Span
from tierline.bench.sample import Sample, TracePrompt


def trace_curve(prompts: Sequence[TracePrompt]) -> tuple[HitCurve, int]:
    """By the ids alone, a partial block counting as one. Also returns the count of all blocks."""
    curve, total = HitCurve(tail_first=False), 0
    for prompt in prompts:
        blocks, spans = -(-prompt.recorded_length // prompt.block), list[Span]()
        spans += ((name, 1) for name in prompt.ids)
        if own := blocks - len(spans):
            spans.append(((prompt.row,), own))
        curve.add(spans, blocks)
        total += blocks
    return curve, total


def _pieces(prompt: TracePrompt, size: int) -> Iterator[tuple[int, int]]:
    """Each one's key, which covers all before it, and how many blocks end within it."""
    key = 0
    for name, start, end in prompt.pieces():
        key = hash((key, name))
        if blocks := end // size - start // size:
            yield key, blocks


def _token_spans(tokens: "array[int]", size: int) -> list[Span]:
    key, spans = 0, list[Span]()
    for end in range(size, len(tokens) + 1, size):
        key = hash((key, tokens[end - size : end].tobytes()))
        spans.append((key, 1))
    return spans


def engine_curve(samples: Sequence[Sample], size: int) -> HitCurve:
    """Only full blocks stay, an output's too, and a prompt's last token is always computed."""
    # A piece can end early in one prompt and go on in another, so it is cut wherever it ever ends.
    cuts: dict[int, set[int]] = defaultdict(set)
    for sample in samples:
        if isinstance(prompt := sample.prompt, TracePrompt):
            *_, (key, blocks) = (0, 0), *_pieces(prompt, size)
            cuts[key].add(blocks)
    curve, tokens = HitCurve(tail_first=True), array("i")
    for number, sample in enumerate(samples):
        kept = (sample.length - 1) // size
        if isinstance(prompt := sample.prompt, TracePrompt):
            spans = list[Span]()
            for key, blocks in _pieces(prompt, size):
                ends = [0, *sorted(cut for cut in cuts.get(key, ()) if cut < blocks), blocks]
                spans += ((key + start, end - start) for start, end in pairwise(ends))
            if answer := kept - len(prompt) // size:
                spans.append(((number,), answer))
        else:
            # Made-up tokens stand for the answer, which a later turn then finds.
            tokens = (tokens if sample.history_tokens else array("i")) + prompt
            tokens += array("i", [~number]) * sample.output_tokens
            spans = _token_spans(tokens, size)[:kept]
        curve.add(spans, (sample.input_tokens - 1) // size)
    return curve
