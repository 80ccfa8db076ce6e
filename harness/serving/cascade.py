"""Runs a cascade on a live query, within its wall-time deadlines."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, override

from harness._utils.settings import validate_settings
from harness.backends.budget import DEFAULT_CAP_USD, Spending
from harness.backends.call import CallContext, Deadline
from harness.backends.factory import create_connection
from harness.backends.session import BackendClient, Mode, Session
from harness.backends.settings import BackendSettings
from harness.backends.store import CallStore
from harness.core import Backend, Job, Snippet
from harness.data.corpus import DOCUMENTS, NO_DOCUMENTS, Corpus
from harness.data.dataset import Dataset
from harness.data.settings import DatasetSettings
from harness.data.snapshots import parse_score
from harness.inference.compute import ComputePool, ComputeSettings
from harness.pipeline.builder import Systems, build_stages
from harness.pipeline.run import PipelineRun, QueryDocuments
from harness.pipeline.stage import Stage
from harness.rankers.calls import FunctionScope, get_function_scope, is_run_offline, merge_rankings
from harness.rankers.llm.settings import LlmSettings
from harness.rankers.protocols import RankingInput
from harness.rankers.ranking import Ranking
from harness.rankers.rerank_api import RerankApiSettings
from harness.rankers.settings import BuildContext

GRACE_S = 0.005  # after the deadline, for the interrupted calls to report their usage
_WARM_UP_INPUT = RankingInput("", "test", [Snippet("a", "first"), Snippet("b", "second")])


# Gets a query's result and its stages' rankings, by name. It returns None if there is no cut-off.
type CutoffFunction = Callable[[Ranking, Mapping[str, Ranking]], int | None]


class Cascade:
    """The stages of a served system, in the order in which they run."""

    def __init__(
        self, systems: Systems, context: BuildContext, count_kept: CutoffFunction | None = None
    ) -> None:
        self.count_kept: CutoffFunction = count_kept or (lambda *_: None)
        self.stages = list(build_stages(systems, systems, context).values())
        self.deadline_ms = self.stages[-1].deadline_ms
        self.source_words = max(stage.reading.source_words for stage in self.stages)
        self.local_locks = {s.name: asyncio.Lock() for s in self.stages if _is_local(s)}

    async def warm_up(self) -> None:
        """Loads local models, so that the first query's deadline does not cover that."""
        for stage in self.stages:
            assert stage.ranker
            await stage.ranker.prepare_once(CallContext())
            if _is_local(stage) and stage.ranker.reads_text:
                await stage.ranker.rank_candidates(_WARM_UP_INPUT)

    def create_run(self, ranking_input: RankingInput, start_time: float) -> LiveRun:
        """`ranking_input` holds the caller's first stage. `start_time` is by `time.monotonic`."""
        documents = QueryDocuments.from_input(ranking_input, self.source_words)
        ids, fields = ranking_input.ids, ranking_input.fields
        for reading in (stage.reading for stage in self.stages):
            reading.render_instruction(ranking_input.query_fields)
            # One query's documents may all lack an optional field, but not every field.
            if ids and len(reading.list_unknown_fields(fields.values())) == len(reading.fields):
                reading.validate_fields(fields.values())
        scores = [parse_score(fields.get(d, {}).get("score")) for d in ids] if fields else None
        rankings = {self.stages[-1].first_stage: Ranking(ids, scores=scores)}
        return LiveRun(documents, rankings, cascade=self, start_time=start_time)


def _is_local(stage: Stage) -> bool:
    """Whether the stage computes in a thread of this process, which cannot be cancelled."""
    connection = stage.client and stage.client.connection
    return not connection or (connection.is_local and not connection.is_simulated)


@dataclass(kw_only=True)
class LiveRun(PipelineRun):
    """A stage is interrupted at its own deadline, or at that of the last stage."""

    cascade: Cascade
    start_time: float
    reserve_s: float = 0  # of the query's deadline, for the caller's own work
    blocked: dict[str, Ranking] = field(default_factory=dict)  # results of open circuits, by stage
    scope: FunctionScope | None = field(default_factory=get_function_scope)  # of the caller
    started_names: list[str] = field(default_factory=list)  # the stages that had time left
    # By stage. The first includes the time in the queue.
    _wall_ms: dict[str, float] = field(default_factory=dict)

    def merge_stages(self, interruption: Ranking | None = None) -> Ranking:
        """The query's result so far. `interruption` says why the other stages did not finish."""
        stages = self.cascade.stages
        rankings = [self.rankings[stage.name] for stage in stages if stage.name in self.rankings]
        if interruption and len(rankings) < len(stages):
            rankings.append(replace(interruption, order=self.get_fallback_order(stages[-1])))
        merged = merge_rankings(rankings[-1], rankings)
        merged.is_skipped = all(ranking.is_skipped for ranking in rankings)
        merged.kept_count = self.cascade.count_kept(rankings[-1], self.rankings)
        if self.scope:
            self.scope.record_ranking(merged)
        return merged

    @override
    def _sum_latency(self, names: Iterable[str]) -> float:
        return sum(self._wall_ms.get(name, 0) for name in names)

    @override
    async def _rank_within_deadline(self, stage: Stage, ranking_input: RankingInput) -> Ranking:
        stage_start_time = self.start_time + self._sum_latency(self._wall_ms) / 1000
        limits = [
            (stage_start_time - self._sum_latency(stage.upstream) / 1000, stage.deadline_ms),
            (self.start_time - self.reserve_s, self.cascade.deadline_ms),
        ]
        deadlines = [Deadline(start_time, limit_ms) for start_time, limit_ms in limits if limit_ms]
        deadline = min(deadlines, key=lambda item: item.remaining_s, default=None)
        if deadline and deadline.has_expired:
            return Ranking([], error=deadline.message, is_late=True)
        self.started_names.append(stage.name)
        if stage.name in self.blocked:
            return self.blocked[stage.name]
        if deadline:
            ranking = await self._call_until(deadline, stage, ranking_input)
        else:
            ranking = await self._call_stage(stage, ranking_input)
        self._wall_ms[stage.name] = (time.monotonic() - stage_start_time) * 1000
        return ranking

    async def _call_until(
        self, deadline: Deadline, stage: Stage, ranking_input: RankingInput
    ) -> Ranking:
        lock = self.cascade.local_locks.get(stage.name)

        async def call_locally(lock: asyncio.Lock) -> Ranking:
            # One query at a time, so that under overload the expired ones are never computed.
            async with lock:
                if deadline.has_expired:
                    return Ranking([])
                # The calls get no deadline, since an interrupted model would still use its cores.
                return await self._call_stage(stage, ranking_input)

        try:
            async with asyncio.timeout(deadline.remaining_s + GRACE_S):
                if lock:
                    ranking = await asyncio.shield(call_locally(lock))
                else:
                    context = replace(ranking_input.context, deadline=deadline)
                    ranking = await self._call_stage(stage, replace(ranking_input, context=context))
        except TimeoutError:
            ranking = Ranking([], cost_usd=0 if lock else None)
        if deadline.has_expired:
            ranking.is_late, ranking.error = True, ranking.error or deadline.message
        return ranking


def create_context(
    session: Session,
    get_client: Callable[[str, Job], BackendClient],
    dataset_settings: DatasetSettings,
) -> BuildContext:
    """A context whose dataset is empty, since a service's caller passes the documents."""
    table = dataset_settings.create_table(NO_DOCUMENTS, DOCUMENTS)
    return BuildContext(
        name="",
        dataset=Dataset(dataset_settings, Corpus(table, dataset_settings.build_rules()), []),
        session=session,
        compute=ComputePool(ComputeSettings()),
        get_client=get_client,
        base_directory=Path(),
        index_directory=None,
        seed=0,
    )


def build_backend_cascade(
    backend: Backend | Mapping[str, Any], system_table: Mapping[str, Any], session: Session
) -> Cascade:
    """Builds an `llm` system, or else a `rerank-api` one, by the endpoints of the backend."""
    source = (
        validate_settings(BackendSettings, backend) if isinstance(backend, Mapping) else backend
    )
    connection = create_connection(source)
    is_llm = "grade" in connection.batch_sizes
    settings = validate_settings(LlmSettings if is_llm else RerankApiSettings, system_table)

    def get_client(_: str, job: Job) -> BackendClient:
        connection.validate_price(job)
        return session.create_client(connection)

    return Cascade({"": settings}, create_context(session, get_client, DatasetSettings()))


async def rerank_once(
    ranking_input: RankingInput,
    backend: Backend | Mapping[str, Any],
    system_table: Mapping[str, Any],
    store_path: Path | None,
) -> Ranking:
    """Runs one query in a session of its own, on the caller's event loop and in its context."""
    mode: Mode = "nested_offline" if is_run_offline() else "live"
    async with Session(CallStore(store_path), Spending(DEFAULT_CAP_USD), mode) as session:
        cascade = build_backend_cascade(backend, system_table, session)
        if ranking_input.snippets:  # they are the whole corpus
            cascade.stages[0].reading.validate_fields(ranking_input.fields.values())
        run = cascade.create_run(ranking_input, time.monotonic())
        await run.run_stages(cascade.stages)
        ranking = run.merge_stages()
        if ranking.error:  # the failed calls have no latency, yet the caller waited for them
            ranking.latency_ms = (time.monotonic() - run.start_time) * 1000
    return ranking
