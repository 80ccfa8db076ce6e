"""Parses a search engine's hits, and keeps them on disk. They hold text, unlike the call store."""

import json
import math
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from harness._utils.filesystem import create_private_directory
from harness._utils.hashing import hash_values
from harness._utils.values import suggest_name
from harness.core import HarnessError, InputError
from harness.data.corpus import DOCUMENTS, Corpus, describe_missing_parent
from harness.data.dataset import Dataset
from harness.data.eligibility.rules import OPEN, Access
from harness.data.queries import Query
from harness.data.readers import Table
from harness.data.settings import DatasetSettings

# The engine's score in a record and in stored fields, where `score` may be a document's own field.
HIT_SCORE_KEY = "hit.score"
_HIT_PARENT_KEY = "hit.parent"

_FILE_NAME = "snapshots-1.sqlite"  # the number is the format
_SCHEMA = """
CREATE TABLE IF NOT EXISTS searches (key TEXT PRIMARY KEY, latency_ms REAL NOT NULL);
CREATE TABLE IF NOT EXISTS hits (
    key TEXT NOT NULL REFERENCES searches ON DELETE CASCADE,
    source TEXT NOT NULL, id TEXT NOT NULL, access TEXT NOT NULL, text TEXT, fields TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS hits_by_key ON hits (key);
CREATE INDEX IF NOT EXISTS hits_by_id ON hits (source, id, access);
"""
_PARSING_KEYS = {
    "columns",
    "text_fields",
    "parent_field",
    "archive",
    "ordinary_fields",
    "blank_is_open",
    "list_separator",
}


class Hit(NamedTuple):
    """A returned document. One that is not eligible for its query has no text and no fields."""

    id: str
    access: Access
    text: str | None
    fields: dict[str, Any]
    score: float | None = None  # the engine's, for this query
    parent: str | None = None

    def encode_content(self) -> tuple[str, str, str | None]:
        """Returns the id, the restrictions in a canonical form, and the text."""
        blocked, tenants, groups, allow_external = self.access
        access = [blocked, sorted(tenants), sorted(map(sorted, groups)), allow_external]
        return self.id, json.dumps(access), self.text


@dataclass
class HitParser:
    system: str
    dataset: Dataset
    column_mapping: Mapping[str, str]
    # The hash and the origin of each id's first text and tenants, shared by a run's searches.
    first_texts: dict[str, tuple[int, str]]
    _seen_text_keys: set[str] = field(default_factory=set)
    _has_text: bool = False

    def parse_records(self, records: Iterable[Mapping[str, Any]], query: Query) -> list[Hit]:
        """Returns the hits in order. Of a repeated id, all restrictions hold."""
        corpus, hits = self.dataset.corpus, dict[str, Hit]()
        table = Table(records, DOCUMENTS, self.column_mapping)
        table.name, table.unit = f"the results of query '{query.id}'", "hit"
        # A chunk in the corpus file has the parent of that file.
        page = Corpus(table, corpus.rules, corpus.text_fields, corpus.parent_field, is_partial=True)
        page.requires_parents = False
        for line, document_id, text, access, fields in page.iter_documents():
            parent = corpus.parents.get(document_id) or page.parents.get(document_id)
            if corpus.parent_field and not parent:
                raise table.create_error(line, describe_missing_parent(corpus.parent_field))
            self._check_unique_id(document_id, hash((text, access.tenants, parent)), query)
            score = parse_score(fields.pop(HIT_SCORE_KEY, fields.get("score")))
            hit = Hit(document_id, access, text, _drop_vectors(fields), score, parent)
            first = hits.get(document_id, hit)
            hits[document_id] = first._replace(access=first.access.merge_with(access))
            self._has_text |= bool(text)
        self._seen_text_keys |= page.seen_keys
        with table.translate_errors():
            page.check_ambiguity(hits)
            corpus.rules.matcher.check_lookalikes()
        return [
            hit
            if self._is_eligible(hit, query)
            else Hit(hit.id, hit.access, None, {}, parent=hit.parent)
            for hit in hits.values()
        ]

    def check_field_names(self) -> None:
        """Raises InputError if no record so far had text, or a field that the settings name."""
        corpus = self.dataset.corpus
        if corpus.has_file:
            return
        corpus.check_text_fields(self._seen_text_keys, "the search results")
        try:
            corpus.rules.matcher.check_column_mapping()
        except ValueError as error:
            raise InputError(f"the search results: {error}") from None
        if not self._has_text:
            raise InputError(
                'the search results have no title or text. Set text_fields = ["..."] under '
                f"[dataset]. {suggest_name('text', sorted(self._seen_text_keys))}"
            )

    def _check_unique_id(self, document_id: str, identity: int, query: Query) -> None:
        """Snippets, judgments and restrictions are keyed by id, so two documents cannot share one.
        An id in the corpus file has the text of that file."""
        if document_id in self.dataset.corpus.access:
            return
        origin = f"query '{query.id}' of '{self.system}'"
        first_hash, first_origin = self.first_texts.setdefault(document_id, (identity, origin))
        if first_hash != identity:
            origins = " and ".join(dict.fromkeys([first_origin, origin]))
            raise InputError(
                f"the document id '{document_id}' has two different texts or tenants, in the "
                f"results of {origins}. Search one index, or set dataset.columns.document_id to a "
                "field that is unique across all indices. If both texts are of one document, set "
                "dataset.corpus to a file that has the text to use. If they are chunks of one "
                "document, set dataset.parent_field"
            )

    def _is_eligible(self, hit: Hit, query: Query) -> bool:
        access = self.dataset.corpus.access.get(hit.id, OPEN).merge_with(hit.access)
        return query.scope.allows_document(hit.id, access, hit.parent)


def parse_score(value: object) -> float | None:
    """Returns None for anything but a finite number."""
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def _drop_vectors(fields: dict[str, Any]) -> dict[str, Any]:
    """An embedding would be most of a snapshot's size, and no ranker reads one."""
    return {
        key: value
        for key, value in fields.items()
        if not (isinstance(value, list) and value and isinstance(value[0], float))
    }


class UncheckedSnapshotError(HarnessError):
    """The engine did not answer a search that has a snapshot."""


class Snapshot(NamedTuple):
    hits: list[Hit]
    latency_ms: float


class SnapshotStore:
    def __init__(self, search_table: Mapping[str, Any], settings: DatasetSettings) -> None:
        """Opens no file.

        Args:
            search_table: The settings of a search, as a result stores them.
            settings: The `[dataset]` table. Hits are stored parsed, so other rules read none.
        """
        self._path = Path(search_table["snapshot_directory"]) / _FILE_NAME
        self._source = hash_values(
            [search_table.get(key) for key in ("url", "index", "function")],
            settings.model_dump(mode="json", include=_PARSING_KEYS),
        )

    def load_snapshots(self, keys: Collection[str]) -> dict[str, Snapshot]:
        """Returns the stored snapshot of each key that has one."""
        snapshots = {}
        sql = "SELECT id, access, text, fields FROM hits WHERE key = ? ORDER BY rowid"
        with self._open_database() as database:
            for key in keys:
                latency_sql = "SELECT latency_ms FROM searches WHERE key = ?"
                for (latency_ms,) in database.execute(latency_sql, [self._hash_key(key)]):
                    rows = database.execute(sql, [self._hash_key(key)])
                    snapshots[key] = Snapshot([_decode_hit(*row) for row in rows], latency_ms)
        return snapshots

    def is_empty(self) -> bool:
        with self._open_database() as database:
            sql = "SELECT 1 FROM hits WHERE source = ? LIMIT 1"
            return not database.execute(sql, [self._source]).fetchone()

    def save_snapshots(self, snapshots: Mapping[str, Snapshot], has_corpus_file: bool) -> None:
        """Also deletes each stored snapshot that has one of these documents with other
        restrictions or, without a corpus file, with other text."""
        if not snapshots:
            return
        rows = [
            (
                self._hash_key(key),
                self._source,
                *hit.encode_content(),
                json.dumps(
                    hit.fields | {HIT_SCORE_KEY: hit.score, _HIT_PARENT_KEY: hit.parent},
                    default=str,
                ),
            )
            for key, snapshot in snapshots.items()
            for hit in snapshot.hits
        ]
        latencies = [(self._hash_key(key), item.latency_ms) for key, item in snapshots.items()]
        with self._open_database(create=True) as database, database:
            database.executemany(
                "DELETE FROM searches WHERE key IN (SELECT key FROM hits"
                " WHERE source = ? AND id = ? AND text IS NOT NULL"
                " AND (access != ? OR text != ?))",  # a comparison with NULL is never true
                {(*row[1:4], None if has_corpus_file else row[4]) for row in rows},
            )
            database.executemany("REPLACE INTO searches VALUES (?, ?)", latencies)
            database.executemany("INSERT INTO hits VALUES (?, ?, ?, ?, ?, ?)", rows)

    def delete_snapshot(self, key: str) -> None:
        with self._open_database() as database, database:
            database.execute("DELETE FROM searches WHERE key = ?", [self._hash_key(key)])

    def _hash_key(self, key: str) -> str:
        return hash_values(self._source, key)[:32]

    @contextmanager
    def _open_database(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            if create and not self._path.exists():
                create_private_directory(self._path.parent)
                self._path.touch(mode=0o600)
            target = self._path if self._path.exists() else ":memory:"
            with closing(sqlite3.connect(target, timeout=60)) as database:
                # secure_delete overwrites the text of a deleted row.
                database.executescript(f"PRAGMA foreign_keys=1; PRAGMA secure_delete=1; {_SCHEMA}")
                yield database
        except (sqlite3.DatabaseError, OSError) as error:
            raise InputError(
                f"cannot use {_FILE_NAME} in snapshot_directory: "
                f"{getattr(error, 'strerror', None) or error}. If it is damaged, delete it"
            ) from None


def _decode_hit(document_id: str, encoded_access: str, text: str | None, fields: str) -> Hit:
    blocked, tenants, groups, allow_external = json.loads(encoded_access)
    access = Access(blocked, frozenset(tenants), tuple(map(frozenset, groups)), allow_external)
    values = json.loads(fields)
    score, parent = (values.pop(key, None) for key in (HIT_SCORE_KEY, _HIT_PARENT_KEY))
    return Hit(document_id, access, text, values, score, parent)
