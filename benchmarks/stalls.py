"""What a long prompt does to a stream and to a short request: python -m benchmarks.stalls TEXT"""

import contextlib
import http.client
import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from pathlib import Path
from statistics import median

import click

from benchmarks.servers import Running, running, tierline_server
from benchmarks.workloads import DEFAULT_MODEL, WIDTHS, width_flags

_salts = count()


def _seconds_for(server: Running, tokens: list[int]) -> float:
    body = {"prompt": tokens, "max_tokens": 1, "cache_salt": str(next(_salts))}
    started = time.perf_counter()
    server.get("/v1/completions", json.dumps(body).encode())
    return time.perf_counter() - started


def _stream(server: Running, arrivals: list[float], enough: threading.Event) -> None:
    body = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True, "stream": True}
    with contextlib.closing(http.client.HTTPConnection(*server.address)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                if enough.is_set():
                    return


def _trial(server: Running, tokens: list[int]) -> tuple[float, float, float]:
    alone, arrivals, enough = _seconds_for(server, tokens), list[float](), threading.Event()
    with ThreadPoolExecutor(2) as clients:
        clients.submit(_stream, server, arrivals, enough)
        time.sleep(1)
        usual = median(later - earlier for earlier, later in pairwise(arrivals))
        long_one = clients.submit(_seconds_for, server, tokens)
        time.sleep(alone / 10)
        short, long = _seconds_for(server, tokens[:5]), long_one.result()
        enough.set()
    return max(b - a for a, b in pairwise(arrivals)) / usual, 100 * short / long, long / alone


@click.command(context_settings={"show_default": True})
@click.argument("text", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--width", type=click.Choice(WIDTHS), default=WIDTHS[0])
@click.option("--prompt-tokens", default=4000)
@click.option("--rounds", default=5)
def main(text: Path, model: str, width: str, prompt_tokens: int, rounds: int) -> None:
    trials = defaultdict(list)
    with contextlib.ExitStack() as stack:
        commands = {
            b: tierline_server(model, f"--max_step_time={b}", *width_flags(width))
            for b in ("auto", "off")
        }
        servers = {
            bound: stack.enter_context(running(*command)) for bound, command in commands.items()
        }
        body = json.dumps({"prompt": text.read_text()}).encode()
        tokens = json.loads(servers["auto"].get("/tokenize", body))["tokens"][:prompt_tokens]
        for _ in range(rounds):
            for bound, server in servers.items():
                trials[bound].append(_trial(server, tokens))
    print(f"A prompt of {len(tokens)} tokens. Medians, and ranges:\n")
    print(
        "| max_step_time | Longest gap over the usual | Short request's wait, % of the long one's"
        " | Long prompt over alone |"
    )
    print("|---|---|---|---|")
    for bound, each in trials.items():
        cells = (f"{median(v):.2f} ({min(v):.2f} to {max(v):.2f})" for v in zip(*each, strict=True))
        print(f"| {bound} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
