"""Only a failed gate exits with 1."""

import subprocess
import sys
from pathlib import Path

import pytest

from helpers import run_cli, write_data


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_unwritable_standard_output_gives_one_message():
    write_data()
    command = [sys.executable, "-m", "harness", "score", "--qrels", "qrels.txt", "first.trec"]
    with Path("/dev/full").open("w") as full:
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        assert subprocess.run(command, stdout=full, stderr=full).returncode == 3
    assert process.returncode == 3
    assert process.stderr == "error: cannot write to standard output: No space left on device\n"


@pytest.mark.parametrize(
    ("error", "name"),
    [
        (OverflowError("two\nlines"), "OverflowError"),
        (SystemExit(1), "SystemExit"),
        (ExceptionGroup("tasks", [KeyError("key")]), "KeyError"),
    ],
)
def test_unexpected_exception_gives_one_message(error, name, monkeypatch):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr("harness.api.load", raise_error)
    command_result = run_cli("report", "out")
    assert (command_result.status, command_result.err.count("\n")) == (4, 1)
    assert command_result.err.startswith(f"error: unexpected {name}")
