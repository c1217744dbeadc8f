"""What every driver does: read a job, warm up, and print the seconds that its requests take."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

# Takes the prompts and how many tokens each wants, and returns how many each got.
Generate = Callable[[list[list[int]], list[int]], list[int]]


def drive(load: Callable[[dict[str, Any]], Generate]) -> None:
    job = json.load(sys.stdin)
    generate = load(job)
    for requests in job["warm_up"], job["requests"]:
        prompts, wanted = map(list, zip(*requests, strict=True))
        started = time.perf_counter()
        counts = generate(prompts, wanted)
        seconds = time.perf_counter() - started
        if any(count < least for count, least in zip(counts, wanted, strict=True)):
            sys.exit(f"asked for {wanted} tokens, but got {counts}")
    print(seconds)
