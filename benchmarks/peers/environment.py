"""A virtual environment for one peer, outside the repository."""

import os
import subprocess
import sys
from pathlib import Path

import click

TORCH = "torch==2.13.0"
DEFAULT_HOME = Path.home() / ".cache" / "tierline" / "peers"
_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "CI": "true"}


def _made(context: click.Context, option: click.Parameter, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder.absolute()


peers_option = click.option(
    "--peers",
    type=click.Path(path_type=Path, file_okay=False),
    default=DEFAULT_HOME,
    callback=_made,
    help="Where the other engines and their models are kept.",
)


class Environment:
    def __init__(self, folder: Path, *packages: str) -> None:
        self.bin, self._home = folder / "bin", folder.parent  # some tools leave logs where they run
        self.variables = {**os.environ, **_NO_TELEMETRY, "PATH": f"{self.bin}:{os.environ['PATH']}"}
        stamp, wanted = folder / "packages.txt", "\n".join(packages)
        self.is_new = not (stamp.exists() and stamp.read_text() == wanted)
        if self.is_new:
            print(f"Installing {' '.join(packages)}", file=sys.stderr)
            self.run(sys.executable, "-m", "venv", folder)
            self.run("pip", "install", *packages)
            stamp.write_text(wanted)

    def run(self, *command: object, given: str = "", with_errors: bool = False) -> str:
        words = [str(word) for word in command]
        done = subprocess.run(
            words,
            input=given,
            capture_output=True,
            text=True,
            errors="replace",
            env=self.variables,
            cwd=self._home,
        )
        if done.returncode:
            raise SystemExit(
                f"{' '.join(words)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
            )
        return done.stdout + done.stderr * with_errors

    def make(self, target: Path, *command: object) -> Path:
        """Runs the command unless `target` exists. `...` among its words stands for the output."""
        if not target.exists():
            print(f"Making {target}", file=sys.stderr)
            draft = target.with_name(f"draft-{target.name}")
            self.run(*(draft if word is ... else word for word in command))
            draft.rename(target)
        return target
