"""The systems of an experiment as the nodes of one graph, and which of them run concurrently."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from harness._utils.concurrency import map_concurrently, run_concurrently
from harness.analysis.records import SystemMetadata
from harness.backends.cache import StopSignal
from harness.backends.call import CallContext
from harness.backends.connection import Connection
from harness.core import HarnessError, InputError
from harness.data.dataset import Dataset
from harness.data.feeds.loading import create_training_dataset
from harness.data.queries import Query
from harness.experiment.config import Experiment
from harness.inference.compute import ComputePool
from harness.pipeline.builder import build_stages, list_upstream
from harness.pipeline.reading import is_grade_field
from harness.pipeline.run import PipelineRun, QueryDocuments
from harness.pipeline.stage import Stage
from harness.rankers.protocols import Component, IncompleteError, UpstreamRankings
from harness.rankers.ranking import Ranking
from harness.rankers.settings import CANDIDATES, BuildContext, NodeSettings, TrainingData


@dataclass(eq=False, kw_only=True)
class SystemNode(Stage):
    """A stage that runs on batches of queries, once for all the systems that depend on it."""

    dataset: Dataset
    retrieval_depth: int
    settings: NodeSettings
    rankings: dict[str, Ranking] = field(default_factory=dict)  # by query id, so far
    _preparation_error: str | None = None

    @property
    def is_timed_locally(self) -> bool:
        """Whether its latency was measured on this machine's own computation."""
        is_declared = (
            self.name in self.dataset.runs or "latency_ms" in self.settings.model_fields_set
        )
        if is_declared or self.settings.searches_engine:
            return False
        connection = self.client and self.client.connection
        return not (connection and (connection.is_remote or connection.is_simulated))

    async def prepare_once(self, context: CallContext) -> None:
        try:
            await self.component.prepare_once(context)
        except IncompleteError as error:
            self._preparation_error = str(error)

    async def prepare_batch(
        self, queries: Sequence[Query], upstream: UpstreamRankings, context: CallContext
    ) -> None:
        if self.retriever and self.name != CANDIDATES:
            self.retriever.set_first_stage(upstream[CANDIDATES])
        if self.retriever or self._preparation_error:
            return
        inputs = [self.create_run(q, upstream, context.phase).build_input(self) for q in queries]
        if self.dataset.has_history_queries:  # only its snippets mark an input as private
            inputs = [item for item in inputs if item.snippets]
        try:
            await self.prepare_inputs(inputs, upstream)
        except IncompleteError as error:
            self._preparation_error = str(error)

    async def rank_query(
        self, query: Query, upstream: UpstreamRankings, context: CallContext
    ) -> Ranking:
        if not self.retriever:
            run = self.create_run(query, upstream, context.phase)
            if self._preparation_error:
                return Ranking(run.get_fallback_order(self), error=self._preparation_error)
            return await run.run_stages([self])
        if self._preparation_error:
            return Ranking([], error=self._preparation_error)
        ranking = await self.retriever.retrieve_candidates(query, self.retrieval_depth, context)
        self._check_eligibility(query, ranking.order)
        return ranking

    def create_run(self, query: Query, upstream: UpstreamRankings, phase: str) -> PipelineRun:
        """A run in which the stages before this one have finished."""
        dataset = self.dataset
        documents = QueryDocuments(
            query.id,
            query.text,
            partial(dataset.get_snippets, query),
            # Every request holds the query, so none of a private query's snippets may be sent.
            lambda document: query.is_private or dataset.is_private(document),
            dataset.corpus.fields,
            query.fields,
        )
        names = (*self.upstream, self.first_stage)
        return PipelineRun(documents, {name: upstream[name][query.id] for name in names}, phase)

    def validate_reading(self) -> None:
        """Raises InputError for a field that no document so far has, or that a query lacks."""
        location = f"systems.{self.name}"
        try:
            if self.dataset.corpus.texts:  # a search engine's come with its results
                self.reading.validate_fields(self.dataset.corpus.fields.values())
            for query in self.dataset.queries if self.reading.instruction else ():
                location = f"systems.{self.name}, query '{query.id}'"
                self.reading.render_instruction(query.fields)
        except InputError as error:
            raise InputError(f"{location}: {error}") from None

    def list_unread_shares(self, documents: Sequence[str]) -> list[float]:
        """The share of each document's text that this system does not read."""
        if self.reading.passages == "all":
            return [0] * len(documents)
        return self.dataset.list_unread_shares(documents, self.reading.snippet_words)

    def list_unused_fields(self) -> list[str]:
        """For an adapter without `fields`, those that could be its documents' metadata."""
        if self.reading.fields or not self.component.calls_adapter:
            return []
        corpus = self.dataset.corpus
        is_restriction = corpus.rules.matcher.is_eligibility_key
        keys = sorted({key for fields in corpus.fields.values() for key in fields})
        return [k for k in keys if not (is_restriction(k) or is_grade_field(k, self.dataset))]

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
    training: SystemGraph | None = None  # what learned rankers train on, if not on these queries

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
        learned = [self.nodes[name] for name in names if self.nodes[name].settings.is_learned]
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
            explicit_keys=sorted(node.settings.model_fields_set),
            is_timed_locally=node.is_timed_locally,
            base_directory=str(self.base_directory),
            saved_model=node.component.export_model(),
            reading=node.reading,
            unused_fields=node.list_unused_fields(),
        )


def build_system_graph(
    experiment: Experiment, context: BuildContext, tuning_dataset: Dataset | None = None
) -> SystemGraph:
    """`tuning_dataset` has the queries that are not held out, if learned rankers train on those."""
    training = _build_training_graph(experiment, context, tuning_dataset)
    if training:
        training_data = TrainingData(training.nodes[CANDIDATES].dataset, training.rankings)
        context = replace(context, training=training_data)
    return replace(_build_graph(experiment, experiment.nodes, context), training=training)


def _build_training_graph(
    experiment: Experiment, context: BuildContext, tuning_dataset: Dataset | None
) -> SystemGraph | None:
    """Cross-validation would train on held-out queries, or on events after a feed's split."""
    learned_names = [name for name, settings in experiment.nodes.items() if settings.is_learned]
    if not ((context.dataset.feed or tuning_dataset) and learned_names):
        return None
    names = {CANDIDATES, *(s for n in learned_names for s in list_upstream(experiment.nodes, n))}
    if context.dataset.feed and (run_names := sorted(names & context.dataset.runs.keys())):
        raise InputError(
            f"a learned ranker cannot depend on the run file of '{run_names[0]}': it trains on an "
            "earlier split of the interactions, for which the file has no rankings"
        )
    dataset = tuning_dataset or create_training_dataset(context.dataset, context.seed)
    context = replace(context, dataset=dataset, shared={})  # it has other items and queries
    return _build_graph(experiment, sorted(names), context)


def _build_graph(
    experiment: Experiment, names: Iterable[str], context: BuildContext
) -> SystemGraph:
    systems, context = experiment.nodes, replace(context, has_cutoff=bool(experiment.cutoff))
    nodes = {
        name: SystemNode(
            **vars(stage),
            dataset=context.dataset,
            retrieval_depth=stage.depth or experiment.candidates.depth,
            settings=systems[name],
        )
        for name, stage in build_stages(systems, names, context).items()
    }
    for node in nodes.values():
        node.validate_reading()
    return SystemGraph(nodes, experiment.get_levels(), context.base_directory)


type Progress = Callable[[str, int, int], None]  # label, completed count, total count
_QUERIES_PER_SLOT = 4  # enough that a slot never waits for a query's next round


@dataclass
class Dispatcher:
    stop_signal: StopSignal
    compute: ComputePool
    report_progress: Progress

    async def run_systems(
        self, nodes: Sequence[SystemNode], work: Callable[[SystemNode], Awaitable[None]]
    ) -> None:
        """Remote systems run concurrently. One that computes on this machine runs alone, so that
        no system's latency includes another's work."""
        for node in filter(_must_run_alone, nodes):
            await self._run_unless_stopped(work, node)
        remote_nodes = [node for node in nodes if not _must_run_alone(node)]
        await run_concurrently([self._run_unless_stopped(work, node) for node in remote_nodes])
        self.stop_signal.raise_if_stopped()

    async def map_items[T, U](
        self,
        node: SystemNode | Component,
        label: str,
        items: Sequence[T],
        work: Callable[[T], Awaitable[U]],
    ) -> list[U]:
        """Keeps the slots of the system's backend full."""
        completed_count = 0

        async def process_item(item: T) -> U:
            nonlocal completed_count
            result = await work(item)
            completed_count += 1
            self.report_progress(label, completed_count, len(items))
            if not node.client:
                await asyncio.sleep(0)  # work that never awaits could not be cancelled
            return result

        concurrency = self.compute.slot_count
        if node.client:
            connection = node.client.connection
            concurrency = connection.concurrency * _QUERIES_PER_SLOT
            if connection.is_batch:  # a job contains only the requests that wait together
                concurrency = len(items)
        self.report_progress(label, 0, len(items))
        guarded_work = partial(self._run_unless_stopped, process_item)
        results = await map_concurrently(items, guarded_work, concurrency)
        self.stop_signal.raise_if_stopped()
        return results

    async def _run_unless_stopped[T](self, work: Callable[[T], Awaitable[Any]], item: T) -> Any:
        """An error stops new work but cancels none, since the calls in flight are paid for."""
        try:
            if not self.stop_signal.error:
                return await work(item)
        except HarnessError as error:
            self.stop_signal.stop_session(error)


def _must_run_alone(node: SystemNode) -> bool:
    return not node.client or node.client.connection.runs_alone
