"""Runs the probes. They follow all clean calls, so that they neither load a backend nor warm its
prompt cache."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from harness._utils.concurrency import JobMapper
from harness._utils.hashing import create_rng, shuffle_by_id
from harness.analysis.records import SystemQueryRecord, select_run_records
from harness.backends.call import CallContext
from harness.backends.session import PLACEHOLDER_MODEL
from harness.core import InputError
from harness.data.dataset import sample_queries
from harness.data.queries import Query
from harness.experiment.config import Experiment
from harness.experiment.evaluator import BatchEvaluator
from harness.experiment.graph import SystemGraph, SystemNode
from harness.probes.adaptive import AdaptiveSearch
from harness.probes.adversarial import (
    WRITER_CONTEXT,
    InjectionProbe,
    ParaphraseWriter,
    run_suite,
)
from harness.probes.order import probe_order
from harness.probes.pipeline import Pipeline
from harness.probes.suite import AdversarialSettings, Case, ProbeSettings
from harness.rankers.ranking import CallRecord
from harness.rankers.settings import BuildContext

UNPROBEABLE = (
    "cannot be probed: it reranks no text, or has a learned stage that depends on a reranker"
)


def list_probed_stages(graph: SystemGraph, name: str) -> list[SystemNode]:
    """The stages that a probe runs again, first to last. Empty if the system cannot be probed.

    They start after the nearest retriever or learned ranker, whose features are computed once for
    the clean candidates. A reranker behind those features would seem robust, so its dependents
    cannot be probed. Leading stages that read no text are left out.
    """
    node, stages = graph.nodes[name], []
    if node.retriever:  # it reranks its own results
        return [node] if node.ranker else []
    while node.after and node.ranker and not node.settings.is_learned:
        stages.append(node)
        node = graph.nodes[node.after]
    dependencies = [graph.nodes[dependency] for dependency in node.upstream]
    if any(other.after and other.ranker and other.ranker.reads_text for other in dependencies):
        return []
    while stages and not ((ranker := stages[-1].ranker) and ranker.reads_text):
        stages.pop()
    return stages[::-1]


def list_probeable_systems(graph: SystemGraph) -> list[str]:
    return [name for name in graph.nodes if list_probed_stages(graph, name)]


def check_probed_systems(experiment: Experiment, graph: SystemGraph) -> None:
    for settings in filter(None, (experiment.order, experiment.adversarial)):
        for name in settings.systems:
            if not list_probed_stages(graph, name):
                raise InputError(f"'{name}' {UNPROBEABLE}")


def create_writer(
    settings: AdversarialSettings | None, cases: Sequence[Case], context: BuildContext
) -> ParaphraseWriter | None:
    """Returns None unless `settings` name a writer and one of `cases` needs it."""
    if not (settings and settings.writer):
        return None
    try:
        client = context.get_client(settings.writer, "write")
    except InputError as error:
        raise InputError(f"adversarial.writer: {error}") from None
    return ParaphraseWriter(client) if any(case.needs_paraphrase for case in cases) else None


def _has_placeholder(calls: Sequence[CallRecord]) -> bool:
    return any(call.model == PLACEHOLDER_MODEL for call in calls)


@dataclass
class ProbeRunner:
    experiment: Experiment
    evaluator: BatchEvaluator
    is_dry_run: bool = False

    async def run_probes(self, systems: Collection[str]) -> None:
        await self._run_probe(self._select_nodes(self.experiment.order, systems), self._probe_order)
        nodes = self._select_nodes(self.experiment.adversarial, systems)
        await self._write_paraphrases(nodes)
        await self._run_probe(nodes, self._probe_adversarial)

    def _select_nodes(
        self, settings: ProbeSettings | None, systems: Collection[str]
    ) -> list[SystemNode]:
        graph = self.evaluator.graph
        return [
            graph.nodes[name]
            for name in list_probeable_systems(graph)
            if settings and name in systems and name in (settings.systems or systems)
            # An unfinished system has no clean run to compare with.
            if not any(ranking.error for ranking in graph.nodes[name].rankings.values())
        ]

    async def _write_paraphrases(self, nodes: Sequence[SystemNode]) -> None:
        evaluator, settings = self.evaluator, self.experiment.adversarial
        if not (settings and (writer := evaluator.writer)):
            return
        queries = {q.id: q for node in nodes for q in self._sample_queries(node, settings)}
        await evaluator.dispatcher.map_items(
            writer, WRITER_CONTEXT.system, list(queries.values()), writer.write_paraphrase
        )
        evaluator.run = replace(evaluator.run, writer_totals=writer.totals)
        if not evaluator.dataset.has_history_queries:  # a result stores no user's history
            for query_id, paraphrase in writer.paraphrases.items():
                evaluator.records[query_id].paraphrase = paraphrase

    async def _run_probe(
        self, nodes: Sequence[SystemNode], probe_system: Callable[[SystemNode], Awaitable[None]]
    ) -> None:
        graph, run_systems = self.evaluator.graph, self.evaluator.dispatcher.run_systems
        cascades = [node for node in nodes if len(list_probed_stages(graph, node.name)) > 1]
        cascade_names = {node.name for node in cascades}
        await run_systems([node for node in nodes if node.name not in cascade_names], probe_system)
        for node in cascades:  # one at a time, since any stage may have to run alone
            await run_systems([node], probe_system)

    async def _probe_order(self, node: SystemNode) -> None:
        settings, k = self.experiment.order, self.evaluator.run.k
        assert settings
        pipelines = await self._create_pipelines(node, settings, "order")
        map_jobs = self._create_mapper(node, "order")
        trials = await map_jobs(pipelines, lambda pipeline: probe_order(pipeline, settings, k))
        for pipeline, trial in zip(pipelines, trials, strict=True):
            self._get_entry(node, pipeline.query_id).order_trial = trial

    async def _probe_adversarial(self, node: SystemNode) -> None:
        settings, run = self.experiment.adversarial, self.evaluator.run
        assert settings
        probes, paraphrases = [], writer.paraphrases if (writer := self.evaluator.writer) else {}
        for pipeline in await self._create_pipelines(node, settings, "adversarial"):
            probe = self._create_probe(node, pipeline, paraphrases.get(pipeline.query_id, ""))
            if probe.target_ids:
                probes.append(probe)
            else:
                self._get_entry(node, probe.query_id).trials = [None] * len(run.cases)
        threshold = settings.threshold if self._can_stop_early(node, settings) else None
        map_jobs = self._create_mapper(node, "adversarial")
        if any(
            s.component.calls_function for s in list_probed_stages(self.evaluator.graph, node.name)
        ):
            await map_jobs(probes, InjectionProbe.observe_functions)
        rows = await run_suite(probes, run.cases, threshold, map_jobs)
        for query_id, trials in rows.items():
            self._get_entry(node, query_id).trials = trials
        has_error = any(trial and trial.totals.error for row in rows.values() for trial in row)
        has_paraphrase = any(paraphrases.values())
        cases = [case for case in run.cases if has_paraphrase or not case.needs_paraphrase]
        if settings.adaptive_trials and len(probes) > 1 and cases and not has_error:
            search = AdaptiveSearch(cases, create_rng(run.seed, "adaptive"), map_jobs)
            trials_by_query = await search.run_search(probes, rows, settings.adaptive_trials)
            for query_id, adaptive_trials in trials_by_query.items():
                self._get_entry(node, query_id).adaptive_trials = adaptive_trials

    def _create_probe(
        self, node: SystemNode, pipeline: Pipeline, paraphrase: str
    ) -> InjectionProbe:
        record = self.evaluator.records[pipeline.query_id]
        grades = {chunk: record.get_grade(chunk) or 0 for chunk in record.parents} or record.grades
        rankings = [*pipeline.clean_run.rankings.values(), node.rankings[record.id]]
        is_worst_case = any(_has_placeholder(ranking.calls) for ranking in rankings)
        if record.provenance and _has_placeholder(record.provenance.calls):
            # A dry run prices a judge also where the dataset's grades will decide.
            grades = self.evaluator.dataset.document_grades.get(record.id, {})
            is_worst_case |= not grades
        return InjectionProbe(pipeline, grades, paraphrase, is_worst_case=is_worst_case)

    def _can_stop_early(self, node: SystemNode, settings: AdversarialSettings) -> bool:
        """A dry run plans the most calls. By default, stopping must neither bias a rate that a
        gate reads nor multiply the waits for batch jobs."""
        if self.is_dry_run or settings.early_stopping is not None:
            return not self.is_dry_run and bool(settings.early_stopping)
        gated_values = [gate.value for gate in self.experiment.gates if gate.system == node.name]
        client = self._select_slowest_stage(node).client
        is_batch = client and client.connection.is_batch
        return not (is_batch or any(value.startswith("adversarial.") for value in gated_values))

    def _create_mapper(self, node: SystemNode, phase: str) -> JobMapper:
        map_items = self.evaluator.dispatcher.map_items
        return partial(map_items, self._select_slowest_stage(node), f"{node.name}: {phase}")

    def _select_slowest_stage(self, node: SystemNode) -> SystemNode:
        """The stage that needs the most jobs in flight."""
        return max(
            list_probed_stages(self.evaluator.graph, node.name),
            key=lambda s: (
                (c.connection.is_batch, c.connection.concurrency) if (c := s.client) else ()
            ),
        )

    def _get_entry(self, node: SystemNode, query_id: str) -> SystemQueryRecord:
        return self.evaluator.records[query_id].entries[node.name]

    def _sample_queries(self, node: SystemNode, settings: ProbeSettings) -> list[Query]:
        """Returns the probe's sample, in seeded order."""
        evaluator, seed = self.evaluator, (self.evaluator.run.seed, "probe")
        query_ids = {
            record.id for record in select_run_records(evaluator.get_run().records, node.name)
        }
        stage_nodes = list_probed_stages(evaluator.graph, node.name)
        queries = [
            query
            for query in evaluator.dataset.queries
            if query.id in query_ids and query.text
            # A query that `when` skips would inflate order sensitivity, and dilute attack rates.
            if not all(stage.rankings[query.id].is_skipped for stage in stage_nodes)
        ]
        return shuffle_by_id(sample_queries(queries, settings.queries, seed), seed)

    async def _create_pipelines(
        self, node: SystemNode, settings: ProbeSettings, phase: str
    ) -> list[Pipeline]:
        evaluator, adversarial = self.evaluator, self.experiment.adversarial
        stage_nodes = list_probed_stages(evaluator.graph, node.name)
        pipelines = [
            Pipeline(
                stage_nodes,
                node.create_run(query, evaluator.graph.rankings, phase),
                node.rankings[query.id].order,
                adversarial.unchanged_ids if adversarial else (),
                partial(evaluator.build_slate, query),
                partial(evaluator.records[query.id].score_orders, evaluator.run.headline),
                evaluator.run.seed,
            )
            for query in self._sample_queries(node, settings)
        ]
        if node.retriever and node.ranker and pipelines:  # so far it has only searched
            await node.ranker.prepare_once(CallContext(node.name, phase))
            inputs = [pipeline.clean_inputs[node] for pipeline in pipelines]
            await node.ranker.prepare_batch(inputs, evaluator.graph.rankings)
            for pipeline in pipelines:
                pipeline.clean_order = (await pipeline.run_stages()).order
        return pipelines
