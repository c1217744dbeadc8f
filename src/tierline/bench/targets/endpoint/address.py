"""Where a server is, and the secrets that go there and nowhere else."""

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from tierline.errors import InputError

_CHAT, _COMPLETIONS = "/chat/completions", "/completions"
_SHORTEST_SECRET = 4  # hiding anything shorter would only garble the text


def _in_any_quoting(character: str) -> str:
    escaped = "".join(f"%{byte:02x}" for byte in character.encode(errors="replace"))
    return f"(?:{'[+ ]' if character in '+ ' else re.escape(character)}|(?i:{escaped}))"


@dataclass(frozen=True)
class Address:
    base: str  # without credentials or a query, so fit for reports
    chat: bool
    query: str = field(repr=False)
    authorization: str | None = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def of(cls, url: str, key: str | None, flag: str = "--endpoint") -> "Address":
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise InputError(f"{flag} should be a URL, such as http://127.0.0.1:8000") from None
        if key and not re.fullmatch("[!-~]+", key := key.strip()):
            raise InputError("the API key has characters that a header cannot carry")
        path = parts.path.rstrip("/")
        root = path.removesuffix(_CHAT).removesuffix(_COMPLETIONS)
        if root == path and not re.search(r"/v\d\w*(/|$)", path):
            root += "/v1"
        secrets = [key or "", *(unquote(pair.partition("=")[2]) for pair in parts.query.split("&"))]
        authorization = key and f"Bearer {key}"
        if parts.username is not None:
            user, password = unquote(parts.username), unquote(parts.password or "")
            encoded = base64.b64encode(f"{user}:{password}".encode()).decode()
            authorization, secrets = f"Basic {encoded}", [*secrets, encoded, password or user]
        base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{root}"
        hidden = tuple(secret for secret in secrets if len(secret) >= _SHORTEST_SECRET)
        return cls(base, path.endswith(_CHAT), parts.query, authorization or None, hidden)

    @property
    def route(self) -> str:
        return _CHAT if self.chat else _COMPLETIONS

    @property
    def label(self) -> str:
        """Where the requests go, without any secret."""
        return self.base + self.route

    def url(self, route: str) -> str:
        return self.base + route + (f"?{self.query}" if self.query else "")

    def redact(self, text: str) -> str:
        """Servers quote keys in their errors."""
        for secret in sorted(self.secrets, key=len, reverse=True):
            text = re.sub("".join(map(_in_any_quoting, secret)), "[hidden]", text)
        return text
