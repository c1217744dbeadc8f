"""`tierline chat`."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

import click

from tierline.cli.options import (
    Command,
    filter_options,
    from_flags,
    setting_options,
    take_configuration,
)
from tierline.cli.serve_flags import foreign_options, take_foreign_flags
from tierline.cli.server_options import read_template_options, template_options
from tierline.config.sampling import SamplingParams
from tierline.errors import EngineError, InputError
from tierline.logs import printable, show_logs
from tierline.outputs import RequestOutput
from tierline.runtime import GenerationRequest, Model, Runtime
from tierline.text.chat.conversation import Conversation, Event, Reasoning, joined
from tierline.text.chat.turns import Chat

_SAMPLING = "max_tokens", "temperature", "top_k", "top_p", "min_p", "thinking_token_budget"
_GREETING = "Type a message. /clear starts again, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        import readline  # noqa: F401  gives input() editing and a history

        click.echo(_GREETING, err=True)
    with contextlib.suppress(EOFError):
        while (line := input("> " if is_typed else "").strip()) != "/exit":
            if line:
                yield line


def _figures(output: RequestOutput, waited: float, writing: float) -> str:
    [reply], prompt = output.outputs, len(output.prompt_token_ids)
    count = len(reply.token_ids)
    speed = f" at {(count - 1) / writing:.1f} tokens/s" if count > 1 and writing else ""
    ending = {"length": ", cut short", "abort": ", stopped"}.get(str(reply.finish_reason), "")
    return (
        f"[{count} tokens{speed}{ending}; the first after {waited:.2f} s;"
        f" {output.num_cached_tokens} of {prompt} prompt tokens were cached]"
    )


class _Talk:
    def __init__(self, runtime: Runtime, chat: Chat, params: SamplingParams, system: str) -> None:
        self._runtime, self._chat, self._params = runtime, chat, params
        self._start = [{"role": "system", "content": system}] if system else []
        self._events: list[Event] = []
        self.clear()

    def clear(self) -> None:
        self._messages = self._start

    def answer(self, text: str) -> None:
        """A message that is refused is left out of the conversation."""
        messages, runtime = [*self._messages, {"role": "user", "content": text}], self._runtime
        turn = self._chat.turn(Conversation(messages=messages), self._params)
        tokens = runtime.model.prompt_tokens(turn.prompt, add_special=False)
        if reason := runtime.refusal(len(tokens)):
            raise InputError(f"{reason}, or /clear the conversation")
        request = GenerationRequest(tokens, turn.params, streaming=True, turn=turn)
        generation, reader, self._events = runtime.prepare(request), turn.reader(), []
        times = [time.perf_counter()]
        try:
            runtime.submit([generation])
            for output in generation:
                times.append(time.perf_counter())
                self._show(reader.read(output.outputs[0].text_diff, output.finished))
        except KeyboardInterrupt as interruption:
            generation.abort()
            if type(interruption) is not KeyboardInterrupt or not sys.stdin.isatty():
                raise
        if (output := generation.result()).error:
            raise EngineError(output.error)
        first, last = (times[1], times[-1]) if len(times) > 1 else (time.perf_counter(),) * 2
        click.echo()
        click.secho(_figures(output, first - times[0], last - first), dim=True, err=True)
        reply = joined(self._events)
        said = {"content": reply.content, "reasoning_content": reply.reasoning}
        self._messages = [*messages, {"role": "assistant"} | {k: v for k, v in said.items() if v}]

    def _show(self, events: list[Event]) -> None:
        """Reasoning goes to standard error, so that a pipe gets just the answers."""
        for event in events:
            is_thought = isinstance(event, Reasoning)
            if self._events and isinstance(self._events[-1], Reasoning) and not is_thought:
                click.echo("\n", err=True)
            text = printable(event.text) if is_thought or sys.stdout.isatty() else event.text
            click.secho(text, nl=False, err=is_thought, dim=is_thought or None)
            self._events.append(event)


@click.command(cls=Command)
@click.argument("name", metavar="[MODEL]", required=False)
@click.option("--system_prompt", default="", help="A system message to start with.")
@click.option("--max_tokens", type=int, help="The most tokens in a reply.")
@click.option("--thinking_token_budget", type=int, help="The most tokens of its reasoning.")
@click.option("--temperature", type=float, help="0 always takes the likeliest token.")
@filter_options
@template_options
@setting_options
@foreign_options
def chat(name: str | None, system_prompt: str, **options: Any) -> None:
    """Talk with a model, and see the speed and the cache hits of each reply.

    Each line is a message. Sampling follows the checkpoint's generation_config.json.
    """
    show_logs()
    defaults = from_flags([("the default for chat", "generation_config", "auto")])
    config, _ = take_configuration(options, take_foreign_flags(options, name), defaults)
    read_template_options(options)
    model = Model(config.settings)
    sampling = {key: options[key] for key in _SAMPLING}
    if sampling["max_tokens"] is None:
        sampling["max_tokens"] = model.sampling_defaults.get("max_tokens")
    params = model.complete(SamplingParams(**sampling))
    template = model.chat(options["chat_template"], options["default_chat_template_kwargs"])
    template.prompt(Conversation(messages=[{"role": "user", "content": "Hi"}]))  # before loading
    with Runtime(config, model) as runtime:
        talk = _Talk(runtime, template, params, system_prompt)
        for line in _lines():
            try:
                talk.clear() if line == "/clear" else talk.answer(line)
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                click.echo(f"Error: {printable(str(error))}", err=True)
