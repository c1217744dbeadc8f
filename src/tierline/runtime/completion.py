"""Collects one completion's tokens, text and scores from the engine's updates."""

from collections.abc import Callable, Sequence

from tierline.backends.interface import Score
from tierline.config.sampling import SamplingParams
from tierline.engine.job import Update
from tierline.outputs import CompletionOutput, FinishReason, Logprob
from tierline.text.detokenizer import Detokenizer, StopText
from tierline.text.tokenizer import Tokenizer

# Takes each new piece of an output's text, and says whether the output is to stop there.
Ending = Callable[[str], bool]


class Completion:
    def __init__(
        self,
        index: int,
        prompt: Sequence[int],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        ending: Ending | None,
    ) -> None:
        self.token_ids: list[int] = []
        self.prompt_logprobs: list[dict[int, Logprob] | None] = [None]
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self._index = index
        self._params = params
        self._tokenizer = tokenizer
        self._ending = ending
        self._stop_reason: str | int | None = None
        self._logprobs: list[dict[int, Logprob]] = []
        self._cumulative_logprob = 0.0
        self._text = StopText(params.stop, params.include_stop_str_in_output)
        self._detokenizer = (
            Detokenizer(tokenizer, prompt, params.skip_special_tokens) if tokenizer else None
        )

    def take(self, update: Update) -> None:
        params, token = self._params, update.token
        self.finish_reason, self.error = update.finish_reason, update.error
        self.prompt_logprobs += map(self._by_token, update.prompt_scores)
        stopped = update.finish_reason == "stop"
        if token is not None:
            self.token_ids.append(token)
            if stopped and token in params.stop_token_ids:
                self._stop_reason = token
            if update.scores:
                self._logprobs.append(self._by_token(update.scores))
                self._cumulative_logprob += update.scores[0][1]
        if self._detokenizer is None:
            return
        spelt = not stopped or params.include_stop_str_in_output
        piece = self._detokenizer.add(token) if token is not None and spelt else ""
        if self.finish_reason:
            piece += self._detokenizer.flush()
        may_stop = token is not None and len(self.token_ids) > params.min_tokens
        if (stop := self._text.append(piece, may_stop)) is not None:
            self.finish_reason, self._stop_reason = "stop", stop
        elif self._ending and self._ending(piece) and may_stop:
            self.finish_reason = "stop"

    def output(self, previous: CompletionOutput | None) -> CompletionOutput:
        text = self._text.text if self.finish_reason else self._text.settled()
        scored = self._params.logprobs is not None
        return CompletionOutput(
            index=self._index,
            text=text,
            token_ids=list(self.token_ids),
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            logprobs=list(self._logprobs) if scored else None,
            cumulative_logprob=self._cumulative_logprob if scored else None,
            text_diff=text[len(previous.text) if previous else 0 :],
            token_ids_diff=self.token_ids[len(previous.token_ids) if previous else 0 :],
        )

    def _by_token(self, scores: Sequence[Score]) -> dict[int, Logprob]:
        tokenizer = self._tokenizer
        return {
            token: Logprob(logprob, rank, tokenizer.spelling(token) if tokenizer else None)
            for token, logprob, rank in scores
        }
