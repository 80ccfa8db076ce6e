"""All terminal output: messages and progress bars."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from harness._utils.formatting import escape_control_characters
from harness.core import StorageError


def print_message(text: str, stream: TextIO | None = None) -> None:
    """Print text with its control characters escaped, so that it cannot control the terminal.

    Args:
        text: The message, which may contain user-supplied text.
        stream: The default is standard output.
    """
    stream = stream or sys.stdout
    try:
        print(escape_control_characters(text), file=stream, flush=True)
    except OSError as error:
        # Discards the buffered text, which would fail again when the interpreter exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        # Neither `| head` nor an unwritable stderr changes the exit status.
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise StorageError(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def show_progress_bars() -> Iterator[Callable[[str, int, int], None] | None]:
    """Yield a progress callback, or None if stderr is not a terminal, to keep logs readable."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    progress_bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
    )
    task_ids: dict[str, progress.TaskID] = {}

    def update_progress(description: str, completed: int, total: int) -> None:
        if description not in task_ids:
            task_ids[description] = progress_bars.add_task(
                escape_control_characters(description), total=total
            )
        progress_bars.update(
            task_ids[description], completed=completed, total=total, visible=completed < total
        )

    with progress_bars:
        yield update_progress
