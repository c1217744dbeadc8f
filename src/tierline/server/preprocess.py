"""Checks a request against the model, and works out what the engine is to do for it."""

import threading
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec import UNSET

from tierline.config.sampling import SamplingParams
from tierline.errors import InputError, shown
from tierline.runtime import Runtime
from tierline.server.errors import ApiError
from tierline.server.openai import grammars
from tierline.server.openai.conversation import Conversations
from tierline.server.openai.logprobs import Spellings, TextOffsets
from tierline.server.openai.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    NamedTool,
    Request,
    Sampling,
    TokenizeRequest,
)
from tierline.server.options import MAX_CHOICES, MAX_SCHEMA_BYTES, MAX_SCORES, ServerOptions
from tierline.text.grammar.compiler import Compiler, Grammar
from tierline.text.grammar.matcher import Source
from tierline.text.grammar.token_table import TokenTable
from tierline.text.tokenizer import Tokenizer
from tierline.text.tool_calls import OPEN_TAG, CallLines, CallReader, TaggedCalls

_DEFAULT_COMPLETION_TOKENS = 16
_PASSED_ON = SamplingParams.model_fields.keys() & set(Sampling.__struct_fields__)
_TOO_LONG = "context_length_exceeded"


class Prompt(NamedTuple):
    tokens: "array[int]"
    echo: str = ""
    # For a completion with scores: where the prompt's tokens start in the text, and the output's.
    echo_offsets: Sequence[int] = ()
    output_offsets: TextOffsets | None = None


@dataclass
class PreparedRequest:
    """An HTTP request, checked and tokenised. Each prompt becomes a GenerationRequest."""

    request: Sampling
    model: str
    prompts: list[Prompt]
    params: SamplingParams
    grammar: Grammar | None = None  # not yet compiled
    grammar_param: str = ""  # the field that asks for it
    call_reader: Callable[[], CallReader] | None = None
    make_stop_check: Callable[[], Callable[[str], bool]] | None = None
    spellings: Spellings | None = None  # if the reply has scores

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.params.n


def unenforceable(param: str, error: InputError) -> ApiError:
    return ApiError(f"{param} cannot be enforced: {error}", param)


class Preprocessor:
    """Its methods may take a while, and may be called on any thread."""

    def __init__(self, runtime: Runtime, options: ServerOptions, compiler: Compiler) -> None:
        self._runtime, self._model, self._options = runtime, runtime.model, options
        self._compiler, self._max_seq_len = compiler, runtime.loaded.max_seq_len
        self._table: TokenTable | None = None
        self._building = threading.Lock()

    def model_name(self, name: str | None) -> str:
        names = self._options.served_model_name
        if name and name not in names:
            message = f"the model {shown(name)} is not served here; use {names[0]}"
            raise ApiError(message, "model", 404, "model_not_found")
        return name or names[0]

    def completion(self, request: CompletionRequest) -> PreparedRequest:
        given = request.prompt
        single = isinstance(given, str) or not given or isinstance(given[0], int)
        each: list[Any] = [given] if single else list(given)
        if len(each) * request.n > MAX_CHOICES:
            raise ApiError(f"the prompts times n are over {MAX_CHOICES}; send fewer", "prompt")
        if request.max_tokens == 0 and not request.echo:
            raise ApiError("max_tokens can be 0 only with echo", "max_tokens")
        limit = _DEFAULT_COMPLETION_TOKENS if request.max_tokens is UNSET else request.max_tokens
        params = self._params(
            request,
            max_tokens=1 if limit == 0 else limit,  # the reply drops that token
            logprobs=request.logprobs,
            prompt_logprobs=request.logprobs if request.echo else None,
        )
        prompts = []
        for prompt in each:
            if isinstance(prompt, int):
                raise ApiError("prompt mixes token ids with whole prompts", "prompt")
            tokens = self._tokens(prompt, request, request.max_tokens or params.min_tokens)
            prompts.append(Prompt(tokens))
        prepared = self._prepare(request, prompts, params)
        if request.echo or prepared.spellings:
            prepared.prompts = list(map(partial(self._with_text, request, params), prompts, each))
        if (schema := grammars.answer_schema(request.response_format)) is not None:
            self._constrain(prepared, grammars.for_answer(schema), "response_format")
        return prepared

    def chat(self, request: ChatRequest) -> PreparedRequest:
        limits = {request.max_completion_tokens, request.max_tokens} - {None, UNSET}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ; give one", "max_tokens")
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        logprobs = request.top_logprobs if request.logprobs else None
        params = self._params(request, max_tokens=next(iter(limits), None), logprobs=logprobs)
        conversations = self._conversations()
        text = conversations.render(request)
        tokens = self._tokens(text, request, params.max_tokens or params.min_tokens)
        prepared = self._prepare(request, [Prompt(tokens)], params)
        schema, choice = grammars.answer_schema(request.response_format), request.tool_choice
        if choice not in ("auto", "none"):
            if schema is not None:
                raise ApiError("a forced call leaves no answer for response_format", "tool_choice")
            self._force_calls(prepared, request)
        elif choice == "auto" and request.tools:
            self._allow_calls(prepared, request, schema, conversations)
        elif schema is not None:
            self._constrain(prepared, grammars.for_answer(schema), "response_format")
        return prepared

    def tokenize(self, request: TokenizeRequest) -> dict[str, Any]:
        self.model_name(request.model)
        tokenizer, text = self._tokenizer("/tokenize"), request.prompt
        if (text is None) == (request.messages is None):
            raise ApiError("give either prompt or messages", "prompt")
        if text is not None and (request.tools or request.chat_template_kwargs):
            raise ApiError("tools and chat_template_kwargs need messages", "prompt")
        special = request.add_special_tokens
        tokens = tokenizer.encode(
            self._conversations().render(request) if text is None else text,
            text is not None if special is None else special,
        )
        spelt = list(map(tokenizer.spelling, tokens)) if request.return_token_strs else None
        length = self._max_seq_len
        return {
            "count": len(tokens),
            "max_model_len": length,
            "tokens": tokens,
            "token_strs": spelt,
        }

    def detokenize(self, request: DetokenizeRequest) -> dict[str, Any]:
        self.model_name(request.model)
        tokens = self._model.checked_tokens(request.tokens, "tokens")
        return {"prompt": self._tokenizer("/detokenize").decode(tokens, False)}

    def _tokenizer(self, purpose: str) -> Tokenizer:
        return self._model.require_tokenizer(purpose)

    def _conversations(self) -> Conversations:
        return Conversations(self._tokenizer("chat").chat_template, self._options.chat_template)

    def _token_table(self) -> TokenTable:
        with self._building:
            self._table = self._table or TokenTable.of(
                self._tokenizer("structured output, or logprobs,"),
                self._model.vocab_size,
                self._model.end_tokens,
            )
            return self._table

    def _with_text(
        self, request: CompletionRequest, params: SamplingParams, prompt: Prompt, given: object
    ) -> Prompt:
        tokenizer, skip = self._tokenizer("echo"), params.skip_special_tokens
        text = given if isinstance(given, str) and not request.truncate_prompt_tokens else None
        echo = (text or tokenizer.decode(prompt.tokens, skip)) if request.echo else ""
        if params.logprobs is None:
            return Prompt(prompt.tokens, echo)
        if not request.echo:
            offsets = []
        elif text:
            offsets = tokenizer.offsets(text, request.add_special_tokens)
        else:
            offsets = list(map(TextOffsets(tokenizer, (), skip).add, prompt.tokens))
        following = TextOffsets(tokenizer, prompt.tokens, skip, len(echo))
        return Prompt(prompt.tokens, echo, offsets, following)

    def _params(self, request: Sampling, **overrides: Any) -> SamplingParams:
        if stream := request.stream_options:
            if not request.stream:
                raise ApiError("stream_options needs stream to be true", "stream_options")
            if stream.include_obfuscation:
                raise ApiError("include_obfuscation is not supported", "stream_options")
        if (overrides["logprobs"] or 0) > (most := self._options.max_logprobs):
            raise ApiError(f"at most {most} logprobs are listed (--max-logprobs)", "logprobs")
        values = {name: getattr(request, name) for name in _PASSED_ON} | overrides
        if request.top_p == 0:
            values |= {"top_p": None, "top_k": 1}
        return self._model.complete(SamplingParams(**values | {"stop": request.stop or None}))

    def _tokens(
        self, prompt: str | list[int], request: CompletionRequest | ChatRequest, outputs: int
    ) -> "array[int]":
        keep, length = request.truncate_prompt_tokens, self._max_seq_len
        at_least = len(prompt)
        if isinstance(prompt, str) and at_least > length:
            at_least //= self._tokenizer("a text prompt").longest_token
        if at_least > length and not keep:
            raise ApiError(f"the prompt is over max_seq_len ({length} tokens)", code=_TOO_LONG)
        tokens = self._model.prompt_tokens(prompt, request.add_special_tokens)[-(keep or 0) :]
        if reason := self._runtime.refusal(len(tokens), outputs or 1):
            raise ApiError(reason, code=_TOO_LONG)
        return tokens

    def _prepare(
        self, request: Sampling, prompts: list[Prompt], params: SamplingParams
    ) -> PreparedRequest:
        try:
            self._runtime.check_priority(request.priority or 0)
        except InputError as error:
            raise ApiError(str(error), "priority") from None
        prepared = PreparedRequest(request, self.model_name(request.model), prompts, params)
        if params.logprobs is None:
            return prepared
        scored = prepared.choices * (params.max_tokens or self._max_seq_len)
        if params.prompt_logprobs is not None:
            scored += params.n * sum(len(prompt.tokens) for prompt in prompts)
        if scored * (params.logprobs + 1) > MAX_SCORES:
            message = f"the reply could hold over {MAX_SCORES} logprobs; lower max_tokens or n"
            raise ApiError(message, "logprobs")
        tokenizer = self._tokenizer("logprobs")
        try:
            prepared.spellings = self._token_table().tokens.__getitem__
        except InputError:
            prepared.spellings = lambda token: tokenizer.spelling(token).encode()
        return prepared

    def _constrain(
        self, prepared: PreparedRequest, source: Source, param: str, free_text: bool = False
    ) -> None:
        stops = prepared.params.stop or set(prepared.params.stop_token_ids) - self._model.end_tokens
        if stops and not free_text:
            raise ApiError(f"a stop would cut short what {param} asks for; drop it", "stop")
        if prepared.params.include_stop_str_in_output and not free_text:
            raise ApiError(f"an end token is no part of {param}", "include_stop_str_in_output")
        if prepared.params.ignore_eos or prepared.params.min_tokens:
            raise ApiError(f"{param} ends the output, so drop ignore_eos and min_tokens", param)
        if len(msgspec.json.encode(source)) > MAX_SCHEMA_BYTES:
            raise ApiError(f"{param} has over {MAX_SCHEMA_BYTES} bytes of schema", param)
        try:
            prepared.grammar = self._compiler.open(source, self._token_table())
        except InputError as error:
            raise unenforceable(param, error) from None
        prepared.grammar_param = param

    def _force_calls(self, prepared: PreparedRequest, request: ChatRequest) -> None:
        functions, several = [t.function for t in request.tools or ()], request.parallel_tool_calls
        if isinstance(choice := request.tool_choice, NamedTool):
            functions, several = [f for f in functions if f.name == choice.function.name], False
        if not functions:
            raise ApiError("tool_choice asks for a function that tools lacks", "tool_choice")
        self._constrain(prepared, grammars.for_forced_calls(functions, several), "tools")
        prepared.call_reader = CallLines

    def _allow_calls(
        self,
        prepared: PreparedRequest,
        request: ChatRequest,
        schema: dict[str, Any] | None,
        conversations: Conversations,
    ) -> None:
        if not conversations.asks_for_tagged_calls():
            raise ApiError(
                f"tool_choice auto needs a chat template that asks for JSON in {OPEN_TAG} tags;"
                " use required or name a function, or start the server with --chat-template",
                "tool_choice",
            )
        functions = [tool.function for tool in request.tools or ()]
        if schema is not None or any(function.strict for function in functions):
            grammar = grammars.for_optional_calls(functions, schema, self._token_table())
            self._constrain(prepared, grammar, "tools", free_text=schema is None)
        tokenizer, params = self._tokenizer("tools"), prepared.params
        if OPEN_TAG not in tokenizer.decode(tokenizer.encode(OPEN_TAG, False)):
            params.skip_special_tokens = False
        names, single = {function.name for function in functions}, not request.parallel_tool_calls
        prepared.call_reader = partial(TaggedCalls, names, single)
        if single:
            prepared.make_stop_check = lambda: TaggedCalls(names, single).ends_with


def is_quick(request: Request) -> bool:
    """Whether preparing a small request needs no grammar and no vocabulary."""
    if not isinstance(request, CompletionRequest | ChatRequest):
        return True
    unscored = request.logprobs is None or request.logprobs is False
    return unscored and not (request.response_format or getattr(request, "tools", None))
