"""What the remote tier gains, costs and survives: python -m benchmarks.fleet TRACE

It needs valkey-server or redis-server, and the extra [router].
"""

import contextlib
import itertools
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import click

from benchmarks.servers import running, tierline_server
from benchmarks.workloads import (
    BATCH,
    DEFAULT_MODEL,
    LONG,
    Workload,
    run_dataset,
    run_tierline,
)
from tests.stores import Store, free_port
from tierline import LLM, SamplingParams
from tierline.logs import show_logs
from tierline.probe import Probe, runtime_of

# For the parts that count hits and answers, and not time.
_SHALLOW = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": 2}}
_SHALLOW_FLAGS = "--load_format=dummy", f"--hf_overrides={json.dumps(_SHALLOW['hf_overrides'])}"


@contextlib.contextmanager
def _store(size: str = "4gb") -> Iterator[Store]:
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder), "--maxmemory", size, "--maxmemory-policy", "allkeys-lru")
        try:
            yield store
        finally:
            store.stop()


def first_token(model: str, rounds: int, target: str, **_: Any) -> None:
    """Each run is a new process. The stored prompt and the later one differ after 2,048 tokens."""
    stored, asked = (Workload("prefix", ((length, 4),)) for length in (2049, 2064))
    flags, times = ("--streaming", f"--set=kernel_target={target}"), []
    with _store() as store:
        first = run_tierline(model, stored, remote := f"--remote_cache_url={store.url}")
        for _round in range(rounds):
            cold, warm = (run_tierline(model, asked, *flags, *more) for more in ((), [remote]))
            assert warm["kv_cache"]["tiers"]["remote"]["hit_tokens"] == 2048
            times.append([run["streaming_metrics"]["avg_ttft_ms"] for run in (cold, warm)])
        params = SamplingParams(max_tokens=4, temperature=0, logprobs=-1)
        scores = []
        for settings in {}, {"remote_cache_url": store.url, "kernel_target": target}:
            with LLM(model, **settings) as llm:
                [result] = llm.generate([asked.requests()[0].tokens], params)
            scores.append(result.outputs[0].logprobs)
    assert scores[0] == scores[1] and result.num_cached_tokens == 2048
    ratios = sorted(cold / warm for cold, warm in times)
    print(
        f"Stored by {first['ranks'][0]['kernel_target']}, read by {target}: the first token takes"
        " {:.0f} ms cold and {:.0f} ms with the tier,".format(
            *map(median, zip(*times, strict=True))
        ),
        f"{median(ratios):.1f} times sooner ({ratios[0]:.1f} to {ratios[-1]:.1f}).",
        "All logprobs are equal.",
    )


def _hits(model: str, trace: Path, requests: int, *caches: tuple[str, ...]) -> dict[str, Any]:
    """Of a replica for each of the caches, behind a round-robin router."""
    with contextlib.ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        threads = f"--num_threads={1 if len(caches) > 1 else 2}"
        servers = (tierline_server(model, *_SHALLOW_FLAGS, threads, *cache) for cache in caches)
        urls = [stack.enter_context(running(*command)).url for command in servers]
        router = sys.executable, "-m", "vllm_router.launch_router", "--policy=round_robin"
        metrics = "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"
        url = stack.enter_context(running(*router, "--worker-urls", *urls, *metrics)).url
        (dataset := Path(folder, trace.name)).symlink_to(trace.absolute())
        load = f"--num_requests={requests}", "--length_scale=0.0625", "--arrivals=closed"
        report = run_dataset(model, dataset, f"--endpoint={url}", *load, "--concurrency=4")
    assert not report["failed_requests"]
    return report["fleet"]


def shared_hits(model: str, trace: Path, requests: int, **_: Any) -> None:
    small = ("--set=kv_cache_config.max_tokens=16384",)
    with _store() as store:
        fleets = {
            "One replica, unlimited": _hits(
                model, trace, requests, ("--kv_cache_memory_bytes=8GiB",)
            ),
            "Two with small first tiers": _hits(model, trace, requests, small, small),
            "The same, with the remote tier": _hits(
                model, trace, requests, *[(*small, f"--remote_cache_url={store.url}")] * 2
            ),
        }
    most = next(iter(fleets.values()))["cache_hit_rate"]
    for name, fleet in fleets.items():
        rate = fleet["cache_hit_rate"]
        print(f"{name}: {rate:.1%} hit, {rate / most:.1%} of the first; {fleet['hit_tokens']}")


def overhead(model: str, rounds: int, **_: Any) -> None:
    """No prompt comes twice. The clock stops once the store has every block.

    The first rounds fill the store, so that it evicts as one in service does.
    """
    numbers = itertools.count()

    def seconds(llm: LLM, workload: Workload) -> float:
        requests = Workload(str(next(numbers)), workload.lengths).requests()
        params = [SamplingParams(max_tokens=r.outputs, ignore_eos=True) for r in requests]
        start = time.perf_counter()
        llm.generate([request.tokens for request in requests], params)
        if llm is tiered:
            Probe(llm).remote.flush()
        return time.perf_counter() - start

    cache = {"kv_cache_memory_bytes": "256MiB"}
    with (
        _store("100mb") as store,
        LLM(model, **cache) as plain,
        LLM(model, **cache, remote_cache_url=store.url) as tiered,
    ):
        for workload in LONG, BATCH:
            ratios = []
            for number in range(-2, rounds):
                order = (plain, tiered)[:: -1 if number % 2 else 1]
                times = {llm: seconds(llm, workload) for llm in order}
                ratios += [times[tiered] / times[plain] - 1] * (number >= 0)
            spread = f"{min(ratios):+.1%} to {max(ratios):+.1%}"
            print(f"{workload.name}: {median(ratios):+.1%} of time with the tier ({spread})")
        remote = runtime_of(tiered).stats().remote
        assert remote.bytes_written and not (remote.hit_tokens or remote.dropped_writes)


def _faults(store: Store, generator: random.Random) -> dict[str, Callable[[], object]]:
    client = store.client

    def some_values(change: Callable[[bytes], object]) -> Callable[[], object]:
        return lambda: [change(key) for key in client.keys("*") if generator.random() < 0.2]

    def for_a_while(start: Callable[[], object], end: Callable[[], object]) -> Callable[[], object]:
        return lambda: (start(), time.sleep(generator.uniform(0, 0.6)), end())

    def limit(**values: object) -> None:
        for name, value in values.items():
            client.config_set(name.replace("_", "-"), value)

    return {
        "flushed": client.flushall,
        "values deleted": some_values(client.delete),
        "bytes changed": some_values(
            lambda key: client.setrange(key, generator.randrange(999), "x")
        ),
        "values cut short": some_values(lambda key: client.set(key, client.getrange(key, 0, 200))),
        "values swapped": some_values(lambda key: client.set(key, client.get(client.randomkey()))),
        "connections closed": lambda: client.client_kill_filter(_type="normal", skipme=True),
        "restarted": for_a_while(store.stop, store.start),
        "frozen": for_a_while(
            lambda: store.process.send_signal(signal.SIGSTOP),
            lambda: store.process.send_signal(signal.SIGCONT),
        ),
        "full": for_a_while(
            lambda: limit(maxmemory_policy="noeviction", maxmemory=1),
            lambda: limit(maxmemory="4gb", maxmemory_policy="allkeys-lru"),
        ),
    }


def faults(model: str, count: int, **_: Any) -> None:
    """Each strikes at a random moment, while requests look up, load and save."""
    generator, kinds = random.Random(0), Counter[str]()
    prompts = [request.tokens for request in Workload("faults", ((400, 4),) * 12).requests()]
    params = SamplingParams(max_tokens=4, seed=0, logprobs=2)
    with LLM(model, **_SHALLOW) as llm:
        expected = [result.outputs for result in llm.generate(prompts, params)]
    with _store() as store, LLM(model, **_SHALLOW, remote_cache_url=store.url) as llm:
        requests, choices = 0, list(_faults(store, generator).items())
        for name, strike in generator.choices(choices, k=count):
            llm.reset_prefix_cache()
            chosen = generator.sample(range(len(prompts)), 4)
            generations = [llm.generate_async(prompts[index], params) for index in chosen]
            time.sleep(generator.uniform(0, 0.01))
            strike()
            for index, generation in zip(chosen, generations, strict=True):
                assert generation.result(60).outputs == expected[index], name
            requests, kinds[name] = requests + len(chosen), kinds[name] + 1
        remote = runtime_of(llm).stats().remote
    print(
        f"{count} faults, {requests} requests, none wrong or failed. The tier counted"
        f" {remote.errors} errors, and gave {remote.hit_tokens / requests / 400:.0%} of the prompt"
        f" tokens. {dict(kinds)}"
    )


_PARTS = {part.__name__: part for part in (first_token, shared_hits, overhead, faults)}


@click.command()
@click.argument("trace", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--rounds", default=5)
@click.option("--target", default="avx512", help="The kernels of the replica that reads.")
@click.option("--requests", default=1000, help="The first so many of Mooncake's trace.")
@click.option("--count", default=200, help="Of faults.")
@click.option("--only", type=click.Choice(list(_PARTS)), multiple=True)
def main(only: tuple[str, ...], **options: Any) -> None:
    show_logs("error")
    for name in only or _PARTS:
        _PARTS[name](**options)


if __name__ == "__main__":
    main()
