"""How each family of models writes tool calls and reasoning.

These records are all that there is to a family: the reader of replies, the grammars, and the
writing of earlier calls into a prompt are derived from them.
"""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

# A marker is a tag such as <think> or [ARGS], which is often a single token.
_PART = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]|[\[\]]|<?[^\s<\[\]]+|<")
_SLOT = re.compile(r"(\$(?:name|arguments|object|id|skip))")


@cache
def parts_of(literal: str) -> tuple[str, ...]:
    """Its markers and words. A reader takes any white space before each."""
    return tuple(_PART.findall(literal))


@cache
def items_of(call: str) -> tuple[str, ...]:
    """Its slots, and the literal text between them."""
    return tuple(filter(None, _SLOT.split(call)))


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, and not as a JSON object."""

    before_key: str
    after_key: str
    after_value: str = ""
    between: str = ""
    # Bare strings end at `after_value`, and only a schema tells "1" from 1.
    strings: Literal["bare", "python", "fenced"] = "bare"
    fence: str = ""  # around a string that has no escapes


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are `before`, each `call` with `between` them, and `after`.

    The slots of `call` are $name, $arguments, $id, $skip (anything, up to the next marker), and
    $object (a JSON object that holds the name and the arguments).
    """

    call: str
    before: str = ""
    between: str = ""
    after: str = ""
    pairs: Pairs | None = None
    arguments_key: str = "arguments"  # in an $object
    several: bool = True  # whether the model can make several calls in one reply
    stop: str = ""  # a token with which it asks for the results
    sign: str = ""  # a pattern that shows the format in a chat template

    @property
    def trigger(self) -> str:
        """What a call starts with."""
        first = self.before or items_of(self.call)[0]
        return "{" if first == "$object" else parts_of(first)[0]

    @property
    def is_bare(self) -> bool:
        """Without a marker, calls can be told from text only at the start of a reply."""
        return self.trigger in ("{", "[")

    def literals(self) -> tuple[str, ...]:
        pairs = self.pairs
        inner = (pairs.before_key, pairs.after_key, pairs.after_value, pairs.fence) if pairs else ()
        return self.before, *items_of(self.call), self.after, *inner

    def spelling(self) -> tuple[str, ...]:
        """The items of a call as it is usually written, with no $object."""
        fields = f'"name": "$name", "{self.arguments_key}": $arguments'
        return items_of(self.call.replace("$object", f"{{{fields}}}"))


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    sign: str = ""
    after: str = ""  # follows the closing
    answer: str = ""  # leads every answer, with reasoning or without
    dropped: tuple[str, ...] = ()  # further markers that belong to no text
    recurs: bool = False  # whether reasoning can start again after other output
    in_content: bool = False  # whether its templates want earlier reasoning in the content
    efforts: tuple[str, ...] = ()  # the levels that the model knows, if it has any

    def literals(self) -> tuple[str, ...]:
        return self.opening, self.closing, self.after, self.answer, *self.dropped


def _listed(before: str, after: str = "", sign: str = "") -> CallFormat:
    return CallFormat("$object", f"{before}[", ", ", f"]{after}", sign=sign)


def _python(before: str, after: str, sign: str = "", between: str = ", ") -> CallFormat:
    pairs = Pairs("", "=", between=", ", strings="python")
    return CallFormat("$name($arguments)", before, between, after, pairs, sign=sign)


def _glm(gap: str, sign: str) -> CallFormat:
    pairs = Pairs("<arg_key>", f"</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    call = f"<tool_call>$name{gap}$arguments</tool_call>"
    return CallFormat(call, between=gap, pairs=pairs, stop="<|observation|>", sign=sign)


def _deepseek(body: str, between: str, sign: str) -> CallFormat:
    def marker(words: str) -> str:
        bar = "\N{FULLWIDTH VERTICAL LINE}"
        return f"<{bar}tool {words}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")

    call = marker("call begin") + body.replace("SEP", marker("sep")) + marker("call end")
    before, after = marker("calls begin"), marker("calls end")
    return CallFormat(call, before, between, after, sign=f"{re.escape(before)}{sign}")


def _harmony(call: str, sign: str = "") -> CallFormat:
    return CallFormat(f"{call}<|message|>$arguments", several=False, stop="<|call|>", sign=sign)


HERMES = CallFormat("<tool_call>\n$object\n</tool_call>", between="\n", sign="<tool_call>")
# What a model is asked for if its template has no format.
FALLBACK = CallFormat("<tool_call>$object</tool_call>", between="\n")
_LLAMA = CallFormat("$object", between="; ", arguments_key="parameters", several=False)
_GLM = _glm("", "</arg_key><arg_value>"), _glm("\n", "<arg_key>")

# By vLLM's names. A model may use any variant of its parser. Signs are tried in this order.
CALL_FORMATS: dict[str, tuple[CallFormat, ...]] = {
    "openai": (
        _harmony("<|channel|>commentary to=functions.$name <|constrain|>json", r"<\|channel\|>"),
        _harmony("<|channel|>commentary to=functions.$name$skip"),
        _harmony("<|channel|>analysis to=functions.$name$skip"),
        _harmony(" to=functions.$name$skip"),
    ),
    "gemma4": (
        CallFormat(
            "<|tool_call>call:$name{$arguments}<tool_call|>",
            pairs=Pairs("", ":", between=",", strings="fenced", fence='<|"|>'),
            stop="<|tool_response>",
            sign=r"<\|tool_call>",
        ),
    ),
    "deepseek_v3": (_deepseek("functionSEP$name\n```json\n$arguments\n```", "\n", ".*```json"),),
    "deepseek_v31": (_deepseek("$nameSEP$arguments", "", ""),),
    "qwen3_coder": (
        CallFormat(
            "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
            between="\n",
            pairs=Pairs("<parameter=", ">\n", "\n</parameter>\n"),
            sign="<tool_call>.*<function=",
        ),
    ),
    "glm47": _GLM,
    "glm45": _GLM[::-1],
    "mistral": (
        CallFormat("[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments", sign=r"\[CALL_ID\]"),
        CallFormat("[TOOL_CALLS]$name[ARGS]$arguments", sign=r"\[ARGS\]"),
        _listed("[TOOL_CALLS]", sign=r"\[TOOL_CALLS\]"),
    ),
    "lfm2": (
        _python(
            "<|tool_call_start|>[",
            "]<|tool_call_end|>",
            r"<\|tool_(call|list)_start\|>|List of tools: \[",
        ),
    ),
    "olmo3": (_python("<function_calls>", "</function_calls>", "<function_calls>", "\n"),),
    "granite": (_listed("<|tool_call|>", sign=r"<\|tool_call\|>"), _listed("<tool_call>")),
    "nemotron_json": (_listed("<TOOLCALL>", "</TOOLCALL>", "<TOOLCALL>"),),
    "hermes": (HERMES,),
    "llama3_json": (
        replace(_LLAMA, sign='ipython.*"parameters"'),
        replace(_LLAMA, before="<|python_tag|>"),
    ),
    "pythonic": (_python("[", "]"), _python("<|python_start|>[", "]<|python_end|>")),
    "phi4_mini_json": (_listed("functools"),),
}

REASONING_FORMATS: dict[str, tuple[ReasoningFormat, ...]] = {
    "openai_gptoss": (
        ReasoningFormat(
            "<|channel|>analysis<|message|>",
            "<|end|>",
            r"<\|channel\|>",
            after="<|start|>assistant",
            answer="<|channel|>final<|message|>",
            dropped=(
                "<|channel|>final <|constrain|>json<|message|>",
                "<|channel|>commentary<|message|>",
                "<|end|>",
            ),
            recurs=True,
            efforts=("low", "medium", "high"),
        ),
    ),
    "gemma4": (ReasoningFormat("<|channel>thought", "<channel|>", r"<\|channel>", recurs=True),),
    "mistral": (ReasoningFormat("[THINK]", "[/THINK]", r"\[THINK\]", in_content=True),),
    "granite": (
        ReasoningFormat(
            "<think>", "</think>", "</think>.*<response>", dropped=("<response>", "</response>")
        ),
        ReasoningFormat(
            "Here is my thought process:", "Here is my response:", "Here is my thought process"
        ),
    ),
    "qwen3": (ReasoningFormat("<think>", "</think>", "</?think>"),),
}
