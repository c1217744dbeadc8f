"""The one record in which a caller asks for text, and the scheduler's requests that it becomes."""

import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tierline.config.retention import KvCacheRetentionConfig
from tierline.config.sampling import SamplingParams
from tierline.core.request import Request
from tierline.core.retention import Claim, Retention
from tierline.outputs import FinishReason
from tierline.text.chat.turns import Turn
from tierline.text.grammar.compiler import Guide


class ChoiceObserver(Protocol):
    """Hears of one choice on the engine's thread, whether or not anyone reads its output."""

    def on_token(self) -> None: ...

    def on_finish(self, reason: FinishReason, queued_ns: int, started_ns: int | None) -> None:
        """Times are of `perf_counter_ns`. A choice that no step ran has not started."""


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """One prompt, which has `params.n` choices."""

    tokens: "array[int]"  # from `Model.prompt_tokens`
    params: SamplingParams  # from `Model.complete`
    prompt: str | None = None  # its text, which outputs repeat
    streaming: bool = False
    on_progress: Callable[[], None] | None = None  # there is a new output; on the engine's thread

    use_cache: bool = True  # if not, it neither reuses blocks nor leaves any
    cache_salt: str | None = None
    retention: KvCacheRetentionConfig | None = None
    priority: int = 0  # lower is more urgent; see `Runtime.check_priority`

    guides: Sequence[Guide] = ()  # for structured output, one for each choice
    turn: Turn | None = None  # if the prompt is a conversation's
    make_observer: Callable[[], ChoiceObserver] | None = None  # called once for each choice


def _claim(priority: int, milliseconds: float | None) -> Claim:
    return Claim(priority, None if milliseconds is None else round(milliseconds * 1000))


def _retention(config: KvCacheRetentionConfig) -> Retention:
    ranges = tuple(
        (range(r.token_start, r.token_end or sys.maxsize), _claim(r.priority, r.duration_ms))
        for r in config.token_range_retention_configs
    )
    return Retention(ranges, _claim(config.decode_retention_priority, config.decode_duration_ms))


def scheduler_requests(
    request: GenerationRequest,
    ids: Iterator[int],
    max_seq_len: int,
    stop_tokens: frozenset[int],
    root: bytes | None,
) -> list[Request]:
    """One for each choice. Only the first scores the prompt."""
    tokens, params = request.tokens, request.params
    room = max_seq_len - len(tokens)
    retention = _retention(request.retention) if request.retention else None
    return [
        Request(
            next(ids),
            tokens[:],
            len(tokens) + min(params.max_tokens or room, room),
            stop_tokens,
            scores_prompt=params.prompt_logprobs is not None and index == 0,
            root=root,
            retention=retention,
            priority=request.priority,
        )
        for index in range(params.n)
    ]
