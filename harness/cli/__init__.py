"""The command line."""

import atexit
import gc
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from harness.cli.arguments import build_parser
from harness.cli.commands import ExitStatus
from harness.cli.console import print_message
from harness.core import HarnessError, InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status.

    Args:
        argv: The arguments after the program name. The default is `sys.argv[1:]`.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A run retains millions of small objects, and each full collection would stall its requests.
    gc.set_threshold(50_000, 20, 100)
    arguments = vars(build_parser().parse_args(argv))
    command, handler = arguments.pop("command"), arguments.pop("handler")
    if argv is None:  # the collections at exit take a sixth of a short command
        atexit.register(gc.freeze)  # importing an extra or user code undoes this
    try:
        return int(handler(**arguments))
    except HarnessError as error:
        print_message(f"error: {error}", sys.stderr)
        return ExitStatus.BAD_INPUT if isinstance(error, InputError) else ExitStatus.INCOMPLETE
    except KeyboardInterrupt:
        hint = " Finished calls are stored: run the same command to resume."
        print_message(f"Interrupted.{hint if command in ('run', 'demo') else ''}", sys.stderr)
        os._exit(ExitStatus.INTERRUPTED)  # a local model's thread cannot be cancelled or joined
    except BaseException as error:  # also a sys.exit(1) in the user's code: 1 means a failed gate
        print_message(f"error: {_describe_unexpected_error(error)}", sys.stderr)
        return ExitStatus.UNEXPECTED_ERROR


def _describe_unexpected_error(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.extract_tb(error.__traceback__)
    location = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"unexpected {type(error).__name__}{location}: {' '.join(str(error).split())[:300]}"
