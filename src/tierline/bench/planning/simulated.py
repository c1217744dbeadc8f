"""Sends a workload to simulated replicas, as the benchmark would send it to real ones."""

import heapq
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from tierline.bench.load import Load, Results, Schedule
from tierline.bench.reports.metrics import Measurement
from tierline.bench.workloads.sample import Conversation, Sample, TracePrompt, conversations_of
from tierline.config.resolve import Configuration
from tierline.config.settings import Settings
from tierline.errors import InputError
from tierline.simulation.fleet import Fleet, Layout

_LEAST_BLOCKS = 16  # in the mean prompt, if blocks are joined
_TIERS = "primary", "host", "disk", "remote"


@dataclass(frozen=True)
class Simulated:
    results: Results
    is_whole: bool  # or else it was given up
    busy_share: float  # of the replicas' time
    decode_share: float  # of their busy time
    hit_tokens: dict[str, int]  # by tier
    preemptions: int


def _tokens(sample: Sample) -> "array[int]":
    """For a trace, tokens that are equal where its real ones are, and far quicker to make."""
    if not isinstance(prompt := sample.prompt, TracePrompt):
        return prompt[:]
    tokens = array("i")
    for name, length in prompt.parts():
        tokens += array("i", [hash(name) & 0x7FFFFFFF]) * length
    return tokens


def joined_blocks(samples: Sequence[Sample], block_tokens: int) -> int:
    """How many blocks can be simulated as one: those of a hash id, if the prompts are long."""
    prompts = [s.prompt for s in samples if isinstance(s.prompt, TracePrompt)]
    if len(prompts) < len(samples) or any(sample.history_tokens for sample in samples):
        return 1
    spans, most = {p.block * p.scale for p in prompts if p.ids}, fmean(map(len, prompts))
    size = 2 * block_tokens
    while size * _LEAST_BLOCKS <= most and not any(span % size for span in spans):
        size *= 2
    return size // 2 // block_tokens


class _Sender:
    def __init__(self, fleet: Fleet, samples: Sequence[Sample], load: Load) -> None:
        self._fleet, self._schedule = fleet, Schedule(conversations_of(samples), load)
        self._open: dict[int, tuple[Conversation, int]] = {}  # with its start
        self._paused: list[tuple[int, int, Conversation, array[int]]] = []  # a heap, by time
        self.results = Results()

    def run(self, gives_up: Callable[[Measurement], bool]) -> bool:
        """Returns whether every request was answered."""
        fleet, schedule, now = self._fleet, self._schedule, 0
        while True:
            if any(map(gives_up, self._take_answers(now))):
                return False
            for turns, planned in schedule.take(now):
                self._send(turns, array("i"), now if planned is None else planned, now)
            while self._paused and self._paused[0][0] <= now:
                _, _, turns, history = heapq.heappop(self._paused)
                self._send(turns, history, now, now)
            if schedule.finished:
                return True
            fleet.start_steps(now)
            times = [fleet.due, *(entry[0] for entry in self._paused[:1])]
            if math.isfinite(seconds := schedule.seconds_to_next(now)):
                times.append(now + math.ceil(seconds * 1e9))
            now = min(times)

    def _send(self, turns: Conversation, history: "array[int]", start: int, now: int) -> None:
        number, sample = turns[0]
        prompt = history + _tokens(sample) if sample.history_tokens else _tokens(sample)
        self._open[number] = turns, start
        self._fleet.send(number, prompt, sample.output_tokens, now)

    def _take_answers(self, now: int) -> Iterator[Measurement]:
        for number, tokens, cached, first_token in self._fleet.finish_steps(now):
            turns, start = self._open.pop(number)
            sample, times = turns[0].sample, (start, first_token, now)
            done = Measurement(
                number, sample.input_tokens, cached, [], *times, counted_tokens=sample.output_tokens
            )
            self.results.measurements.append(done)
            if later := turns[1:]:
                due = self._schedule.due(later[0].sample, now) or now
                heapq.heappush(self._paused, (due, later[0].number, later, tokens))
            else:
                self._schedule.release()
            yield done


def check_supported(config: Configuration) -> None:
    for name, is_on in (
        ("pipeline_parallel_size", config.settings.pipeline_parallel_size > 1),
        ("speculative_config", config.settings.speculative_config is not None),
    ):
        if is_on:
            raise InputError(
                f"the simulator cannot time {name}; leave it out, or measure with find-rate"
            )


def check_chunking(settings: Settings, samples: Sequence[Sample]) -> None:
    longest = max(sample.input_tokens for sample in samples)
    if longest > settings.max_num_tokens and not settings.enable_chunked_prefill:
        raise InputError(
            f"a prompt of {longest} tokens is over max_num_tokens ({settings.max_num_tokens});"
            " raise that, or set enable_chunked_prefill"
        )


def simulate(
    layout: Layout,
    samples: Sequence[Sample],
    load: Load,
    gives_up: Callable[[Measurement], bool] = lambda done: False,
) -> Simulated:
    """From empty caches. Every request must fit the first tier."""
    if (factor := joined_blocks(samples, layout.engine.groups.block_tokens)) > 1:
        layout = layout.coarser(factor, max(sample.length for sample in samples))
    sender = _Sender(fleet := Fleet(layout), samples, load)
    is_whole = sender.run(gives_up)
    busy, hits = sum(replica.busy_ns for replica in fleet.replicas), Counter[str]()
    for counters in (each := [replica.cache.counters for replica in fleet.replicas]):
        hits.update({tier: getattr(counters, f"{tier}_hit_tokens") for tier in _TIERS})
    return Simulated(
        sender.results,
        is_whole,
        busy_share=busy / layout.replicas / (sender.results.wall_time or 1),
        decode_share=min(1, sum(replica.decode_ns for replica in fleet.replicas) / busy),
        hit_tokens=dict(hits),
        preemptions=sum(counters.preemptions for counters in each),
    )
