"""Where Tierline's notices go."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tierline.errors import InputError, shown

LEVELS = {
    "internal_error": logging.CRITICAL,
    "error": logging.ERROR,
    "warning": logging.WARNING,
    "info": logging.INFO,
    "verbose": logging.DEBUG,
    "debug": logging.DEBUG,
    "trace": logging.DEBUG,
}


def printable(text: str) -> str:
    """The text with control characters escaped, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up on each call, because a progress bar replaces sys.stderr while it runs.
            print(f"[tierline] {printable(self.format(record))}", file=sys.stderr)
        except (OSError, ValueError):
            self.handleError(record)


def show_logs(level: str | None = None) -> None:
    """Logs to standard error, unless the application has set up logging itself."""
    logger = logging.getLogger("tierline")
    if not logger.hasHandlers():
        logger.addHandler(_StderrHandler())
        logger.setLevel(logging.INFO)
    if level := level or os.environ.get("TIERLINE_LOG_LEVEL"):
        if level.lower() not in LEVELS:
            raise InputError(f"TIERLINE_LOG_LEVEL is {shown(level)}; use {', '.join(LEVELS)}")
        logger.setLevel(LEVELS[level.lower()])


@contextmanager
def only_warnings(logger: logging.Logger) -> Iterator[None]:
    """For many runs in a row: shows this logger's lines, and from the others each warning once."""
    said = set()

    def is_news(record: logging.LogRecord) -> bool:
        if record.name == logger.name or logger.isEnabledFor(logging.DEBUG):
            return True
        known = (message := record.getMessage()) in said
        said.add(message)
        return record.levelno >= logging.WARNING and not known

    handlers = logging.getLogger("tierline").handlers[:]
    for handler in handlers:
        handler.addFilter(is_news)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_news)
