"""Runs a reranker's queries on a worker thread, within their circuit breakers and deadlines."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import NonNegativeFloat, PositiveInt

from harness._utils.settings import Settings
from harness.backends.budget import Spending
from harness.backends.call import Deadline
from harness.backends.session import Session
from harness.backends.store import CallStore
from harness.core import HarnessError, InputError
from harness.rankers.ranking import Ranking
from harness.serving.cascade import GRACE_S, Cascade, LiveRun
from harness.serving.monitoring import Monitor, ShadowLog

if TYPE_CHECKING:
    from harness.serving.snippets import ParsedQuery


type CascadeFactory = Callable[[Session], Cascade]
_MAX_DEADLINE_MS = 1_000_000_000  # the timeout of a thread's wait can overflow
_CLOSE_TIMEOUT_S = 2  # beyond the deadline of the last query


class ServiceSettings(Settings):
    store: Path | None = None
    """A call store, from which repeated calls are replayed. By default nothing is stored."""
    max_usd: NonNegativeFloat | None = None
    """A spend cap for the lifetime of each process. Beyond it, every query falls back."""
    shadow: bool = False
    """Whether to return the input order at once, and rerank in the background."""
    shadow_log: Path = Path("shadow.jsonl")
    """The JSON Lines file of shadow mode. A line has `time`, `request_id`, `query`, `tenant`,
    `groups`, `query_fields`, `baseline`, `order`, `fell_back`, `skipped`, `error`, `latency_ms`,
    `cost_usd` and any `scores`. `dataset.shadow_log` loads it."""
    circuit_failures: PositiveInt = 5
    """After a stage is late, fails or only times out on this many consecutive queries, it falls
    back with no call. Invalid replies do not count."""
    circuit_cooldown_s: NonNegativeFloat = 1
    """The seconds until one trial query, whose success closes the circuit."""


class _Worker:
    """The thread that owns the session, so that callers on any thread or event loop share it."""

    def __init__(self, session: Session, build_cascade: CascadeFactory) -> None:
        """Returns once the stages are ready, and raises any error in building them."""
        self.session, self.process_id = session, os.getpid()
        self._pending: set[Future[Any]] = set()
        self._closing, self._ready = asyncio.Event(), Future[Cascade]()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._run_loop, args=(build_cascade,), name="harness.Reranker", daemon=True
        )
        self._thread.start()
        self.cascade = self._ready.result()
        self.deadline_ms = self.cascade.deadline_ms or 0

    def submit_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """The coroutine runs in a copy of the caller's context."""
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:
            coroutine.close()
            raise InputError("the Reranker is closed") from None
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def close(self) -> None:
        """Lets the pending queries finish. The waits are bounded, since a backend can hang."""
        wait(self._pending.copy(), self.deadline_ms / 1000 + _CLOSE_TIMEOUT_S)
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_CLOSE_TIMEOUT_S)

    def _run_loop(self, build_cascade: CascadeFactory) -> None:
        try:
            asyncio.run(self._serve_until_closed(build_cascade), loop_factory=lambda: self._loop)
        except BaseException as error:
            if self._ready.done():
                raise
            self._ready.set_exception(error)

    async def _serve_until_closed(self, build_cascade: CascadeFactory) -> None:
        async with self.session:
            cascade = build_cascade(self.session)
            if not (deadline_ms := cascade.deadline_ms) or deadline_ms > _MAX_DEADLINE_MS:
                raise InputError(
                    f"a Reranker needs deadline_ms, at most {_MAX_DEADLINE_MS:,}, got {deadline_ms}"
                )
            await cascade.warm_up()
            self._ready.set_result(cascade)
            await self._closing.wait()


class PendingQuery(NamedTuple):
    parsed: ParsedQuery
    run: LiveRun
    deadline: Deadline
    future: Future[Ranking | None]  # its result is what interrupted the run, if anything did

    @property
    def timeout_s(self) -> float:
        """The caller has its own timeout, since a backend can block the worker's loop."""
        return self.deadline.remaining_s + 2 * GRACE_S


class QueryDispatcher:
    """The state of a `Reranker` in one process."""

    def __init__(self, settings: ServiceSettings, build_cascade: CascadeFactory) -> None:
        spending = Spending(math.inf if settings.max_usd is None else settings.max_usd)
        self.worker = _Worker(
            Session(CallStore(settings.store), spending, "service"), build_cascade
        )
        names = [stage.name for stage in self.worker.cascade.stages]
        self.monitor = Monitor(names, settings.circuit_failures, settings.circuit_cooldown_s)

    def start_query(
        self, parsed: ParsedQuery, start_time: float, reserve_s: float = 0
    ) -> PendingQuery:
        """The query ends `reserve_s` before its deadline."""
        deadline = Deadline(start_time - reserve_s, self.worker.deadline_ms)
        run = self.worker.cascade.create_run(parsed.ranking_input, start_time)
        run.reserve_s = reserve_s
        run.blocked = self.monitor.block_stages(deadline.limit_ms)
        if (blocked := run.blocked.get(run.cascade.stages[0].name)) and blocked.has_failed:
            future = Future[Ranking | None]()  # the backend may be blocking the worker's loop
            future.set_result(blocked)
        else:
            future = self.worker.submit_coroutine(self._run_query(run))
        return PendingQuery(parsed, run, deadline, future)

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

    def run_in_shadow(
        self, pending: PendingQuery, log: ShadowLog, request: Mapping[str, object]
    ) -> Ranking:
        parsed, ranking_input = pending.parsed, pending.parsed.ranking_input

        async def log_ranking() -> None:
            ranking = await self._await_query(pending)
            baseline = parsed.restore_ids(ranking_input.ids)
            log.write_entry(request, baseline, ranking)

        self.worker.submit_coroutine(log_ranking())
        skipped = Ranking(parsed.restore_ids(ranking_input.ids), is_skipped=True)
        return replace(skipped, kept_count=self.worker.cascade.count_kept(skipped, {}))

    async def _run_query(self, run: LiveRun) -> Ranking | None:
        try:
            await run.run_stages(run.cascade.stages)
        except (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise  # otherwise a CancelledError comes from the user's code
            # The message of an unexpected error could quote a document.
            message = str(error) if isinstance(error, HarnessError) else type(error).__name__
            return Ranking([], cost_usd=None, error=message)
        return None

    async def _await_query(self, pending: PendingQuery) -> Ranking:
        await asyncio.wait([asyncio.wrap_future(pending.future)], timeout=pending.timeout_s)
        return self._finish_query(pending)

    def _finish_query(self, pending: PendingQuery) -> Ranking:
        parsed, run, deadline, future = pending
        late = Ranking([], cost_usd=None, error=deadline.message, is_late=True)
        is_unfinished = future.cancel()
        ranking = run.merge_stages(late if is_unfinished else future.result())
        # If the deadline passed in the queue, the first stage's circuit sheds the load.
        queued_names = [run.cascade.stages[0].name] if ranking.is_late else []
        names = list(run.started_names) or queued_names
        default = late if is_unfinished else None
        self.monitor.record_stages({name: run.rankings.get(name, default) for name in names})
        self.monitor.record_query(ranking)
        latency_ms = (time.monotonic() - run.start_time) * 1000
        return replace(ranking, order=parsed.restore_ids(ranking.order), latency_ms=latency_ms)
