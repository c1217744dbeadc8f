"""Ends a reply's reasoning when it has had its tokens."""

import copy
from collections.abc import Sequence

from tierline.core.request import Request
from tierline.text.chat.thinking import ReasoningWatch


class ThinkingBudget:
    def __init__(self, watch: ReasoningWatch, tokens: int, request: Request) -> None:
        self._watch, self._budget, self._request = copy.copy(watch), tokens, request
        self._seen = request.prompt_length

    def narrowed(self, mask: bytes | None, drafts: Sequence[int], vocab_size: int) -> bytes | None:
        """The mask for the token after these drafts. A grammar may first finish a character."""
        self._watch.extend(self._request.tokens[self._seen :])
        self._seen = len(self._request.tokens)
        watch = copy.copy(self._watch) if drafts else self._watch
        watch.extend(drafts)
        if (forced := watch.forced_token(self._budget)) is None or forced >= vocab_size:
            return mask
        byte, bit = forced // 8, 1 << forced % 8
        if mask and not mask[byte] & bit:
            return mask
        only = bytearray(-(-vocab_size // 8))
        only[byte] = bit
        return bytes(only)
