"""One experiment on one dataset, from its file to its result or to the plan of its calls."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from harness.backends.costs.budget import Spending
from harness.backends.session import DryRunSession, OfflineSession, Session
from harness.backends.store import CallStore
from harness.experiment.backend_pool import BackendPool
from harness.experiment.comparability import check_comparable, check_same_judge
from harness.experiment.config import Experiment
from harness.experiment.dispatcher import Dispatcher, Progress
from harness.experiment.driver import RunDriver, run_evaluation
from harness.experiment.evaluator import BatchEvaluator
from harness.experiment.gate_requirements import check_against, check_measurable
from harness.experiment.graph import SystemGraph
from harness.experiment.graph_builder import build_system_graph
from harness.experiment.inputs import create_run_metadata, load_run_dataset
from harness.experiment.labeling import QUICK_KINDS, create_label_source, plan_remaining_pools
from harness.experiment.plan import Plan, create_plan
from harness.experiment.probing import (
    check_probed_systems,
    list_probeable_systems,
    list_probed_stages,
)
from harness.experiment.scheduling import SingleBatchPolicy
from harness.inference.compute import ComputePool, ComputeSettings
from harness.rankers.retrieval.snapshot_policy import SnapshotPolicy, StaleSnapshotError
from harness.rankers.settings import CANDIDATES, BuildContext
from harness.results.documents import DocumentLookup
from harness.results.result import Result


class FreshRun(NamedTuple):
    """Identifies an unfinished `--fresh` run in the store."""

    name: str
    query_count: int  # a run with no limit covers any sample


def _are_calls_stored(graph: SystemGraph) -> bool:
    """It calls a real model, and the store keeps the replies of each one."""
    connections = [
        n.client.connection for n in graph.nodes.values() if n.client and n.kind != "python"
    ]
    identities = [connection.identity for connection in connections if not connection.is_simulated]
    return bool(identities) and all(identities)


class DatasetRun:
    """The constructor reads and validates the input, and sends nothing."""

    def __init__(
        self,
        experiment: Experiment,
        base_directory: Path,
        store_path: Path,
        limit: int | None,
        progress: Progress,
    ) -> None:
        self.experiment, self._base_directory = experiment, base_directory
        self._store_path, self._progress = store_path, progress
        self.dataset = load_run_dataset(self.experiment, limit)
        self.metadata = create_run_metadata(self.experiment, self.dataset, limit)

    def check_previous(self, previous: Result | None) -> None:
        if previous:
            check_comparable(self.metadata, previous)
        check_against(self.experiment, previous)

    async def check_systems(self, previous: Result | None) -> None:
        """Raises the errors that `run_experiment` would raise before its first call."""
        session = DryRunSession(self._open_store(None, read_only=True))
        async with self._open_evaluator(session, ComputeSettings(), None) as evaluator:
            if previous:
                check_same_judge(self.metadata.judge, previous)
            await evaluator.run_policy(SingleBatchPolicy(self.dataset.queries, [CANDIDATES]))

    async def plan_calls(self, fresh_run: FreshRun | None) -> Plan:
        session = DryRunSession(self._open_store(fresh_run, read_only=True))
        async with self._open_evaluator(session, ComputeSettings(), fresh_run) as evaluator:
            graph = evaluator.graph
            is_probed = self.experiment.order or self.experiment.adversarial
            callers = [
                name
                for name, node in graph.nodes.items()
                if node.client
                or (is_probed and any(s.client for s in list_probed_stages(graph, name)))
                or (self.experiment.judge and node.kind in QUICK_KINDS)
            ]
            # A feed's learned ranker also runs its dependencies on an earlier split.
            callers += [n for n in graph.nodes if graph.list_training_systems([n]) & {*callers}]
            policy = SingleBatchPolicy(self.dataset.queries, callers)
            await run_evaluation(self.experiment, evaluator, policy, is_dry_run=True)
            await plan_remaining_pools(evaluator)
        return create_plan(session.plan, evaluator, self.experiment)

    async def run_experiment(
        self,
        spending: Spending,
        previous: Result | None,
        fresh_run: FreshRun | None,
        *,
        offline: bool,
    ) -> Result:
        try:
            return await self._run_once(spending, previous, fresh_run, offline)
        except StaleSnapshotError:  # the snapshot has been replaced, and none of its text was sent
            self.dataset = load_run_dataset(self.experiment, self.metadata.limit)
            return await self._run_once(spending, previous, fresh_run, offline)

    async def _run_once(
        self, spending: Spending, previous: Result | None, fresh_run: FreshRun | None, offline: bool
    ) -> Result:
        experiment, metadata = self.experiment, self.metadata
        session_class = OfflineSession if offline else Session
        store = self._open_store(fresh_run, read_only=offline)
        session = session_class(store, spending)
        async with self._open_evaluator(session, experiment.compute, fresh_run) as evaluator:
            if previous:
                check_same_judge(metadata.judge, previous)
            driver = RunDriver(experiment, evaluator, spending, previous)
            await driver.evaluate_systems()
        graph, records = evaluator.graph, evaluator.list_records()
        summary = driver.summarize_records()
        if previous and summary.complete and _are_calls_stored(graph) and not store.has_new_replies:
            summary = summary.model_copy(update={"replayed": True})
        return Result(summary, metadata, records, DocumentLookup(metadata, records, self.dataset))

    def _open_store(self, fresh_run: FreshRun | None, *, read_only: bool) -> CallStore:
        store = CallStore(self._store_path, read_only=read_only)
        if fresh_run:
            store.begin_fresh(*fresh_run, record=not read_only)
        return store

    @asynccontextmanager
    async def _open_evaluator(
        self, session: Session, compute_settings: ComputeSettings, fresh_run: FreshRun | None
    ) -> AsyncIterator[BatchEvaluator]:
        experiment, dataset, compute = self.experiment, self.dataset, ComputePool(compute_settings)
        snapshots = SnapshotPolicy(is_fresh=fresh_run is not None)
        snapshots.guard_session(session)
        async with session, compute:
            backends = BackendPool(experiment, session, self._base_directory, dataset.judgments)
            context = BuildContext(
                name="",
                dataset=dataset,
                session=session,
                compute=compute,
                get_client=backends.get_client,
                base_directory=self._base_directory,
                index_directory=self._store_path.parent / "indexes",
                seed=experiment.seed,
                snapshots=snapshots,
            )
            graph = build_system_graph(experiment, context)
            check_probed_systems(experiment, graph)
            check_measurable(experiment, list_probeable_systems(graph))
            dispatcher = Dispatcher(session.stop_signal, compute, self._progress)
            labels = create_label_source(experiment, context, graph, dispatcher, self.metadata)
            yield BatchEvaluator(
                graph, dataset, self.metadata, experiment.slate, labels, dispatcher
            )
