"""Takes each query through the circuit breaker to the worker, and waits for it by its deadline."""

import asyncio
import math
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from harness.backends.costs.budget import Spending
from harness.backends.store import CallStore
from harness.core import HarnessError, InputError
from harness.rankers.nesting import record_ranking
from harness.rankers.ranking import Ranking
from harness.serving.cascade import GRACE_S, run_cascade
from harness.serving.monitoring import CIRCUIT_OPEN_MESSAGE, Monitor
from harness.serving.session import Deadline, ServiceSession, is_task_cancelling
from harness.serving.settings import ServiceSettings
from harness.serving.shadow import ShadowLog
from harness.serving.worker import StageFactory, Worker

if TYPE_CHECKING:
    from harness.serving.snippets import ParsedQuery


class PendingQuery(NamedTuple):
    parsed: ParsedQuery
    deadline: Deadline
    future: Future[Ranking | str]  # or the message of an exception

    @property
    def timeout_s(self) -> float:
        """The caller has its own timeout, since a backend can block the worker's loop."""
        return self.deadline.remaining_s + 2 * GRACE_S


class QueryDispatcher:
    """The state of a `Reranker` in one process."""

    def __init__(self, settings: ServiceSettings, build_stages: StageFactory) -> None:
        self.monitor = Monitor(settings.circuit_failures, settings.circuit_cooldown_s)
        spending = Spending(math.inf if settings.max_usd is None else settings.max_usd)
        self.worker = Worker(ServiceSession(CallStore(settings.store), spending), build_stages)

    def start_query(self, parsed: ParsedQuery, start_time: float) -> PendingQuery:
        deadline = Deadline(start_time, self.worker.deadline_ms)
        if self.monitor.admit_query(deadline.limit_ms):
            future = self.worker.submit_coroutine(self._run_query(parsed, start_time))
        else:
            future = Future()
            future.set_result(Ranking(parsed.ranking_input.ids, error=CIRCUIT_OPEN_MESSAGE))
        return PendingQuery(parsed, deadline, future)

    def wait_for_query(self, pending: PendingQuery) -> Ranking:
        wait([pending.future], pending.timeout_s)
        return self._finish_query(pending)

    async def wait_for_query_async(self, pending: PendingQuery) -> Ranking:
        try:
            return await self._await_query(pending)
        except asyncio.CancelledError:
            # The query goes on, and the counters and the circuit breaker need its outcome.
            with suppress(InputError):
                self.worker.submit_coroutine(self._await_query(pending))
            raise

    def run_in_shadow(self, pending: PendingQuery, log: ShadowLog, request_id: object) -> Ranking:
        parsed, ranking_input = pending.parsed, pending.parsed.ranking_input

        async def log_ranking() -> None:
            ranking = await self._await_query(pending)
            baseline = parsed.restore_ids(ranking_input.ids)
            log.write_entry(request_id, ranking_input.query, baseline, ranking)

        self.worker.submit_coroutine(log_ranking())
        return Ranking(parsed.restore_ids(ranking_input.ids), is_skipped=True)

    async def _run_query(self, parsed: ParsedQuery, start_time: float) -> Ranking | str:
        try:
            return await run_cascade(self.worker.stages, parsed.ranking_input, start_time)
        except (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
            if is_task_cancelling():
                raise
            # The message of an unexpected error could quote a document.
            return str(error) if isinstance(error, HarnessError) else type(error).__name__

    async def _await_query(self, pending: PendingQuery) -> Ranking:
        await asyncio.wait([asyncio.wrap_future(pending.future)], timeout=pending.timeout_s)
        return self._finish_query(pending)

    def _finish_query(self, pending: PendingQuery) -> Ranking:
        parsed, deadline, future = pending
        has_raised = False
        if future.cancel():  # it has not finished
            ids = parsed.ranking_input.ids
            ranking = Ranking(ids, cost_usd=None, error=deadline.message, is_late=True)
        elif isinstance(result := future.result(), str):
            ranking = Ranking(parsed.ranking_input.ids, cost_usd=None, error=result)
            has_raised = True
        else:
            ranking = result
        self.monitor.record_ranking(ranking, has_raised=has_raised)
        latency_ms = (time.monotonic() - deadline.start_time) * 1000
        ranking = replace(ranking, order=parsed.restore_ids(ranking.order), latency_ms=latency_ms)
        record_ranking(ranking, is_simulated=any(s.is_simulated for s in self.worker.stages))
        return ranking
