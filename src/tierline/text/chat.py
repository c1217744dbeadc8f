"""Renders a conversation with a checkpoint's chat template, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tierline.errors import InputError, shown

Message = Mapping[str, Any]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes for HTML, which templates do not expect.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def check_syntax(source: str, origin: str) -> None:
    try:
        _compile(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        raise InputError(f"{origin} is not a chat template: {error}") from None


def with_plain_content(message: object) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"a message needs a role and content, but this is {shown(message)}")
    content = message.get("content")
    if isinstance(content, str):
        return message
    if content is None and message.get("tool_calls"):
        return {**message, "content": ""}
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return {**message, "content": "\n".join(part["text"] for part in content)}
    raise InputError(f"a message's content must be text or text parts, not {shown(content)}")


class ChatTemplate:
    def __init__(self, source: object, special_tokens: Mapping[str, str]) -> None:
        """`source` is one template, or a list of named ones as tokenizer_config.json holds them."""
        named = source if isinstance(source, list) else [{"name": "default", "template": source}]
        self._sources: dict[Any, Any] = {
            entry.get("name"): entry.get("template") for entry in named if isinstance(entry, dict)
        }
        self._special_tokens = special_tokens

    def source(self, with_tools: bool) -> str | None:
        source = (with_tools and self._sources.get("tool_use")) or self._sources.get("default")
        return source if isinstance(source, str) else None

    def render(
        self, messages: Sequence[Message], source: str | None, values: Mapping[str, Any]
    ) -> str:
        """`source`, if given, replaces the checkpoint's template."""
        source = source or self.source(bool(values.get("tools")))
        if not isinstance(source, str):
            raise InputError("the model has no chat template; pass chat_template, or use generate")
        if not messages:
            raise InputError("a conversation needs at least one message")
        plain = [with_plain_content(message) for message in messages]
        try:
            return _compile(source).render({**self._special_tokens, **values, "messages": plain})
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the chat template failed: {error}") from None
