"""`tierline generate`."""

import sys
from typing import Any

import click

from tierline.cli.options import (
    Command,
    filter_options,
    from_flags,
    setting_options,
    take_configuration,
)
from tierline.cli.piped import whole_prompt
from tierline.config.sampling import SamplingParams
from tierline.errors import EngineError, InputError
from tierline.logs import printable, show_logs
from tierline.runtime import GenerationRequest, Model, Runtime

_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop")


@click.command(cls=Command)
@click.argument("text", metavar="[PROMPT]", required=False)
@click.option("--model", "-m", help="A Hugging Face model name, or a local folder.")
@click.option("--revision", help="The model's branch, tag or commit on the hub.")
@click.option("--prompt", "-p", help="The prompt, in place of the argument.")
@click.option("--chat", is_flag=True, help="Send the prompt through the chat template.")
@click.option("--max_tokens", default=128, help="The most new tokens.")
@click.option("--temperature", type=float, help="Greedy unless this or a filter is given.")
@filter_options
@click.option("--seed", type=int, help="Makes the draws repeatable.")
@click.option("--stop", multiple=True, help="A string that ends the output.")
@setting_options
def generate(text: str | None, prompt: str | None, chat: bool, **options: Any) -> None:
    """Continue a prompt, and print the text as it comes.

    Text on standard input is the prompt, or goes before it if one is given. Beside a prompt, a pipe
    that stays silent for 2 seconds is left out; `- --prompt TEXT` waits for it without limit.
    """
    show_logs()
    flags = from_flags((f"--{name}", name, options[name]) for name in ("model", "revision"))
    config, _ = take_configuration(options, flags)
    params = SamplingParams(**{name: options[name] for name in _SAMPLING})
    if not config.settings.has_sampling_defaults:
        params = params.greedy_unless_asked()
    prompt = whole_prompt(text, prompt)

    model = Model(config.settings)
    template = model.require_tokenizer("tierline generate").chat_template
    if chat:
        messages = [{"role": "user", "content": prompt}]
        prompt = template.render(messages, None, {"add_generation_prompt": True})
    tokens = model.prompt_tokens(prompt, add_special=not chat)
    runtime = Runtime(config, model, len(tokens) + options["max_tokens"])
    with runtime:
        if reason := runtime.refusal(len(tokens)):
            raise InputError(reason)
        request = GenerationRequest(tokens, model.complete(params), streaming=True)
        generation = runtime.prepare(request)
        runtime.submit([generation])
        for output in generation:
            piece = output.outputs[0].text_diff
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        print()
        if error := generation.result().error:
            raise EngineError(error)
