"""Shared test helpers: they write small datasets and run the command line."""

import json
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from harness.cli import main


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(*arguments, is_verbose=True):
    """Runs the command line in this process. With `is_verbose`, commands that have --verbose get
    it, so that an assertion about present or absent text covers all that they can print."""
    if is_verbose and arguments and arguments[0] in ("run", "demo", "report"):
        arguments = *arguments, "--verbose"
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        status = main([str(argument) for argument in arguments])
    return CommandResult(status, out.getvalue(), err.getvalue())


def write_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_data(directory=".", queries=3, depth=10, grade=None):
    """Writes a dataset, and returns the TOML that names it.

    Query `q0` has the candidates `q0d0`, `q0d1`, ... in that order. Each text contains its grade,
    `grade(query_index, document_index)`; by default the last two are relevant.
    """
    directory = Path(directory)
    grade = grade or (lambda query, index: max(0, index - depth + 3))
    index_pairs = [(q, d) for q in range(queries) for d in range(depth)]
    documents = [
        {"id": f"q{q}d{d}", "text": f"text q{q}d{d} grade {grade(q, d)}"} for q, d in index_pairs
    ]
    write_lines(directory / "corpus.jsonl", documents)
    write_lines(
        directory / "queries.jsonl", [{"id": f"q{q}", "text": f"query {q}"} for q in range(queries)]
    )
    (directory / "qrels.txt").write_text(
        "".join(f"q{q} 0 q{q}d{d} {grade(q, d)}\n" for q, d in index_pairs)
    )
    run_text = "".join(f"q{q} Q0 q{q}d{d} {d + 1} {depth - d} first\n" for q, d in index_pairs)
    (directory / "first.trec").write_text(run_text)
    return f'[dataset]\npath = "."\n[candidates]\nrun = "first.trec"\ndepth = {depth}\n'


def run_toml(text, *options, out="out", is_verbose=True):
    """Runs an experiment through the CLI. Returns the command result, and the summary or None."""
    Path("experiment.toml").write_text(text)
    command_result = run_cli(
        "run", "experiment.toml", "--out", out, *options, is_verbose=is_verbose
    )
    summary_path = Path(out, "summary.json")
    return command_result, json.loads(summary_path.read_text()) if summary_path.exists() else None


def read_run_file(system, out="out"):
    """Returns the ranked document ids in the run file of `system`, by query id."""
    orders = {}
    for line in Path(out, "runs", f"{system}.trec").read_text().splitlines():
        orders.setdefault(line.split()[0], []).append(line.split()[2])
    return orders
