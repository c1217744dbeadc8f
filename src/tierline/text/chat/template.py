"""Renders a conversation with a checkpoint's chat template, in a sandbox."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tierline.errors import InputError, shown
from tierline.textfile import read_text
from tierline.weights.model_files import ModelFiles

Message = Mapping[str, Any]

_MAX_TEMPLATE_CHARACTERS = 1 << 20
_MOST_SECONDS = 20
_TEMPLATE_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
# transformers always defines these, and templates test for none.
_DEFAULT_VALUES = {"tools": None, "documents": None, "add_generation_prompt": False}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_END_OF_PROMPT = "TIERLINE-CONTINUES-HERE"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes for HTML, which templates do not expect.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(source)


def _in_time(pieces: Iterator[str]) -> Iterator[str]:
    """Some templates take a time that grows with the square of the number of messages."""
    deadline = time.monotonic() + _MOST_SECONDS
    for piece in pieces:
        if time.monotonic() > deadline:
            raise TimeoutError(f"it took over {_MOST_SECONDS} seconds; send fewer messages")
        yield piece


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
    if content is None and (message.get("tool_calls") or message["role"] in ("assistant", "tool")):
        return {**message, "content": ""}
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return {**message, "content": "\n".join(part["text"] for part in content)}
    raise InputError(f"a message's content must be text or text parts, not {shown(content)}")


def as_templates_expect(message: Message) -> Message:
    """Without null fields, and with any reasoning under all of the names that templates read."""
    fields = {key: value for key, value in with_plain_content(message).items() if value is not None}
    if key := next((key for key in REASONING_KEYS if key in fields), None):
        return {**dict.fromkeys(REASONING_KEYS, fields[key]), **fields}
    return fields


def _by_name(source: object) -> dict[Any, Any]:
    """A JSON file holds one template, or several in a list or an object."""
    if isinstance(source, list):
        return {
            entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)
        }
    return source if isinstance(source, dict) else {"default": source}


class ChatTemplate:
    def __init__(
        self,
        source: object,
        special_tokens: Mapping[str, str],
        find_named: Callable[[str], str | None] = lambda name: None,
    ) -> None:
        """`source` is one template or several named ones. `find_named` looks for further ones."""
        self._sources, self._find_named = _by_name(source), find_named
        self._special_tokens = special_tokens

    def source(self, with_tools: bool) -> str | None:
        source = (with_tools and self._sources.get("tool_use")) or self._sources.get("default")
        return source if isinstance(source, str) else None

    def chosen(self, given: str | None, with_tools: bool) -> str:
        """`given` is a template, the name of one of the checkpoint's, or None for its default."""
        if given and _TEMPLATE_NAME.fullmatch(given):
            given = self._named(given)
        if source := given or self.source(with_tools):
            return source
        raise InputError(
            "the model has no chat template; give one as chat_template, or give a prompt in place"
            " of messages"
        )

    def render(
        self,
        messages: Sequence[Message],
        source: str | None,
        values: Mapping[str, Any],
        continue_final_message: bool = False,
    ) -> str:
        """`source` is as `chosen` takes it."""
        source = self.chosen(source, values.get("tools") is not None)
        if not messages:
            raise InputError("a conversation needs at least one message")
        plain = [as_templates_expect(message) for message in messages]
        values = {**_DEFAULT_VALUES, **self._special_tokens, **values, "messages": plain}
        if continue_final_message:
            if plain[-1].get("tool_calls"):
                raise InputError("a message with tool calls cannot be continued")
            plain[-1] = {**plain[-1], "content": plain[-1]["content"] + _END_OF_PROMPT}
            values["add_generation_prompt"] = False
        try:
            prompt = "".join(_in_time(_compile(source).generate(values)))
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the chat template failed: {error}") from None
        if continue_final_message and _END_OF_PROMPT not in prompt:
            raise InputError("the chat template leaves out the message that is to be continued")
        return prompt.rpartition(_END_OF_PROMPT)[0] if continue_final_message else prompt

    def _named(self, name: str) -> str:
        if not isinstance(source := self._sources.get(name) or self._find_named(name), str):
            raise InputError(f"the model has no chat template named {shown(name)}")
        return source


def _read_template(repository: ModelFiles, filename: str) -> str | None:
    path = repository.find(filename)
    return read_text(path, _MAX_TEMPLATE_CHARACTERS) if path else None


def _read_named(repository: ModelFiles, name: str) -> str | None:
    return _read_template(repository, f"additional_chat_templates/{name}.jinja")


def read_chat_template(
    repository: ModelFiles, config: Mapping[str, Any], special_tokens: Mapping[str, str]
) -> ChatTemplate:
    """Template files win over `config`, which is tokenizer_config.json."""
    sources = _by_name(
        _read_template(repository, "chat_template.jinja")
        or config.get("chat_template")
        or repository.read_json("chat_template.json").get("chat_template")
    )
    if for_tools := _read_named(repository, "tool_use"):
        sources = {**sources, "tool_use": for_tools}
    return ChatTemplate(sources, special_tokens, partial(_read_named, repository))
