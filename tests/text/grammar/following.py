"""Follows grammars in the test's own process."""

import random

import numpy as np

from tierline import InputError, StructuredOutputsParams
from tierline.text.grammar.matcher import Matchers, Step
from tierline.text.grammar.rules import answer_grammar
from tierline.text.grammar.token_table import TokenTable


class Follower:
    def __init__(self, tokenizer, size, end):
        self.table, self._end = TokenTable.of(tokenizer, size, {end}), end
        self._matchers, self._choice = Matchers(self.table), 0

    def compile(self, source):
        self._first = self._allowed(source)
        return self.restart()

    def restart(self):
        self._choice += 1
        return self._first

    def advance(self, token):
        return self._allowed([Step(self._choice, [token])])

    def write(self, choose, most_tokens=400):
        """None if the text goes on for longer."""
        allowed, text = self.restart(), b""
        for _ in range(most_tokens):
            if (token := choose(allowed)) == self._end:
                return text.decode()
            allowed, text = self.advance(token), text + self.table.tokens[token]
        return None

    def samples(self, count):
        """Random texts over a vocabulary of bytes, which lean to ASCII and to ending soon."""
        generator, weights = random.Random(0), dict.fromkeys((b'"', b"}", b"]", b","), 8)

        def choose(allowed):
            own = (self.table.tokens[token] for token in allowed)
            return generator.choices(allowed, [weights.get(t, 0.01 + t.isascii()) for t in own])[0]

        return [text for _ in range(count) if (text := self.write(choose)) is not None]

    def accepts(self, tokens):
        allowed = self.restart()
        for token in tokens:
            if token not in allowed:
                return False
            allowed = self.advance(token)
        return self._end in allowed

    def _allowed(self, message):
        if isinstance(masks := self._matchers(message), InputError):
            raise masks
        bits = np.unpackbits(np.frombuffer(masks[0], np.uint8), bitorder="little")
        return np.flatnonzero(bits).tolist()


def for_answer(schema):
    return answer_grammar(StructuredOutputsParams(json=schema))
