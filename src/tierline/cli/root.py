import importlib

import click

from tierline.version import __version__

_COMMANDS = [
    "bench",
    "cache",
    "chat",
    "config",
    "deploy",
    "generate",
    "launch",
    "run-batch",
    "serve",
]
_CONTEXT = {
    "token_normalize_func": lambda token: token.replace("_", "-"),
    "help_option_names": ["-h", "--help"],
    "max_content_width": 100,
    "show_default": True,
}


class _Root(click.Group):
    """Imports only the command that runs. `launch` runs once for each rank, and should be small."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        command: click.Command = vars(importlib.import_module(f"tierline.cli.{name}"))[name]
        return command


@click.group(cls=_Root, context_settings=_CONTEXT)
@click.version_option(__version__, prog_name="tierline")
def root() -> None:
    """Run, serve and benchmark language models. Flags take hyphens or underscores."""
