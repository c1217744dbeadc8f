"""Errors whose message is meant for the user: each names a cause and a cure."""

import re


class TierlineError(Exception):
    """The base of every error that Tierline raises on purpose."""


class InputError(TierlineError, ValueError):
    """A setting, file, prompt or checkpoint that cannot be used."""


class EngineError(TierlineError, RuntimeError):
    """The engine has failed or has been shut down."""


def without_passwords(text: str) -> str:
    """Those in URLs."""
    return re.sub(r"(?<=://)[^\s'\",]{1,999}@|(?<=password=)[^\s'\",&]+", "***", text)


def shown(value: object, limit: int = 60) -> str:
    """A user's value as it appears in a message: quoted, escaped and short."""
    text = without_passwords(repr(value)[:9999])
    return text if len(text) <= limit else text[: limit - 3] + "..."
