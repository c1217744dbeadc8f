"""The traffic that a plan is for, at its own load or at another."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tierline.bench.definition import Benchmark
from tierline.bench.load import Load
from tierline.bench.planning.probes import GREEDY
from tierline.bench.workloads.dataset import Workload
from tierline.bench.workloads.sample import Sample, conversations_of
from tierline.errors import InputError

UNITS = {
    "rate": "Arrivals/s",
    "users": "Users",
    "concurrency": "Concurrency",
    "speed": "Trace's speed",
}


class Demand:
    """A load is a rate, a count, or a multiple of the speed at which the trace was to be sent."""

    def __init__(self, benchmark: Benchmark, workload: Workload) -> None:
        self._benchmark, self.workload = benchmark, workload
        given = benchmark.load(GREEDY, workload)
        if given.concurrency and given.arrivals != "closed":
            raise InputError(
                "--concurrency would hold back the timed arrivals; leave it out, or make it the"
                " load with --arrivals closed"
            )
        if given.arrivals == "trace":
            self.kind, self.load = "speed", 1.0
        elif given.request_rate:
            self.kind, self.load = "rate", given.request_rate
        elif given.concurrency:
            self.kind, self.load = "users" if benchmark.users else "concurrency", given.concurrency
        else:
            raise InputError(
                "a plan needs a load: --request_rate, --users, --concurrency, or a trace with times"
            )
        self.is_count = self.kind in ("users", "concurrency")
        self.most = len(conversations_of(workload.samples)) if self.is_count else math.inf
        if self.load > self.most:
            raise InputError(
                f"--{self.kind} is {self.load}, but the workload has only {self.most} sessions;"
                " give several times as many"
            )

    def times(self, factor: float, load: float | None = None) -> float:
        scaled = (load or self.load) * factor
        return min(max(1, round(scaled)), self.most) if self.is_count else scaled

    def benchmark_at(self, load: float) -> Benchmark:
        b = self._benchmark
        if self.kind == "speed":
            return replace(b, time_scale=(1 if b.time_scale is None else b.time_scale) / load)
        if self.kind == "rate":
            return replace(b, request_rate=load)
        return replace(b, users=int(load)) if b.users else replace(b, concurrency=int(load))

    def at(self, load: float) -> tuple[Sequence[Sample], Load]:
        samples = self.workload.samples
        if self.kind == "speed" and load != 1:
            samples = [
                replace(s, arrival=s.arrival and s.arrival / load, delay=s.delay / load)
                for s in samples
            ]
        return samples, self.benchmark_at(load).load(GREEDY, self.workload)
