"""What `LLM.chat` adds to `generate`: conversations before it, and the replies' parts after."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from tierline.errors import InputError, shown
from tierline.outputs import CompletionOutput, RequestOutput
from tierline.text.chat.conversation import Conversation, Effort, ToolChoice, function_of, joined
from tierline.text.chat.turns import Turn


def conversations(messages: object, tool_choice: Any, **fields: Any) -> list[Conversation]:
    if not isinstance(messages, list | tuple):
        raise InputError(f"messages must be a list of messages, not {shown(messages)}")
    if fields["effort"] not in (None, *get_args(Effort)):
        raise InputError(f"reasoning_effort is one of {', '.join(get_args(Effort))}")
    common = Conversation(messages=(), **fields)
    if isinstance(function := function_of(tool_choice), Mapping) and "name" in function:
        common = common.calling(function["name"])
    elif tool_choice in get_args(ToolChoice):
        common = replace(common, tool_choice=tool_choice)
    else:
        raise InputError(f"tool_choice is auto, none, required or a tool, not {shown(tool_choice)}")
    several = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
    return [
        replace(common, messages=each, as_given=not _needs_fitting(common, each))
        for each in (messages if several else [messages])
    ]


def _needs_fitting(common: Conversation, messages: Sequence[Any]) -> bool:
    has_calls = any(isinstance(item, Mapping) and item.get("tool_calls") for item in messages)
    return bool(common.tools or common.documents or has_calls)


def _with_parts(output: CompletionOutput, turn: Turn) -> CompletionOutput:
    reply, text = joined(turn.reader().read(output.text, last=True)), output.text
    for marker in turn.markers if turn.params.skip_special_tokens else ():
        text = text.replace(marker, "")
    return replace(
        output,
        text=text,
        text_diff=text,
        content=reply.content,
        reasoning=reply.reasoning or None,
        tool_calls=reply.calls,
    )


def with_parts(result: RequestOutput, turn: Turn) -> RequestOutput:
    return replace(result, outputs=[_with_parts(output, turn) for output in result.outputs])
