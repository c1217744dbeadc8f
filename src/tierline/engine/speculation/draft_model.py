"""Drafts with a cheaper model, which draws with the same random numbers as the target."""

import math
import time
from collections.abc import Sequence
from statistics import fmean

from tierline.backends.interface import Backend, Draw
from tierline.core.mirrors import Mirrors
from tierline.core.plan import Plan, Span
from tierline.engine.job import Job
from tierline.engine.speculation.drafter import Draft
from tierline.engine.speculation.estimates import Prices

_FIRST_READ_TOKENS = 128
_LONGEST_GAP = 8  # more tokens than this are a prompt's, and not one step's
_READING_STEPS = 2  # it spends at most this many of the target's steps on prompts at a time
_CONFIDENCES = 8
_FADING = 0.997


class DraftModel:
    """It reads a request's prompt only once drafting for it promises to repay that."""

    def __init__(
        self,
        backend: Backend,
        mirrors: Mirrors,
        context: int,
        vocab_size: int,
        target_vocab_size: int,
    ) -> None:
        self._backend, self._mirrors, self._context = backend, mirrors, context
        self._vocab_size, self._target_vocab_size = vocab_size, target_vocab_size
        self._pass_ns: dict[int, float] = {}  # by the batch size's bit length
        self._read_ns = self._read_tokens = 0.0  # fading sums, over passes that read prompts
        self._trust = 1.0  # fades while nothing runs, so that one bad measurement cannot last
        self._usual_output = 256.0

    def fill(self, drafts: Sequence[Draft], prices: Prices) -> None:
        self._trust *= _FADING
        if not drafts or (saving := self._saving(drafts, prices)) <= 0:
            return
        going = self._catch_up([d for d in drafts if self._repays(d, saving)], prices)
        while going := self._worth_a_pass(going, prices):
            spans = [self._mirrors.guess(draft.job.request, draft.tokens) for draft in going]
            going = self._run([(d, s) for d, s in zip(going, spans, strict=True) if s])

    def release(self, job: Job) -> None:
        request = job.request
        self._mirrors.free(request)
        self._usual_output += (len(request.tokens) - request.prompt_length - self._usual_output) / 8

    def forget(self) -> None:
        self._mirrors.cache.forget()

    @property
    def _token_ns(self) -> float:
        return self._read_ns / (self._read_tokens or 1)

    def _pass_cost(self, requests: int) -> float:
        return self._trust * self._pass_ns.get(requests.bit_length(), requests * self._token_ns)

    def _saving(self, drafts: Sequence[Draft], prices: Prices) -> float:
        """The time that a token is expected to save, at the best length of draft."""
        chance, requests = fmean(draft.usual_chance for draft in drafts), prices.requests
        extra = self._pass_cost(requests) + requests * prices.row
        best, tokens = prices.step, 1.0
        for length in range(1, max(draft.most for draft in drafts) + 1):
            tokens += chance**length
            best = min(best, (prices.step + length * extra) / tokens)
        return (prices.step - best) / requests

    def _repays(self, draft: Draft, saving: float) -> bool:
        request = draft.job.request
        known, output = len(request.tokens), len(request.tokens) - request.prompt_length
        draft.most = min(draft.most, self._context - known)
        to_come = min(request.max_length - known, max(self._usual_output - output, output))
        return (
            draft.most > 0
            and self._mirrors.unread(request) * self._token_ns * self._trust <= saving * to_come
        )

    def _catch_up(self, drafts: list[Draft], prices: Prices) -> list[Draft]:
        """Reads known tokens. A request that is read to its end gets its first guess."""
        allowed = (
            _READING_STEPS * prices.step / self._token_ns if self._token_ns else _FIRST_READ_TOKENS
        )
        left, going = int(allowed) + sum(draft.most + 1 for draft in drafts), list[Draft]()
        drafts.sort(key=lambda draft: self._mirrors.unread(draft.job.request))
        while drafts:
            reading = []
            for draft in drafts:
                if left > 0 and (span := self._mirrors.read(draft.job.request, left)):
                    reading.append((draft, span))
                    left -= len(span.tokens)
            going += self._run(reading)
            for _, span in reading:
                self._mirrors.commit(span)
            drafts = [draft for draft, span in reading if not span.samples]
        return going

    def _worth_a_pass(self, drafts: list[Draft], prices: Prices) -> list[Draft]:
        gains = {
            d: gain for d in drafts if (gain := d.chance * d.usual_chance - prices.least_chance) > 0
        }
        is_worth_it = sum(gains.values()) * prices.token > self._pass_cost(len(gains))
        return list(gains) if is_worth_it else []

    def _run(self, work: Sequence[tuple[Draft, Span]]) -> list[Draft]:
        """Returns the drafts that gained a token, and have room for more."""
        if not work:
            return []
        started, spans, draws, rows = time.perf_counter_ns(), [], [], 0
        for draft, span in work:
            # Two models of one family may pad their vocabularies differently.
            spans.append(span._replace(tokens=tuple(t % self._vocab_size for t in span.tokens)))
            rows += len(span.tokens)
            if span.samples:
                draws.append(self._draw(draft, rows - 1))
        outcomes = self._backend.start(Plan(tuple(spans)), draws)()
        is_reading = any(
            len(span.tokens) > max(draft.most, _LONGEST_GAP) + 1 for draft, span in work
        )
        self._measure(len(work), rows, is_reading, time.perf_counter_ns() - started)
        going = []
        for draft, (token, scores) in zip((d for d, s in work if s.samples), outcomes, strict=True):
            if 0 <= token < self._target_vocab_size:
                level = min(int(math.exp(scores[0][1]) * _CONFIDENCES), _CONFIDENCES - 1)
                # The target agrees far more often than the draft model is sure.
                if draft.add(token, (level + _CONFIDENCES / 2) / (1.5 * _CONFIDENCES)):
                    going.append(draft)
        return going

    def _draw(self, draft: Draft, row: int) -> Draw:
        draw = draft.job.draw_after(draft.tokens, row, self._vocab_size)
        if (changes := draw.adjustments) is not None:
            changes = changes[changes["token"] < self._vocab_size]
        return draw._replace(logprobs=0, adjustments=changes)

    def _measure(self, requests: int, rows: int, is_reading: bool, nanoseconds: int) -> None:
        if self._trust < 0.9:
            self._pass_ns.pop(requests.bit_length(), None)
        self._trust = 1
        if is_reading:
            self._read_ns = self._read_ns / 2 + nanoseconds
            self._read_tokens = self._read_tokens / 2 + rows
        else:
            earlier = self._pass_ns.get(size := requests.bit_length(), nanoseconds)
            self._pass_ns[size] = earlier + (min(nanoseconds, 2 * earlier) - earlier) / 8
