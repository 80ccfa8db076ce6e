"""Makes and records a ranker's calls.

A `harness.rerank` or a `Reranker` inside a user's function makes nested calls. They get the outer
run's store, cap and offline mode, and a probe's injected text.
"""

import asyncio
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial

from harness.backends.budget import Spending
from harness.backends.cache import CachingExecutor, CallCache
from harness.backends.call import (
    OFFLINE_MESSAGE,
    CallContext,
    CallRefused,
    CallResult,
    RequestSender,
)
from harness.backends.connection import Connection
from harness.backends.session import BackendClient
from harness.core import InputError, Message, Outage, Request, Snippet, Usage
from harness.rankers.injection import TextObserver
from harness.rankers.ranking import CallRecord, Ranking, sum_known

_current_scope: ContextVar[FunctionScope | None] = ContextVar("function_scope", default=None)
# A new thread inherits no context, so the calls in a function's own threads find their scope here.
_open_scopes: list[FunctionScope] = []
_MAX_RECORDED_REPLY = 20_000  # characters in the result; the store has the complete reply


class PredicateCallError(InputError):
    """A `when` predicate made a call, whose cost and latency no system would report."""


@dataclass
class ParentRun:
    """The run's store and budget for one call of a user's function, whose nested calls may be on
    any thread or event loop."""

    cache: CallCache
    spending: Spending
    is_offline: bool
    timeout_s: float  # of the function
    # The declared cost that was charged for the function, less the cost of its nested calls.
    declared_usd: float = 0
    is_private: bool = False  # the function's input has a document with `allow_external: false`
    refusal: str | None = None  # it leaves the query incomplete, whatever the function returns
    call_count: int = 0
    sent_count: int = 0  # the other calls were answered by a store
    is_simulated: bool = False

    def admit_call(self, connection: Connection) -> None:
        """Counts a nested call. Raises InputError if its backend cannot be used in the run."""
        self.call_count += 1
        self.is_simulated |= connection.is_simulated
        if self.is_private and connection.is_external:
            raise InputError(
                "the system has external = false and a document has allow_external: false, but "
                "the backend that it passes to harness.rerank is external"
            )
        if connection.is_batch:
            raise InputError("harness.rerank in a python system cannot use batch = true")
        if connection.is_token_limited and self.spending.is_cap_explicit:
            raise InputError(
                "the price of the backend that it passes to harness.rerank is unknown, so max_usd "
                "could not be enforced. Set that backend's price"
            )

    async def send_call(
        self, connection: Connection, request: Request, send_request: RequestSender
    ) -> CallResult:
        """Sends `request` within the run's budget, or raises CallRefused."""
        self.sent_count += 1
        if not connection.is_live:
            return await send_request(request)
        budget = self.spending.select_budget(connection.is_token_limited)
        max_amount = connection.measure_max_usage(request)
        # The declared cost includes this call, so that much of it is not counted twice.
        credit_usd = 0 if connection.is_token_limited else min(self.declared_usd, max_amount or 0)
        self.deduct_declared_cost(credit_usd)
        reserved_amount, usage, is_confirmed = None, Usage(units=0, cost_usd=0), True
        try:
            reserved_amount = await self._reserve_cost(connection, max_amount)
            self._raise_if_refused(self.cache.stop_signal.error)
            is_confirmed = False  # a cancelled call may be billed
            result = await send_request(request)
            if result.failure != "rejected":
                usage = result.usage
            is_confirmed = result.failure not in ("timeout", "error")
            return result
        except Outage as outage:
            is_confirmed = not outage.maybe_billed
            raise
        finally:
            cost_usd = connection.get_cost(usage)
            self.deduct_declared_cost((cost_usd or 0) - credit_usd)
            if connection.is_token_limited or cost_usd is None:
                self.spending.record_unreserved_cost(cost_usd)
            if reserved_amount is not None:
                amount = connection.measure_usage(usage) or 0
                budget.settle_reservation(reserved_amount, amount, is_confirmed=is_confirmed)

    def deduct_declared_cost(self, cost_usd: float) -> None:
        """Refunds the declared cost, up to `cost_usd`. A negative amount is charged again."""
        cost_usd = min(cost_usd, self.declared_usd)
        self.declared_usd -= cost_usd
        self.spending.usd.add_unconfirmed_cost(-cost_usd)

    async def _reserve_cost(self, connection: Connection, max_amount: float | None) -> float:
        self._raise_if_refused(self.is_offline and OFFLINE_MESSAGE)
        usd, budget = self.spending.usd, self.spending.select_budget(connection.is_token_limited)
        if connection.is_token_limited and usd.remaining <= 0:  # from the charges that it reported
            usd.is_exhausted = True
            self._raise_if_refused(usd.exhaustion_message)
        try:
            # Blocking code in an async function can stall the holders of other reservations.
            async with asyncio.timeout(self.timeout_s):
                amount = await budget.reserve_cost(max_amount)
        except TimeoutError:
            amount = None
        self._raise_if_refused(amount is None and budget.exhaustion_message)
        return amount or 0

    def _raise_if_refused(self, reason: object) -> None:
        if reason:
            self.refusal = str(reason)
            raise CallRefused(self.refusal)


@dataclass(eq=False)
class FunctionScope:
    """One call of a user's function."""

    query: str
    snippets: Sequence[Snippet]
    run: ParentRun | None = None  # None in the testing kit
    observer: TextObserver | None = None
    rankings: list[Ranking] = field(default_factory=list)  # of each nested stage
    is_predicate: bool = False  # the function is a `when` predicate, which may make no call

    def record_ranking(self, ranking: Ranking) -> None:
        self.rankings.append(ranking)
        if self.observer:
            self.observer.record_ranking(ranking)


def get_function_scope() -> FunctionScope | None:
    return _current_scope.get()


def is_run_offline() -> bool:
    """Whether the current function belongs to a run that sends nothing, and so needs no key."""
    return bool((scope := _current_scope.get()) and scope.run and scope.run.is_offline)


@contextmanager
def open_function_scope(scope: FunctionScope, *, is_joinable: bool = True) -> Iterator[None]:
    """Makes `scope` current in this context and, if `is_joinable`, in threads without a scope."""
    open_scopes = _open_scopes if is_joinable else []
    open_scopes.append(scope)
    try:
        with _current_scope.set(scope):
            yield
    finally:
        open_scopes.remove(scope)


def observe_function(observer: TextObserver) -> AbstractContextManager[object]:
    """Passes `observer` to the scope of the `python` system that is called in this context."""
    return _current_scope.set(FunctionScope("", (), observer=observer))


def enter_predicate() -> AbstractContextManager[object]:
    """Refuses the nested calls of the `when` predicate that is called in this context."""
    return _current_scope.set(FunctionScope("", (), is_predicate=True))


def join_function_scope(query: str, snippets: Sequence[Snippet]) -> AbstractContextManager[object]:
    """Surrounds each query of `harness.rerank` and `Reranker`. In a thread without a scope, the
    query belongs to the running function call that has the most input in common with it."""
    scope = _current_scope.get()
    if scope and scope.is_predicate:
        raise PredicateCallError(
            "a when predicate cannot call harness.rerank or a Reranker. Use a python system, "
            "whose calls are capped and measured"
        )
    if not scope and (open_scopes := _open_scopes.copy()):
        texts = {snippet.text for snippet in snippets}
        scope = max(
            open_scopes,
            key=lambda other: (other.query == query, sum(s.text in texts for s in other.snippets)),
        )
    return _current_scope.set(scope)


def merge_rankings(output: Ranking, rankings: Sequence[Ranking]) -> Ranking:
    """The order of `output`, with the calls of all `rankings`, as if they ran in sequence."""
    return replace(
        output,
        calls=[call for ranking in rankings for call in ranking.calls],
        rounds=sum(ranking.rounds for ranking in rankings),
        latency_ms=sum_known([ranking.latency_ms for ranking in rankings]),
        cost_usd=sum_known([ranking.cost_usd for ranking in rankings]),
        error=next((ranking.error for ranking in rankings if ranking.error), output.error),
        is_late=output.is_late or any(ranking.is_late for ranking in rankings),
    )


async def make_call(
    client: BackendClient,
    request: Request,
    context: CallContext,
    private_ids: frozenset[str] = frozenset(),
) -> tuple[CallRecord, CallResult]:
    """The call is recorded as valid until its reply is parsed."""
    connection, executor = client.connection, client.executor
    if not private_ids.isdisjoint(request.document_ids):
        if connection.is_external:
            raise InputError(
                f"backend '{connection.name}' is external, and a document has allow_external: false"
            )
        request = replace(request, is_private=True)
    if (scope := get_function_scope()) and (run := scope.run):
        run.admit_call(connection)
        context = replace(context, send_nested=partial(run.send_call, connection))
        cache = run.cache.copy_for_event_loop()
        if cache.store.path:  # a service's store in memory would grow with every query
            executor = CachingExecutor(executor, connection, cache, run.is_offline)
    result = await executor.execute_call(request, context)
    record = CallRecord(
        documents=request.document_ids,
        labels=tuple([snippet.id for snippet in request.snippets]),
        outcome=result.failure or "valid",
        reason=result.detail,
        reply=result.reply.text[:_MAX_RECORDED_REPLY],
        usage=result.usage,
        cost_usd=connection.get_cost(result.usage),
        live_cost_usd=connection.get_live_cost(result.usage),
        latency_ms=None if connection.is_batch else result.latency_ms,
        waited_ms=result.waited_ms,
        in_flight=result.in_flight,
        model=result.reply.model,
        prompt_check=compute_prompt_checksum(request.messages),
        prompt_length=sum([len(message.content) for message in request.messages]),
    )
    return record, result


async def write_text(
    client: BackendClient,
    request: Request,
    context: CallContext,
    private_ids: frozenset[str],
    key: str,
) -> tuple[CallRecord, str | None]:
    """Makes a `write` call. Its text is one line, which the reply has alone or under `key` in a
    JSON object, or None unless the call is valid."""
    from harness.rankers.llm.replies import read_text

    call, result = await make_call(client, request, context, private_ids)
    if result.failure:
        return call, None
    text, call.reason = read_text(result.reply, key)
    if text is None:
        call.outcome = "invalid"
    return call, text


def apply_injection(
    context: CallContext, query: str, document_ids: Sequence[str], snippets: Sequence[Snippet]
) -> tuple[Snippet, ...]:
    """A request's `snippets`, which are those of `document_ids`, with any injected text."""
    if scope := _current_scope.get():  # a probed function called this ranker
        observer = scope.observer
        return observer.resolve_ids(document_ids, snippets) if observer else tuple(snippets)
    if context.injection:
        return context.injection.apply_to_snippets(query, document_ids, snippets)
    return tuple(snippets)


def compute_prompt_checksum(messages: Sequence[Message]) -> int:
    return zlib.crc32("".join([message.content for message in messages]).encode())


def add_round(
    ranking: Ranking, calls: Sequence[CallRecord], *, is_sequential: bool = False
) -> None:
    """A round takes as long as its slowest call or, if `is_sequential`, as all of its calls."""
    if calls:
        ranking.calls += calls
        ranking.rounds += 1
        latencies = [call.latency_ms for call in calls if call.latency_ms is not None]
        combine = sum if is_sequential else max
        round_latency_ms = combine(latencies) if len(latencies) == len(calls) else None
        ranking.latency_ms = sum_known([ranking.latency_ms, round_latency_ms])
        ranking.cost_usd = sum_known([ranking.cost_usd, *(call.cost_usd for call in calls)])
        ranking.error = next((call.reason for call in calls if call.outcome == "error"), None)
