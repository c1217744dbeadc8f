"""Many short requests, a fifth of them dropped mid-stream: python -m benchmarks.soak"""

import asyncio
import random
import time

import aiohttp
import click
import psutil

from benchmarks.servers import Running, running, tierline_server
from benchmarks.workloads import DEFAULT_MODEL

_CLIENTS, _CHECKS = 32, 10
_ENDED = 'vllm:request_success_total{engine="0",finished_reason="%s"'


async def _request(session: aiohttp.ClientSession, url: str, number: int) -> None:
    rng, dropped = random.Random(number), number % 5 == 0
    body = {
        "prompt": rng.choices(range(1000, 30000), k=rng.randint(4, 40)),
        "max_tokens": 500 if dropped else rng.randint(1, 8),  # so that none ends before its drop
        "ignore_eos": True,
        "stream": True,
    }
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
        if dropped:
            await response.content.readline()
            response.close()
        elif not (await response.read()).endswith(b"[DONE]\n\n"):
            raise SystemExit(f"request {number} was cut short")


async def _send(url: str, numbers: range) -> None:
    async def client() -> None:
        for number in waiting:
            await _request(session, url, number)

    waiting = iter(numbers)
    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client() for _ in range(_CLIENTS)))


def _settled(server: Running, requests: int) -> list[float]:
    deadline = time.monotonic() + 10
    while server.metric("vllm:request_success_total") < requests and time.monotonic() < deadline:
        time.sleep(0.05)
    held = server.metric("vllm:kv_cache_usage_perc")
    return [server.metric(_ENDED % "length"), server.metric(_ENDED % "abort"), held]


@click.command()
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--requests", default=5000)
def main(model: str, requests: int) -> None:
    # The first tier takes memory as it fills, so it is small enough to fill early.
    flags = "--quantization=int8", "--set=kv_cache_config.max_tokens=4096"
    print("| Sent | Finished | Aborted | Share of blocks held | Memory (MiB) | Open files |")
    print("|---" * 6 + "|")
    with running(*tierline_server(model, *flags)) as server:
        process = psutil.Process(server.pid)
        for check in range(_CHECKS):
            sent = requests * (check + 1) // _CHECKS
            asyncio.run(_send(server.url, range(requests * check // _CHECKS, sent)))
            counts = " | ".join(f"{value:g}" for value in _settled(server, sent))
            memory = process.memory_info().rss / (1 << 20)
            print(f"| {sent} | {counts} | {memory:.1f} | {process.num_fds()} |", flush=True)


if __name__ == "__main__":
    main()
