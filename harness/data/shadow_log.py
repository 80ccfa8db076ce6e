"""Reads the log of a `Reranker` in shadow mode, as queries with two orders each.

The log is read twice, so that only the orders of the selected queries are held in memory.
"""

import sys
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, ValidationError

from harness._utils.formatting import collapse_whitespace, normalize_query
from harness._utils.hashing import hash_values
from harness.core import InputError
from harness.data.corpus import Corpus
from harness.data.eligibility.rules import FLAG_BY_TEXT, EligibilityRules, Scope
from harness.data.fields import flatten_fields
from harness.data.queries import FREQUENCY_FIELD, QUERIES, Query
from harness.data.readers import as_text, normalize_name, parse_scalar
from harness.data.readers.text import replace_surrogate_escapes
from harness.data.runs import Run, RunRanking
from harness.data.settings import DatasetSettings

_LINE_PREFIX = '{"time": "'  # how `Reranker` starts a line
_COMPARED_DEPTH = 10  # of the input orders of requests that have the same text

type _Line = str | dict[str, Any]  # or a record from Python


class LoggedRequest(BaseModel):
    """One line. A log of an earlier release has no `tenant`, `groups` or `query_fields`."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    time: Any = None
    request_id: Any = None
    query: str
    tenant: Any = None
    groups: Any = None
    query_fields: dict[str, Any] | None = None
    ids_are_indices: bool = False
    baseline: list[Any]
    order: list[Any] | None
    scores: list[float | None] | None = None
    returned_count: NonNegativeInt | None = None
    fell_back: bool = False
    skipped: bool = False
    error: str | None = None
    latency_ms: NonNegativeFloat | None = None
    cost_usd: NonNegativeFloat | None = None

    @property
    def is_fallback(self) -> bool:
        return self.fell_back or bool(self.error) or (bool(self.baseline) and not self.order)

    @property
    def has_scope(self) -> bool:
        return not self.model_fields_set.isdisjoint(("tenant", "groups"))


class _Sample(NamedTuple):
    """The request that represents a query: the one with the lowest hash."""

    priority: bytes
    position: tuple[int, int]  # the index of the file, and the line number
    text: str
    template: Query  # its scope and fields


@dataclass
class Traffic:
    """The totals of all logged requests, since one request for each query would miss a tail."""

    request_count: int = 0
    fallback_count: int = 0
    latencies_ms: array[float] = field(default_factory=lambda: array("d"))
    _known_cost_usd: float = 0
    _max_cost_usd: float = 0
    _interrupted_count: int = 0  # fallbacks of unknown cost
    _is_priced: bool = True

    def add_request(self, request: LoggedRequest) -> None:
        self.request_count += 1
        self.fallback_count += request.is_fallback
        if request.latency_ms is not None:
            self.latencies_ms.append(request.latency_ms)
        if request.cost_usd is not None:
            self._known_cost_usd += request.cost_usd
            self._max_cost_usd = max(self._max_cost_usd, request.cost_usd)
        elif request.is_fallback:
            self._interrupted_count += 1
        else:
            self._is_priced = False

    @property
    def interrupted_cost_usd(self) -> float | None:
        """A fallback of unknown cost may be billed, so it is charged the highest logged cost."""
        return (self._max_cost_usd or None) if self._is_priced else None

    @property
    def cost_per_1000_usd(self) -> float | None:
        if not self._is_priced or (self._interrupted_count and not self._max_cost_usd):
            return None
        cost_usd = self._known_cost_usd + self._interrupted_count * self._max_cost_usd
        return 1000 * cost_usd / self.request_count


class _RequestGrouper:
    """One text on the same documents is one query, whoever sent it. Counting it for each tenant,
    group or field value would repeat one outcome, and narrow every interval."""

    def __init__(self) -> None:
        self._ids_by_variant: dict[str, str] = {}
        self._ids_by_pair: dict[int, str] = {}  # by the hash of a text and a document id

    def assign_query_id(self, text: str, suffix: str, baseline: Sequence[Any]) -> str:
        """`suffix` identifies the request's scope and fields."""
        if (variant := text + suffix) not in self._ids_by_variant:
            normalized_text = normalize_query(text)
            pairs = [hash((normalized_text, str(d))) for d in baseline[:_COMPARED_DEPTH]]
            query_id = next(filter(None, map(self._ids_by_pair.get, pairs)), variant)
            self._ids_by_variant[variant] = query_id
            for pair in pairs:
                self._ids_by_pair.setdefault(pair, query_id)
        return self._ids_by_variant[variant]


class ShadowLogReader:
    def __init__(self, settings: DatasetSettings, rules: EligibilityRules) -> None:
        sources = {s if isinstance(s, Path) else id(s): s for s in settings.shadow_log}
        self._tables = [settings.create_table(source, QUERIES) for source in sources.values()]
        self.name = self._tables[0].name if len(sources) == 1 else "dataset.shadow_log"
        self.traffic, self.unusable_count = Traffic(), 0
        self.requests: dict[str, LoggedRequest] = {}  # by query id, after `read_requests`
        self._rules = rules
        self._samples: dict[str, _Sample] = {}
        self._templates: dict[str, Query] = {}

    def read_queries(self) -> list[Query]:
        """Returns the distinct queries. An id is that of the query's first request, so it stays
        the same while the log grows."""
        frequencies: dict[str, int] = {}
        grouper = _RequestGrouper()
        for position, line in self._iter_lines():
            with self._translate_errors(position):
                request = _parse_request(line)
                if not request or request.ids_are_indices or not request.query.strip():
                    self.unusable_count += 1
                    continue
                text, template = collapse_whitespace(request.query), self._get_template(request)
            query_id = grouper.assign_query_id(text, template.id, request.baseline)
            frequency = frequencies[query_id] = frequencies.get(query_id, 0) + 1
            self.traffic.add_request(request)
            # The hash ignores the outcome, and the frequency only breaks ties.
            priority = _hash_parts(query_id, request.time, request.request_id)
            priority += _hash_parts(query_id, frequency)
            if frequency == 1 or priority < self._samples[query_id].priority:
                self._samples[query_id] = _Sample(priority, position, text, template)
        if not frequencies:
            raise InputError(
                f"{self.name}: it has no usable request. A request needs a complete line, a query, "
                "and snippets that were passed with their ids and not as plain texts"
            )
        return [
            Query(
                query_id,
                text,
                template.scope,
                template.fields | {FREQUENCY_FIELD: str(frequencies[query_id])},
                template.is_private,
            )
            for query_id, (_, _, text, template) in sorted(self._samples.items())
        ]

    def read_requests(self, queries: Sequence[Query]) -> set[str]:
        """Fills `requests` for `queries`, and returns their document ids."""
        ids_by_position = {self._samples[query.id].position: query.id for query in queries}
        for position, line in self._iter_lines():
            if query_id := ids_by_position.get(position):
                with self._translate_errors(position):
                    request = _parse_request(line)
                    sample = self._samples[query_id]
                    if (
                        request
                        and collapse_whitespace(request.query) == sample.text
                        and self._get_template(request) == sample.template
                    ):
                        self.requests[query_id] = _normalize_ids(request)
            if len(self.requests) == len(queries):
                break
        else:
            raise InputError(f"{self.name}: it was replaced while it was read. Run on a copy")
        self._samples.clear()
        self._check_ids_are_not_indices()
        return {document for request in self.requests.values() for document in request.baseline}

    def create_runs(
        self, queries: Sequence[Query], corpus: Corpus, counts: Counter[str]
    ) -> tuple[Run, Run]:
        """Returns the input orders and the reranked orders, without the documents that the corpus
        now lacks or that are not eligible. Those are added to `counts`."""
        access, parents = corpus.access, corpus.parents
        input_run: Run = {}
        reranked_run: Run = {}
        for query in queries:
            request = self.requests[query.id]
            known_ids = [d for d in request.baseline if d in access]
            ids = [
                d for d in known_ids if query.scope.allows_document(d, access[d], parents.get(d))
            ]
            counts["logged_not_in_corpus"] += len(request.baseline) - len(known_ids)
            counts["logged_ineligible"] += len(known_ids) - len(ids)
            counts["logged_without_scope"] += not request.has_scope and any(
                access[d].tenants or access[d].groups for d in known_ids
            )
            input_run[query.id] = _create_ranking(ids)
            reranked_run[query.id] = _create_ranking(
                [*filter({*ids}.__contains__, request.order or ())]
            )
        logged_ids = [d for request in self.requests.values() for d in request.baseline]
        if 2 * counts["logged_not_in_corpus"] > len(logged_ids):
            raise InputError(
                f"{self.name}: {counts['logged_not_in_corpus']:,} of {len(logged_ids):,} "
                f"candidates, such as '{min(set(logged_ids) - access.keys())}', are not in "
                f"{corpus.table.name}. Use the corpus whose ids the service was given"
            )
        if counts["logged_without_scope"] and not any(r.ids for r in input_run.values()):
            raise InputError(
                f"{self.name}: its requests have no tenant or groups, and the documents are "
                "restricted by them, so none is eligible. Record a new log with this version"
            )
        return input_run, reranked_run

    def _iter_lines(self) -> Iterator[tuple[tuple[int, int], _Line]]:
        for index, table in enumerate(self._tables):
            table.unit = "line" if isinstance(table.source, Path) else "row"
            lines = table.iter_lines() if isinstance(table.source, Path) else table.iter_records()
            yield from (((index, number), line) for number, line in lines if line)

    @contextmanager
    def _translate_errors(self, position: tuple[int, int]) -> Iterator[None]:
        """No message quotes a value, which could be a query."""
        index, number = position
        try:
            yield
        except ValidationError as error:
            detail = error.errors()[0]
            key = f"'{detail['loc'][0]}': " if detail["loc"] else ""
            reason = f"it is not a request of a shadow log ({key}{detail['msg']})"
            raise self._tables[index].create_error(number, reason) from None
        except ValueError as error:
            raise self._tables[index].create_error(number, str(error)) from None

    def _get_template(self, request: LoggedRequest) -> Query:
        """Returns a query without text, whose id is the suffix for the scope and the fields."""
        key = repr((request.tenant, request.groups, request.query_fields))
        if key not in self._templates:
            scope = self._rules.parse_scope(
                [("tenant", request.tenant), ("groups", request.groups)]
            )
            fields = _parse_fields(request.query_fields or {})
            is_plain = scope == Scope() and not fields
            suffix = "" if is_plain else f" #{hash_values(scope.as_json(), fields)[:12]}"
            flags = (v for k, v in fields.items() if normalize_name(k) == "allowexternal")
            is_private = any(FLAG_BY_TEXT.get(flag.lower()) is not True for flag in flags)
            fields = ({"tenant": scope.tenant} if scope.tenant else {}) | fields
            self._templates[key] = Query(suffix, "", scope, fields, is_private)
        return self._templates[key]

    def _check_ids_are_not_indices(self) -> None:
        """An earlier release logged plain texts under their indices, without a mark. Those would
        match the wrong documents in a corpus with numeric ids."""
        if len(self.requests) > 1 and all(r.ids_are_indices for r in self.requests.values()):
            raise InputError(
                f"{self.name}: every request has the ids 0, 1, 2 and so on, which are the indices "
                "of plain texts. Pass the snippets with their ids, and record a new log"
            )


def match_query_ids(queries: Sequence[Query], listed: Sequence[Query]) -> dict[str, list[str]]:
    """Returns the ids under which each logged query may be judged: those of the `listed` queries
    with its text, and with either its scope or none; without those, its text; and its own id."""
    ids: dict[tuple[str, str | None, frozenset[str]], list[str]] = {}
    for query in listed:
        key = normalize_query(query.text), query.scope.tenant, query.scope.groups
        ids.setdefault(key, []).append(query.id)
    return {
        q.id: [
            *ids.get((normalize_query(q.text), None, frozenset()), ()),
            *ids.get((normalize_query(q.text), q.scope.tenant, q.scope.groups), ()),
            *([] if listed else [q.text]),
            q.id,
        ]
        for q in queries
    }


def _parse_request(line: _Line) -> LoggedRequest | None:
    """Returns None for a line whose write is unfinished, or was interrupted by a crash."""
    if not isinstance(line, str):
        return LoggedRequest.model_validate(line)
    try:
        return LoggedRequest.model_validate_json(
            replace_surrogate_escapes(line) if "\\ud" in line else line
        )
    except ValidationError as error:
        detail = error.errors()[0]
        is_truncated = "EOF while parsing" in detail["msg"] or _LINE_PREFIX in line[1:]
        if detail["type"] == "json_invalid" and line.startswith("{") and is_truncated:
            return None
        raise


def _parse_fields(query_fields: Mapping[str, Any]) -> dict[str, str]:
    """A list is written as an instruction renders it. No field has an effect on eligibility."""
    fields = {
        key: ", ".join(map(as_text, value)) if isinstance(value, list) else as_text(value).strip()
        for key, value in flatten_fields(query_fields.items())
        if not isinstance(value, dict) and "]." not in key
    }
    return {key: value for key, value in fields.items() if value}


def _normalize_ids(request: LoggedRequest) -> LoggedRequest:
    """Converts the ids to text. Documents that `order` lacks follow it, in their input order."""
    indices = [str(index) for index in range(len(request.baseline))]
    request.ids_are_indices = request.baseline == indices and not request.has_scope
    baseline = [sys.intern(parse_scalar("id", value)) for value in request.baseline]
    order = [sys.intern(parse_scalar("id", value)) for value in request.order or ()]
    if len(set(baseline)) < len(baseline) or len(set(order)) < len(order):
        raise ValueError("baseline or order has an id twice")
    if not set(order) <= set(baseline):
        raise ValueError("order has an id that baseline lacks")
    if request.scores and len(request.scores) != len(order):
        raise ValueError(f"there are {len(request.scores)} scores for {len(order)} ids in order")
    request.fell_back = request.is_fallback
    request.baseline, request.order = baseline, list(dict.fromkeys([*order, *baseline]))
    return request


def _create_ranking(ids: list[str]) -> RunRanking:
    import numpy as np

    return RunRanking(ids, np.arange(len(ids), 0, -1, dtype=float))


def _hash_parts(*parts: object) -> bytes:
    return blake2b(repr(parts).encode(), digest_size=8).digest()
