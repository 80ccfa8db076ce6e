"""Recovers the readable rows of a corrupt call store.

Usage: `python -m harness.backends.salvage OLD NEW`. The sqlite3 shell's `.recover` is missing
from some builds, and then leaves an empty store.
"""

import argparse
import json
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from harness.backends.batches.journal import decode_job
from harness.backends.store import BATCH_JOBS_SCHEMA, EVALUATIONS_SCHEMA, CallStore, decode_call
from harness.core import HarnessError, InputError

_COLUMNS = {
    "calls": "key, answer",
    "vectors": "key, vector",
    "fresh": "experiment, queries, call, vector",
    "batch_jobs": "label, backend, job",
    "evaluations": "key, system, orders",
}
_OPTIONAL_SCHEMAS = {"batch_jobs": BATCH_JOBS_SCHEMA, "evaluations": EVALUATIONS_SCHEMA}
_DECODERS: dict[str, Callable[[str], object]] = {  # of a table's last column
    "calls": decode_call,
    "batch_jobs": decode_job,
    "evaluations": json.loads,
}
_MAX_CONSECUTIVE_ERRORS = 100_000  # unreadable rows that count as the end of the table


def recover_store(source_path: Path, target_path: Path) -> dict[str, int]:
    """Returns the recovered row count of each table. Row IDs are preserved: --fresh uses them."""
    if target_path.exists():
        raise InputError(f"the target {target_path} already exists. Specify a new file")
    with closing(sqlite3.connect(f"{source_path.resolve().as_uri()}?mode=ro", uri=True)) as source:
        source.execute("PRAGMA writable_schema = ON")  # allows reading a truncated file
        # Fails early if the schema is unreadable.
        tables = {name for (name,) in source.execute("SELECT name FROM sqlite_master")}
        CallStore(target_path).close()
        with closing(sqlite3.connect(target_path)) as target, target:
            row_counts = {}
            for table, columns in _COLUMNS.items():
                if table in _OPTIONAL_SCHEMAS:
                    if table not in tables:
                        continue
                    target.execute(_OPTIONAL_SCHEMAS[table])
                placeholders = ", ?" * len(columns.split(","))
                rows = (
                    row for row in _iter_readable_rows(source, table) if _is_valid_row(table, row)
                )
                sql = f"INSERT OR IGNORE INTO {table} (rowid, {columns}) VALUES (?{placeholders})"
                row_counts[table] = target.executemany(sql, rows).rowcount
            return row_counts


def _iter_readable_rows(connection: sqlite3.Connection, table: str) -> Iterator[Any]:
    """Reads one row per query, so that corrupt pages can be skipped."""
    sql = f"SELECT rowid, {_COLUMNS[table]} FROM {table} WHERE rowid >= ? ORDER BY rowid LIMIT 1"
    row_id = error_count = 0
    while error_count < _MAX_CONSECUTIVE_ERRORS:
        try:
            row = connection.execute(sql, (row_id,)).fetchone()
        except sqlite3.DatabaseError:
            row_id, error_count = row_id + 1, error_count + 1
            continue
        if row is None:
            return
        yield row
        row_id, error_count = max(row_id, row[0]) + 1, 0


def _is_valid_row(table: str, row: Any) -> bool:
    try:
        if table in _DECODERS:
            _DECODERS[table](row[-1])
    except ValueError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description="Copy the readable rows of a corrupt call store.")
    for name in ("old", "new"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    try:
        row_counts = recover_store(arguments.old, arguments.new)
    except (HarnessError, sqlite3.Error) as error:
        sys.exit(f"cannot recover {arguments.old}: {error}")
    call_count, vector_count = row_counts["calls"], row_counts["vectors"]
    print(f"Saved {call_count:,} calls and {vector_count:,} vectors in {arguments.new}.")


if __name__ == "__main__":
    main()
