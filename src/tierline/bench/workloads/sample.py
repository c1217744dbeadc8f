"""A workload's requests."""

import hashlib
import random
from array import array
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tierline.runtime import ModelFiles, ModelInfo, end_tokens_of, stated_size
from tierline.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that both the tokenizer and the model know."""

    size: int
    end_tokens: Set[int]

    @classmethod
    def within(cls, model_info: ModelInfo) -> "Vocabulary":
        spelt = model_info.tokenizer.vocab_size if model_info.tokenizer else model_info.vocab_size
        return cls(min(model_info.vocab_size, spelt), model_info.end_tokens)

    @classmethod
    def of(cls, repository: ModelFiles) -> "Vocabulary":
        """Either the tokenizer or the model's config will do."""
        config = repository.read_json("config.json")
        sizes = [size] if (size := stated_size(config, "vocab_size")) else []
        ends = set(end_tokens_of(config, f"{repository.name}: config.json"))
        if not sizes or repository.has_tokenizer():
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

    def tokens_named(self, name: str, length: int) -> bytes:
        """As int32. Equal names give equal tokens, as far as the shorter goes."""
        numbers = np.frombuffer(hashlib.shake_128(name.encode()).digest(4 * length), "<u4")
        return bytes(self._ordinary[numbers % len(self._ordinary)])

    @cached_property
    def _ordinary(self) -> NDArray[np.int32]:
        return np.setdiff1d(np.arange(self.size), list(self.end_tokens)).astype(np.int32)


def scaled(length: int, scale: float) -> int:
    return max(1, round(length * scale))


@dataclass(frozen=True, slots=True)
class TracePrompt:
    """Stands for tokens, which are made only when they are sent."""

    ids: Sequence[int | str]
    row: int
    recorded_length: int
    block: int  # in recorded tokens
    scale: float
    vocabulary: Vocabulary

    @classmethod
    def unshared(cls, number: int, length: int, vocabulary: Vocabulary) -> "TracePrompt":
        """Only a prompt with the same number has its tokens."""
        return cls((), number, length, 1, 1, vocabulary)

    def __len__(self) -> int:
        return scaled(self.recorded_length, self.scale)

    def end_of(self, ids: int) -> int:
        """How many tokens the first so many ids stand for."""
        return min(len(self), round(ids * self.block * self.scale))

    def parts(self) -> list[tuple[str, int]]:
        """The name and the length of each run of tokens. What the ids leave is the row's own."""
        names = [*(f"id {name}" for name in self.ids), f"row {self.row}"]
        ends = [*map(self.end_of, range(len(names))), len(self)]
        return [(n, end - start) for n, (start, end) in zip(names, pairwise(ends), strict=True)]

    def tokens(self) -> "array[int]":
        return array("i", b"".join(starmap(self.vocabulary.tokens_named, self.parts())))


@dataclass(frozen=True, slots=True)
class Sample:
    prompt: "array[int] | TracePrompt"  # with a history, only what follows the last answer
    output_tokens: int
    place: str  # where it came from, for messages
    arrival: float | None = None  # in seconds
    history_tokens: int = 0  # the earlier turns, with their answers at full length
    text: str | None = None  # as the user wrote it
    session: str | None = None  # rows that share one are the turns of a conversation
    delay: float = 0  # seconds of thought or of a tool's work, after the turn before

    @property
    def tokens(self) -> "array[int]":
        return self.prompt.tokens() if isinstance(self.prompt, TracePrompt) else self.prompt

    @property
    def input_tokens(self) -> int:
        return self.history_tokens + len(self.prompt)

    @property
    def length(self) -> int:
        return self.input_tokens + self.output_tokens


class Turn(NamedTuple):
    number: int  # among the workload's requests
    sample: Sample


Conversation: TypeAlias = Sequence[Turn]  # most have a single turn


def conversations_of(samples: Sequence[Sample]) -> list[list[Turn]]:
    """In the order of their first turns."""
    conversations: list[list[Turn]] = []
    sessions: dict[str, list[Turn]] = {}
    for number, sample in enumerate(samples):
        if sample.session is not None:
            turns = sessions.setdefault(sample.session, [])
        else:
            turns = conversations[-1] if sample.history_tokens else []
        if not turns:
            conversations.append(turns)
        turns.append(Turn(number, sample))
    return conversations
