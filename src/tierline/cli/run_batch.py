"""`tierline run-batch`."""

from pathlib import Path
from typing import Any

import click

from tierline.cli.options import FILE, Command, setting_options, take_configuration
from tierline.cli.serve_flags import foreign_options, take_foreign_flags
from tierline.cli.server_options import read_template_options, request_options
from tierline.logs import show_logs
from tierline.server.options import ServerOptions


@click.command("run-batch", cls=Command)
@click.argument("name", metavar="[MODEL]", required=False)
@click.option("--input_file", "-i", type=FILE, required=True, help="A request on each line.")
@click.option("--output_file", "-o", type=FILE, required=True, help="Gets a result on each line.")
@request_options
@setting_options
@foreign_options
def run_batch(name: str | None, input_file: Path, output_file: Path, **options: Any) -> None:
    """Answer the requests in an OpenAI batch file.

    After an interruption, run the same command again. It keeps the results that the output has.
    """
    show_logs()
    config, _ = take_configuration(options, take_foreign_flags(options, name))
    read_template_options(options)
    options["served_model_name"] = options["served_model_name"] or (str(config.settings.model),)

    from tierline.server.batch import runner  # slow to import, and no use to --help

    runner.run_batch(config, ServerOptions(**options), input_file, output_file)
