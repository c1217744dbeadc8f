"""Signals as events that a loop can wait for."""

import contextlib
import os
import signal
import time

FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
STOPPING = FORWARDED[:3]
# A launcher signals every rank, and each passes that on. The command is to hear it once.
_ECHO_SECONDS = 1.0


class Signals:
    """Catches the forwarded signals from now on. Make it on the main thread."""

    def __init__(self) -> None:
        self._reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        for number in FORWARDED:
            signal.signal(number, lambda number, frame: None)

    def fileno(self) -> int:
        return self._reader

    def take(self) -> list[int]:
        with contextlib.suppress(BlockingIOError):
            return list(os.read(self._reader, 256))
        return []


class EchoFilter:
    def __init__(self) -> None:
        self._last: dict[int, float] = {}

    def is_new(self, number: int) -> bool:
        now = time.monotonic()
        if now - self._last.get(number, -_ECHO_SECONDS) < _ECHO_SECONDS:
            return False
        self._last[number] = now
        return True


def exit_status(return_code: int) -> int:
    """As a shell gives it."""
    return 128 - return_code if return_code < 0 else return_code


def ending(return_code: int) -> str:
    if return_code >= 0:
        return f"exited with status {return_code}"
    hint = ", perhaps for lack of memory" if return_code == -signal.SIGKILL else ""
    return f"was killed by signal {-return_code} ({signal.strsignal(-return_code)}){hint}"
