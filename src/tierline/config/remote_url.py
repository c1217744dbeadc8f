"""The remote tier's URL and its secrets."""

import os
import re
from urllib.parse import urlsplit

from tierline.errors import InputError

PASSWORD_VARIABLE = "TIERLINE_REMOTE_CACHE_PASSWORD"
SECRET_VARIABLE = "TIERLINE_REMOTE_CACHE_SECRET"
_SHORTEST_SECRET = 16
_SCHEMES = "redis", "rediss", "valkey", "valkeys"
_FORMS = "redis://HOST:PORT, rediss://HOST:PORT or unix:///PATH"


def problem_with(url: str) -> str | None:
    """It never quotes the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        is_host = parts.hostname and parts.port != 0 and re.fullmatch(r"/?\d*", parts.path)
        is_socket = len(parts.path) > 1 and not parts.hostname
        is_whole = is_socket if parts.scheme == "unix" else is_host and parts.scheme in _SCHEMES
    except ValueError:
        is_whole = False
    if not is_whole:
        return f"should be {_FORMS}, with a password's special characters in %-escapes"
    return "has a # or white space; write those in %-escapes" if re.search(r"[#\s]", url) else None


def without_secrets(url: str) -> str:
    """Fit for logs and reports. Options go too, since they can hold a password."""
    if problem_with(url):
        return "(malformed)"
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def password() -> str | None:
    return os.environ.get(PASSWORD_VARIABLE, "").strip() or None


def secret() -> str | None:
    """An empty one is most often a secret that failed to load, and must not turn checks off."""
    if (given := os.environ.get(SECRET_VARIABLE)) is None:
        return None
    if len(given.strip()) < _SHORTEST_SECRET:
        raise InputError(f"{SECRET_VARIABLE} needs at least {_SHORTEST_SECRET} characters")
    return given.strip()
