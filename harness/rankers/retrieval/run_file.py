"""The user's run file, as the first stage or as a system."""

from array import array
from collections import Counter
from typing import override

import numpy as np

from harness._utils.settings import Location
from harness.backends.executors.protocol import CallContext
from harness.core import InputError
from harness.data.dataset import Dataset
from harness.data.queries import Query
from harness.data.readers import Source
from harness.data.runs.format import RunRanking
from harness.data.runs.order_issue import describe_order_issues
from harness.rankers.metadata import RankerMetadata
from harness.rankers.protocols import Retriever
from harness.rankers.ranking import Ranking
from harness.rankers.settings import BuildContext, DeclaredSettings


class RunSettings(DeclaredSettings):
    """The rankings in a run file. It is scored on all that it returned, down to the candidates'
    depth, whether or not those documents are candidates."""

    is_standalone = True
    path: Location
    """The run file."""

    @override
    def list_run_files(self) -> list[Source | None]:
        return [self.path]

    @override
    def build_retriever(self, context: BuildContext) -> Retriever:
        return RunFileRetriever(context.name, context.dataset, self.latency_ms, self.cost_usd)


class RunFileRetriever(Retriever):
    reads_query = False

    def __init__(
        self,
        name: str,
        dataset: Dataset,
        latency_ms: float | None = None,
        cost_usd: float | None = None,
    ) -> None:
        self._dataset, self._run = dataset, dataset.runs[name]
        self._latency_ms, self._cost_usd = latency_ms, cost_usd
        rankings = self._run.values()
        self._order_issues = Counter(item.order_issue for item in rankings if item.order_issue)
        self._validate_order()

    @override
    async def retrieve_candidates(self, query: Query, depth: int, context: CallContext) -> Ranking:
        """Eligibility is applied before the depth cut."""
        ids, scores, _ = self._run.get(query.id) or RunRanking([], np.empty(0))
        rows = [row for row, d in enumerate(ids) if self._dataset.is_eligible(query, d)][:depth]
        return Ranking(
            [ids[row] for row in rows],
            latency_ms=self._latency_ms,
            cost_usd=self._cost_usd,
            scores=array("d", scores[rows]),
        )

    @override
    def get_metadata(self) -> RankerMetadata:
        metadata = RankerMetadata(queries_missing=len(self._dataset.queries) - len(self._run))
        if self._order_issues:
            metadata["order_issues"] = dict(self._order_issues)
        return metadata

    def _validate_order(self) -> None:
        """Refuses a run in which `score` discards the order of `rank` for most queries. Either
        column could be the wrong one, and a scrambled baseline inflates every system's gain."""
        counts = self._order_issues.copy()
        del counts["inconsistent"], counts["tied"]
        if 2 * counts.total() > sum(len(ranking.ids) > 1 for ranking in self._run.values()):
            raise InputError(
                f"in its run file, {next(describe_order_issues(counts))}. If rank is right, write "
                "the negative rank as the score. If score is right, write 0 as every rank"
            )
