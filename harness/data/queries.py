"""Reads queries and their scopes, from a table or from a query log."""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness._utils.formatting import collapse_whitespace
from harness._utils.hashing import hash_values
from harness.core import InputError
from harness.data.eligibility.rules import FLAG_BY_TEXT, EligibilityRules, Scope
from harness.data.fields import flatten_fields
from harness.data.readers import Columns, Table, TableSchema, as_text, normalize_name, parse_scalar
from harness.data.readers.columns import QUERY_ID
from harness.data.readers.text import get_format_suffix, is_comment

QUERIES = TableSchema(
    "queries",
    {
        "query_id": f"{QUERY_ID} | id | topic_id",
        "query": "text | query query_text question | title",
    },
    required=("query_id", "query"),
    layouts=(("query_id", "query"),),
)

FREQUENCY_FIELD = "frequency"
MODEL_WRITTEN = "model-written"  # starts the id of a generated query, in any file that has it
_QUERY_LOG = TableSchema(
    "queries",
    {**QUERIES.columns, "query": f"{QUERIES.columns['query']} | search_query search_term"},
    required=("query",),
)
_COUNT_COLUMNS = (FREQUENCY_FIELD, "count", "searches")
_LIST_SUFFIXES, _DELIMITED_SUFFIXES = ("", ".txt", ".log"), (".csv", ".tsv")
_NUMBERED_LINE = re.compile(r"\d+[\s,;:|]")


@dataclass(frozen=True, slots=True)
class Query:
    id: str
    text: str
    scope: Scope = field(default_factory=Scope)
    fields: dict[str, str] = field(default_factory=dict)  # what results can be sliced by
    is_private: bool = False  # a feed's user with `allow_external: false`

    @property
    def is_answerable(self) -> bool:
        """False if the query's field `answerable` is: no document is then relevant to it."""
        values = (v for key, v in self.fields.items() if normalize_name(key) == "answerable")
        return FLAG_BY_TEXT.get(next(values, "").lower(), True)

    def is_readable(self, *, is_external: bool) -> bool:
        """Whether there is text that a retriever may read. Only a feed's query can lack it."""
        return bool(self.text) and not (self.is_private and is_external)

    def exclude_documents(self, document_ids: Iterable[str]) -> Query:
        exclude = self.scope.exclude.union(document_ids)
        return replace(self, scope=self.scope._replace(exclude=exclude))

    def restrict_pool(self, document_ids: Iterable[str]) -> Query:
        pool = frozenset(document_ids)
        if self.scope.pool is not None:
            pool &= self.scope.pool
        return replace(self, scope=self.scope._replace(pool=pool))


def read_queries(table: Table, rules: EligibilityRules) -> list[Query]:
    """Returns the queries in file order.

    Args:
        table: A table with the `QUERIES` schema.
        rules: The rules that parse each query's scope.
    """
    queries: dict[str, Query] = {}
    for line, record in table.iter_records():
        with table.translate_errors(line):
            query = parse_query(record, table, rules)
            if not query.id or not query.text:
                raise ValueError(f"the query's {'text' if query.id else 'id'} is empty")
            if query.id in queries:
                raise ValueError(f"the query id '{query.id}' is used twice")
        queries[query.id] = query
    if not queries:
        raise InputError(f"{table.name}: there are no queries in it")
    return list(queries.values())


def parse_query(record: dict[str, Any], table: Table, rules: EligibilityRules) -> Query:
    """Returns a record of `table` as a query, whose id may be empty. Raises ValueError."""
    column_names = table.columns.resolve_names(record)
    query_id, text = (
        parse_scalar(key, record.get(column_names.get(key, ""))) for key in ("query_id", "query")
    )
    other_fields = list(
        flatten_fields(item for item in record.items() if item[0] not in column_names.values())
    )
    return create_query(query_id, text, other_fields, table, rules)


def create_query(
    query_id: str,
    text: str,
    other_fields: list[tuple[str, Any]],
    table: Table,
    rules: EligibilityRules,
) -> Query:
    """Returns a query with the scope and the slice fields in `other_fields`. Raises ValueError."""
    fields = {
        key: as_text(value).strip()
        for key, value in other_fields
        if isinstance(value, str | int | float)
        and normalize_name(key) not in ("exclude", "pool")
        and "]." not in key
    }
    scope = rules.parse_scope(other_fields, table.is_typed)
    return Query(query_id, text, scope, {key: value for key, value in fields.items() if value})


def read_queries_or_log(table: Table, rules: EligibilityRules) -> list[Query]:
    """Returns the queries in file order. In a table without ids, a query's text is its id.

    Args:
        table: A table with the `QUERIES` schema.
        rules: The rules that parse each query's scope.
    """
    log, record = table.with_schema(_QUERY_LOG), _read_first_record(table)
    # The header of a log with two tab-separated columns also parses as an id and a text.
    if record and (table.is_typed or not log.columns.is_header(record.values())):
        return read_queries(table, rules)
    log = _open_single_column(table) or log
    record = _read_first_record(log)
    if not record or "query_id" in log.columns.resolve_names(record):
        return read_queries(table, rules)  # which reports the cause
    rows = []
    for line, record in log.iter_records():
        with log.translate_errors(line):
            if "query_id" in log.columns.resolve_names(record):
                raise ValueError("this query has an id, and the first query has none")
            query = parse_query(record, log, rules)
            if query.text:  # a log has empty searches
                rows.append((query, _pop_count(query.fields)))
    if not rows:
        raise InputError(f"{table.name}: there are no queries in it")
    return _merge_repeats(rows)


def _read_first_record(table: Table) -> dict[str, Any] | None:
    """Returns None unless the table has a record with the columns that its schema requires."""
    try:
        _, record = next(table.iter_records())
        table.columns.resolve_names(record)
    except InputError, ValueError, StopIteration:
        return None
    return record


def _open_single_column(table: Table) -> Table | None:
    """Returns the table of a text file with one query on each line, or None for any other."""
    if not isinstance(table.source, Path) or table.is_subtable:
        return None
    with table.translate_errors():
        suffix = get_format_suffix(table.source)
    if suffix not in (*_LIST_SUFFIXES, *_DELIMITED_SUFFIXES):
        return None
    lines = [(n, line) for n, line in table.iter_lines() if line and not is_comment(line)]
    if not lines or any("\t" in line for _, line in lines):
        return None
    columns, is_csv = table.with_schema(_QUERY_LOG).columns, suffix in _DELIMITED_SUFFIXES
    if columns.is_header([lines[0][1].strip('"')]):
        lines = lines[1:]
    elif is_csv or _is_structured([line for _, line in lines], columns):
        return None
    records = [(n, {"query": _unquote_cell(line) if is_csv else line}) for n, line in lines]
    subtable = table.create_subtable(_QUERY_LOG, records)
    subtable.unit = "line"
    return subtable


def _is_structured(lines: list[str], columns: Columns) -> bool:
    """Whether the lines are JSON, XML, a delimited table or numbered topics."""
    headers = [re.split(r'"?[,;|] *"?', line.strip('"')) for line in lines[:100]]
    return (
        lines[0].startswith(("{", "[", "<"))
        or columns.is_header(headers[0])
        or any(len(columns.match_names(cells)) > 1 for cells in headers)
        or (len(lines) > 1 and all(map(_NUMBERED_LINE.match, lines)))
    )


def _unquote_cell(line: str) -> str:
    is_quoted = re.fullmatch(r'"([^"]|"")*+"', line)
    return next(csv.reader([line]))[0] if is_quoted else line


def _pop_count(fields: dict[str, str]) -> int:
    """Returns the search count of a row. An aggregated log has a column for that."""
    for key, value in fields.items():
        if normalize_name(key) in _COUNT_COLUMNS and value.isdecimal():
            return int(fields.pop(key))
    return 1


def _merge_repeats(rows: Iterable[tuple[Query, int]]) -> list[Query]:
    """Drops a field that differs between repeats, such as a timestamp: it describes no query."""
    queries: dict[str, Query] = {}
    frequencies: Counter[str] = Counter()
    varying_keys: set[str] = set()
    for query, count in rows:
        text = collapse_whitespace(query.text)
        is_unscoped = query.scope == Scope()
        query_id = text if is_unscoped else f"{text} #{hash_values(query.scope.as_json())[:8]}"
        first = queries.setdefault(query_id, replace(query, id=query_id, text=text))
        varying_keys.update(key for key, _ in first.fields.items() ^ query.fields.items())
        frequencies[query_id] += count
    for query in queries.values():
        for key in varying_keys:
            query.fields.pop(key, None)
        query.fields.setdefault(FREQUENCY_FIELD, str(frequencies[query.id]))
    return list(queries.values())
