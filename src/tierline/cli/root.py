import click

from tierline import __version__
from tierline.cli.bench import bench
from tierline.cli.cache import cache
from tierline.cli.config import config
from tierline.cli.generate import generate
from tierline.cli.options import Group

_CONTEXT = {
    "token_normalize_func": lambda token: token.replace("_", "-"),
    "help_option_names": ["-h", "--help"],
    "max_content_width": 100,
    "show_default": True,
}


@click.group(cls=Group, commands=[bench, cache, config, generate], context_settings=_CONTEXT)
@click.version_option(__version__, prog_name="tierline")
def root() -> None:
    """Run and benchmark language models. Flags take hyphens or underscores."""
