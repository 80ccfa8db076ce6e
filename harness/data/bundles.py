"""One-file datasets: a query with its candidates on each line, or one row for each pair.

In training data with positive and negative lists, the order reveals the grades, and so can the ids
(`pos-1`), which break ties. So its ids are hashed, and its lists become each query's `pool`.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from harness._utils.hashing import hash_values
from harness.core import InputError
from harness.data.corpus import DOCUMENTS, SHARED_ID_HINT, read_parent
from harness.data.fields import (
    flatten_fields,
    normalize_field_name,
    omit_field,
)
from harness.data.qrels import QRELS, Qrels, collapse_grades, read_qrels
from harness.data.queries import QUERIES
from harness.data.readers import (
    Columns,
    Source,
    Table,
    TableSchema,
    as_text,
    normalize_name,
    parse_scalar,
)
from harness.data.readers.columns import QUERY_ID
from harness.data.readers.records import Records, has_sections, parse_cell
from harness.data.runs import RUN
from harness.data.settings import DatasetSettings

# In a row for a pair, a bare `tenant` or `groups` restricts the document: the safe default.
_QUERY_FIELD_BY_KEY = {
    "exclude": "exclude",
    "pool": "pool",
    "querytenant": "tenant",
    "querygroups": "groups",
}
_QUERY_ID_KEYS = frozenset(map(normalize_name, QUERY_ID.split()))
Record = dict[str, Any]
RecordsById = dict[str, tuple[int, Record]]  # by id, with the line of its first occurrence

_LIST_KEY = re.compile(
    r"(hard)?(?P<label>pos|neg)(itives?|atives?)?(passages|ctxs|contexts|documents|docs|texts)?\d*"
)
_JSON_CELL = re.compile(r"""\s*(\[\s*["'{\]]|\{")""")  # but not the text "[Solved] ..."

_BUNDLE = TableSchema(
    "queries with candidates",
    {
        "query": "query question query_text | anchor user_input search_term",
        "query_id": QUERY_ID,
        "candidates": "candidates hits documents docs passages contexts results "
        "| retrieved_contexts",
        "grades": "grades labels",
        "references": "reference_contexts",
    },
    required=("query",),
)
_CANDIDATE = TableSchema(
    "candidates",
    {
        "document_id": DOCUMENTS.columns["document_id"],
        "grade": "grade relevance label rel",
        "rank": "rank position",
        "score": "score",
        "doc": "doc document",
    },
    required=(),
)
# Splitting has selected the id, so a remaining `doc_id` is an ordinary field.
_SPLIT_DOCUMENTS = replace(DOCUMENTS, columns={**DOCUMENTS.columns, "document_id": "document_id"})
_MIN_SORTED_SHARE = 0.95  # below 1, because a few grades may have been corrected after the sort


def _split_record(
    record: Record, columns: Columns, is_typed: bool
) -> tuple[Record, list[Record], list[Record] | None]:
    """Returns the query, its candidates and its relevant documents, which need not be candidates.
    The last is None if the record is a row for one pair."""
    values, other_fields = _extract_columns(record, columns)
    query = values["query"]
    query = _as_record(query if is_typed else _parse_serialized(query, '{"', "{'"))
    if "query_id" in values:
        query = _merge_fields(query, {"query_id": values["query_id"]})
    if values.keys().isdisjoint(("candidates", "references")):
        query_keys = {
            key: name
            for key in other_fields
            if (name := _QUERY_FIELD_BY_KEY.get(normalize_name(key)))
        }
        query = _merge_fields(
            query, {name: other_fields.pop(key) for key, name in query_keys.items()}
        )
        candidate = other_fields | ({"grade": values["grades"]} if "grades" in values else {})
        is_blank = not any(as_text(value).strip() for value in candidate.values())
        return query, [] if is_blank else [candidate], None
    candidates = list(map(_as_record, _parse_list("candidates", values.get("candidates", []))))
    if "grades" in values:
        if len(grades := _parse_list("grades", values["grades"])) != len(candidates):
            raise ValueError(
                f"expected one grade per candidate, got {len(grades)} for {len(candidates)}"
            )
        candidates = [
            _merge_fields(c, {"grade": g}) for c, g in zip(candidates, grades, strict=True)
        ]
    has_references = "grades" not in values and as_text(values.get("references")).strip()
    texts = _parse_list("references", values["references"]) if has_references else []
    references = [{"text": text, "grade": 1} for text in texts]
    return _merge_fields(other_fields, query), candidates, references


def _assign_query_id(query: Record, columns: Columns, candidates: list[Record]) -> Record:
    """A query without an id gets that of its candidates (rank_llm), or else its text."""
    column_names = columns.match_names(query)
    if "query" not in column_names:
        raise ValueError("the query has no text")
    names = column_names.get("query_id", [])
    other_fields = {key: value for key, value in query.items() if key not in names}
    if not names and (query_id := _find_query_id(candidates)):
        return other_fields | {"query_id": query_id}
    # `_split_record` has moved a mapped id to "query_id", where it precedes a built-in name.
    id_key = "query_id" if "query_id" in names else (names or column_names["query"])[0]
    return other_fields | {"query_id": query[id_key]}


def _find_query_id(candidates: list[Record]) -> str:
    values = (
        v for item in candidates for key, v in item.items() if normalize_name(key) in _QUERY_ID_KEYS
    )
    query_ids = sorted({parse_scalar("query id", value) for value in values} - {""})
    if len(query_ids) > 1:
        raise ValueError(
            f"the candidates have two query ids, '{query_ids[0]}' and '{query_ids[1]}'"
        )
    return query_ids[0] if query_ids else ""


def _split_candidate(
    candidate: Record, columns: Columns, parent_field: str | None
) -> tuple[Record, Record]:
    """Returns the grade, rank, score and parent, and the document. A missing id becomes a hash."""
    values, other_fields = _extract_columns(candidate, columns, parent_field)
    nested_document = _as_record(values.get("doc", {}))
    names = columns.match_names(omit_field(nested_document, parent_field)).get("document_id", [])
    document = _merge_fields(
        other_fields, {key: value for key, value in nested_document.items() if key not in names}
    )
    document_id = values.get(
        "document_id", nested_document[names[0]] if names else hash_values(document)[:12]
    )
    if parent_field:
        fields = {normalize_name(key): value for key, value in flatten_fields(document.items())}
        values["parent"] = read_parent(fields, parent_field)
    return values, document | {"document_id": document_id}


def _extract_columns(
    record: Record, columns: Columns, parent_field: str | None = None
) -> tuple[Record, Record]:
    """Returns the values of the schema's columns, and the other fields."""
    column_names = columns.resolve_names(omit_field(record, parent_field))
    other_fields = {key: value for key, value in record.items() if key not in column_names.values()}
    return {column: record[key] for column, key in column_names.items()}, other_fields


def _as_record(value: Any) -> Record:
    return value if isinstance(value, dict) else {"text": value}


def _parse_serialized(value: Any, *prefixes: str) -> Any:
    """A table stores a list or an object as text in one cell."""
    is_serialized = isinstance(value, str) and value.lstrip().startswith(prefixes)
    return parse_cell(value) if is_serialized else value


def _parse_list(name: str, value: Any) -> list[Any]:
    try:
        value = _parse_serialized(value, "[")
    except ValueError as error:
        raise ValueError(f"the {name} are not a Python list, and {error}") from None
    if isinstance(value, str | dict) or not isinstance(value, Iterable):
        raise ValueError(f"the {name} must be a list, got {type(value).__name__}")
    return list(value)


def _merge_fields(first: Record, second: Record) -> Record:
    return first | {key: _require_equal(key, first.get(key, v), v) for key, v in second.items()}


def _require_equal(key: str, first: Any, second: Any) -> Any:
    """Neither value may override the other, which could remove a restriction."""
    if first is not second and first != second:
        raise ValueError(f"'{key}' is given twice, with different values")
    return first


def _merge_record(
    records: RecordsById,
    record_type: str,
    record: Record,
    line: int,
    is_invariant: Callable[[str], bool],
) -> str:
    """Adds `record` to `records` and returns its id. A field that differs from an earlier
    occurrence is dropped, or is an error if `is_invariant`.
    """
    id_key = f"{record_type}_id"
    record_id = record[id_key] = parse_scalar(f"{record_type} id", record[id_key])
    fields: Record = {}
    for top_key, top_value in record.items():
        prefix = "metadata." if normalize_name(top_key) == "metadata" else ""
        for key, value in flatten_fields([(top_key, top_value)]):
            if not isinstance(value, dict) or is_invariant(prefix + key):
                fields[prefix + key] = _require_equal(key, fields.get(prefix + key, value), value)
    first_line, stored_fields = records.setdefault(record_id, (line, fields))
    for key in sorted(stored_fields.keys() | fields.keys()):
        if key not in stored_fields or key not in fields or stored_fields[key] != fields[key]:
            if is_invariant(key):
                raise ValueError(
                    f"the '{key}' of {record_type} '{record_id}' differs from that at {first_line}"
                    + f". {SHARED_ID_HINT}" * (record_type == "document" and key == "text")
                )
            stored_fields.pop(key, None)
    return record_id


def _convert_training_lists(record: Record, columns: Columns, is_typed: bool) -> Record | None:
    """Returns `record` with one list of graded candidates, or None unless it has both lists."""
    matches = {key: _LIST_KEY.fullmatch(normalize_name(key)) for key in record}
    grades = {key: int(match["label"] == "pos") for key, match in matches.items() if match}
    if set(grades.values()) != {0, 1}:
        return None
    candidates = [
        passage if "grade" in columns.match_names(passage) else passage | {"grade": grade}
        for key, grade in grades.items()
        for passage in _parse_passages(record[key], is_typed)
    ]
    return {k: v for k, v in record.items() if k not in grades} | {"candidates": candidates}


def _hash_document_id(document_id: object) -> str:
    return hash_values(parse_scalar("document id", document_id))[:12]


def _drop_false_negatives(judgments: Records) -> Records:
    """Negatives are often sampled, so a passage in both lists of a query is a positive."""
    positives = {_get_pair(row) for _, row in judgments if row["grade"] == 1}
    return [
        (n, row) for n, row in judgments if row["grade"] != 0 or _get_pair(row) not in positives
    ]


def _add_pools(queries: Records, pairs: Records, columns: dict[str, str]) -> Records:
    """Restricts each query to its candidates in `pairs`, and drops a query that has none."""
    pools: dict[str, list[str]] = defaultdict(list)
    for _, pair in pairs:
        pools[pair["query_id"]].append(pair["document_id"])
    reserved = {normalize_name(columns.get(name, name)) for name in ("exclude", "pool")}
    for _, query in queries:
        if key := next((key for key in query if normalize_name(key) in reserved), None):
            raise ValueError(
                f"'{key}' cannot apply to positive and negative lists, whose document ids are "
                "hashed. Remove it, and remove the passages from the lists"
            )
    return [
        (line, query | {columns.get("pool", "pool"): pools[query["query_id"]]})
        for line, query in queries
        if query["query_id"] in pools
    ]


def _get_pair(row: Record) -> tuple[str, str]:
    return row["query_id"], row["document_id"]


def _parse_passages(value: Any, is_typed: bool) -> Iterator[dict[str, Any]]:
    """`value` is a list of passages, or one passage as in a triplet. Blank ones are skipped."""
    if not is_typed and isinstance(value, str) and _JSON_CELL.match(value):
        value = parse_cell(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    for item in value if isinstance(value, list | tuple) else [value]:
        if as_text(item).strip():
            yield _as_record(item)


class DatasetTables(NamedTuple):
    corpus: Table
    queries: Table
    qrels: list[Table]
    run: Table | None = None
    # A one-file dataset also has each query's document ids in file order, and the run that its
    # candidates' ranks or scores give, if all candidates have one.
    file_order: Mapping[str, list[str]] = {}
    stated_run: Table | None = None
    # With `parent_field`, it has each chunk's parent, and the chunks' own grades, if any.
    parents: Mapping[str, str] = {}
    chunk_grades: Qrels = {}  # noqa: RUF012


def read_bundle(source: Source, settings: DatasetSettings) -> DatasetTables:
    """Splits a one-file dataset into its tables.

    Args:
        source: The file or in-memory records.
        settings: The `[dataset]` table.
    """
    table, rules = settings.create_table(source, _BUNDLE), settings.build_rules()
    columns, query_columns, text_columns = (
        table.with_schema(schema).columns for schema in (_CANDIDATE, QUERIES, DOCUMENTS)
    )
    text_field_names = set(map(normalize_field_name, settings.text_fields))

    def is_invariant(key: str) -> bool:
        """A document's other fields, such as a retriever's distance, can vary with the query."""
        return bool(
            normalize_field_name(key) in text_field_names
            or text_columns.match_names([key]).keys() - {"document_id"}
            or rules.matcher.is_eligibility_key(key)
        )

    def has_candidates(record: Record) -> bool:
        """Whether `record` has a candidate list or is a row for one pair."""
        column_names = {*table.columns.resolve_names(record), *text_columns.match_names(record)}
        column_names |= columns.match_names(record).keys()
        has_text_field = not text_field_names.isdisjoint(map(normalize_name, record))
        return has_text_field or not column_names.isdisjoint(("candidates", "text", "doc", "grade"))

    documents: RecordsById = {}
    queries: RecordsById = {}
    grades: Records = []
    run: Records = []
    stated_run: Records = []
    file_order: dict[str, list[str]] = {}
    parents: dict[str, str] = {}
    has_training_lists = False
    for line, record in table.iter_records():
        if has_sections(record):
            corpus, query_table, qrels = map(table.with_schema, (DOCUMENTS, QUERIES, QRELS))
            return DatasetTables(corpus, query_table, [qrels])
        with table.translate_errors(line):
            training_record = None
            if not has_candidates(record):
                training_record = _convert_training_lists(record, columns, table.is_typed)
                has_training_lists |= training_record is not None
            query, candidates, references = _split_record(
                training_record or record, table.columns, table.is_typed
            )
            is_list = references is not None
            query = _assign_query_id(query, query_columns, candidates if is_list else [])
            query_id = _merge_record(queries, "query", query, line, lambda key: True)
            for index, candidate in enumerate([*candidates, *(references or ())]):
                values, document = _split_candidate(candidate, columns, settings.parent_field)
                if training_record:
                    document["document_id"] = _hash_document_id(document["document_id"])
                document_id = _merge_record(documents, "document", document, line, is_invariant)
                if parent := values.get("parent"):
                    _require_equal("parent_field", parents.setdefault(document_id, parent), parent)
                pair = {"query_id": query_id, "document_id": document_id}
                if as_text(values.get("grade")).strip():
                    grades.append((line, {**pair, "grade": values["grade"]}))
                if index >= len(candidates):
                    continue
                file_order.setdefault(query_id, []).append(document_id)
                order = next(({k: values[k]} for k in ("rank", "score") if k in values), {})
                stated_run.append((line, pair | order))
                run.append((line, pair | (order if order and not is_list else {"rank": len(run)})))
    if not queries:
        raise InputError(f"{table.name}: there are no queries in it")
    query_records = list(queries.values())
    if has_training_lists:
        with table.translate_errors():
            if settings.exclude_self:
                raise ValueError("exclude_self cannot apply to positive and negative lists")
            query_records = _add_pools(query_records, run, settings.columns)
        grades = _drop_false_negatives(grades)
        documents = {document_id: documents[document_id] for document_id in sorted(documents)}
    corpus = table.create_subtable(_SPLIT_DOCUMENTS, list(documents.values()))
    corpus.columns.implied_names = {"document_id"}  # its other keys are the file's own
    chunk_grades: Qrels = {}
    if parents and grades:
        chunk_grades = read_qrels([table.create_subtable(QRELS, grades)], settings.grade_map)
        grades = [
            (queries[query_id][0], {"query_id": query_id, "document_id": parent, "grade": grade})
            for query_id, row in chunk_grades.items()
            for parent, grade in collapse_grades(row, parents).items()
        ]
    tables = DatasetTables(
        corpus,
        table.create_subtable(QUERIES, query_records),
        [table.create_subtable(QRELS, grades)] if grades else [],
        parents=parents,
        chunk_grades=chunk_grades,
    )
    if has_training_lists or not run:
        return tables
    order_values = {as_text(row.get("rank", row.get("score"))) for _, row in stated_run}
    has_stated_order = len(order_values) > 1 and "" not in order_values
    return tables._replace(
        run=table.create_subtable(RUN, run),
        file_order=file_order,
        stated_run=table.create_subtable(RUN, stated_run) if has_stated_order else None,
    )


def is_sorted_by_grade(file_order: Mapping[str, list[str]], judgments: Qrels) -> bool:
    """Whether nearly all queries, and at least two, list their candidates by grade or by binary
    relevance, in one direction. An unjudged candidate counts as grade 0."""
    grades = [
        [judgments.get(query_id, {}).get(document_id, 0) for document_id in document_ids]
        for query_id, document_ids in file_order.items()
    ]
    relevance = [[float(grade > 0) for grade in row] for row in grades]
    for rows, reverse in product((grades, relevance), (True, False)):
        is_sorted = [row == sorted(row, reverse=reverse) for row in rows if len(set(row)) > 1]
        if sum(is_sorted) >= max(2, _MIN_SORTED_SHARE * len(is_sorted)):
            return True
    return False
