"""Joins the rows of a file into conversations, by their session ids or their parent links."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tierline.bench.workloads.sample import Sample
from tierline.bench.workloads.table_rows import TableRow
from tierline.bench.workloads.traces.numbers import any_number, number, whole
from tierline.bench.workloads.traces.rows import bare_name, cell
from tierline.errors import InputError, shown

_LONGEST_DELAY_MS = 1e9


def delay_of(row: Mapping[str, Any]) -> float:
    """In seconds. Files give it in milliseconds, as aiperf's do."""
    if (given := cell(row, "delay")) in (None, ""):
        return 0
    delay = number(given, "," if isinstance(row, TableRow) and row.decimal_comma else ".")
    delay = any_number(given) if delay is None else delay
    if delay is None or not 0 <= delay <= _LONGEST_DELAY_MS:
        raise InputError(f"delay is {shown(given)}; give milliseconds, from 0 to a billion")
    return delay / 1000


def _name(row: Mapping[str, Any], key: str) -> str | None:
    if (given := cell(row, key)) in (None, ""):
        return None
    if type(name := whole(given)) not in (int, str):
        raise InputError(f"{key} is {shown(given)}; give a text or a whole number")
    return str(name)


class Sessions:
    def __init__(self) -> None:
        self._lengths: dict[str, int] = {}  # of each session so far, with its last answer
        self._ends: dict[str, str] = {}  # the session that each chat_id is the last turn of
        self._linked = 0

    def of(self, row: Mapping[str, Any]) -> str | None:
        """Call it once for each row. A parent's second child starts a session of its own."""
        if (session := _name(row, "session_id")) is not None:
            return f"session {session}"
        is_linked = "parentchatid" in map(bare_name, row)
        if not is_linked or (chat := _name(row, "chat_id")) is None:
            return None
        self._linked += 1
        inherited = self._ends.pop(_name(row, "parent_chat_id") or "", None)
        self._ends[chat] = inherited or f"chat {self._linked}"
        return self._ends[chat]

    def has_begun(self, session: str | None) -> bool:
        return session in self._lengths

    def joined(
        self, session: str, samples: Sequence[Sample], delay: float, is_whole: bool
    ) -> list[Sample]:
        """The samples of one row. Unless it has its whole prompt, it adds to the history."""
        history = 0 if is_whole else self._lengths.get(session, 0)
        turns = [
            replace(sample, session=session, history_tokens=history + sample.history_tokens)
            for sample in samples
        ]
        if delay:
            turns[0] = replace(turns[0], delay=delay)
        self._lengths[session] = turns[-1].length
        return turns
