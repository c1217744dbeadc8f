"""Checks a request against the model, and works out what the engine is to do for it."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from tierline.config.sampling import SamplingParams
from tierline.errors import InputError, shown
from tierline.runtime import Runtime
from tierline.server.errors import ApiError
from tierline.server.options import MAX_SCHEMA_BYTES, MAX_SCORES, ServerOptions
from tierline.server.parsing import excess_of
from tierline.server.schemas import Sampling
from tierline.text.chat.conversation import Conversation, function_of
from tierline.text.chat.turns import Chat, Turn
from tierline.text.grammar.compiler import Compiler, Grammar
from tierline.text.grammar.matcher import Source
from tierline.text.grammar.rules import answer_grammar
from tierline.text.tokenizer import Tokenizer

_PASSED_ON = SamplingParams.model_fields.keys() & set(Sampling.__struct_fields__)
_OWN_VALUES = {"messages", "tools", "add_generation_prompt", "continue_final_message"}


@dataclass
class PreparedRequest:
    """An HTTP request, checked and tokenised. Each prompt becomes a GenerationRequest."""

    request: Sampling
    model: str
    prompts: "Sequence[array[int]]"
    params: SamplingParams
    turn: Turn | None = None
    grammar: Grammar | None = None  # not yet compiled
    grammar_param: str = ""  # the field that asks for it
    spellings: Callable[[int], bytes] | None = None  # if the reply has scores

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n


def unenforceable(param: str, error: InputError) -> ApiError:
    return ApiError(f"{param} cannot be enforced: {error}", param)


def _too_long(reason: str) -> ApiError:
    # LiteLLM, LangChain and Claude Code know this error by its first words.
    return ApiError(f"prompt is too long: {reason}", code="context_length_exceeded")


def _check_size(schemas: Any, param: str) -> None:
    if len(msgspec.json.encode(schemas)) > MAX_SCHEMA_BYTES:
        raise ApiError(f"{param} has over {MAX_SCHEMA_BYTES} bytes of schema", param)


def _check(conversation: Conversation) -> None:
    if taken := _OWN_VALUES.intersection(conversation.template_values):
        raise ApiError(f"give {min(taken)} as a field of the request", "chat_template_kwargs")
    for message in conversation.messages:
        for call in message.get("tool_calls") or ():
            text = function_of(call).get("arguments")
            if isinstance(text, str) and (excess := excess_of(text.encode())):
                raise ApiError(f"arguments are {excess}", "messages")


class Preprocessor:
    """Its methods may take a while, and may be called on any thread."""

    def __init__(self, runtime: Runtime, options: ServerOptions, compiler: Compiler) -> None:
        self._runtime, self._options, self._compiler = runtime, options, compiler
        self.model, self.max_seq_len = runtime.model, runtime.loaded.max_seq_len

    def model_name(self, name: str | None) -> str:
        names = self._options.served_model_name
        if name and name not in names:
            message = f"the model {shown(name)} is not served here; use {names[0]}"
            raise ApiError(message, "model", 404, "model_not_found")
        return name or names[0]

    def tokenizer(self, purpose: str) -> Tokenizer:
        return self.model.require_tokenizer(purpose)

    def params(self, request: Sampling, limit: int | None = None, **own: Any) -> SamplingParams:
        """`own` are those that the protocol has other names for. `limit` is the last resort for
        `max_tokens`.
        """
        for name in "logprobs", "prompt_logprobs":
            if (own.get(name) or 0) > (most := self._options.max_logprobs):
                raise ApiError(f"at most {most} logprobs are listed (--max-logprobs)", name)
        if len(constraints := request.constraints()) > 1:
            first, second, *_ = constraints
            raise ApiError(f"{first} and {second} both constrain the output; give one", second)
        values = {name: getattr(request, name) for name in _PASSED_ON}
        values |= {"structured_outputs": next(iter(constraints.values()), None)}
        values |= {name: value for name, value in own.items() if value is not None}
        values.setdefault("max_tokens", self.model.sampling_defaults.get("max_tokens", limit))
        for name in "stop", "bad_words":
            texts = [values[name]] if isinstance(values[name], str) else values[name] or ()
            values[name] = list(filter(None, texts)) or None
        if request.top_p == 0:
            values |= {"top_p": None, "top_k": 1}
        return self.model.complete(SamplingParams(**values))

    def tokens(
        self, prompt: str | list[int], request: Sampling, outputs: int, add_special: bool
    ) -> "array[int]":
        """`outputs` is how many tokens the context must have room for after the prompt."""
        keep, length = request.truncate_prompt_tokens, self.max_seq_len
        at_least = len(prompt)
        if isinstance(prompt, str) and at_least > length:
            at_least //= self.tokenizer("a text prompt").longest_token
        if at_least > length and not keep:
            raise _too_long(f"it is over max_seq_len ({length} tokens)")
        tokens = self.model.prompt_tokens(prompt, add_special)[-(keep or 0) :]
        if reason := self._runtime.refusal(len(tokens), outputs or 1):
            raise _too_long(reason)
        return tokens

    def prompt(self, conversation: Conversation) -> str:
        _check(conversation)
        return self._chat.prompt(conversation)

    def completion(
        self, request: Sampling, prompts: "Sequence[array[int]]", params: SamplingParams
    ) -> PreparedRequest:
        prepared = self._prepare(request, prompts, params)
        if params.structured_outputs:
            [param] = request.constraints()
            _check_size(params.structured_outputs, param)
            self._constrain(prepared, answer_grammar(params.structured_outputs), param)
        return prepared

    def turn(
        self,
        request: Sampling,
        conversation: Conversation,
        params: SamplingParams,
        outputs: int | None,
        add_special: bool = False,
    ) -> PreparedRequest:
        """`outputs` is as for `tokens`. Beyond that, a reply ends where the context does."""
        _check(conversation)
        if conversation.tools and conversation.tool_choice == "auto":
            self._check_calls_can_be_read()
        choice = conversation.tool_choice
        functions = map(function_of, conversation.tools if choice != "none" else ())
        held = [f.get("parameters") for f in functions if choice == "required" or f.get("strict")]
        param = "tools" if held else next(iter(request.constraints()), "")
        _check_size([params.structured_outputs, held], param)
        turn = self._chat.turn(conversation, params)
        tokens = self.tokens(turn.prompt, request, outputs or params.min_tokens, add_special)
        prepared = replace(self._prepare(request, [tokens], turn.params), turn=turn)
        if turn.grammar:
            self._constrain(prepared, turn.grammar, param, turn.is_free_text)
        return prepared

    @cached_property
    def _chat(self) -> Chat:
        options = self._options
        return self.model.chat(options.chat_template, options.default_chat_template_kwargs)

    def _check_calls_can_be_read(self) -> None:
        if not self._chat.can_read_calls():
            raise ApiError(
                "tool_choice auto needs a known format of calls, but the chat template shows none;"
                " use required or name a function, or start the server with --tool-call-parser",
                "tool_choice",
            )

    def _prepare(
        self, request: Sampling, prompts: "Sequence[array[int]]", params: SamplingParams
    ) -> PreparedRequest:
        try:
            self._runtime.check_priority(request.priority or 0)
        except InputError as error:
            raise ApiError(str(error), "priority") from None
        prepared = PreparedRequest(request, self.model_name(request.model), prompts, params)
        scores = 0
        if params.logprobs is not None:
            tokens = prepared.choices * (params.max_tokens or self.max_seq_len)
            scores += tokens * (params.logprobs + 1)
        if params.prompt_logprobs is not None:
            scores += params.n * sum(map(len, prompts)) * (params.prompt_logprobs + 1)
        if scores > MAX_SCORES:
            message = f"the reply could hold over {MAX_SCORES} logprobs; lower max_tokens or n"
            raise ApiError(message, "logprobs")
        if scores:
            tokenizer = self.tokenizer("logprobs")
            try:
                prepared.spellings = self.model.token_table().tokens.__getitem__
            except InputError:
                prepared.spellings = lambda token: tokenizer.spelling(token).encode()
        return prepared

    def _constrain(
        self, prepared: PreparedRequest, source: Source, param: str, free_text: bool = False
    ) -> None:
        params = prepared.params
        if params.include_stop_str_in_output and not (free_text or params.stop):
            raise ApiError(f"an end token is no part of {param}", "include_stop_str_in_output")
        if params.ignore_eos or params.min_tokens:
            raise ApiError(f"{param} ends the output, so drop ignore_eos and min_tokens", param)
        try:
            prepared.grammar = self._compiler.open(source, self.model.token_table())
        except InputError as error:
            raise unenforceable(param, error) from None
        prepared.grammar_param = param
