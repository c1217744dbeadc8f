"""Workloads of random tokens."""

import json
import random
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tierline.bench.workloads.sample import Sample, Vocabulary
from tierline.errors import InputError

DEFAULT_SEED = 420
BUILT_IN_INPUT, BUILT_IN_OUTPUT = 128, 64


@dataclass(frozen=True)
class Normal:
    mean: int
    deviation: int

    def draw(self, generator: np.random.Generator) -> int:
        return max(1, int(np.ceil(generator.normal(self.mean, self.deviation))))


@dataclass(frozen=True)
class Uniform:
    lowest: int
    highest: int

    def draw(self, generator: np.random.Generator) -> int:
        return int(generator.integers(self.lowest, self.highest, endpoint=True))


@dataclass(frozen=True)
class SharedPrefixes:
    prefixes: int
    prefix_tokens: int
    suffix_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Agents:
    """Each session sends the system prompt and a task, and then the results of its tools."""

    sessions: int
    turns: int
    system_tokens: int
    input_tokens: int  # this and the rest are means
    output_tokens: int
    pause_ms: float


def agent_samples(vocabulary: Vocabulary, shape: Agents, seed: int) -> Iterator[Sample]:
    """Lengths are within half of their means, and pauses are exponential."""
    generator, tokens = np.random.default_rng([seed, 3]), random.Random(seed)
    system = vocabulary.prompt(tokens, shape.system_tokens)
    inputs, outputs = (
        Uniform(mean - mean // 2, mean + mean // 2)
        for mean in (shape.input_tokens, shape.output_tokens)
    )
    for session in range(shape.sessions):
        history = 0
        for turn in range(shape.turns):
            prompt = ([] if turn else system) + vocabulary.prompt(tokens, inputs.draw(generator))
            sample = Sample(
                array("i", prompt),
                outputs.draw(generator),
                f"session {session}",
                history_tokens=history,
                session=str(session),
                delay=generator.exponential(shape.pause_ms) / 1000 if turn else 0,
            )
            history = sample.length
            yield sample


def random_samples(
    vocabulary: Vocabulary,
    count: int,
    inputs: Normal | Uniform,
    outputs: Normal | Uniform,
    seed: int,
) -> Iterator[Sample]:
    # Each length has a stream of its own, so that the two are independent.
    input_lengths, output_lengths = (np.random.default_rng([seed, stream]) for stream in (0, 1))
    tokens = random.Random(seed)
    for index in range(count):
        prompt = vocabulary.prompt(tokens, inputs.draw(input_lengths))
        yield Sample(array("i", prompt), outputs.draw(output_lengths), f"request {index}")


def shared_prefix_samples(
    vocabulary: Vocabulary, shape: SharedPrefixes, count: int, seed: int
) -> Iterator[Sample]:
    """The prefixes come in rotation. Each depends only on the seed, its number and its length."""
    suffixes = random.Random(seed)
    for index in range(count):
        stream = random.Random(f"{seed} prefix {index % shape.prefixes}")
        prompt = vocabulary.prompt(stream, shape.prefix_tokens)
        prompt += vocabulary.prompt(suffixes, shape.suffix_tokens)
        yield Sample(array("i", prompt), shape.output_tokens, f"request {index}")


def built_in_samples(
    vocabulary: Vocabulary, count: int, longest: int, output_len: int | None
) -> list[Sample]:
    """The lengths that were not given shrink where `longest` has no room for them."""
    share = min(1, longest / (BUILT_IN_INPUT + BUILT_IN_OUTPUT))
    lengths = [int(n * share) for n in (BUILT_IN_INPUT, BUILT_IN_OUTPUT)]
    if output_len:
        if output_len >= longest:
            raise InputError(f"--output_len leaves no room for a prompt within {longest} tokens")
        lengths = [min(BUILT_IN_INPUT, longest - output_len), output_len]
    inputs, outputs = (Normal(length, 0) for length in lengths)
    return list(random_samples(vocabulary, count, inputs, outputs, DEFAULT_SEED))


def dataset_row(sample: Sample) -> dict[str, Any]:
    row = {"input_ids": sample.tokens.tolist(), "output_tokens": sample.output_tokens}
    if sample.session is None:
        return row
    return {"session_id": sample.session, "delay": round(sample.delay * 1000), **row}


def dataset_lines(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    for index, row in enumerate(rows):
        yield json.dumps({"task_id": index, **row}, separators=(",", ":")) + "\n"
