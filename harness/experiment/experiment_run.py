"""An experiment on each of its datasets, under one call store and one spend cap."""

import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from harness._utils.concurrency import run_blocking
from harness._utils.hashing import hash_texts, hash_values
from harness._utils.settings import iter_paths
from harness.analysis.records import Run, select_run_records
from harness.analysis.summarize import summarize_run
from harness.backends.batches.journal import log_open_jobs
from harness.backends.budget import Spending
from harness.backends.session import Session
from harness.backends.store import CallStore, Evaluation
from harness.core import InputError, Outage
from harness.data.dataset import Dataset
from harness.data.snapshots import UncheckedSnapshotError
from harness.experiment.config import UNNAMED_DATASET, BackendPool, Experiment, read_experiments
from harness.experiment.evaluator import BatchEvaluator, create_label_source
from harness.experiment.generation import QueryGenerator
from harness.experiment.graph import Dispatcher, Progress, SystemGraph, build_system_graph
from harness.experiment.inputs import (
    check_against,
    check_comparable,
    check_measurable,
    check_same_judge,
    create_run,
    load_run_dataset,
)
from harness.experiment.plan import Plan, create_plan, merge_plans, plan_remaining_pools
from harness.experiment.probing import (
    check_probed_systems,
    create_writer,
    list_probeable_systems,
    list_probed_stages,
)
from harness.experiment.scheduling import RunDriver, SingleBatchPolicy, run_evaluation
from harness.inference.compute import ComputePool, ComputeSettings
from harness.rankers.retrieval.popularity import PopularityFallback
from harness.rankers.settings import CANDIDATES, BuildContext
from harness.results.documents import DocumentLookup, compute_text_checksums
from harness.results.loading import load_result
from harness.results.output_directory import HOLDOUT_DIRECTORY, check_output_directory
from harness.results.result import Result
from harness.results.storage import PageRenderer, refresh_other_side, save_result

if TYPE_CHECKING:
    from harness.rankers.retrieval.search import SearchRetriever

_OFFLINE_REASON = "--offline sends nothing"


class FreshRun(NamedTuple):
    """Identifies an unfinished `--fresh` run in the store."""

    name: str
    query_count: int  # a run with no limit covers any sample


def _are_calls_stored(graph: SystemGraph) -> bool:
    """Whether `graph` calls a real model, and the store keeps every such model's replies."""
    connections = [
        n.client.connection
        for n in graph.nodes.values()
        if n.client and not n.component.calls_function
    ]
    identities = [connection.identity for connection in connections if not connection.is_simulated]
    return bool(identities) and all(identities)


def _list_searches(graph: SystemGraph) -> list[tuple[SearchRetriever, int]]:
    """Each search of an engine with its depth, including those on a feed's training split."""
    searches = []
    for node in graph.nodes.values():
        retriever = node.retriever
        retriever = retriever.retriever if isinstance(retriever, PopularityFallback) else retriever
        if node.settings.searches_engine:
            searches.append((cast("SearchRetriever", retriever), node.retrieval_depth))
    return searches + (_list_searches(graph.training) if graph.training else [])


def _hash_system(name: str, run: Run) -> str:
    """Hashes what the system `name` and its earlier stages were set to, without their names."""
    stages = []
    for stage in (*run.get_stages(name), CANDIDATES):
        table, metadata = run.tables[stage], run.systems[stage].metadata
        prompt = metadata.get("prompt")
        settings = {key: table[key] for key in table.keys() - {"after", "backend", "prompt"}}
        reading = run.get_reading(stage)
        stages.append([settings, metadata.get("sampling"), prompt and prompt["source"], reading])
    return hash_values(stages)


def _iter_evaluations(run: Run, dataset: Dataset) -> Iterator[Evaluation]:
    """Yields each system that finished, except for the first stage."""
    query_hashes = {query.id: dataset.compute_query_hash(query) for query in dataset.queries}
    for name in run.experiment["systems"]:
        rankings = {r.id: r.entries[name].ranking for r in select_run_records(run.records, name)}
        if rankings and not any(ranking.error for ranking in rankings.values()):
            # In sorted order, so that two ids with one text always give the same entry.
            orders = {query_hashes[q]: hash_texts(rankings[q].order)[:8] for q in sorted(rankings)}
            yield Evaluation(_hash_system(name, run), orders)


def _count_systems(evaluations: Iterable[Evaluation], query_hashes: set[str]) -> int:
    """Counts the different systems that ranked any of the queries. Two with equal settings differ
    if they ranked a query differently, as an edited function or run file does."""
    variants: dict[str, list[dict[str, str]]] = defaultdict(list)
    for system, all_orders in evaluations:
        orders = {query: all_orders[query] for query in all_orders.keys() & query_hashes}
        if orders and not any(known | orders == orders | known for known in variants[system]):
            variants[system].append(orders)
    return sum(map(len, variants.values()))


class DatasetRun:
    """The constructor reads and validates the input, and sends nothing."""

    def __init__(
        self,
        experiment: Experiment,
        base_directory: Path,
        store_path: Path,
        limit: int | None,
        holdout: bool,
        progress: Progress,
        file_name: str | None,
    ) -> None:
        self.experiment, self._base_directory = experiment, base_directory
        self._store_path, self._progress = store_path, progress
        self._load_dataset(limit, holdout)
        self.initial_run = create_run(self.experiment, self.dataset, limit, file_name)

    def _load_dataset(self, limit: int | None, holdout: bool) -> None:
        self.dataset = load_run_dataset(self.experiment, limit, holdout)
        settings, seed = self.experiment.query_generation, self.experiment.seed
        self._generator = QueryGenerator(settings, self.dataset, seed, limit) if settings else None

    def check_previous(self, previous: Result | None) -> None:
        # Generated queries are compared once they are written.
        if previous and not (self._generator and previous.complete):
            check_comparable(self.initial_run, previous)
        check_against(self.experiment, previous)

    async def check_systems(self, previous: Result | None) -> None:
        """Raises the errors that `run_experiment` would raise before its first call."""
        session = Session(self._open_store(None, read_only=True), mode="dry_run")
        with suppress(UncheckedSnapshotError):  # the run is then offline, and makes no call
            async with self._open_evaluator(session, ComputeSettings(), None, None) as evaluator:
                if previous:
                    check_same_judge(evaluator.run.judge, previous)
                await evaluator.run_policy(
                    SingleBatchPolicy(self.dataset.answerable_queries, [CANDIDATES])
                )
        if "hits" in self.initial_run.hashes:  # their text may change while earlier datasets run
            self._load_dataset(self.initial_run.limit, self.initial_run.is_holdout)

    async def plan_calls(self, fresh_run: FreshRun | None, *, offline: bool) -> Plan:
        try:
            return await self._plan_once(fresh_run, _OFFLINE_REASON if offline else None)
        except UncheckedSnapshotError as error:
            return await self._plan_once(fresh_run, str(error))

    async def _plan_once(self, fresh_run: FreshRun | None, offline_reason: str | None) -> Plan:
        session = Session(self._open_store(fresh_run, read_only=True), mode="dry_run")
        async with self._open_evaluator(
            session, ComputeSettings(), fresh_run, offline_reason
        ) as evaluator:
            graph = evaluator.graph
            for search, _ in _list_searches(graph):
                search.require_snapshots()
            is_probed = self.experiment.order or self.experiment.adversarial
            callers = [
                name
                for name, node in graph.nodes.items()
                if node.client
                or (is_probed and any(s.client for s in list_probed_stages(graph, name)))
                or (self.experiment.judge and node.settings.is_quick)
            ]
            # A feed's learned ranker also runs its dependencies on an earlier split.
            callers += [n for n in graph.nodes if graph.list_training_systems([n]) & {*callers}]
            policy = SingleBatchPolicy(self.dataset.answerable_queries, callers)
            await run_evaluation(self.experiment, evaluator, policy, is_dry_run=True)
            await plan_remaining_pools(evaluator)
        plan = create_plan(session.plan, evaluator, self.experiment)
        plan.has_searched = bool(_list_searches(graph)) and offline_reason != _OFFLINE_REASON
        if offline_reason and _list_searches(graph):
            for calls in plan.parts.values():
                calls.example = None  # the prompt holds snapshot text
        return plan

    async def run_experiment(
        self,
        spending: Spending,
        previous: Result | None,
        fresh_run: FreshRun | None,
        *,
        offline: bool,
    ) -> Result:
        offline_reason = _OFFLINE_REASON if offline else None
        try:
            return await self._run_once(spending, previous, fresh_run, offline_reason)
        except UncheckedSnapshotError as error:
            result = await self._run_once(spending, previous, fresh_run, str(error))
            note = f"The run was made as with --offline, and shows no document text: {error}."
        result.typed_summary.notes.insert(0, note)
        return result

    async def _run_once(
        self,
        spending: Spending,
        previous: Result | None,
        fresh_run: FreshRun | None,
        offline_reason: str | None,
    ) -> Result:
        experiment, offline = self.experiment, bool(offline_reason)
        store = self._open_store(fresh_run, read_only=offline)
        session = Session(store, spending, "offline" if offline else "live")
        async with self._open_evaluator(
            session, experiment.compute, fresh_run, offline_reason
        ) as evaluator:
            if previous:
                check_same_judge(evaluator.run.judge, previous)
                if self._generator:
                    check_comparable(evaluator.run, previous)
            driver = RunDriver(experiment, evaluator, spending, previous)
            await driver.evaluate_systems()
            graph = evaluator.graph
            is_replayed = _are_calls_stored(graph) and not store.has_new_replies
            run = self._record_evaluations(driver.get_run(), store, is_replayed=is_replayed)
        summary = summarize_run(run, experiment.gates, previous)
        if previous and summary.complete and is_replayed:
            summary.replayed = True
        notes = [note for search, _ in _list_searches(graph) for note in search.iter_notes()]
        summary.notes = notes + summary.notes
        run = replace(run, text_checksums=compute_text_checksums(run, self.dataset))
        return Result(summary, run, DocumentLookup(run, self.dataset, offline_reason))

    def _record_evaluations(self, run: Run, store: CallStore, *, is_replayed: bool) -> Run:
        """Every run is recorded, since `holdout` may be set later."""
        if run.is_holdout:
            query_hashes = set(map(self.dataset.compute_query_hash, self.dataset.queries))
            count = _count_systems(store.get_evaluations(), query_hashes)
            rankings = (
                entry.ranking for record in run.records for entry in record.entries.values()
            )
            if is_replayed and any(ranking.calls and not ranking.error for ranking in rankings):
                count = max(count, 1)  # an earlier release stored replies, but no evaluation
            run = replace(run, earlier_system_count=count)
        for evaluation in _iter_evaluations(run, self.dataset):
            store.put_evaluation(evaluation)
        return run

    def _load_tuning_dataset(self) -> Dataset | None:
        """Under `--holdout`, learned rankers train on the other queries."""
        has_learned = any(system.is_learned for system in self.experiment.systems.values())
        if not (has_learned and self.dataset.is_holdout) or self.dataset.feed:
            return None
        return load_run_dataset(self.experiment, self.initial_run.limit)

    async def _load_searches(
        self, graph: SystemGraph, fresh_run: FreshRun | None, offline_reason: str | None
    ) -> None:
        searches, is_fresh = _list_searches(graph), fresh_run is not None
        for search, depth in searches:
            await search.load_snapshots(depth, is_fresh=is_fresh, offline_reason=offline_reason)
        for search, _ in searches:
            search.add_documents()
        if searches:
            hits = (hit for search, _ in searches for hit in search.iter_hits())
            digest = hash_texts(str(hit.encode_content()) for hit in hits)
            hashes = self.initial_run.hashes | {"hits": digest}
            self.initial_run = replace(self.initial_run, hashes=hashes)

    def _open_store(self, fresh_run: FreshRun | None, *, read_only: bool) -> CallStore:
        store = CallStore(self._store_path, read_only=read_only)
        if fresh_run:
            store.begin_fresh(*fresh_run, record=not read_only)
        return store

    @asynccontextmanager
    async def _open_evaluator(
        self,
        session: Session,
        compute_settings: ComputeSettings,
        fresh_run: FreshRun | None,
        offline_reason: str | None,
    ) -> AsyncIterator[BatchEvaluator]:
        experiment, dataset, compute = self.experiment, self.dataset, ComputePool(compute_settings)
        async with session, compute:
            tuning_dataset = self._load_tuning_dataset()
            grades = dataset.document_grades
            if tuning_dataset:
                grades = grades | tuning_dataset.document_grades
            backends = BackendPool(experiment, session, self._base_directory, grades)
            context = BuildContext(
                name="",
                dataset=dataset,
                session=session,
                compute=compute,
                get_client=backends.get_client,
                base_directory=self._base_directory,
                index_directory=self._store_path.parent / "indexes",
                seed=experiment.seed,
            )
            dispatcher = Dispatcher(session.stop_signal, compute, self._progress)
            if self._generator:
                await self._check_sources(
                    self._generator, context, dispatcher, fresh_run, offline_reason
                )
                await self._generate_queries(self._generator, context, dispatcher)
            evaluator = self._build_evaluator(context, dispatcher, tuning_dataset)
            await self._load_searches(evaluator.graph, fresh_run, offline_reason)
            evaluator.run = replace(evaluator.run, hashes=self.initial_run.hashes)
            yield evaluator

    def _build_evaluator(
        self, context: BuildContext, dispatcher: Dispatcher, tuning_dataset: Dataset | None = None
    ) -> BatchEvaluator:
        experiment, run = self.experiment, self.initial_run
        graph = build_system_graph(experiment, context, tuning_dataset)
        check_probed_systems(experiment, graph)
        check_measurable(experiment, list_probeable_systems(graph))
        labels, judge = create_label_source(experiment, context, graph, dispatcher, run)
        writer = create_writer(experiment.adversarial, run.cases, context)
        run = replace(run, judge=judge)
        return BatchEvaluator(
            graph, self.dataset, run, experiment.slate, labels, dispatcher, writer
        )

    async def _check_sources(
        self,
        generator: QueryGenerator,
        context: BuildContext,
        dispatcher: Dispatcher,
        fresh_run: FreshRun | None,
        offline_reason: str | None,
    ) -> None:
        """Builds the systems on the sampled documents, so that a wrong setting costs no call, and
        searches for those documents, so that an engine's restrictions apply to the writer."""
        self.dataset.queries = generator.list_placeholder_queries()
        self.dataset.set_judgments({})
        graph = self._build_evaluator(replace(context, shared={}), dispatcher).graph
        await self._load_searches(graph, fresh_run, offline_reason)
        for search, _ in _list_searches(graph):
            if search.first_error and not offline_reason:
                raise Outage(f"query_generation: no query was written: {search.first_error}")

    async def _generate_queries(
        self, generator: QueryGenerator, context: BuildContext, dispatcher: Dispatcher
    ) -> None:
        experiment, dataset, run = self.experiment, self.dataset, self.initial_run
        language = getattr(experiment.candidates, "language", "english")
        generation = await generator.generate_queries(context, dispatcher.map_items, language)
        run = create_run(experiment, dataset, run.limit, run.experiment_file)
        self.initial_run = replace(run, generation=generation)


class ExperimentRun:
    """The constructor reads and validates every dataset, and sends nothing."""

    def __init__(
        self,
        source: str | Path | Mapping[str, Any],
        *,
        limit: int | None = None,
        holdout: bool = False,
        store: str | Path | None = None,
        fresh: bool = False,
        progress: Progress | None = None,
    ) -> None:
        if limit is not None and limit < 1:
            raise InputError(f"limit must be at least 1, got {limit}")
        source = source if isinstance(source, Mapping) else Path(source)
        base_directory = (source.parent if isinstance(source, Path) else Path()).resolve()
        self._store_path = Path(store or base_directory / ".harness" / "calls.sqlite")
        self._runs: dict[str, DatasetRun] = {}
        for name, experiment in read_experiments(source, base_directory).items():
            with _add_error_prefix(name):
                self._runs[name] = DatasetRun(
                    experiment,
                    base_directory,
                    self._store_path,
                    limit,
                    holdout,
                    _add_progress_prefix(name, progress),
                    source.name if isinstance(source, Path) else None,
                )
        self._holdout, self._fresh_run = holdout, None
        if fresh:
            initial_runs = [run.initial_run for run in self._runs.values()]
            hashes = "".join(item.hashes["configuration"] for item in initial_runs)
            name = str(source.resolve()) if isinstance(source, Path) else hashes
            self._fresh_run = FreshRun(
                name + " --holdout" * holdout,
                min(item.limit or sys.maxsize for item in initial_runs),
            )

    def plan_calls(self, *, offline: bool = False) -> Plan:
        """Returns one plan, in which a named dataset's systems are called `DATASET/SYSTEM`."""
        self._log_open_jobs()
        plans = {}
        for name, run in self._runs.items():
            with _add_error_prefix(name):
                plan = run_blocking(run.plan_calls(self._fresh_run, offline=offline))
            plans[f"{name}/" if name else ""] = plan
        return merge_plans(plans)

    def run_datasets(
        self, out: Path | None, against: Path | None, render_page: PageRenderer, *, offline: bool
    ) -> dict[str, Result]:
        """Runs the datasets in order, and saves each result as soon as it is computed.

        Args:
            out: The output directory, or None to save nothing.
            against: The output directory of a previous run.
            render_page: Renders `report.html`.
            offline: Use stored calls only.
        """
        if offline and self._fresh_run:
            raise InputError("--offline sends nothing, and --fresh sends every call: choose one")
        other_out = out and out / HOLDOUT_DIRECTORY
        if self._holdout:
            out, other_out = other_out, out
            if against and (against / HOLDOUT_DIRECTORY).is_dir():
                against /= HOLDOUT_DIRECTORY
        input_paths = {path for run in self._runs.values() for path in iter_paths(run.experiment)}
        previous_results = {}
        for index, (name, run) in enumerate(self._runs.items()):
            with _add_error_prefix(name):
                previous_results[name] = load_result(against / name) if against else None
                run.check_previous(previous_results[name])
                if out:
                    systems, limit = run.experiment.nodes, run.initial_run.limit
                    generates = bool(run.experiment.query_generation)
                    check_output_directory(out / name, systems, input_paths, limit, generates)
                # The first run makes these checks before its first call; offline makes no call.
                if index and not offline:
                    run_blocking(run.check_systems(previous_results[name]))

        self._log_open_jobs()
        limits = next(iter(self._runs.values())).experiment.limits
        spending = Spending(
            limits.cap_usd, limits.max_unpriced_tokens, is_cap_explicit=limits.max_usd is not None
        )
        results = {}
        for name, run in self._runs.items():
            previous = previous_results[name]
            with _add_error_prefix(name):
                results[name] = run_blocking(
                    run.run_experiment(spending, previous, self._fresh_run, offline=offline)
                )
            if out:
                save_result(results[name], out / name, render_page, previous, input_paths)
            if other_out and run.experiment.dataset.holdout:
                refresh_other_side(other_out / name, results[name], render_page)
            spending = _create_remaining_budgets(spending)
        # Until every result is complete and saved, --fresh resumes.
        if self._fresh_run and all(result.complete for result in results.values()):
            with closing(CallStore(self._store_path)) as store:
                store.end_fresh(*self._fresh_run)
        return results

    def _log_open_jobs(self) -> None:
        with closing(CallStore(self._store_path, read_only=True)) as store:
            log_open_jobs(store)


def _create_remaining_budgets(spending: Spending) -> Spending:
    """Each result reports its own spend, so each dataset gets new budgets of what remains."""
    budgets = spending.usd, spending.tokens
    limits = (max(0, budget.remaining) for budget in budgets)
    return Spending(*limits, is_cap_explicit=spending.is_cap_explicit)


@contextmanager
def _add_error_prefix(dataset_name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if dataset_name == UNNAMED_DATASET:
            raise
        raise InputError(f"datasets.{dataset_name}: {error}") from None


def _add_progress_prefix(dataset_name: str, progress: Progress | None) -> Progress:
    def report_progress(label: str, completed: int, total: int) -> None:
        if progress:
            progress(f"{dataset_name}/{label}" if dataset_name else label, completed, total)

    return report_progress
