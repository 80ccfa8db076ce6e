"""The JSON data of the query view, within a byte budget.

The budget is allocated to the query list first, then to rankings, then to document text. In each
step, the queries on which the systems differ most have priority.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, TypedDict

from markupsafe import Markup

from harness._utils.formatting import escape_control_characters, format_count
from harness.analysis.diagnosis import compute_query_gain
from harness.analysis.records import QueryRecord, compute_query_overlap
from harness.pipeline.reading import Reading
from harness.report.html.section import (
    describe_passages,
    describe_unscored_systems,
    list_readers,
    sort_by_priority,
    truncate_text,
)
from harness.report.summary_tables import build_system_cell
from harness.results.documents import DocumentLookup
from harness.results.result import Result

MAX_ID_LENGTH = 100


class ByteBudget:
    def __init__(self, max_bytes: int) -> None:
        self.remaining_bytes = max_bytes

    def try_allocate(self, value: object, reserved_bytes: float = 0) -> bool:
        """Deduct the JSON size of `value`, unless less than `reserved_bytes` would remain."""
        byte_count = len(serialize_json(value).encode()) + 1
        if is_allocated := self.remaining_bytes - byte_count >= reserved_bytes:
            self.remaining_bytes -= byte_count
        return is_allocated


def serialize_json(value: object) -> str:
    """Serialize `value` as JSON that is safe inside a script element."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")


_MIN_TEXT_LENGTH, _MAX_TEXT_LENGTH = 120, 400
_RANKINGS_SHARE, _TEXT_SHARE = 0.75, 0.8  # of the remaining budget


class RankingsJson(TypedDict, total=False):
    """A query's rankings. A document is referenced by its index in `documents`."""

    documents: list[str]
    grades: list[float | None]
    rankings: list[list[int]]  # by system
    modelLabelled: list[int]
    demotions: list[list[tuple[int, int | None]]]  # by system: a document and its new rank
    texts: list[int | None]  # for each document, an index into the shared text list
    ownTexts: dict[int, list[int | None]]  # likewise, by each system that reads other text


class RankedQuery(NamedTuple):
    record: QueryRecord
    data: RankingsJson
    document_ids: list[str]  # not truncated


def add_rankings(
    queries: Sequence[tuple[QueryRecord, RankingsJson]],
    names: Sequence[str],
    baseline: str,
    rank_count: int,
    budget: ByteBudget,
) -> list[RankedQuery]:
    """Add rankings to the queries that fit the budget, and return those queries."""
    reserved_bytes, ranked_queries = budget.remaining_bytes * (1 - _RANKINGS_SHARE), []
    for record, data in queries:
        rankings = _build_rankings(record, names, baseline, rank_count)
        document_ids = rankings["documents"]
        rankings["documents"] = [truncate_text(d, MAX_ID_LENGTH) for d in document_ids]
        if not budget.try_allocate(rankings, reserved_bytes):
            break
        data.update(rankings)
        ranked_queries.append(RankedQuery(record, data, document_ids))
    return ranked_queries


def add_texts(
    documents: DocumentLookup,
    queries: Sequence[RankedQuery],
    readers: Mapping[int, str],
    budget: ByteBudget,
) -> tuple[list[str], int]:
    """Return the distinct texts, and the number of queries whose texts fit the budget.

    Texts are referenced per query, because a document's eligibility depends on the query.
    `readers` has the names of the systems that read other text than the dataset's, by index.
    """
    document_count = len({document_id for query in queries for document_id in query.document_ids})
    bytes_per_document = int(_TEXT_SHARE * budget.remaining_bytes / max(1, document_count))
    max_length = max(_MIN_TEXT_LENGTH, min(_MAX_TEXT_LENGTH, bytes_per_document))
    indexes: dict[str, int] = {}

    def read_text(record: QueryRecord, document_id: str, name: str = "") -> str | None:
        if (text := documents.get_shareable_text(record.id, document_id)) is None or not name:
            return text and truncate_text(text, max_length)
        snippet = documents.get_snippet(record.id, document_id, name)
        if snippet is None:
            return None
        text = snippet.with_text(truncate_text(snippet.text, max_length)).format_text()
        return truncate_text(text, 2 * max_length)  # which leaves room for the fields

    def index_texts(texts: Iterable[str | None]) -> list[int | None]:
        return [None if text is None else indexes.setdefault(text, len(indexes)) for text in texts]

    for count, (record, data, document_ids) in enumerate(queries):
        start = len(indexes)
        references: RankingsJson = {
            "texts": index_texts(read_text(record, d) for d in document_ids)
        }
        for system, name in readers.items():
            shown_ids = {document_ids[index] for index in data["rankings"][system]}
            texts = (read_text(record, d, name) if d in shown_ids else None for d in document_ids)
            references.setdefault("ownTexts", {})[system] = index_texts(texts)
        if not budget.try_allocate([references, *islice(reversed(indexes), len(indexes) - start)]):
            return list(indexes)[:start], count
        data.update(references)
    return list(indexes), len(queries)


def _build_rankings(
    record: QueryRecord, names: Sequence[str], baseline: str, rank_count: int
) -> RankingsJson:
    """Build the top ranks of each system. Keys without content are omitted to save bytes.

    Args:
        record: The query.
        names: The systems to include.
        baseline: The reference for demotions, which are omitted unless it is in `names`.
        rank_count: The number of top ranks.
    """
    indexes: dict[str, int] = {}
    orders = (record.list_first_chunks(name)[:rank_count] for name in names)
    rankings = [[indexes.setdefault(d, len(indexes)) for d in order] for order in orders]
    data: RankingsJson = {
        "documents": list(indexes),
        "grades": [record.get_grade(document_id) for document_id in indexes],
        "rankings": rankings,
    }
    labelled_ids = set(record.model_labelled)
    if model_labelled := [i for d, i in indexes.items() if record.get_parent(d) in labelled_ids]:
        data["modelLabelled"] = model_labelled
    demotions = [
        [(indexes[d], rank) for d, rank in _iter_demotions(record, name, baseline, rank_count)]
        for name in (names if baseline in names else ())
    ]
    if any(demotions):
        data["demotions"] = demotions
    return data


def _iter_demotions(
    record: QueryRecord, name: str, baseline: str, rank_count: int
) -> Iterator[tuple[str, int | None]]:
    """Yield each relevant document that left the top ranks, with its rank if `name` returned it."""
    order = record.list_final_parents(name)
    for document_id in record.list_first_chunks(baseline)[:rank_count]:
        parent = record.get_parent(document_id)
        if record.grades.get(parent, 0) > 0 and parent not in order[:rank_count]:
            yield document_id, order.index(parent) + 1 if parent in order else None


_MAX_RANKS = 20
_MAX_QUERY_LENGTH, _MAX_FIELDS_LENGTH = 400, 200
_LIST_SHARE = 0.5  # of the budget


class _QueryJson(RankingsJson):
    index: int
    id: str
    text: str
    fields: str
    values: list[float]  # each system's headline metric or, without grades, its overlap
    gains: list[float]  # over the baseline; empty without grades or a scored baseline
    fallbackSystems: list[int]


class _ListedQuery(NamedTuple):
    record: QueryRecord
    data: _QueryJson


class QueryView(NamedTuple):
    data: Markup  # JSON that is safe inside a script element
    rank_count: int
    notices: list[str]  # what was omitted, and why


def build_query_view(result: Result, max_bytes: int) -> QueryView:
    """Build the data that queries.js displays.

    Args:
        result: The run. Only its scored systems are included.
        max_bytes: The limit on the size of the JSON data.
    """
    summary, budget = result.typed_summary, ByteBudget(max_bytes)
    names = list(summary.scored_systems)
    rank_count = min(summary.k, summary.slate_size or summary.k, _MAX_RANKS)
    readers = _select_readers(result, names)
    metadata = _build_view_metadata(result, names, readers)
    budget.try_allocate(metadata)
    listed_queries = _list_queries(result, names, budget)
    ranked_queries = add_rankings(listed_queries, names, summary.baseline, rank_count, budget)
    notices = [notice] if (notice := describe_unscored_systems(summary)) else []
    query_counts = {"lists": len(listed_queries), "has rankings for": len(ranked_queries)}
    texts: list[str] = []
    if load_error := result.documents.load_error:
        notices.append(f"No document text is shown: {load_error}.")
    else:
        texts, text_query_count = add_texts(result.documents, ranked_queries, readers, budget)
        query_counts["has document text for"] = text_query_count
    total = sum(map(result.documents.is_shareable, result.records))
    if omitted_count := len(result.records) - total:
        notices.append(
            f"Users who are private, or no longer in the log, are omitted: {omitted_count:,}."
        )
    if limits := [f"{phrase} {count:,}" for phrase, count in query_counts.items() if count < total]:
        notices.append(
            f"To keep the file small, this view {' and '.join(limits)} of the "
            f"{format_count(total, 'query')}: those on which the systems "
            "differ most. rerank-harness show opens any query in full."
        )
    queries = sorted((query.data for query in listed_queries), key=lambda data: data["index"])
    serialized = serialize_json({**metadata, "queries": queries, "texts": texts})
    return QueryView(Markup(serialized), rank_count, notices)


def _select_readers(result: Result, names: list[str]) -> dict[int, str]:
    """Return the systems of `names` that read other text than the dataset's snippets, by index."""
    run = result.run
    default, readers = Reading(run.dataset_table["snippet_words"]), list_readers(run)
    return {
        index: name
        for index, name in enumerate(names)
        if name in readers and replace(run.get_reading(name), instruction="") != default
    }


def _build_view_metadata(
    result: Result, names: list[str], readers: Mapping[int, str]
) -> dict[str, object]:
    summary = result.typed_summary
    has_grades, baseline = summary.labels.has_grades, summary.baseline
    cells = (build_system_cell(summary, name) for name in names)
    systems = [{"name": escape_control_characters(c.text), "note": c.note} for c in cells]
    for index, name in readers.items():
        systems[index]["reading"] = f"read {describe_passages(result.run.get_reading(name))}"
    rerankers = (n for n in sort_by_priority(summary) if n in names and n != baseline)
    return {
        "metric": summary.headline if has_grades else f"overlap@{summary.k}",
        "hasGrades": has_grades,
        "ungradedLabel": "unobserved" if summary.feed else "unjudged",
        "absentLabel": "not in the slate" if summary.slate_size else "not returned",
        "systems": systems,
        "baseline": names.index(baseline) if baseline in names else None,
        "initialSystem": next(map(names.index, rerankers), 0),
    }


def _list_queries(result: Result, names: Sequence[str], budget: ByteBudget) -> list[_ListedQuery]:
    reserved_bytes, queries = budget.remaining_bytes * (1 - _LIST_SHARE), []
    summary, pipelines = result.typed_summary, list(map(result.run.get_stages, names))
    gain_names = names if summary.labels.has_grades and summary.baseline in names else ()
    for index, record in enumerate(result.records):
        if not result.documents.is_shareable(record):
            continue
        fields = " · ".join(f"{field}: {value}" for field, value in record.fields.items())
        data: _QueryJson = {
            "index": index,
            "id": _shorten_query_id(record.id),
            "text": truncate_text(result.documents.get_query_text(record) or "", _MAX_QUERY_LENGTH),
            "fields": truncate_text(fields, _MAX_FIELDS_LENGTH),
            "values": [round(_get_value(record, name, result), 6) for name in names],
            "gains": [round(compute_query_gain(n, record, result.run), 6) for n in gain_names],
            "fallbackSystems": [
                i for i, stages in enumerate(pipelines) if record.has_fallback(stages)
            ],
        }
        queries.append(_ListedQuery(record, data))
    queries.sort(key=lambda query: _compute_range(query.data["values"]), reverse=True)
    for count, query in enumerate(queries):
        if not budget.try_allocate(query.data, reserved_bytes):
            return queries[:count]
    return queries


def _get_value(record: QueryRecord, name: str, result: Result) -> float:
    if result.typed_summary.labels.has_grades:
        return record.entries[name].metrics[result.typed_summary.headline]
    return compute_query_overlap(name, record, result.run)


def _compute_range(values: Sequence[float]) -> float:
    return max(values, default=0) - min(values, default=0)


def _shorten_query_id(query_id: str) -> str:
    """Truncate `query_id`, and append a hash that keeps it unique, since links select by it."""
    shortened = truncate_text(query_id, MAX_ID_LENGTH)
    if len(query_id) <= MAX_ID_LENGTH:
        return shortened
    return shortened + hashlib.sha256(ascii(query_id).encode()).hexdigest()[:8]
