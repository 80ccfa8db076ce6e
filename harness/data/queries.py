"""Reads queries and their scopes."""

from dataclasses import dataclass, field
from typing import Any

from harness.core import InputError
from harness.data.eligibility.rules import EligibilityRules, Scope
from harness.data.fields import flatten_fields
from harness.data.readers import Table, TableSchema, as_text, normalize_name, parse_scalar
from harness.data.readers.columns import QUERY_ID

QUERIES = TableSchema(
    "queries",
    {
        "query_id": f"{QUERY_ID} | id | topic_id",
        "query": "text | query query_text question | title",
    },
    required=("query_id", "query"),
    layouts=(("query_id", "query"),),
)


@dataclass(frozen=True, slots=True)
class Query:
    id: str
    text: str
    scope: Scope = field(default_factory=Scope)
    fields: dict[str, str] = field(default_factory=dict)  # what results can be sliced by
    is_private: bool = False  # a feed's user with `allow_external: false`


def read_queries(table: Table, rules: EligibilityRules) -> list[Query]:
    """Returns the queries in file order.

    Args:
        table: A table with the `QUERIES` schema.
        rules: The rules that parse each query's scope.
    """
    queries: dict[str, Query] = {}
    for line, record in table.iter_records():
        try:
            query = parse_query(record, table, rules)
            if not query.id or not query.text:
                raise ValueError(f"the query's {'text' if query.id else 'id'} is empty")
            if query.id in queries:
                raise ValueError(f"the query id '{query.id}' is used twice")
        except ValueError as error:
            raise table.create_error(line, str(error)) from None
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
