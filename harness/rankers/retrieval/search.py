"""A live search engine as a retriever, with snapshots of its responses."""

import time
from collections.abc import Collection, Mapping
from typing import override

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from harness._utils.hashing import hash_values
from harness._utils.validation import describe_id_mismatch
from harness.backends.executors.protocol import CallContext
from harness.backends.session import OfflineSession
from harness.core import InputError, Outage
from harness.data.hits import Hit, HitParser
from harness.data.queries import Query
from harness.data.snapshots import Snapshot, SnapshotStore
from harness.rankers.protocols import Retriever
from harness.rankers.ranking import Ranking
from harness.rankers.retrieval.engines import SearchEngine
from harness.rankers.settings import BuildContext

_SIZE_FACTORS = (1, 4, 16)  # of `depth`, while ineligible hits leave too few
_MAX_SIZE = 10_000  # the default index.max_result_window
_ATTEMPT_COUNT = 3
_MAX_CONSECUTIVE_OUTAGES = 3  # queries, after which the engine is taken to be down
_RETRY_WAIT = wait_exponential(0.25)


class SearchRetriever(Retriever):
    """Searches all queries before it returns any ranking, since a later response may restrict a
    document of an earlier one. It sends one search at a time, so that none slows another."""

    def __init__(
        self, engine: SearchEngine, identity: object, store: SnapshotStore, context: BuildContext
    ) -> None:
        self._engine, self._identity, self._store = engine, identity, store
        self._name, self._dataset, self._policy = context.name, context.dataset, context.snapshots
        self._is_offline = isinstance(context.session, OfflineSession)
        self._parser = HitParser(context.dataset, engine.column_mapping)
        self._depth, self._is_loaded = 0, False
        self._keys: dict[str, str] = {}  # by query id
        self._snapshots: dict[str, Snapshot] = {}  # by key, as are the next two
        self._errors: dict[str, str] = {}
        self._unchecked: dict[str, Query] = {}  # replayed from an earlier run
        self._outage_count = 0

    @override
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        async with self._policy.lock:
            if not self._is_loaded:
                self._depth = depth
                await self._load_or_search()
                self._is_loaded = True
        key = self._keys[query.id]
        if key in self._errors:
            return Ranking([], error=self._errors[key])
        hits, latency_ms = self._snapshots[key]
        return Ranking([hit.id for hit in self._select_hits(hits, query)], latency_ms=latency_ms)

    @override
    def explain_no_candidates(self) -> str:
        if any(snapshot.hits for snapshot in self._snapshots.values()):
            return super().explain_no_candidates()
        return (
            "the search matches nothing for any query. Check the function, or index and the field "
            "names in body: a misspelt field matches nothing"
        )

    async def _load_or_search(self) -> None:
        queries = {}
        for query in self._dataset.queries:
            key = hash_values(self._identity, query.text, query.scope.as_json(), self._depth)
            self._keys[query.id], queries[key] = key, query
        stored = {} if self._policy.is_fresh else self._store.load_snapshots(queries)
        await self._search_missing(queries, stored)
        if self._snapshots:
            self._check_results(queries, stored)
            self._store.save_snapshots(self._snapshots)
            # Saving deletes the snapshots whose restrictions these responses contradict.
            stored, saved_keys = self._store.load_snapshots(stored), set(self._snapshots)
            await self._search_missing(queries, stored)
            self._store.save_snapshots(
                {key: item for key, item in self._snapshots.items() if key not in saved_keys}
            )
        self._snapshots |= stored
        self._unchecked = {key: queries[key] for key in stored}
        if stored:
            self._policy.pending_checks.append(self._recheck_snapshots)
        self._add_documents()

    async def _search_missing(self, queries: Mapping[str, Query], stored: Collection[str]) -> None:
        try:
            for key, query in queries.items():
                if key in stored or key in self._snapshots or key in self._errors:
                    continue
                if self._is_offline:
                    self._errors[key] = "the search has no snapshot, and --offline sends nothing"
                elif self._outage_count >= _MAX_CONSECUTIVE_OUTAGES:
                    self._errors[key] = next(reversed(self._errors.values()))
                else:
                    try:
                        self._snapshots[key], self._outage_count = await self._search(query), 0
                    except Outage as error:
                        self._errors[key] = f"the search failed: {error}"
                        self._outage_count += 1
        finally:
            await self._engine.close_client()

    def _check_results(self, queries: Mapping[str, Query], stored: Collection[str]) -> None:
        """Runs before saving, so that a rerun cannot replay past the error."""
        dataset, snapshots = self._dataset, self._snapshots
        if not any(hit.text is not None for item in snapshots.values() for hit in item.hits):
            if not (stored or self._errors):
                raise InputError(f"{self._name}: {self.explain_no_candidates()}")
        elif self._store.is_empty():
            self._parser.check_field_names()
        hit_ids = dict.fromkeys(hit.id for item in snapshots.values() for hit in item.hits)
        judged_ids = [document for grades in dataset.judgments.values() for document in grades]
        is_complete = len(snapshots) == len(queries) and not dataset.counts["queries_beyond_limit"]
        if is_complete and judged_ids and hit_ids.keys().isdisjoint(judged_ids):
            sides = ("the judgments", judged_ids), (f"the results of '{self._name}'", hit_ids)
            raise InputError(describe_id_mismatch("document", *sides))

    def _add_documents(self) -> None:
        """In query order, so that a replay keeps the same text of a document."""
        for key in self._keys.values():
            for hit in self._snapshots[key].hits if key in self._snapshots else ():
                self._dataset.corpus.add_document(*hit)
        self._dataset.remove_ineligible_judgments()

    async def _search(self, query: Query, expected_ids: Collection[str] = ()) -> Snapshot:
        """Searches again with a larger size while it lacks `depth` hits or any expected one."""
        for factor in _SIZE_FACTORS:
            size = max(self._depth, min(self._depth * factor, _MAX_SIZE))
            record_count, snapshot = await self._send_search(query, size)
            eligible_count = sum(hit.text is not None for hit in snapshot.hits)
            has_expected = {hit.id for hit in snapshot.hits}.issuperset(expected_ids)
            if record_count < size or (eligible_count >= self._depth and has_expected):
                break
        return snapshot if expected_ids else self._truncate_snapshot(snapshot)

    async def _send_search(self, query: Query, size: int) -> tuple[int, Snapshot]:
        async for attempt in AsyncRetrying(
            retry=retry_if_exception_type(Outage),
            stop=stop_after_attempt(_ATTEMPT_COUNT),
            wait=_RETRY_WAIT,
            reraise=True,
        ):
            with attempt:
                self._engine.open_client()
                start = time.perf_counter()
                try:
                    records = await self._engine.search_records(query.text, size)
                except InputError as error:
                    raise InputError(f"{self._name}, query '{query.id}': {error}") from None
        latency_ms = (time.perf_counter() - start) * 1000
        return len(records), Snapshot(self._parser.parse_records(records, query), latency_ms)

    def _truncate_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """Keeps no text below `depth`. Ineligible hits stay, for their restrictions."""
        excess_ids = {h.id for h in [h for h in snapshot.hits if h.text is not None][self._depth :]}
        return snapshot._replace(hits=[hit for hit in snapshot.hits if hit.id not in excess_ids])

    def _select_hits(self, hits: list[Hit], query: Query) -> list[Hit]:
        is_eligible = self._dataset.is_eligible
        return [hit for hit in hits if hit.text is not None and is_eligible(query, hit.id)]

    async def _recheck_snapshots(self) -> int:
        """Repeats each replayed search, and replaces a snapshot if the engine no longer returns
        one of its documents with the same restrictions. Returns how many it replaced."""
        replacements = {}
        try:
            for key, query in self._unchecked.items():
                expected = {h.id: h.access for h in self._snapshots[key].hits if h.text is not None}
                if not expected:
                    continue
                snapshot = await self._search(query, expected)
                actual = {hit.id: hit.access for hit in snapshot.hits}
                if not expected.items() <= actual.items():
                    replacements[key] = self._truncate_snapshot(snapshot)
        finally:
            self._store.save_snapshots(replacements)
            await self._engine.close_client()
        return len(replacements)
