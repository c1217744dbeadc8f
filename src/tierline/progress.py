"""A progress bar that shows only on terminals."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(label: str, total: int, enabled: bool = True) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the count done so far."""
    if not (enabled and sys.stderr and sys.stderr.isatty()):
        yield lambda done: None
        return
    # Imported here because it is slow, and most runs have no terminal.
    from rich import console, progress

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    with progress.Progress(
        *columns,
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,  # drawing competes with the engine for a core
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)
