"""The server's own settings, and its limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_HEAD_BYTES = 64 << 10  # a request's line and headers, and likewise its trailers
MAX_PIPELINED = 32  # unanswered requests on one connection
MAX_NESTING = 64
MAX_CONTAINERS = 1 << 18  # arrays and objects in a body; no other thread runs while they are made
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_SCHEMA_BYTES = 64 << 10  # all that one request's output is held to
MAX_TOOLS = 128
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
MAX_BAD_WORDS = 1024  # each as long as a stop string at most
MAX_LISTED_TOKENS = 4096  # in logit_bias or stop_token_ids
MAX_SCORES = 1 << 22  # log-probabilities in one reply


@dataclass(frozen=True)
class ServerOptions:
    served_model_name: tuple[str, ...]  # the first is the one that metrics carry
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: tuple[str, ...] = field(default=(), repr=False)
    data_parallel_size: int = 1
    router_policy: str | None = None
    public_metrics: bool = False
    chat_template: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] | None = None
    allowed_origins: tuple[str, ...] = ()
    root_path: str = ""
    strict_requests: bool = False
    response_store_size: int = 64 << 20
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    max_body_size: int = 4 << 20
    max_queued_requests: int = 1024
    max_logprobs: int = 20
    client_timeout: float = 60.0
    stall_timeout: float = 120.0
    shutdown_timeout: float = 20.0
    disable_log_requests: bool = False
    record_trace: str | None = None
