"""A request's penalties, kept up to date token by token."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tierline.backends.interface import ADJUSTMENT
from tierline.config.sampling import SamplingParams
from tierline.core.request import Request


def adjustments(
    tokens: NDArray[np.integer], penalty: float, bias: float | NDArray[np.floating]
) -> NDArray[np.void]:
    records = np.empty(len(tokens), ADJUSTMENT)
    records["token"], records["penalty"], records["bias"] = tokens, penalty, bias
    return records


class Penalties:
    """There is one record for each distinct token, so a step's cost does not grow with the text."""

    def __init__(self, params: SamplingParams, request: Request) -> None:
        self._params, self._request = params, request
        self._seen = request.prompt_length
        penalised = request.tokens[: self._seen] if params.repetition_penalty != 1 else []
        tokens = np.unique(np.asarray(penalised, np.int32))
        self._records = adjustments(tokens, params.repetition_penalty, 0)
        self._counts = Counter[int]()  # in the output

    def after(self, drafts: Sequence[int]) -> NDArray[np.void]:
        """As if these followed the request's tokens, in token order. Valid until the next call."""
        tokens = self._request.tokens
        for token in tokens[self._seen :]:
            self._counts[token] += 1
            self._records = self._with_count(self._records, token, self._counts[token])
        self._seen = len(tokens)
        records = self._records.copy() if drafts else self._records
        for token, count in Counter(drafts).items():
            records = self._with_count(records, token, self._counts[token] + count)
        return records

    def _with_count(self, records: NDArray[np.void], token: int, count: int) -> NDArray[np.void]:
        params, place = self._params, int(np.searchsorted(records["token"], np.int32(token)))
        if place == len(records) or records["token"][place] != token:
            new = adjustments(np.array([token]), params.repetition_penalty, 0)
            records = np.insert(records, place, new)
        records["bias"][place] = -params.presence_penalty - params.frequency_penalty * count
        return records
