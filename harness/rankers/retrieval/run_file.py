"""The user's run file or shadow log, as the first stage or as a system."""

from array import array
from collections import Counter
from collections.abc import Mapping
from typing import override

import numpy as np

from harness._utils.settings import Location
from harness.backends.call import CallContext
from harness.core import InputError
from harness.data.dataset import Dataset
from harness.data.queries import Query
from harness.data.readers import Source
from harness.data.run_reader import classify_ties
from harness.data.runs import RunRanking, describe_order_issues
from harness.rankers.protocols import RankerMetadata, Retriever
from harness.rankers.ranking import Ranking
from harness.rankers.settings import CANDIDATES, BuildContext, DeclaredSettings
from harness.statistics.descriptive import compute_percentiles


class RunSettings(DeclaredSettings):
    """The rankings in a run file. It is scored on all that it returned, down to the candidates'
    depth, whether or not those documents are candidates. Tied scores keep the first stage's
    order."""

    is_quick = True
    summary_fields = ("order_issues", "queries_missing")
    is_standalone = True
    path: Location
    """The run file."""

    @override
    def list_run_files(self) -> list[Source | None]:
        return [self.path]

    @override
    def build_retriever(self, context: BuildContext) -> Retriever:
        return RunFileRetriever(context.name, context.dataset, self.latency_ms, self.cost_usd)


class ShadowSettings(RunSettings):
    """The reranked orders of `dataset.shadow_log`. No table declares it."""

    path: Location | None = None

    @override
    def build_retriever(self, context: BuildContext) -> Retriever:
        return ShadowLogRetriever(context.name, context.dataset)


class RunFileRetriever(Retriever):
    reads_query = False

    def __init__(
        self,
        name: str,
        dataset: Dataset,
        latency_ms: float | None = None,
        cost_usd: float | None = None,
    ) -> None:
        self._name, self._dataset, self._run = name, dataset, dataset.runs[name]
        self._latency_ms, self._cost_usd = latency_ms, cost_usd
        self._is_system = name != CANDIDATES
        self._first_stage: Mapping[str, Ranking] = {}
        # A system's ranks may agree with the first stage, which is known only on retrieval.
        self._order_issues = Counter(
            item.order_issue
            for item in self._run.values()
            if item.order_issue and not (self._is_system and item.tied_ranks is not None)
        )
        self._orderable_count = sum(len(item.ids) > 1 for item in self._run.values())
        self._validate_order("in its run file")

    @override
    def set_first_stage(self, rankings: Mapping[str, Ranking]) -> None:
        self._first_stage = rankings

    @override
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        """Eligibility and the order of ties are applied before the depth cut."""
        ids, scores, _, tied_ranks = self._run.get(query.id) or RunRanking([], np.empty(0))
        rows = [row for row, d in enumerate(ids) if self._dataset.is_eligible(query, d)]
        if first_stage := self._first_stage.get(query.id):
            indices = {document: index for index, document in enumerate(first_stage.order)}
            rows.sort(key=lambda row: (-scores[row], indices.get(ids[row], len(indices))))
            if tied_ranks is not None and not first_stage.error:
                self._order_issues[classify_ties(tied_ranks[rows[:depth]])] += 1
                self._validate_order(f"systems.{self._name}: in its run file so far")
        return Ranking(
            [ids[row] for row in rows[:depth]],
            latency_ms=self._latency_ms,
            cost_usd=self._cost_usd,
            scores=array("d", scores[rows[:depth]]),
        )

    @override
    def get_metadata(self) -> RankerMetadata:
        metadata = RankerMetadata(queries_missing=len(self._dataset.queries) - len(self._run))
        if self._order_issues:
            metadata["order_issues"] = dict(self._order_issues)
        return metadata

    def _validate_order(self, location: str) -> None:
        """Refuses a run in which `score` discards the order of `rank` for most queries. Either
        column could be the wrong one, and a scrambled baseline inflates every system's gain."""
        counts = self._order_issues.copy()
        del counts["inconsistent"], counts["tied"]
        if 2 * counts.total() > self._orderable_count:
            description = next(describe_order_issues(counts, is_system=self._is_system))
            raise InputError(
                f"{location}, {description}. If rank is right, write the negative rank as the "
                "score. If score is right, write 0 as every rank"
            )


class ShadowLogRetriever(RunFileRetriever):
    """A shadow log's input orders, or its reranked orders with the outcome of each request."""

    @override
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        order = (await super().retrieve_candidates(query, depth, context)).order
        if not self._is_system:
            return Ranking(order, latency_ms=None, cost_usd=None)
        log = self._dataset.shadow_log
        assert log
        request = log.requests[query.id]
        logged_order = request.order or []
        ranking = Ranking(
            order,
            latency_ms=request.latency_ms,
            cost_usd=request.cost_usd,
            # Like a late query, any fallback is scored on the order that the user would have seen.
            is_late=request.is_fallback,
            is_skipped=request.skipped,
        )
        if request.is_fallback and request.cost_usd is None:
            ranking.cost_usd = log.traffic.interrupted_cost_usd
        scores = zip(logged_order, request.scores or (), strict=False)
        ranking.set_order(order, {d: score for d, score in scores if score is not None})
        if request.returned_count is not None:
            ranking.returned_count = len({*logged_order[: request.returned_count]} & {*order})
        return ranking

    @override
    def get_metadata(self) -> RankerMetadata:
        if not (self._is_system and self._dataset.shadow_log):
            return {}
        traffic = self._dataset.shadow_log.traffic
        fallback_rate = traffic.fallback_count / traffic.request_count
        return RankerMetadata(
            fallback_rate=fallback_rate,
            fallback_query_rate=fallback_rate,
            cost_per_1000_usd=traffic.cost_per_1000_usd,
            latency_ms=compute_percentiles(traffic.latencies_ms),
        )
