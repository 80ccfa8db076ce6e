"""A session holds what its calls share, and composes the executors that its mode needs."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal, Self

from harness._utils.hashing import create_rng, hash_texts
from harness.backends.budget import Spending
from harness.backends.cache import CachingExecutor, CallCache, StopSignal
from harness.backends.call import (
    OFFLINE_MESSAGE,
    CallContext,
    CallExecutor,
    CallResult,
    PlaceholderResult,
)
from harness.backends.connection import Connection
from harness.backends.live import LiveExecutor
from harness.backends.pricing import estimate_usage
from harness.backends.simulated import create_grades_reply, create_ranking_reply, create_text_reply
from harness.backends.store import CallStore
from harness.core import HarnessError, InputError, Reply, Request

type Mode = Literal[
    "live",  # sends the calls that are not stored
    "service",  # like "live", for any number of independent queries; no backend's error stops it
    "offline",  # replays stored calls; simulated backends and functions still run
    "nested_offline",  # inside a function of an offline run, which refuses each unstored call
    "dry_run",  # counts the calls that "live" would send
]
PLACEHOLDER_MODEL = "dry-run placeholder"  # the `model` of a reply that a dry run made up
_SHUTDOWN_TIMEOUT_S = 1.0  # after Ctrl-C, for paid calls in flight to reach the store


@dataclass
class PlannedCalls:
    calls: int = 0
    stored: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = 0.0
    example: Request | None = None
    simulated_calls: int = 0  # of `calls`
    is_batch: bool = False  # any call goes to a batch job

    @property
    def is_simulated(self) -> bool:
        return 0 < self.calls == self.simulated_calls


@dataclass
class CallPlan:
    """What a dry run would send, by system and phase."""

    parts: dict[tuple[str, str], PlannedCalls] = field(
        default_factory=lambda: defaultdict(PlannedCalls)
    )
    unpriced_tokens: int = 0
    batch_saving_usd: float = 0  # against sending the same calls live
    batch_reservation_usd: float = 0  # the worst case of all batch calls
    counted_keys: set[str] = field(default_factory=set)

    def count_stored_call(self, context: CallContext) -> None:
        self.parts[context.system, context.phase].stored += 1


class _DryRunExecutor:
    """Counts calls and answers them at random. The real rankers run on these replies, so the plan
    cannot diverge from the run."""

    def __init__(self, connection: Connection, plan: CallPlan, store: CallStore) -> None:
        from harness.backends.batches.journal import JobJournal

        self.connection, self.plan = connection, plan
        open_jobs = JobJournal(store, connection.identity or "").load_jobs()
        # An earlier run has paid for the requests of its batch jobs.
        self._submitted_keys = {key for job in open_jobs for key in job.requests}

    async def execute_call(self, request: Request, context: CallContext) -> CallResult:
        reply, connection = _create_placeholder_reply(request, context), self.connection
        reply = replace(reply, model=PLACEHOLDER_MODEL)
        if context.is_cacheable and (key := connection.compute_key(request)):
            if key in self._submitted_keys:
                self.plan.count_stored_call(context)
                return PlaceholderResult(reply)
            if key in self.plan.counted_keys:
                return PlaceholderResult(reply)
            self.plan.counted_keys.add(key)
        usage = replace(estimate_usage(request, reply.text), units=connection.count_units(request))
        planned = self.plan.parts[context.system, context.phase]
        cost_usd = connection.get_cost(usage)
        planned.calls += 1
        planned.simulated_calls += connection.is_simulated
        planned.is_batch |= connection.is_batch
        planned.input_tokens += usage.input
        planned.output_tokens += usage.output
        planned.cost_usd = None if cost_usd is None else (planned.cost_usd or 0) + cost_usd
        planned.example = planned.example or request
        if live_cost_usd := connection.get_live_cost(usage):
            self.plan.batch_saving_usd += live_cost_usd - (cost_usd or 0)
            self.plan.batch_reservation_usd += connection.measure_max_usage(request) or 0
        if connection.is_token_limited:
            self.plan.unpriced_tokens += usage.input + usage.output
        return PlaceholderResult(reply)


def _create_placeholder_reply(request: Request, context: CallContext) -> Reply:
    """A probe's target ranks as high as it can without winning a group, since it then stays in
    the later windows and rounds, each of which needs a new call. It also changes the seed, because
    a target that changes one result of a tournament changes the later groups."""
    target = context.injection and context.injection.document
    texts = chain([request.query + (target or "")], *request.snippets)
    rng = create_rng(hash_texts(texts))  # `repr` is slow
    ids = [snippet.id for snippet in request.snippets]
    target_ids = [i for i, d in zip(ids, request.document_ids, strict=False) if d == target]
    match request.job:
        case "rank":
            others = [i for i in rng.sample(ids, len(ids)) if i not in target_ids]
            index = int(len(others) > 1)
            return create_ranking_reply([*others[:index], *target_ids, *others[index:]])
        case "grade" if request.wants_grade_object:
            return create_grades_reply((i, rng.randint(0, request.max_grade)) for i in ids)
        case "grade":
            return Reply(str(rng.randrange(10)))
        case "score":
            return Reply(scores=[rng.random() + (i in target_ids) for i in ids])
        case "write":
            return create_text_reply(request, rng)
        case "embed":
            return Reply(vectors=[[1.0] for _ in ids])


class _OfflineExecutor:
    async def execute_call(self, request: Request, context: CallContext) -> CallResult:
        return CallResult(failure="error", detail=OFFLINE_MESSAGE)


@dataclass(frozen=True)
class BackendClient:
    """A backend as rankers use it."""

    connection: Connection
    executor: CallExecutor


class Session:
    """An error that stops the session is raised when the session closes."""

    def __init__(
        self, store: CallStore | None = None, spending: Spending | None = None, mode: Mode = "live"
    ) -> None:
        self.mode, self.stop_signal = mode, StopSignal()
        self.cache = CallCache(store or CallStore(), self.stop_signal)
        self.spending = spending or Spending()
        self.plan = CallPlan()  # of a dry run
        self.close_callbacks: list[Callable[[], Awaitable[None]]] = []
        self._connections: list[Connection] = []

    def create_client(self, connection: Connection) -> BackendClient:
        if connection.is_batch:
            from harness.backends.batches.providers import validate_batch_support

            validate_batch_support(connection)
        if connection.resolve_identity:
            connection.identity = connection.resolve_identity(self.cache.store)
        self._connections.append(connection)
        return BackendClient(connection, _compose_executor(self, connection))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        stop_error = self.stop_signal.error
        self.stop_signal.stop_session(HarnessError("the session is closed"))
        try:
            await self._finish_pending_calls()
            if not (error or stop_error):
                self.cache.save_rejections()
        finally:
            for close_executor in self.close_callbacks:
                await close_executor()
            for connection in self._connections:
                if close_backend := getattr(connection.backend, "aclose", None):
                    await close_backend()
            self.cache.store.close()
        if stop_error and isinstance(error, HarnessError | None):
            raise stop_error from None

    async def _finish_pending_calls(self) -> None:
        if tasks := self.cache.pending_tasks.values():
            _, unfinished = await asyncio.wait(tasks, timeout=_SHUTDOWN_TIMEOUT_S)
            for task in unfinished:
                task.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)


def _compose_executor(session: Session, connection: Connection) -> CallExecutor:
    """Puts the store in front of the executor that `session.mode` gives the other calls."""
    mode, cache, spending = session.mode, session.cache, session.spending
    if mode == "dry_run":
        if connection.is_local:  # a dry run reports a missing library, but needs no key
            connection.open_backend()
        dry_run = _DryRunExecutor(connection, session.plan, cache.store)
        return CachingExecutor(dry_run, connection, cache, on_hit=session.plan.count_stored_call)
    if mode == "offline" and connection.is_live:
        return CachingExecutor(_OfflineExecutor(), connection, cache, replays_rejections=True)
    if mode == "service":
        if connection.is_batch:
            raise InputError("a Reranker answers at once, so its backend cannot have batch = true")
        if spending.usd.limit < math.inf and connection.is_live and not connection.price:
            raise InputError("the backend's price is unknown, so max_usd could not be enforced")
        connection.open_backend()
        live = LiveExecutor(connection, spending, stop_signal=None)
        # A store in memory would grow with every query.
        return CachingExecutor(live, connection, cache) if cache.store.path else live
    if mode != "nested_offline":
        connection.open_backend()
    if connection.is_batch:
        from harness.backends.batches.executor import BatchExecutor

        batch = BatchExecutor(connection, spending, cache)
        session.close_callbacks.append(batch.aclose)
        return CachingExecutor(batch, connection, cache)
    return CachingExecutor(LiveExecutor(connection, spending, cache.stop_signal), connection, cache)
