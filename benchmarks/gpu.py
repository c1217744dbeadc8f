"""Generation and host offload on one GPU, with Llama-3.1-8B's shape: python -m benchmarks.gpu"""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import click
import torch

from tierline import LLM, SamplingParams
from tierline.engine.loop import StepRecord
from tierline.logs import show_logs

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "torch_dtype": "bfloat16",
}
BATCHES = (1, 32, 256)
PROMPT, OUTPUT, LONG_PROMPT = 128, 128, 8192


def bandwidth(size: int = 1 << 30) -> float:
    """Bytes a second: the better of a sum, and of a copy counted in both directions."""
    source = torch.ones(size // 4, device="cuda")
    target, best = torch.empty_like(source), 0.0
    for work, moved in [(source.sum, size), (lambda: target.copy_(source), 2 * size)] * 20:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        work()  # so that the timed launch is queued behind it
        start.record()
        work()
        end.record()
        end.synchronize()
        best = max(best, moved / start.elapsed_time(end) * 1e3)
    return best


def _prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    tokens = range(llm._runtime.model.spec.vocab_size)
    return [random.choices(tokens, k=length) for _ in range(count)]


def step_seconds(llm: LLM, batch: int) -> float:
    """From the end of one step to the end of the next, while every request is generating."""
    steps: list[StepRecord] = []
    observers = llm._runtime.engine.observers
    observers.append(steps.append)
    params = SamplingParams(temperature=0, max_tokens=OUTPUT, ignore_eos=True)
    llm.generate(_prompts(llm, batch, PROMPT), params, use_tqdm=False)
    llm._runtime.thread.call(observers.clear)
    ends = [step.ended_ns for step in steps if step.generating_requests == batch]
    return (ends[-1] - ends[0]) / (len(ends) - 1) / 1e9


def step_bytes(llm: LLM, batch: int) -> int:
    """What a step has to read: the weights but the embedding table, and the mean context."""
    runtime = llm._runtime
    spec, budget = runtime.model.spec, runtime.budget
    table = 0 if spec.tied_embeddings else 2 * spec.vocab_size * spec.hidden_size
    context = batch * (PROMPT + OUTPUT // 2) * budget.block_bytes // budget.block_tokens
    return runtime.weight_bytes - table + context


def generation(graphed: LLM, eager: LLM, limit: float, rounds: int) -> Iterator[str]:
    for batch in BATCHES:
        times = [[step_seconds(llm, batch) for llm in (graphed, eager)] for _ in range(rounds)]
        on, off = map(median, zip(*times, strict=True))
        share = step_bytes(graphed, batch) / on / limit
        yield (
            f"Batch {batch}: {batch / on:,.0f} tokens/s, {share:.0%} of the bandwidth limit."
            f" A step takes {on * 1e3:.2f} ms with graphs and {off * 1e3:.2f} ms without"
        )


def first_token(llm: LLM, rounds: int) -> str:
    """Other prompts push the prefix out, so each block that returns sends another to the host."""
    runtime, params, times = llm._runtime, SamplingParams(temperature=0, max_tokens=1), []

    def seconds(prompts: list[list[int]]) -> float:
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - start

    for _ in range(rounds):
        prompt = _prompts(llm, 1, LONG_PROMPT)
        recomputed = seconds(prompt)
        seconds(_prompts(llm, -(-runtime.budget.tokens // LONG_PROMPT), LONG_PROMPT))
        runtime.thread.call(runtime.engine.reset_counters)
        times.append((recomputed, seconds(prompt)))
        hits = runtime.engine.scheduler.counters.host_hit_tokens
        assert hits == LONG_PROMPT - runtime.budget.block_tokens, hits
    recomputed, restored = map(median, zip(*times, strict=True))
    return (
        f"First token at {LONG_PROMPT:,} tokens: {recomputed * 1e3:.0f} ms recomputed and"
        f" {restored * 1e3:.0f} ms from the host tier, {recomputed / restored:.1f} times sooner"
    )


def measure(config: dict[str, Any], limit: float, rounds: int) -> Iterator[str]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "config.json").write_text(json.dumps(config))

        def load(cache: dict[str, Any], **settings: Any) -> LLM:
            common = {"backend": "pytorch", "load_format": "dummy", "max_num_tokens": LONG_PROMPT}
            longest = LONG_PROMPT + 1
            llm = LLM(folder, kv_cache_config=cache, max_seq_len=longest, **common, **settings)
            return stack.enter_context(llm)

        # Both are loaded at once, so that their rounds can alternate.
        cache = {"max_tokens": max(BATCHES) * (PROMPT + OUTPUT), "enable_block_reuse": False}
        graphed, eager = load(cache), load(cache, cuda_graph_config=None)
        yield from generation(graphed, eager, limit, rounds)
        budget = graphed._runtime.budget
        prompt_bytes = LONG_PROMPT // budget.block_tokens * budget.block_bytes
        graphed.shutdown()
        eager.shutdown()
        cache = {"max_gpu_total_bytes": 2 * prompt_bytes, "host_cache_size": 4 * prompt_bytes}
        yield first_token(load(cache), rounds)


@click.command()
@click.option("--rounds", default=5)
def main(rounds: int) -> None:
    """Needs 52 GiB of GPU memory, and no download."""
    if not torch.cuda.is_available():
        raise click.ClickException("this benchmark needs a CUDA device, and a PyTorch that sees it")
    show_logs("warning")
    random.seed(0)
    limit = bandwidth()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: {limit / 1e9:,.0f} GB/s")
    for line in measure(LLAMA_8B, limit, rounds):
        print(line, flush=True)


if __name__ == "__main__":
    main()
