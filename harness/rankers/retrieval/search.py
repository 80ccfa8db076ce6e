"""A live search engine as a retriever, with snapshots of its responses.

A snapshot fixes the candidates, and is no authority on their text or restrictions. A run therefore
repeats every search before it ranks anything. If it cannot, it must run offline and write no text.
"""

import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, override

from pydantic import Field, PositiveFloat, field_validator, model_validator

from harness._utils.formatting import format_count
from harness._utils.hashing import hash_values
from harness._utils.settings import CallableReference, Location
from harness.backends.call import CallContext
from harness.backends.errors import resembles_key
from harness.backends.retry_policy import retry_outages
from harness.backends.session import Session
from harness.backends.settings import validate_url
from harness.core import InputError, Outage
from harness.data.dataset import Dataset
from harness.data.queries import Query
from harness.data.settings import DatasetSettings
from harness.data.snapshots import Hit, HitParser, Snapshot, SnapshotStore, UncheckedSnapshotError
from harness.rankers.protocols import Retriever
from harness.rankers.ranking import Ranking
from harness.rankers.retrieval import engines
from harness.rankers.retrieval.engines import (
    FunctionEngine,
    Records,
    SearchEngine,
    SearchRefusedError,
    describe_callable,
)
from harness.rankers.settings import (
    BuildContext,
    CandidatesSettings,
    NodeSettings,
    SystemSettings,
    load_function,
)

_SIZE_FACTORS = (1, 4, 16)  # of `depth`, while ineligible hits leave too few
_MAX_SIZE = 10_000  # the default index.max_result_window
_ATTEMPT_COUNT = 3
_MAX_CONSECUTIVE_OUTAGES = 3  # queries, after which the engine is taken to be down

_ENGINE_KEYS = ("url", "index", "body")


@dataclass
class SearchClient:
    """Sends one search at a time, so that none slows another."""

    engine: SearchEngine
    parser: HitParser
    refusals: dict[str, str] = field(default_factory=dict)  # of an enlarged search, by query id

    async def fetch_snapshot(
        self, query: Query, depth: int, expected_ids: Collection[str] = ()
    ) -> Snapshot:
        """Enlarges the search while it lacks `depth` eligible hits or any of `expected_ids`."""
        eligible_count = 0
        for factor in _SIZE_FACTORS:
            size = max(depth, min(depth * factor, _MAX_SIZE))
            try:
                record_count, snapshot = await self._send_search(query, size)
            except SearchRefusedError as error:
                if size == depth:
                    raise
                if eligible_count < depth:
                    self.refusals[query.id] = str(error)
                break
            eligible_count = sum(hit.text is not None for hit in snapshot.hits)
            has_expected = {hit.id for hit in snapshot.hits}.issuperset(expected_ids)
            if record_count < size or (eligible_count >= depth and has_expected):
                break
        return snapshot

    async def _send_search(self, query: Query, size: int) -> tuple[int, Snapshot]:
        async def attempt_search() -> tuple[float, Records]:
            try:
                self.engine.open_client()
                return time.perf_counter(), await self.engine.search_records(query.text, size)
            except InputError as error:
                error.args = (f"{self.parser.system}, query '{query.id}': {error}",)
                raise

        start, records = await retry_outages(
            attempt_search, lambda attempt: attempt.number < _ATTEMPT_COUNT
        )
        latency_ms = (time.perf_counter() - start) * 1000
        return len(records), Snapshot(self.parser.parse_records(records, query), latency_ms)


class SearchRetriever(Retriever):
    """Call `load_snapshots` on every search of a run, and then `add_documents`, before any ranking:
    a response may restrict a document of another query or system."""

    def __init__(self, client: SearchClient, identity: object, store: SnapshotStore) -> None:
        self._client, self._identity, self._store = client, identity, store
        self._name, self._dataset = client.parser.system, client.parser.dataset
        self._keys: dict[str, str] = {}  # by query id
        self._snapshots: dict[str, Snapshot] = {}  # by key, as is the next
        self._errors: dict[str, str] = {}
        self._replaced_count = 0

    @override
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        key = self._keys[query.id]
        if key in self._errors:
            return Ranking([], error=self._errors[key])
        hits, latency_ms = self._snapshots[key]
        hits = [h for h in hits if h.text is not None and self._dataset.is_eligible(query, h.id)]
        scores = {hit.id: hit.score for hit in hits if hit.score is not None}
        ranking = Ranking([], latency_ms=latency_ms)
        ranking.set_order([hit.id for hit in hits], scores)
        return ranking

    @override
    def explain_no_candidates(self) -> str:
        if any(snapshot.hits for snapshot in self._snapshots.values()):
            return super().explain_no_candidates()
        return (
            "the search matches nothing for any query. Check the function, or index and the field "
            "names in body: a misspelt field matches nothing"
        )

    async def load_snapshots(
        self, depth: int, *, is_fresh: bool, offline_reason: str | None
    ) -> None:
        """Keeps the snapshots that the engine confirms, and searches for the other queries.

        Args:
            depth: The number of eligible hits to keep for each query.
            is_fresh: Ignore the stored snapshots.
            offline_reason: Why no search may be sent. The snapshots are then loaded unchecked.
        """
        queries = {}
        for query in (q for q in self._dataset.queries if q.is_readable(is_external=True)):
            key = hash_values(self._identity, query.text, query.scope.as_json(), depth)
            self._keys[query.id], queries[key] = key, query
        stored = {} if is_fresh else self._store.load_snapshots(queries)
        if offline_reason:
            error = f"the search has no snapshot, and {offline_reason}"
            self._snapshots, self._errors = stored, dict.fromkeys(queries.keys() - stored, error)
            return
        try:
            await self._confirm_snapshots(queries, stored, depth)
            await self._search_missing(queries, depth)
        finally:
            await self._client.engine.close_client()
        if self._snapshots and not stored:
            self._check_results()
        if self._snapshots != stored:
            self._store.save_snapshots(self._snapshots, self._dataset.corpus.has_file)

    @property
    def first_error(self) -> str | None:
        return next(iter(self._errors.values()), None)

    def require_snapshots(self) -> None:
        """Raises InputError if a search has no result, since a plan would omit its calls."""
        if error := self.first_error:
            raise InputError(f"{self._name}: the calls cannot be counted, because {error}")

    def add_documents(self) -> None:
        for hit in self.iter_hits():
            self._dataset.corpus.add_document(hit.id, hit.access, hit.text, hit.fields, hit.parent)
        self._dataset.remove_ineligible_judgments()

    def iter_hits(self) -> Iterator[Hit]:
        """Yields in query order, so that a replay keeps the same text of a document."""
        for key in self._keys.values():
            yield from self._snapshots[key].hits if key in self._snapshots else ()

    def iter_notes(self) -> Iterator[str]:
        if self._replaced_count:
            yield (
                f"{self._name}: {format_count(self._replaced_count, 'snapshot')} had a document "
                "that the engine has since removed, edited or restricted, and got new candidates."
            )
        if refusals := self._client.refusals:
            yield (
                f"{self._name}: {format_count(len(refusals), 'query')} may have fewer "
                "candidates than depth. The first page was kept, because a larger size failed for "
                f"{next(iter(refusals.values()))}."
            )

    async def _confirm_snapshots(
        self, queries: Mapping[str, Query], stored: Mapping[str, Snapshot], depth: int
    ) -> None:
        """Keeps a snapshot if the engine still returns each of its documents, at any rank, with the
        same text and restrictions. Any other snapshot is deleted."""
        for key, snapshot in stored.items():
            expected = {hit.id: hit for hit in snapshot.hits if hit.text is not None}
            try:
                actual, _ = await self._client.fetch_snapshot(queries[key], depth, expected)
            except (Outage, SearchRefusedError) as error:
                reason = f"the snapshots of '{self._name}' could not be checked ({error})"
                raise UncheckedSnapshotError(reason) from None
            if set(map(self._get_content, expected.values())) <= {*map(self._get_content, actual)}:
                self._snapshots[key] = snapshot
            else:
                self._store.delete_snapshot(key)
                self._replaced_count += 1

    def _get_content(self, hit: Hit) -> object:
        """The text of a document in the corpus file is not read from the hit."""
        content = hit.encode_content()
        return content[:2] if hit.id in self._dataset.corpus.access else (content, hit.parent)

    async def _search_missing(self, queries: Mapping[str, Query], depth: int) -> None:
        outage_count = 0
        for key, query in queries.items():
            if key in self._snapshots:
                continue
            if outage_count >= _MAX_CONSECUTIVE_OUTAGES:
                self._errors[key] = next(reversed(self._errors.values()))
                continue
            try:
                snapshot = await self._client.fetch_snapshot(query, depth)
                self._snapshots[key], outage_count = _truncate_snapshot(snapshot, depth), 0
            except Outage as error:
                self._errors[key] = f"the search failed: {error}"
                outage_count += 1

    def _check_results(self) -> None:
        """Runs before the first snapshots are saved, so that a rerun cannot skip the error."""
        dataset, hits = self._dataset, list(self.iter_hits())
        if not any(hit.text is not None for hit in hits):
            if not self._errors:
                raise InputError(f"{self._name}: {self.explain_no_candidates()}")
        elif self._store.is_empty():
            self._client.parser.check_field_names()
        hit_ids = dict.fromkeys(hit.parent or hit.id for hit in hits)
        judged_ids = [document for grades in dataset.judgments.values() for document in grades]
        is_complete = not (self._errors or dataset.counts["queries_beyond_limit"])
        if is_complete and judged_ids and hit_ids.keys().isdisjoint(judged_ids):
            sides = ("the judgments", judged_ids), (f"the results of '{self._name}'", hit_ids)
            raise dataset.settings.create_id_mismatch_error(*sides)


def _truncate_snapshot(snapshot: Snapshot, depth: int) -> Snapshot:
    """Keeps no text below `depth`. Ineligible hits stay, for their restrictions."""
    excess_ids = {hit.id for hit in [h for h in snapshot.hits if h.text is not None][depth:]}
    return snapshot._replace(hits=[hit for hit in snapshot.hits if hit.id not in excess_ids])


class SearchOptions(NodeSettings):
    has_feature_scores = False
    retriever: str | None = None
    """The engine: `opensearch` or `elasticsearch`."""
    function: CallableReference | None = None
    """Your own `search(query_text, depth)`, sync or async, as `package.module:name`. It returns
    document records, best first, and replaces the engine's keys."""
    url: str | None = None
    """The engine's URL."""
    index: str | None = None
    """An index, an alias, a pattern or a comma-separated list."""
    body: dict[str, Any] | None = None
    """The body of `_search`, whose `size` is set by the harness. `{query}` is replaced inside
    string values only; prefer `match` to `query_string`, which reads operators in the text."""
    api_key_env: str | None = None
    """The environment variable that holds `user:password` or a key. A key is sent as `ApiKey` to
    Elasticsearch, and as `Bearer` to OpenSearch."""
    timeout_s: PositiveFloat = 30
    """The time limit of one search, in seconds."""
    snapshot_directory: Location = Field(default=".harness/snapshots", validate_default=True)
    """The directory in which responses are saved, with their documents' text. It does not depend on
    `--store`."""

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str | None) -> str | None:
        return validate_url(url, "http://127.0.0.1:9200")

    @field_validator("api_key_env")
    @classmethod
    def _validate_variable_name(cls, name: str | None) -> str | None:
        if name is not None and (not name.isidentifier() or resembles_key(name)):
            raise ValueError("expected the name of an environment variable, not the key itself")
        return name

    @model_validator(mode="after")
    def _validate_engine(self) -> Self:
        if self.function is not None:
            for key in ("retriever", "api_key_env", *_ENGINE_KEYS):
                if getattr(self, key) is not None:
                    raise ValueError(f"set function or {key}, not both")
            return self
        for key in ("retriever", *_ENGINE_KEYS):
            if not getattr(self, key):
                raise ValueError(f"'{key}' is missing")
        if self.retriever not in ("opensearch", "elasticsearch"):
            raise ValueError(
                f"retriever must be 'opensearch' or 'elasticsearch', got '{self.retriever}'"
            )
        if engines.substitute_query(self.body, "") == engines.substitute_query(self.body, "a"):
            raise ValueError(f'body must contain "{engines.QUERY_PLACEHOLDER}" in a value')
        return self

    @property
    def searches_engine(self) -> bool:
        return True

    @override
    def build_retriever(self, context: BuildContext) -> Retriever:
        settings = context.dataset.settings
        engine = self.build_engine(settings, context.base_directory, context.session)
        texts = context.shared.setdefault(HitParser, {})
        parser = HitParser(context.name, context.dataset, engine.column_mapping, texts)
        store = SnapshotStore(self.model_dump(mode="json"), settings)
        identity = describe_callable(self.function) if callable(self.function) else self.body
        return SearchRetriever(SearchClient(engine, parser), identity, store)

    def build_engine(
        self, settings: DatasetSettings, base_directory: Path, session: Session | None = None
    ) -> SearchEngine:
        if self.function is not None:
            function = load_function(self.function, base_directory)
            return FunctionEngine(function, settings.columns, self.timeout_s, session)
        assert self.url and self.index and self.body
        engines.check_source_filter(self.body.get("_source", True), settings.build_rules().matcher)
        return engines.OpenSearchEngine(
            self.url,
            self.index,
            self.body,
            settings.columns,
            api_key_env=self.api_key_env,
            key_scheme="ApiKey" if self.retriever == "elasticsearch" else "Bearer",
            timeout_s=self.timeout_s,
        )


class SearchCandidatesSettings(SearchOptions, CandidatesSettings):
    """The results of a search engine, which also supplies the documents.

    **Hits.** A hit's id is its `_id`, unless `dataset.columns.document_id` names a field, and
    its `_source` is read like a corpus record. An id with two different texts or tenants is
    refused, as is a `_source` filter that could hide an eligibility field. With a corpus file,
    that file's text is used, and the restrictions of both sources apply. Without one, `bm25`
    takes its term statistics from the retrieved documents, `scope = "corpus"` is unavailable,
    and run files cannot be combined with a reranker or a judge.

    **Retries.** A search that fails or returns partial results three times leaves the run
    incomplete. Of a function's exceptions, only an `Outage` has its message shown, because
    another could contain a key. If eligibility leaves too few hits, the search is repeated with
    up to 16 times `depth`, at most 10,000. If the engine refuses that size, the first page is
    kept.

    **Snapshots.** Each run and dry run repeats its searches, and replaces a snapshot in which a
    document has disappeared, or changed its text or restrictions. A change of rank replaces
    nothing. `report` and `show` also repeat the searches. With `--offline`, or if the engine
    does not answer, the run replays stored calls and sends none. Only functions with `external =
    false` then get the text, and the result keeps no text or reply.
    """

    @override
    def get_kind(self, dataset: Dataset) -> str:
        return self.retriever or "search"


class SearchSettings(SearchOptions, SystemSettings):
    """The results of another query to a search engine."""

    is_quick = True
    is_standalone = True
