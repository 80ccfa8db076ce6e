"""Evaluates batches of queries in three stages: rank, label and score."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Protocol

from harness._utils.hashing import hash_values, shuffle_by_id
from harness.analysis.diagnosis import LENGTH_DEPTH, LENGTH_SAMPLE_SIZE
from harness.analysis.feed import compute_diversity
from harness.analysis.records import (
    JudgeMetadata,
    QueryRecord,
    Run,
    SystemQueryRecord,
    score_entries,
)
from harness.analysis.unjudged import can_unjudged_reverse
from harness.backends.call import CallContext
from harness.backends.connection import Connection
from harness.backends.pricing import estimate_tokens
from harness.core import InputError
from harness.data.dataset import Dataset, sample_queries
from harness.data.fields import UNLIMITED_WORDS, truncate_text
from harness.data.queries import Query
from harness.experiment.config import Experiment
from harness.experiment.graph import Dispatcher, SystemGraph, SystemNode
from harness.labeling.judge import JUDGE_CONTEXT, JudgeSource, is_same_family
from harness.labeling.sources import LabelSource, QrelsSource
from harness.probes.adversarial import ParaphraseWriter
from harness.rankers.ranking import Ranking, sum_known
from harness.rankers.settings import CANDIDATES, BuildContext, SlateSettings, build_slate
from harness.rankers.tokenizer import count_words
from harness.statistics.descriptive import FIRST_LOOK_SIZE, compute_mean


@dataclass(frozen=True)
class EvaluationBatch:
    """The evaluator adds the systems' dependencies, and skips what is already evaluated."""

    queries: Sequence[Query]
    systems: Sequence[str]
    omitting_systems: Collection[str] = ()  # they skip queries without a relevant input document


class SchedulingPolicy(Protocol):
    remaining_systems: list[str]  # those to probe, once no batch is left

    def select_next_batch(self, records: Sequence[QueryRecord]) -> EvaluationBatch | None:
        """`records` are the scored queries so far. None ends the evaluation."""


def _only_reorders(node: SystemNode) -> bool:
    """Whether its output is an order of one system's results, and it trains on no query."""
    is_trained = node.settings.is_learned or bool(node.ranker and node.ranker.requires_all_queries)
    return not (node.retriever or is_trained) and node.settings.dependencies == (node.after,)


@dataclass
class BatchEvaluator:
    graph: SystemGraph
    dataset: Dataset
    run: Run  # without its records
    slate: SlateSettings | None
    label_source: LabelSource
    dispatcher: Dispatcher
    writer: ParaphraseWriter | None = None  # of the adversarial probe
    records: dict[str, QueryRecord] = field(default_factory=dict)  # by query id
    omitted_ids: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    unanswerable_records: dict[str, QueryRecord] = field(default_factory=dict)
    _prepared_systems: set[str] = field(default_factory=set)
    _word_counts: dict[tuple[str, int], int] = field(default_factory=dict)  # by id and word limit

    def get_run(self) -> Run:
        """The run with its records so far, in the dataset's order and not that of evaluation."""
        records = [self.records[q.id] for q in self.dataset.queries if q.id in self.records]
        unanswerable = list(self.unanswerable_records.values())
        return replace(self.run, records=records, unanswerable_records=unanswerable)

    def list_connections(self) -> list[Connection]:
        """Those of the systems, and the judge's."""
        source = self.label_source
        judges = [source.judge.client.connection] if isinstance(source, JudgeSource) else []
        return [*self.graph.list_connections(), *judges]

    async def run_policy(self, policy: SchedulingPolicy) -> None:
        while batch := policy.select_next_batch(list(self.records.values())):
            await self.evaluate_batch(batch)

    async def evaluate_batch(self, batch: EvaluationBatch) -> None:
        systems = self.graph.add_dependencies(batch.systems)
        self._discard_omitted(systems.difference(batch.omitting_systems))
        unanswerable = self._sample_unanswerable(batch)
        await self._rank_queries([*batch.queries, *unanswerable], systems, batch.omitting_systems)
        for query in unanswerable:  # they need neither labels nor metrics
            self._update_record(query, systems)
        records = [self._update_record(query, systems) for query in batch.queries]
        await self._label_records(records)
        self._score_records(records)
        await self._switch_to_judge()

    def build_slate(self, query: Query, order: list[str]) -> list[str] | None:
        return build_slate(order, query, self.dataset, self.slate) if self.slate else None

    def _sample_unanswerable(self, batch: EvaluationBatch) -> list[Query]:
        """The same share of the queries with `answerable: false` as is evaluated of the others
        after `batch`. A larger share would flatter a cut-off's means after early stopping."""
        queries = [query for query in self.dataset.queries if not query.is_answerable]
        evaluated_count = len(self.records.keys() | {query.id for query in batch.queries})
        share = evaluated_count / (len(self.dataset.queries) - len(queries))
        return shuffle_by_id(queries, self.run.seed)[: round(share * len(queries))]

    async def _rank_queries(
        self, queries: Sequence[Query], systems: set[str], omitting_systems: Collection[str] = ()
    ) -> None:
        graph, nodes = self.graph, self.graph.nodes
        if training_systems := graph.list_training_systems(systems):
            training = self._training_evaluator
            await training._rank_queries(training.dataset.queries, training_systems)
        trained = [
            n for n in systems if (ranker := nodes[n].ranker) and ranker.requires_all_queries
        ]
        needs_all_queries = graph.add_dependencies(trained) if trained else set()

        async def rank_system(node: SystemNode) -> None:
            selected = self.dataset.queries if node.name in needs_all_queries else queries
            if node.name in omitting_systems:
                await self._omit_queries(node, [q for q in selected if q.id not in node.rankings])
            await self._rank_system(node, [q for q in selected if q.id not in node.rankings])

        for level in graph.levels:
            await self.dispatcher.run_systems(
                [nodes[n] for n in level if n in systems], rank_system
            )
            self._check_candidates()
            if not self.dataset.corpus.has_file:  # the searches have supplied the documents
                for node in nodes.values():
                    if node.reading.fields and node.first_stage in level:
                        node.validate_reading()

    async def _omit_queries(self, node: SystemNode, queries: Sequence[Query]) -> None:
        """Keeps the input order of each query for which no order could change a score."""
        # A later stage reads this one's output, so its input must lack relevant documents too.
        stages = [n for n in self.graph.nodes.values() if n is node or node.name in n.upstream]
        if not (node.after and all(map(_only_reorders, stages))):
            return
        depths = [stage.depth for stage in stages]
        # A slate's rules can pull a document up from any depth.
        depth = None if self.slate or None in depths else max(filter(None, depths))
        inputs = self.graph.nodes[node.after].rankings
        pools = {q.id: inputs[q.id].order[:depth] for q in queries if not inputs[q.id].error}
        qrels = await self.label_source.label_documents(pools)
        for query_id, pool in pools.items():
            if not any(qrels[query_id].get(self.dataset.get_parent(d), 0) > 0 for d in pool):
                node.rankings[query_id] = Ranking(list(inputs[query_id].order))
                self.omitted_ids[node.name].add(query_id)

    def _discard_omitted(self, systems: Iterable[str]) -> None:
        """Makes `systems` rank the queries that they omitted in earlier batches."""
        for name in systems:
            for query_id in self.omitted_ids.pop(name, ()):
                del self.graph.nodes[name].rankings[query_id], self.records[query_id].entries[name]

    @cached_property
    def _training_evaluator(self) -> BatchEvaluator:
        graph = self.graph.training
        assert graph
        dataset = graph.nodes[CANDIDATES].dataset
        return replace(self, graph=graph, dataset=dataset, records={}, _prepared_systems=set())

    async def _rank_system(self, node: SystemNode, queries: Sequence[Query]) -> None:
        if not queries:
            return
        context, upstream = CallContext(node.name), self.graph.rankings
        self.dispatcher.report_progress(node.name, 0, len(queries))
        if node.name not in self._prepared_systems:
            self._prepared_systems.add(node.name)
            await node.prepare_once(context)
        await node.prepare_batch(queries, upstream, context)
        rankings = await self.dispatcher.map_items(
            node, node.name, queries, lambda query: node.rank_query(query, upstream, context)
        )
        node.rankings.update(zip((query.id for query in queries), rankings, strict=True))

    def _check_candidates(self) -> None:
        node = self.graph.nodes[CANDIDATES]
        is_finished = len(node.rankings) == len(self.dataset.queries)
        is_empty = not any(ranking.order or ranking.error for ranking in node.rankings.values())
        if node.retriever and is_empty and (is_finished or len(node.rankings) >= FIRST_LOOK_SIZE):
            raise InputError(f"no query has a candidate: {node.retriever.explain_no_candidates()}")

    def _update_record(self, query: Query, systems: set[str]) -> QueryRecord:
        records = self.records if query.is_answerable else self.unanswerable_records
        if query.id not in records:
            text = "" if self.dataset.has_history_queries else query.text
            records[query.id] = QueryRecord(query.id, text, dict(query.fields), {})
        record = records[query.id]
        for name, node in self.graph.nodes.items():
            if name in systems and name not in record.entries:
                record.entries[name] = self._create_entry(node, query)
        if self.run.cutoff:
            texts = self.dataset.corpus.texts
            ids = record.list_candidates()
            record.token_counts = {d: estimate_tokens(texts[d]) for d in ids if d in texts}
        if parents := self.dataset.corpus.parents:
            orders = [entry.ranking.order for entry in record.entries.values()]
            audited = self.run.audit.grades.get(query.id, {}) if self.run.audit else {}
            record.parents = {d: parents[d] for d in chain(*orders, audited) if d in parents}
        return record

    def _create_entry(self, node: SystemNode, query: Query) -> SystemQueryRecord:
        ranking = node.rankings[query.id]
        stages = [ranking, *(self.graph.nodes[name].rankings[query.id] for name in node.upstream)]
        read_ids = ranking.order[: node.depth] if node.after else []
        entry = SystemQueryRecord(
            ranking,
            latency_ms=sum_known([stage.latency_ms for stage in stages]),
            cost_usd=sum_known([stage.cost_usd for stage in stages]),
            truncated_count=sum(map(bool, node.list_unread_shares(read_ids))),
            slate=self.build_slate(query, ranking.order),
        )
        if ranking.is_late and node.deadline_ms:  # a service interrupts the earlier stages too
            entry.latency_ms = min(entry.latency_ms or 0, node.deadline_ms)
        if query.id in self.omitted_ids[node.name]:
            entry = SystemQueryRecord(ranking, slate=entry.slate, is_omitted=True)
        if self.dataset.feed:
            entry.diversity = compute_diversity(self.dataset, entry.final_order[: self.run.k])
        elif query.id in self._length_sample and node.name != CANDIDATES:
            is_own_order = not (entry.is_omitted or ranking.is_skipped or ranking.fell_back)
            entry.input_lengths = self._measure_input_lengths(node, query) if is_own_order else []
        return entry

    @cached_property
    def _length_sample(self) -> set[str]:
        queries = sample_queries(self.dataset.answerable_queries, LENGTH_SAMPLE_SIZE, self.run.seed)
        return {query.id for query in queries}

    def _measure_input_lengths(self, node: SystemNode, query: Query) -> list[int]:
        """A system cannot prefer text that it does not read, so lengths end at its word limit."""
        source = self.graph.nodes[node.after or CANDIDATES].rankings.get(query.id)
        documents = source.order[: node.depth][:LENGTH_DEPTH] if source else []
        is_limited = node.ranker and node.ranker.reads_text and node.reading.passages != "all"
        limit = node.reading.snippet_words if is_limited else UNLIMITED_WORDS
        counts, texts = self._word_counts, self.dataset.corpus.texts
        for document in documents:
            if (document, limit) not in counts:
                text, _ = truncate_text(texts.get(document, ""), limit)
                counts[document, limit] = count_words(text)
        return [counts[document, limit] for document in documents]

    async def _label_records(self, records: Sequence[QueryRecord]) -> None:
        pools = {record.id: record.list_pool(self.run.pool_depth) for record in records}
        if self.run.cutoff:  # a shallow pool would overstate recall
            pools = {record.id: record.list_candidates() for record in records}
        qrels = await self.label_source.label_documents(pools)
        for record in records:
            record.grades = qrels[record.id]
            record.provenance = self.label_source.get_provenance(record.id)

    async def _switch_to_judge(self) -> None:
        """Replaces all grades with the judge's, if unjudged documents could reverse a comparison
        or distort a cut-off.

        The check runs at each look, or else on all queries. Other batches depend on the budget, and
        a resumed run must select the same labels.
        """
        source, run = self.label_source, self.get_run()
        if not (isinstance(source, JudgeSource) and run.judge) or source.is_deciding:
            return
        is_due = run.race or len(run.records) == len(self.dataset.answerable_queries)
        has_error = any(e.ranking.error for record in run.records for e in record.entries.values())
        is_reversible = (
            can_unjudged_reverse(name, run.baseline, run.select_queries(name))
            for name in self.graph.nodes
            if name != run.baseline
        )
        has_gap = run.cutoff and any(
            record.grades.get(parent, -1) < 0
            for record in run.records
            for parent in record.list_parents(record.list_candidates())
        )
        if is_due and not has_error and (has_gap or any(is_reversible)):
            source.is_deciding = True
            self.run = replace(self.run, judge=replace(run.judge, is_deciding=True))
            records = list(self.records.values())  # a spend cap then leaves a seeded prefix
            await self._label_records(records)
            self._score_records(records)

    def _score_records(self, records: Sequence[QueryRecord]) -> None:
        labelled = [r for r in records if not (r.provenance and r.provenance.error)]
        for record in records:
            for name, entry in record.entries.items():
                entry.metrics = {}
                entry.unread_share = _measure_unread_share(self.graph.nodes[name], record)
        pairs = [(record, entry) for record in labelled for entry in record.entries.values()]
        score_entries(pairs, self.run.scored_metrics)


def _measure_unread_share(node: SystemNode, record: QueryRecord) -> float:
    entry = record.entries[node.name]
    if not (entry.truncated_count and node.ranker and node.ranker.reads_text):
        return 0
    relevant_ids = [d for d in entry.ranking.order[: node.depth] if (record.get_grade(d) or 0) > 0]
    return compute_mean(node.list_unread_shares(relevant_ids)) or 0


def create_label_source(
    experiment: Experiment,
    context: BuildContext,
    graph: SystemGraph,
    dispatcher: Dispatcher,
    run: Run,
) -> tuple[LabelSource, JudgeMetadata | None]:
    """Returns the source of the grades, and the description of its judge, if there is one."""
    if not (settings := experiment.judge):
        return QrelsSource(context.dataset), None
    judge = settings.build_judge(context, [node.reading for node in graph.nodes.values()])
    # A dry run prices the case in which the judge decides.
    is_deciding = context.session.mode == "dry_run" or not _has_grades(context.dataset)
    connection = judge.client.connection
    metadata = JudgeMetadata(
        model=connection.settings.model or connection.name,
        prompt=Path(judge.prompt.name).name,
        prompt_sha256=hash_values(judge.prompt.source),
        depth=settings.depth or run.k,
        audit_queries=settings.audit_queries,
        scale=list(judge.scale),
        simulated=connection.is_simulated,
        is_deciding=is_deciding,
        shared_with=[
            name
            for name, node in graph.nodes.items()
            if node.client and is_same_family(node.client.connection, connection)
        ],
    )
    map_pairs = partial(dispatcher.map_items, judge, JUDGE_CONTEXT.system)
    source = JudgeSource(judge, map_pairs, is_deciding=is_deciding, regrade=settings.regrade)
    return source, metadata


def _has_grades(dataset: Dataset) -> bool:
    """Whether every query has a grade. A feed's interactions say nothing of the other items."""
    return not dataset.has_implicit_judgments and all(
        max(grades.values(), default=-1) >= 0
        for grades in (dataset.judgments[q.id] for q in dataset.answerable_queries)
    )
