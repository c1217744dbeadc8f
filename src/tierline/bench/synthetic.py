"""Workloads of random tokens."""

import json
import random
from array import array
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

import numpy as np

from tierline.bench.dataset import Sample
from tierline.runtime.model import end_tokens_of
from tierline.text.tokenizer import Tokenizer
from tierline.weights.repository import Repository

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
class Vocabulary:
    size: int
    end_tokens: Set[int]

    @classmethod
    def of(cls, repository: Repository) -> "Vocabulary":
        """The tokens that both the tokenizer and the model know. Either alone will do."""
        config = repository.read_json("config.json")
        sizes = [size] if type(size := config.get("vocab_size")) is int and size > 0 else []
        ends = set(end_tokens_of(config, f"{repository.name}: config.json"))
        if not sizes or repository.find("tokenizer.json"):
            tokenizer = Tokenizer(repository)
            sizes.append(tokenizer.vocab_size)
            if tokenizer.eos_token_id is not None:
                ends.add(tokenizer.eos_token_id)
        return cls(min(sizes), ends)

    def prompt(self, generator: random.Random, length: int) -> list[int]:
        """Tokens without repeats, where there are enough. An end token gives way to the next id."""
        every = range(self.size)
        short = length < self.size
        tokens = generator.sample(every, length) if short else generator.choices(every, k=length)
        for end in sorted(self.end_tokens):
            tokens = [(token + 1) % self.size if token == end else token for token in tokens]
        return tokens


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


def built_in_samples(vocabulary: Vocabulary, count: int, longest: int) -> list[Sample]:
    """The lengths shrink in proportion where `longest` has no room for them."""
    share = min(1, longest / (BUILT_IN_INPUT + BUILT_IN_OUTPUT))
    inputs, outputs = (Normal(int(n * share), 0) for n in (BUILT_IN_INPUT, BUILT_IN_OUTPUT))
    return list(random_samples(vocabulary, count, inputs, outputs, DEFAULT_SEED))


def dataset_lines(samples: Iterable[Sample]) -> Iterator[str]:
    for index, sample in enumerate(samples):
        tokens, output_tokens = sample.tokens.tolist(), sample.output_tokens
        row = {"task_id": index, "input_ids": tokens, "output_tokens": output_tokens}
        yield json.dumps(row, separators=(",", ":")) + "\n"
