"""The value of max_step_time: a time, or a multiple of a step that only generates."""

import re
from typing import NamedTuple

SERVER_STEP_TIME = "5x"
_NANOSECONDS = {"ms": 1e6, "s": 1e9}


class StepTime(NamedTuple):
    amount: float
    unit: str

    def nanoseconds(self, generating_ns: float) -> float:
        return self.amount * _NANOSECONDS.get(self.unit, generating_ns)


def parse_step_time(text: str) -> StepTime | None:
    if text in ("auto", "off"):
        return None
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?(x|ms|s)", text)
    if not match or float(match[1]) <= (match[2] == "x"):
        raise ValueError("it should be a time such as 100ms, a multiple above 1 such as 6x, or off")
    return StepTime(float(match[1]), match[2])
