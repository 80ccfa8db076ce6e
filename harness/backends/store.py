"""The call store: paid replies and local models' outputs, in one SQLite file.

The store contains the hash of a prompt, never the prompt. Its directory has its own
`.gitignore`. Concurrent runs can share it on a local disk, although each may pay for a call that
both need at once. A full disk stops the run and keeps what was stored, and a damaged store is
left untouched. SQLite's `user_version` is the format.

- `calls` is append-only, and maps a SHA-256 of the settings and the request to the reply as
  JSON. A rejected request is sent again on each run, and a timeout after `timeout_s` rises or
  `concurrency` falls.
- `vectors` holds embeddings and pair scores as little-endian 32-bit floats, and local models'
  revisions, latencies and truncation counts as JSON.
- `evaluations` holds hashes of each system's settings, queries and rankings, from which
  `--holdout` counts systems.

Large search indexes are cached in the same directory.
"""

import json
import os
import shlex
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from harness._utils.filesystem import create_private_directory
from harness._utils.hashing import hash_texts
from harness.backends.call import CallResult
from harness.backends.pricing import sanitize_usage
from harness.core import InputError, Request, StorageError

FORMAT = 1
_APPLICATION_ID = 0x52524831
# Created on first use, so that a store written without them needs no migration.
BATCH_JOBS_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS batch_jobs"
    " (label TEXT PRIMARY KEY, backend TEXT NOT NULL, job TEXT NOT NULL)"
)
EVALUATIONS_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS evaluations"
    " (key TEXT PRIMARY KEY, system TEXT NOT NULL, orders TEXT NOT NULL)"
)
_INSERT_CALL = "INSERT INTO calls (key, answer) VALUES (?, ?)"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS calls (id INTEGER PRIMARY KEY, key TEXT NOT NULL, answer TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS calls_by_key ON calls (key);
CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS fresh (
    experiment TEXT PRIMARY KEY, queries INTEGER, call INTEGER, vector INTEGER
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


_ADAPTER = TypeAdapter(CallResult)


class Evaluation(NamedTuple):
    """One system's results in one run, as hashes."""

    system: str  # of its settings
    orders: dict[str, str]  # by query


def compute_call_key(backend_identity: str, request: Request, *, reads_snippets: bool) -> str:
    """`reads_snippets`: the backend may read the query and snippets instead of the messages."""
    parts = [backend_identity, request.job, f"{request.repeat} {request.wants_json}"]
    parts += ["logprobs"] * request.wants_logprobs  # absent at its default, as in format 1
    parts += [part for level in request.rubric for part in ("level", level)]
    parts += [part for message in request.messages for part in message]
    if reads_snippets or not request.messages:
        parts += [request.query, *(part for snippet in request.snippets for part in snippet)]
        parts += [repr(snippet.fields) for snippet in request.snippets if snippet.fields]
    parts += ["instruction", request.instruction] * bool(request.instruction)
    return hash_texts(parts)


def encode_call(result: CallResult) -> str:
    return json.dumps(_ADAPTER.dump_python(result))  # keeps NaN, which marks an invalid score


def decode_call(text: str) -> CallResult:
    """Raises ValueError if `text` does not match the schema."""
    result = _ADAPTER.validate_json(text)
    result.usage = sanitize_usage(result.usage)
    return result


def _estimate_creation_time(store_path: Path) -> float:
    """Linux reports no creation time, but the .gitignore is written once, before the store."""
    paths = store_path, store_path.with_name(".gitignore")
    return min(path.stat().st_mtime for path in paths if path.exists())


class CallStore:
    """In memory if `path` is None. A read-only store that does not exist is empty."""

    def __init__(self, path: Path | None = None, *, read_only: bool = False) -> None:
        self.path = None if path is None or (read_only and not path.exists()) else path
        self._call_id_cutoff = self._vector_id_cutoff = 0  # --fresh ignores rows up to these IDs
        self.has_new_replies = False  # every live reply is stored, so until then all were replayed
        self._lock = threading.RLock()  # the calls inside a user's function are on other threads
        self._is_immutable = False  # the file or its directory is not writable
        with self._translate_errors():
            target = ":memory:"
            if self.path:
                if not read_only:
                    create_private_directory(self.path.parent)
                is_writable = os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK)
                self._is_immutable = read_only and not is_writable
                target = self.path.resolve().as_uri() + "?immutable=1" * self._is_immutable
            self._db = sqlite3.connect(
                target, timeout=60, isolation_level=None, check_same_thread=False, uri=True
            )
            self._initialize_database()
            self.creation_time = _estimate_creation_time(self.path) if self.path else 0.0

    def _initialize_database(self) -> None:
        application_id, version, table_count = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if table_count and application_id != _APPLICATION_ID:
            raise InputError(f"{self.path} is not a call store. It was not modified")
        if version > FORMAT:
            raise InputError(f"{self.path} has format {version}; upgrade rerank-harness to read it")
        if self._is_immutable:
            return
        if not table_count:
            self._db.executescript(_SCHEMA)
        # With a write-ahead log, a commit survives a killed process and runs can share the file.
        # SQLITE_BUSY means that another process is enabling it, so the error is ignored.
        try:
            self._db.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
        self._db.execute("PRAGMA synchronous = NORMAL")

    def get_call(self, key: str, *, ignore_fresh: bool = False) -> str | None:
        sql = "SELECT answer FROM calls WHERE key = ? AND id > ? ORDER BY id DESC LIMIT 1"
        rows = self._execute_sql(sql, key, 0 if ignore_fresh else self._call_id_cutoff)
        return rows[0][0] if rows else None

    def put_call(self, key: str, encoded_call: str, *, is_model_reply: bool = True) -> None:
        self.has_new_replies |= is_model_reply
        if not self._is_immutable:
            self._execute_sql(_INSERT_CALL, key, encoded_call)

    def get_vectors(
        self, keys: Sequence[bytes], *, ignore_fresh: bool = False
    ) -> dict[bytes, bytes]:
        placeholders = ",".join("?" * len(keys))
        sql = f"SELECT key, vector FROM vectors WHERE key IN ({placeholders}) AND +rowid > ?"
        return dict(self._execute_sql(sql, *keys, 0 if ignore_fresh else self._vector_id_cutoff))

    def put_vectors(
        self, rows: Iterable[tuple[bytes, bytes]], *, is_model_reply: bool = True
    ) -> None:
        self.has_new_replies |= is_model_reply
        if self._is_immutable:
            return
        with self._translate_errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)

    def get_batch_jobs(self, backend_identity: str | None) -> list[str]:
        """The jobs of one backend or, for None, of every backend."""
        if not self._has_table("batch_jobs"):
            return []
        sql = "SELECT job FROM batch_jobs WHERE backend = coalesce(?, backend)"
        return [job for (job,) in self._execute_sql(sql, backend_identity)]

    def put_batch_job(self, label: str, backend_identity: str, encoded_job: str) -> None:
        """Syncs to disk, since a record lost to a power failure costs a whole job."""
        self._execute_sql(BATCH_JOBS_SCHEMA)
        self._execute_sql("PRAGMA synchronous = FULL")
        sql = "REPLACE INTO batch_jobs VALUES (?, ?, ?)"
        self._execute_sql(sql, label, backend_identity, encoded_job)
        self._execute_sql("PRAGMA synchronous = NORMAL")

    def close_batch_job(self, label: str, encoded_calls: Iterable[tuple[str, str]]) -> None:
        with self._translate_errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.executemany(_INSERT_CALL, encoded_calls)
            self._db.execute("DELETE FROM batch_jobs WHERE label = ?", (label,))

    def get_evaluations(self) -> list[Evaluation]:
        sql = "SELECT system, orders FROM evaluations ORDER BY rowid"
        rows = self._execute_sql(sql) if self._has_table("evaluations") else []
        return [Evaluation(system, json.loads(orders)) for system, orders in rows]

    def put_evaluation(self, evaluation: Evaluation) -> None:
        """A repeated run adds no row."""
        if not self._is_immutable:
            row = evaluation.system, json.dumps(evaluation.orders, sort_keys=True)
            self._execute_sql(EVALUATIONS_SCHEMA)
            sql = "INSERT OR IGNORE INTO evaluations VALUES (?, ?, ?)"
            self._execute_sql(sql, hash_texts(row), *row)

    def begin_fresh(self, experiment: str, query_count: int, *, record: bool = True) -> None:
        """Ignores all existing rows, or those before an unfinished fresh run of `experiment`."""
        saved_cutoffs = self._execute_sql(
            "SELECT call, vector FROM fresh WHERE experiment = ?", experiment
        )
        max_ids_sql = "SELECT (SELECT max(id) FROM calls), (SELECT max(rowid) FROM vectors)"
        self._call_id_cutoff, self._vector_id_cutoff = (
            row or 0 for row in (saved_cutoffs or self._execute_sql(max_ids_sql))[0]
        )
        if record:
            sql = (
                "INSERT INTO fresh VALUES (?, ?, ?, ?)"
                " ON CONFLICT (experiment) DO UPDATE SET queries = max(queries, excluded.queries)"
            )
            self._execute_sql(
                sql, experiment, query_count, self._call_id_cutoff, self._vector_id_cutoff
            )

    def end_fresh(self, experiment: str, query_count: int) -> None:
        """Ends the fresh run, unless it began with more than `query_count` queries."""
        self._execute_sql(
            "DELETE FROM fresh WHERE experiment = ? AND queries <= ?", experiment, query_count
        )

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def create_damage_error(self, cause: object) -> InputError:
        command = f"python -m harness.backends.salvage {shlex.quote(str(self.path))} new.sqlite"
        return InputError(
            f"the call store {self.path} is damaged ({cause}). It was not modified. "
            f"Recover the readable rows with `{command}`, then use --store new.sqlite"
        )

    def _has_table(self, name: str) -> bool:
        return bool(self._execute_sql("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def _execute_sql(self, sql: str, *values: object) -> list[Any]:
        with self._translate_errors():
            return self._db.execute(sql, values).fetchall()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.DatabaseError, OSError) as error:
            is_schema_error = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR
            if is_schema_error or not isinstance(error, sqlite3.OperationalError | OSError):
                raise self.create_damage_error(error) from None
            raise StorageError(
                f"cannot write the call store {self.path}: {error}. Check the path and the free "
                "disk space, then run the same command again. Stored calls are preserved"
            ) from None
