"""The systems of an experiment, the first stage among them, as the nodes of one graph."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.analysis.records import SystemMetadata
from harness.backends.connection import Connection
from harness.backends.executors.protocol import CallContext
from harness.backends.session import BackendClient
from harness.core import InputError
from harness.data.dataset import Dataset
from harness.data.queries import Query
from harness.rankers.protocols import (
    Component,
    IncompleteError,
    Ranker,
    RankingInput,
    Retriever,
    UpstreamRankings,
)
from harness.rankers.ranking import Ranking, sum_known
from harness.rankers.settings import CANDIDATES


@dataclass
class SystemNode:
    name: str
    kind: str
    dataset: Dataset
    retriever: Retriever | None
    ranker: Ranker | None  # if there is a retriever, only probes use it
    after: str | None  # the system that it reranks
    first_stage: str  # the retriever at the start of its cascade
    depth: int | None  # as configured
    retrieval_depth: int
    dependencies: tuple[str, ...]
    upstream: list[str]  # its transitive dependencies, without the first stage
    is_learned: bool
    explicit_keys: list[str]  # those that its table sets
    rankings: dict[str, Ranking] = field(default_factory=dict)  # by query id, so far
    _preparation_error: str | None = None

    @property
    def component(self) -> Component:
        return self.retriever or self.ranker or Component()

    @property
    def client(self) -> BackendClient | None:
        return self.component.client

    def skips_query(self, query: Query) -> bool:
        """A feed's new user has no history to rerank by, and keeps the baseline order."""
        return not query.text and bool(self.ranker and self.ranker.reads_query)

    async def prepare_once(self, context: CallContext) -> None:
        try:
            await self.component.prepare_once(context)
        except IncompleteError as error:
            self._preparation_error = str(error)

    async def prepare_batch(
        self, queries: Sequence[Query], upstream: UpstreamRankings, context: CallContext
    ) -> None:
        if self.ranker and not self.retriever and not self._preparation_error:
            queries = [query for query in queries if not self.skips_query(query)]
            inputs = [self.build_input(query, upstream, context) for query in queries]
            if self.dataset.feed:  # only its snippets mark an input as private
                inputs = [item for item in inputs if item.snippets]
            try:
                if inputs:
                    await self.ranker.prepare_batch(inputs, upstream)
            except IncompleteError as error:
                self._preparation_error = str(error)

    async def rank_query(
        self, query: Query, upstream: UpstreamRankings, context: CallContext
    ) -> Ranking:
        if self._preparation_error:
            return Ranking([], error=self._preparation_error)
        if self.retriever:
            ranking = await self.retriever.retrieve_candidates(query, self.retrieval_depth, context)
            self._check_eligibility(query, ranking.order)
            return ranking
        assert self.ranker and self.after
        baseline = upstream[self.after][query.id].order
        if failed := [name for name in self.dependencies if upstream[name][query.id].error]:
            return Ranking(baseline, error=f"'{failed[0]}' did not finish")
        if self.skips_query(query):
            return Ranking(baseline)
        ranking = await self.ranker.rank_candidates(self.build_input(query, upstream, context))
        if ranking.is_late:  # the deadline bounds the whole cascade
            ranking.order = list(upstream[self.first_stage][query.id].order)
        return ranking.with_tail(baseline)

    def build_input(
        self, query: Query, upstream: UpstreamRankings, context: CallContext
    ) -> RankingInput:
        """A system that retrieves its own documents is probed on those."""
        ids = upstream[self.after or self.name][query.id].order[: self.depth]
        # Every request holds the query, so none of a private query's snippets may be sent.
        private_ids = frozenset(ids if query.is_private else filter(self.dataset.is_private, ids))
        snippets = self.dataset.get_snippets(query, ids)
        latency_ms = sum_known([upstream[name][query.id].latency_ms for name in self.upstream])
        return RankingInput(
            query.id, query.text, snippets, private_ids, context, upstream_latency_ms=latency_ms
        )

    def _check_eligibility(self, query: Query, documents: Sequence[str]) -> None:
        for document in documents:
            if not self.dataset.is_eligible(query, document):
                raise InputError(
                    f"'{self.name}' retrieved document '{document}', which is not eligible for "
                    f"query '{query.id}'"
                )


@dataclass
class SystemGraph:
    nodes: dict[str, SystemNode]  # in the order of the experiment file
    levels: list[list[str]]  # each depends on earlier levels only
    base_directory: Path
    training: SystemGraph | None = None  # what a feed's learned rankers read, on an earlier split

    @property
    def rankings(self) -> UpstreamRankings:
        return {name: node.rankings for name, node in self.nodes.items()}

    def list_connections(self) -> list[Connection]:
        return [node.client.connection for node in self.nodes.values() if node.client]

    def add_dependencies(self, names: Sequence[str]) -> set[str]:
        """`names`, with every system that they depend on."""
        return {CANDIDATES, *names, *(d for name in names for d in self.nodes[name].upstream)}

    def list_training_systems(self, names: Iterable[str]) -> set[str]:
        """The systems of `training` that must run before `names` can."""
        learned = [self.nodes[name] for name in names if self.nodes[name].is_learned]
        return {name for node in learned for name in (CANDIDATES, *node.upstream) if self.training}

    def describe_system(self, name: str) -> SystemMetadata:
        node = self.nodes[name]
        metadata = node.component.get_metadata().copy()
        if node.client:
            connection = node.client.connection
            if not connection.is_timed_alone:  # otherwise its latency assumes no concurrency
                metadata["concurrency"] = connection.concurrency
            if sampling := connection.sampling:
                metadata["sampling"] = sampling
        clients = [self.nodes[stage].client for stage in self.add_dependencies([name])]
        is_simulated = any(client and client.connection.is_simulated for client in clients)
        return SystemMetadata(
            node.kind,
            node.after,
            node.depth,
            is_simulated,
            metadata,
            node.upstream,
            explicit_keys=node.explicit_keys,
            base_directory=str(self.base_directory),
            saved_model=node.component.export_model(),
        )
