"""One completion in the engine: its request, how its tokens are drawn, and who hears of them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierline.backends.interface import Draw, Score
from tierline.config.sampling import SamplingParams
from tierline.core.plan import Span
from tierline.core.request import Request
from tierline.engine.penalties import Penalties, adjustments
from tierline.engine.thinking_budget import ThinkingBudget
from tierline.outputs import FinishReason
from tierline.text.bad_words import BadWords
from tierline.text.grammar.compiler import Guide


class Update(NamedTuple):
    token: int | None = None
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Sequence[Score]] = ()
    finish_reason: FinishReason | None = None
    error: str | None = None


@dataclass(slots=True, eq=False)
class Job:
    request: Request
    params: SamplingParams
    seed: int
    # Called on the engine's thread. Returning True ends the job, with no further update.
    listener: Callable[[Update], bool]
    guide: Guide | None = None
    bad_words: BadWords | None = None
    thinking_budget: ThinkingBudget | None = None
    queued_ns: int = field(default_factory=time.perf_counter_ns)
    started_ns: int | None = None  # when its first step began
    _biases: NDArray[np.void] | None = None
    _penalties: Penalties | None = None

    def __post_init__(self) -> None:
        if bias := self.params.logit_bias:
            self._biases = adjustments(
                np.fromiter(bias, np.int32), 1, np.fromiter(bias.values(), float)
            )

    def draws(self, span: Span, first_row: int, vocab_size: int) -> list[Draw]:
        """The span's scored rows, and then its sampled ones."""
        params = self.params
        draws = []
        if span.scored_tokens:
            count = _list_length(params.prompt_logprobs, vocab_size)
            rows = enumerate(span.scored_tokens, first_row + span.first_scored)
            draws = [Draw(row, token, count) for row, token in rows]
        if span.samples:
            known = len(span.tokens) - span.drafts
            masks = self.guide.masks if self.guide else [None] * (span.drafts + 1)
            for count in range(span.drafts + 1):
                row, drafts = first_row + known + count - 1, span.tokens[known : known + count]
                draws.append(self.draw_after(drafts, row, vocab_size, masks[count]))
        return draws

    def draw_after(
        self, drafts: Sequence[int], row: int, vocab_size: int, mask: bytes | None = None
    ) -> Draw:
        """The draw that there would be if these drafts were the request's next tokens."""
        params = self.params
        if self.thinking_budget:
            mask = self.thinking_budget.narrowed(mask, drafts, vocab_size)
        return Draw(
            row=row,
            logprobs=_list_length(params.logprobs, vocab_size),
            top_k=min(max(params.top_k, 0), vocab_size),
            temperature=params.temperature,
            top_p=params.top_p,
            min_p=params.min_p,
            seed=self.seed,
            adjustments=self._adjustments(drafts),
            mask=mask,
        )

    def _adjustments(self, drafts: Sequence[int]) -> NDArray[np.void] | None:
        params, request = self.params, self.request
        parts = []
        if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
            self._penalties = self._penalties or Penalties(params, request)
            parts.append(self._penalties.after(drafts))
        if self._biases is not None:
            parts.append(self._biases)
        if len(request.tokens) + len(drafts) - request.prompt_length < params.min_tokens:
            parts.append(adjustments(np.fromiter(request.stop_tokens, np.int32), 1, -np.inf))
        if self.bad_words:
            start = max(request.prompt_length, len(request.tokens) - self.bad_words.context)
            if banned := self.bad_words.banned_after([*request.tokens[start:], *drafts]):
                parts.append(adjustments(np.fromiter(banned, np.int32), 1, -np.inf))
        return np.concatenate(parts) if parts else None


def _list_length(logprobs: int | None, vocab_size: int) -> int:
    if logprobs is None:
        return -1
    return vocab_size if logprobs == -1 else min(logprobs, vocab_size)
