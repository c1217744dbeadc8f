"""A request's line in the log. It has only our own words, since a path could hold a key too."""

import time
from dataclasses import dataclass, field

from tierline.server.errors import ApiError
from tierline.server.reply import Reply

# The words of other servers' routes, which show what a client with the wrong URL was after.
_ROUTE_WORDS = frozenset(
    [
        "api",
        "v1",
        "v2",
        "v1beta",
        "openai",
        "anthropic",
        "chat",
        "completion",
        "completions",
        "responses",
        "messages",
        "models",
        "embed",
        "embeddings",
        "rerank",
        "score",
        "classify",
        "pooling",
        "moderations",
        "audio",
        "speech",
        "transcriptions",
        "images",
        "generations",
        "files",
        "batches",
        "conversations",
        "assistants",
        "realtime",
        "generate",
        "tags",
        "show",
        "props",
        "slots",
        "invocations",
        "cancel",
        "compact",
        "input_items",
        "input_tokens",
        "count_tokens",
        "health",
        "healthz",
        "metrics",
        "docs",
        "favicon.ico",
    ]
)


def masked(path: str) -> str:
    words = [word if word in _ROUTE_WORDS or not word else "*" for word in path.split("/")[:8]]
    return "/".join(words)


@dataclass(slots=True)
class RequestLog:
    id: str  # the client's X-Request-Id, or else ours
    arrived_ns: int = field(default_factory=time.perf_counter_ns)
    status: int = 0
    reply: Reply | None = None
    error: ApiError | None = None

    def line(self, method: str, path: str) -> str:
        seconds = (time.perf_counter_ns() - self.arrived_ns) / 1e9
        parts = [f"{method} {path} {self.status} in {seconds:.3f} s", f"id {self.id}"]
        if reply := self.reply:
            parts.append(
                f"{reply.id}, prompt {reply.prompt_tokens} ({reply.cached_tokens} cached),"
                f" output {reply.output_tokens}"
            )
        return ", ".join(parts) + (f": {self.error.loggable}" if self.error else "")
