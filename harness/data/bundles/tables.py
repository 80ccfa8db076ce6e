"""One-file datasets: a query with its candidates on each line, or one row for each pair."""

from dataclasses import replace
from typing import NamedTuple

from harness.core import InputError
from harness.data.bundles import training_lists
from harness.data.bundles.records import (
    Record,
    RecordsById,
    assign_query_id,
    merge_record,
    split_candidate,
    split_record,
)
from harness.data.corpus import DOCUMENTS
from harness.data.fields import strip_metadata_prefix
from harness.data.qrels import QRELS
from harness.data.queries import QUERIES
from harness.data.readers import (
    Source,
    Table,
    TableSchema,
    as_text,
    normalize_name,
)
from harness.data.readers.columns import QUERY_ID
from harness.data.runs.format import RUN
from harness.data.settings import DatasetSettings

_BUNDLE = TableSchema(
    "queries with candidates",
    {
        "query": "query question query_text | anchor",
        "query_id": QUERY_ID,
        "candidates": "candidates hits documents docs passages contexts results",
        "grades": "grades labels",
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


class DatasetTables(NamedTuple):
    corpus: Table
    queries: Table
    qrels: list[Table]
    run: Table | None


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
    text_field_names = set(map(normalize_name, map(strip_metadata_prefix, settings.text_fields)))

    def is_invariant(key: str) -> bool:
        """A document's other fields, such as a retriever's distance, can vary with the query."""
        is_text_field = normalize_name(
            strip_metadata_prefix(key)
        ) in text_field_names or text_columns.match_names([key])
        return bool(is_text_field or rules.matcher.is_eligibility_key(key))

    def has_candidates(record: Record) -> bool:
        """Whether it has a candidate list or is a row for one pair, whatever else it holds."""
        column_names = {*table.columns.resolve_names(record), *text_columns.match_names(record)}
        column_names |= columns.match_names(record).keys()
        has_text_field = not text_field_names.isdisjoint(map(normalize_name, record))
        return has_text_field or not column_names.isdisjoint(("candidates", "text", "doc", "grade"))

    documents: RecordsById = {}
    queries: RecordsById = {}
    grades: list[tuple[int, Record]] = []
    run: list[tuple[int, Record]] = []
    has_training_lists = False
    for line, record in table.iter_records():
        try:
            training_record = None
            if not has_candidates(record):
                training_record = training_lists.convert_training_lists(
                    record, columns, table.is_typed
                )
                has_training_lists |= training_record is not None
            query, candidates, is_list = split_record(
                training_record or record, table.columns, table.is_typed
            )
            query = assign_query_id(query, query_columns, candidates if is_list else [])
            query_id = merge_record(queries, "query", query, line, lambda key: True)
            for candidate in candidates:
                values, document = split_candidate(candidate, columns)
                if training_record:
                    document["document_id"] = training_lists.hash_document_id(
                        document["document_id"]
                    )
                document_id = merge_record(documents, "document", document, line, is_invariant)
                pair = {"query_id": query_id, "document_id": document_id}
                if as_text(values.get("grade")).strip():
                    grades.append((line, {**pair, "grade": values["grade"]}))
                order_column = next(
                    (k for k in ("rank", "score") if k in values and not is_list), None
                )
                run.append(
                    (
                        line,
                        pair
                        | (
                            {order_column: values[order_column]}
                            if order_column
                            else {"rank": len(run)}
                        ),
                    )
                )
        except ValueError as error:
            raise table.create_error(line, str(error)) from None
    if not queries:
        raise InputError(f"{table.name}: there are no queries in it")
    query_records = list(queries.values())
    if has_training_lists:
        with table.translate_errors():
            if settings.exclude_self:
                raise ValueError("exclude_self cannot apply to positive and negative lists")
            query_records = training_lists.add_pools(query_records, run, settings.columns)
        grades = training_lists.drop_false_negatives(grades)
        documents = {document_id: documents[document_id] for document_id in sorted(documents)}
    corpus = table.create_subtable(_SPLIT_DOCUMENTS, list(documents.values()))
    corpus.columns.implied_names = {"document_id"}  # its other keys are the file's own
    return DatasetTables(
        corpus,
        table.create_subtable(QUERIES, query_records),
        [table.create_subtable(QRELS, grades)] if grades else [],
        None if has_training_lists else table.create_subtable(RUN, run),
    )
