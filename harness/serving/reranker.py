"""`harness.Reranker`: one system, kept open in a service."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from harness._utils.concurrency import run_in_thread
from harness._utils.settings import suggest_keywords, validate_settings
from harness.core import Backend, InputError
from harness.rankers.calls import join_function_scope
from harness.rankers.ranking import Ranking
from harness.serving.cascade import build_backend_cascade
from harness.serving.dispatcher import (
    CascadeFactory,
    PendingQuery,
    QueryDispatcher,
    ServiceSettings,
)
from harness.serving.monitoring import ShadowLog, describe_request

if TYPE_CHECKING:
    from harness.serving.snippets import Snippets

DEFAULT_DEADLINE_MS = 5000
_SNIPPET_KEYS = ("columns", "ordinary_fields", "blank_is_open")  # of `[dataset]`
_KEYWORDS = *ServiceSettings.model_fields, *_SNIPPET_KEYS


class Reranker:
    """Reranks queries from any thread or task, with shared connections and limits. Whatever the
    backend does, a query returns a permutation of its eligible snippets by its deadline.

    A forked process gets its own connections and limits. `store` and `max_usd` apply to
    `harness.rerank` inside a served function, but not in threads that the function starts.
    """

    _is_closed: bool = False
    _min_default_deadline_ms: float | None = None  # without it, `from_result` has no default

    def __init__(
        self,
        backend: Backend | Mapping[str, Any],
        *,
        deadline_ms: float = DEFAULT_DEADLINE_MS,
        **options: Any,
    ) -> None:
        """Validates the settings and loads any local model. It sends no request.

        Args:
            backend: A backend's table as a dict, or your own object.
            deadline_ms: The wall time of a whole query, waiting and retries included.
            **options: The keys of an `llm` system; `columns`, `ordinary_fields` and
                `blank_is_open`, as for `harness.rerank`; and those of `ServiceSettings`.
        """
        service_table, snippet_table, system_table = _split_options(options)
        system_table["deadline_ms"] = deadline_ms
        build_cascade = partial(build_backend_cascade, backend, system_table)
        self._open(build_cascade, snippet_table, service_table)

    @classmethod
    def from_result(
        cls,
        directory: str | Path,
        system: str | None = None,
        *,
        backends: Mapping[str, Backend | Mapping[str, Any]] | None = None,
        base_directory: str | Path | None = None,
        **options: Any,
    ) -> Self:
        """Rebuilds an evaluated system, with the earlier stages of its cascade.

        Pass again any secret header, and any `function`, `when` or `parser` that was a Python
        object; `serve` cannot run such a system. `bm25` and `signals` systems read the
        experiment's files again, and simulated backends are refused. Without a `store`, a
        `two-tower` system keeps a vector in memory for each distinct document.

        Args:
            directory: The directory in which the result was saved.
            system: The system's name. Default: the one that the result recommends.
            backends: By name, keys that override a backend's table, or an object to replace it.
            base_directory: Where modules and local models are found. Default: the experiment's.
            **options: As for the constructor. They override the evaluated values. `deadline_ms` is
                required if the system was evaluated without one.
        """
        from harness.serving.evaluated import EvaluatedSystem

        service_table, snippet_table, system_table = _split_options(options)
        with suggest_keywords(_KEYWORDS):
            evaluated = EvaluatedSystem(
                Path(directory),
                system,
                system_table,
                backends or {},
                base_directory,
                cls._min_default_deadline_ms,
            )
        reranker = cls.__new__(cls)
        reranker._open(
            evaluated.build_cascade, evaluated.snippet_table | snippet_table, service_table
        )
        return reranker

    def rerank(
        self,
        query: str,
        snippets: Snippets,
        *,
        tenant: str | None = None,
        groups: Sequence[str] = (),
        query_fields: Mapping[str, object] | None = None,
        request_id: object = None,
    ) -> Ranking:
        """Returns a ranking whose `order` holds the ids as they were given. Only bad input raises.

        Args:
            query: The query's text.
            snippets: In baseline order: a mapping of id to text, or texts, pairs or records.
            tenant: The query's tenant, for records with eligibility fields.
            groups: The query's groups, likewise.
            query_fields: The values for the system's `instruction`, by name.
            request_id: Written to the shadow log.
        """
        if self._shadow_log:
            return self._run_in_shadow(query, snippets, tenant, groups, query_fields, request_id)
        pending = self._start_query(query, snippets, tenant, groups, query_fields)
        return self._dispatcher.wait_for_query(pending)

    async def rerank_async(
        self,
        query: str,
        snippets: Snippets,
        *,
        tenant: str | None = None,
        groups: Sequence[str] = (),
        query_fields: Mapping[str, object] | None = None,
        request_id: object = None,
    ) -> Ranking:
        """`rerank`, without blocking the caller's event loop."""
        if self._shadow_log:
            return self._run_in_shadow(query, snippets, tenant, groups, query_fields, request_id)
        pending = self._start_query(query, snippets, tenant, groups, query_fields)
        return await self._dispatcher.wait_for_query_async(pending)

    def get_counters(self) -> dict[str, float]:
        """Totals since it was opened. `queries` is the sum of `reranked`, `skipped` and
        `fallbacks`. `late`, `errors` and `blocked` count the fallbacks from the deadline, an error
        and the circuit breaker. `calls`, `spent_usd` and `unpriced_calls` cover the model calls, of
        which an interrupted one is charged its estimated input. `unconfirmed_usd` is the most that
        interrupted calls may have cost besides; `max_usd` limits the sum of both amounts.
        `circuit_open` is 1 while a circuit is open."""
        monitor, spending = self._dispatcher.monitor, self._dispatcher.worker.session.spending
        return monitor.get_counts() | {
            "spent_usd": spending.usd.spent,
            "unconfirmed_usd": spending.usd.unconfirmed,
            "unpriced_calls": spending.unpriced_calls,
            "circuit_open": int(monitor.is_circuit_open),
        }

    def close(self) -> None:
        """Waits for the pending queries, then closes the connections and the store."""
        with self._get_lock():
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed and self._dispatcher.worker.process_id == os.getpid():
            self._dispatcher.worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await run_in_thread(self.close)

    def _open(
        self,
        build_cascade: CascadeFactory,
        dataset_table: Mapping[str, Any],
        service_table: Mapping[str, Any],
    ) -> None:
        from harness.data.settings import DatasetSettings
        from harness.serving.snippets import SnippetReader

        settings = validate_settings(ServiceSettings, service_table)
        validate_settings(DatasetSettings, dataset_table)  # before the worker's thread starts
        self._shadow_log = ShadowLog(settings.shadow_log) if settings.shadow else None
        self._locks: dict[int, threading.Lock] = {}
        self._create_dispatcher = partial(QueryDispatcher, settings, build_cascade)
        with suggest_keywords(_KEYWORDS):
            self._dispatcher = self._create_dispatcher()
        source_words = self._dispatcher.worker.cascade.source_words
        self._reader = SnippetReader({**dataset_table, "snippet_words": source_words})

    def _get_lock(self) -> threading.Lock:
        """Returns this process's lock: one that is held during a fork stays locked in the child."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _run_in_shadow(
        self,
        query: str,
        snippets: Snippets,
        tenant: object,
        groups: object,
        query_fields: Mapping[str, object] | None,
        request_id: object,
    ) -> Ranking:
        assert self._shadow_log
        # Both are read twice.
        snippets = list(snippets) if isinstance(snippets, Iterator) else snippets
        groups = list(groups) if isinstance(groups, Iterator) else groups
        pending = self._start_query(query, snippets, tenant, groups, query_fields)
        query = pending.parsed.ranking_input.query
        request = describe_request(request_id, query, snippets, tenant, groups, query_fields)
        return self._dispatcher.run_in_shadow(pending, self._shadow_log, request)

    def _start_query(
        self,
        query: str,
        snippets: Snippets,
        tenant: object,
        groups: object,
        query_fields: object,
    ) -> PendingQuery:
        with self._get_lock():
            if self._is_closed:
                raise InputError("the Reranker is closed")
            if self._dispatcher.worker.process_id != os.getpid():  # a fork copies no thread
                self._dispatcher = self._create_dispatcher()
        start_time = time.monotonic()
        parsed = self._reader.parse_query(query, snippets, tenant, groups, query_fields)
        with join_function_scope(query, parsed.ranking_input.snippets):
            return self._dispatcher.start_query(parsed, start_time)


def _split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
    """The keys of the service, those of `[dataset]`, and the rest, which are the system's."""
    remaining = dict(options)
    tables = [
        {key: remaining.pop(key) for key in keys if key in remaining}
        for keys in (ServiceSettings.model_fields, _SNIPPET_KEYS)
    ]
    return *tables, remaining
