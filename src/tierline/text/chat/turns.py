"""Turns a conversation into all that the model's next turn needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, get_args

from tierline.config.sampling import SamplingParams
from tierline.errors import InputError
from tierline.text.chat.abilities import Abilities, abilities_of
from tierline.text.chat.conversation import Conversation, Effort, function_of
from tierline.text.chat.detection import call_formats, reasoning_format
from tierline.text.chat.fitting import Fitting
from tierline.text.chat.formats import FALLBACK, HERMES, CallFormat, ReasoningFormat, parts_of
from tierline.text.chat.grammar import reply_grammar
from tierline.text.chat.reader import ReplyFormat, ReplyReader
from tierline.text.chat.thinking import ReasoningWatch
from tierline.text.grammar.matcher import Source
from tierline.text.tokenizer import Tokenizer

_SWITCHES = "enable_thinking", "thinking"  # templates read one or the other
_TAIL_TOKENS = 32


@dataclass(frozen=True)
class Turn:
    prompt: str  # with the template's own special tokens
    params: SamplingParams
    reply: ReplyFormat
    markers: Mapping[str, int]  # special tokens that the reader has to see in the text
    reasoning: ReasoningWatch | None
    grammar: Source | None
    is_free_text: bool  # whether the grammar, if there is one, allows any answer

    def reader(self) -> ReplyReader:
        return ReplyReader(self.reply)

    @property
    def make_stop_check(self) -> Callable[[], Callable[[str], bool]] | None:
        needed = self.reply.single and not self.reply.forced
        return (lambda: self.reader().ends_with) if needed else None


class _Formats(NamedTuple):
    able: Abilities
    calls: tuple[CallFormat, ...]  # none if the template asks for a format that we do not know
    reasoning: ReasoningFormat | None


def _functions(conversation: Conversation) -> dict[str, Mapping[str, Any]]:
    """Those that may be called, by name."""
    functions = {}
    for function in map(function_of, conversation.tools):
        # Some templates take tools in forms of their own, such as Python's source.
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            functions[function["name"]] = function
    allowed = conversation.allowed_tools
    if conversation.tool_choice == "none":
        return {}
    if set(allowed or ()) - functions.keys() or (
        conversation.tool_choice == "required" and not (functions if allowed is None else allowed)
    ):
        raise InputError("tool_choice asks for a function that tools lacks")
    return functions if allowed is None else {name: functions[name] for name in allowed}


def _nearest_effort(effort: Effort, known: Sequence[str]) -> str:
    levels = get_args(Effort)
    return min(known or [effort], key=lambda level: abs(levels.index(level) - levels.index(effort)))


def _thinking(conversation: Conversation) -> bool | None:
    if conversation.thinking is None and conversation.effort:
        return conversation.effort != "none"
    return conversation.thinking


def _is_open(tail: str, form: ReasoningFormat) -> bool:
    return tail.rfind(form.opening) > tail.rfind(form.closing)


class Chat:
    """A model's way of holding conversations. It may be used on any thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        default_values: Mapping[str, Any] | None = None,
    ) -> None:
        """`template` replaces the checkpoint's, and `default_values` are for its variables."""
        self._tokenizer, self._template = tokenizer, template
        self._parsers = tool_call_parser, reasoning_parser
        self._default_values = default_values or {}
        self._formats = lru_cache(maxsize=2)(self._find_formats)

    def can_read_calls(self) -> bool:
        return bool(self._formats(self._source(with_tools=True)).calls)

    def prompt(self, conversation: Conversation) -> str:
        source = self._source(bool(conversation.tools))
        able, calls, reasoning = self._formats(source)
        messages, tools = conversation.messages, conversation.tools
        if messages and not conversation.as_given:
            fitting = Fitting(source, able, (*calls, FALLBACK)[0], reasoning)
            messages, tools = fitting.messages(conversation), fitting.tools(tools)
        values = {
            "tools": tools or None,
            "documents": conversation.documents or None,
            "add_generation_prompt": conversation.add_generation_prompt,
            **self._values(conversation, reasoning),
        }
        continues = conversation.continue_final_message
        return self._tokenizer.chat_template.render(messages, source, values, continues)

    def turn(self, conversation: Conversation, params: SamplingParams) -> Turn:
        functions, prompt = _functions(conversation), self.prompt(conversation)
        _, calls, reasoning = self._formats(self._source(bool(conversation.tools)))
        forced, answer = conversation.tool_choice == "required", params.structured_outputs
        if forced and answer:
            raise InputError("a forced call leaves no answer for structured output; drop one")
        calls = (calls or ((FALLBACK,) if forced else ())) if functions else ()
        strict = {name for name, f in functions.items() if calls and (forced or f.get("strict"))}
        is_open, may_reason = self._reasoning_after(prompt, conversation, reasoning)
        reply = ReplyFormat(
            reasoning,
            is_open,
            calls[:1] if strict or answer else calls,  # a grammar has only the usual variant
            {name: function.get("parameters") or {} for name, function in functions.items()},
            single=bool(calls) and not conversation.parallel_calls,
            forced=forced,
        )
        markers, grammar = self._markers(reply), None
        if strict or answer:
            grammar = reply_grammar(reply, strict, answer, may_reason, markers)
        changes: dict[str, Any] = {}
        is_off = self._values(conversation, reasoning).get("enable_thinking") is False
        # Not every template has a switch. Its own values are for the template alone.
        is_off = is_off and not conversation.template_values.keys() & _SWITCHES
        if may_reason and is_off and params.thinking_token_budget is None:
            changes["thinking_token_budget"] = 0
        if calls and (stop := self._tokenizer.added_tokens.get(calls[0].stop)) is not None:
            changes["stop_token_ids"] = [*params.stop_token_ids, stop]
        watch = self._watch(reasoning, is_open) if reasoning else None
        params = params.model_copy(update=changes)
        return Turn(prompt, params, reply, markers, watch, grammar, not (forced or answer))

    def watch_after(self, prompt: Sequence[int]) -> ReasoningWatch | None:
        """For a prompt that the caller has written."""
        source = self._template or self._tokenizer.chat_template.source(with_tools=False) or ""
        form = reasoning_format(self._parsers[1], source, self._tokenizer.response_template)
        tail = self._tokenizer.decode(prompt[-_TAIL_TOKENS:], False).rstrip()
        return self._watch(form, tail.endswith(form.opening)) if form else None

    def _source(self, with_tools: bool) -> str:
        return self._tokenizer.chat_template.chosen(self._template, with_tools)

    def _find_formats(self, source: str) -> _Formats:
        tokenizer, declared = self._tokenizer, self._tokenizer.response_template
        able = abilities_of(tokenizer.chat_template, source)
        calls = call_formats(self._parsers[0], source, declared)
        if not able.tools:
            # Distilled models keep their teacher's template, without the tokens of its calls.
            is_meant = calls and (
                self._parsers[0] != "auto" or declared or calls[0].trigger in tokenizer.added_tokens
            )
            calls = calls if is_meant and calls[0] is not HERMES else (FALLBACK,)
        return _Formats(able, calls, reasoning_format(self._parsers[1], source, declared))

    def _values(self, conversation: Conversation, form: ReasoningFormat | None) -> dict[str, Any]:
        """The server's defaults, then the request's fields, and then its own values."""
        asked: dict[str, Any] = {}
        if (thinking := _thinking(conversation)) is not None:
            asked["enable_thinking"] = thinking
        if effort := conversation.effort:
            asked["reasoning_effort"] = _nearest_effort(effort, form.efforts if form else ())
        values: dict[str, Any] = {}
        unasked = {} if conversation.thinks_unasked else {"enable_thinking": False}
        for layer in unasked, self._default_values, asked, conversation.template_values:
            switches = [layer[name] for name in _SWITCHES if isinstance(layer.get(name), bool)]
            values |= dict.fromkeys(_SWITCHES, switches[0]) if switches else {}
            values |= layer
        return values

    @staticmethod
    def _reasoning_after(
        prompt: str, conversation: Conversation, form: ReasoningFormat | None
    ) -> tuple[bool, bool]:
        """Whether the prompt leaves reasoning open, and whether the reply may have any."""
        if form is None:
            return False, False
        if conversation.continue_final_message:
            is_open = _is_open(str(conversation.messages[-1].get("content")), form)
            return is_open, is_open
        tail = prompt[-256:].rstrip()
        return tail.endswith(form.opening), not tail.endswith(form.closing)

    def _markers(self, reply: ReplyFormat) -> dict[str, int]:
        tokenizer, forms = self._tokenizer, filter(None, (reply.reasoning, *reply.calls))
        parts = (part for form in forms for text in form.literals() for part in parts_of(text))
        found = {part: tokenizer.added_tokens.get(part, -1) for part in parts}
        return {tag: token for tag, token in found.items() if token in tokenizer.special_tokens}

    def _watch(self, form: ReasoningFormat, is_open: bool) -> ReasoningWatch:
        closing = self._tokenizer.encode(form.closing, add_special_tokens=False)
        spelling = self._tokenizer.spelling
        return ReasoningWatch(form, spelling, closing, "within" if is_open else "before")
