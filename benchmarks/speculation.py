"""What each drafter gains: python -m benchmarks.speculation mt_bench_questions.jsonl"""

import json
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import click

from benchmarks.peers.environment import peers_option
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.servers import Running, running
from benchmarks.workloads import DEFAULT_MODEL, LARGE_MODEL, Checkpoint, Workload, default_threads
from tierline import LLM, SamplingParams
from tierline.config.speculation import SpeculativeConfig
from tierline.engine.speculation.speculator import Speculator
from tierline.probe import Probe, runtime_of
from tierline.runtime.drafting import Drafting

_PLAIN = "No speculation"
_EDITS = (
    "Fix any spelling mistakes in this text, and give the whole text again:",
    "Repeat this text word for word:",
    "Copy this text, but leave out its last sentence:",
)
_PEER_DRAFTS = 3, 6  # llama.cpp takes a fixed length, so it gets two


class Job(NamedTuple):
    prompts: list[list[int]]  # sent together
    max_tokens: int
    ignores_end: bool = False
    least_temperature: float = 0


Runner = Callable[[Job], int]  # gives the number of output tokens


def _workloads(llm: LLM, questions: list[str], count: int) -> dict[str, list[Job]]:
    def chat(text: str) -> list[int]:
        tokenizer = llm.get_tokenizer()
        messages, values = [{"role": "user", "content": text}], {"add_generation_prompt": True}
        return tokenizer.encode(tokenizer.chat_template.render(messages, None, values), False)

    passages = [text for text in questions if 500 < len(text) < 900]
    shuffled = random.Random(0).sample(questions, len(questions))
    noise = Workload("noise", ((64, 48),) * count).requests()
    return {
        "questions": [
            Job([chat(text)], 96) for text in questions[:: len(questions) // count][:count]
        ],
        "editing": [
            Job([chat(f"{_EDITS[n % len(_EDITS)]}\n\n{text}")], 192)
            for n, text in enumerate(passages[:count])
        ],
        # Greedy outputs of such prompts repeat themselves, which would flatter every drafter.
        "random": [Job([tokens], outputs, True, 2) for tokens, outputs in noise],
        "batch": [
            Job([chat(text[:100]) for text in shuffled[start : start + 32]], 32, True)
            for start in (0, 24, 48)
        ],
    }


def _speculator(llm: LLM, choice: dict[str, Any] | None) -> Speculator | None:
    """All drafters share one target, since two copies of its weights may differ in speed."""
    runtime, chosen = runtime_of(llm), choice and SpeculativeConfig(**choice)
    config = runtime.loaded.config.with_values({"speculative_config": chosen}, "the benchmark")
    drafting = Drafting(config, runtime.model, runtime.loaded.max_seq_len)
    return drafting.start([runtime.loaded.workers[0].placement])


def _ours(llm: LLM, speculator: Speculator | None, temperature: float, job: Job) -> int:
    probe, temperature = Probe(llm), max(temperature, job.least_temperature)
    probe.call(partial(setattr, probe.engine, "speculator", speculator))
    params = SamplingParams(
        max_tokens=job.max_tokens, temperature=temperature, seed=0, ignore_eos=job.ignores_end
    )
    llm.reset_prefix_cache()
    return sum(
        len(r.outputs[0].token_ids) for r in llm.generate(job.prompts, params, use_tqdm=False)
    )


def _theirs(server: Running, job: Job) -> int:
    body = {"prompt": job.prompts[0], "n_predict": job.max_tokens, "cache_prompt": False}
    answer = server.get("/completion", json.dumps(body | {"temperature": 0, "top_k": 1}).encode())
    return int(json.loads(answer)["tokens_predicted"])


def _peers(stack: ExitStack, home: Path, model: str, draft: str) -> Iterator[tuple[str, Runner]]:
    target, small = (LlamaCpp(home, Checkpoint(name), default_threads()) for name in (model, draft))
    command = target.server(target.gguf("BF16"), "on", Workload("", ((1024, 256),)))
    for length in _PEER_DRAFTS:
        drafting = (
            "--spec-type",
            "draft-simple",
            "-md",
            small.gguf("Q8_0"),
            "--spec-draft-n-max",
            length,
        )
        yield (
            f"llama.cpp, {length} drafts",
            partial(_theirs, stack.enter_context(running(*command, *drafting))),
        )


def _race(runners: dict[str, Runner], jobs: list[Job]) -> Iterator[str]:
    """Every runner takes each job in turn."""
    timings = defaultdict[str, list[tuple[int, float]]](list)
    for number, job in enumerate(jobs):
        for name in list(runners)[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            timings[name].append((runners[name](job), time.perf_counter() - started))
    rates = {
        name: sum(n for n, _ in each) / sum(s for _, s in each) for name, each in timings.items()
    }
    for name, each in timings.items():
        ratios = [n / s / (m / t) for (n, s), (m, t) in zip(each, timings[_PLAIN], strict=True)]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        yield f"{name} | {rates[name]:.1f} | {rates[name] / rates[_PLAIN]:.2f} | {spread}"


@click.command(context_settings={"show_default": True})
@click.argument("questions", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default=LARGE_MODEL)
@click.option("--draft-model", default=DEFAULT_MODEL)
@click.option("--requests", default=4, help="For each workload of single requests.")
@click.option("--precision", type=click.Choice(["half", "full"]), default="half")
@click.option("--temperature", default=0.0)
@click.option(
    "--workload",
    "chosen",
    multiple=True,
    type=click.Choice(["questions", "editing", "random", "batch"]),
)
@click.option("--peer/--no-peer", default=True, help="Race llama.cpp on the questions.")
@peers_option
def main(
    questions: Path,
    model: str,
    draft_model: str,
    requests: int,
    precision: str,
    temperature: float,
    chosen: list[str],
    peer: bool,
    peers: Path,
) -> None:
    drafters: dict[str, Any] = {
        _PLAIN: None,
        "Draft_Target": {"decoding_type": "Draft_Target", "speculative_model": draft_model},
        "NGram": {"decoding_type": "NGram"},
        "Self": {"decoding_type": "Self"},
    }
    texts = [json.loads(line)["turns"][0] for line in questions.read_bytes().splitlines()]
    settings = {"backend": "native", "kv_cache_memory_bytes": "640MiB", "max_seq_len": 1024}
    settings["compute_precision"] = precision
    print(
        "| Workload | Drafter | Tokens/s | Against none | By request: median (range)"
        " |\n|---|---|---|---|---|"
    )
    with ExitStack() as stack:
        llm = stack.enter_context(LLM(model, **settings))
        speculators = {name: _speculator(llm, choice) for name, choice in drafters.items()}
        for name, jobs in _workloads(llm, texts, requests).items():
            if chosen and name not in chosen:
                continue
            runners: dict[str, Runner] = {
                n: partial(_ours, llm, s, temperature) for n, s in speculators.items()
            }
            with ExitStack() as servers:
                if peer and name == "questions" and not temperature:
                    runners.update(_peers(servers, peers, model, draft_model))
                for run in runners.values():
                    run(Job([[1000, 1001]], 4, True))
                for row in _race(runners, jobs):
                    print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
