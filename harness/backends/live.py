"""Sends a call to its backend: deadline, concurrency slot, budget, rate limit and retries."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from harness._utils.concurrency import call_sync_or_async, run_in_thread
from harness._utils.formatting import (
    collapse_whitespace,
    escape_control_characters,
    replace_surrogates,
)
from harness.backends.budget import Spending
from harness.backends.cache import StopSignal, apply_timeout
from harness.backends.call import (
    REPLY_VALIDATOR,
    CallContext,
    CallRefused,
    CallResult,
    Deadline,
    RequestSender,
)
from harness.backends.connection import Connection
from harness.backends.errors import UnexplainedRejection, UnreadableReply, redact_error
from harness.backends.pricing import estimate_usage, get_billed_usage, sanitize_usage
from harness.backends.retry_policy import FailedAttempt, get_retry_policy, retry_outages
from harness.backends.settings import BackendSettings
from harness.core import (
    HarnessError,
    InputError,
    Message,
    Outage,
    Rejected,
    Reply,
    Request,
    Snippet,
    Usage,
)

_POLL_INTERVAL_S = 0.2  # how often a waiting call checks whether the backend has halted
_MAX_CONSECUTIVE_EXCEPTIONS = 20
_MIN_CONSECUTIVE_REJECTIONS = 5  # before the first health check
_logger = logging.getLogger("harness")


class LiveExecutor:
    def __init__(
        self, connection: Connection, spending: Spending, stop_signal: StopSignal | None
    ) -> None:
        """A service has no `stop_signal`: an error that would stop a run ends only the pending
        calls, and the next call tries the backend again."""
        self._connection, self._spending, self._stop_signal = connection, spending, stop_signal
        self._slots = asyncio.Semaphore(connection.concurrency)
        self._rate_limiter = _RateLimiter(connection.settings, self._get_halt_reason)
        self._health = _BackendHealth(connection.settings.retries)
        self._in_flight_count = 0
        self._outage_message = ""  # of the last attempt, if it failed
        self._has_logged_outage = False

    async def execute_call(self, request: Request, context: CallContext) -> CallResult:
        """At `context.deadline` a call ends with an error, which is never stored, whether the call
        is queued, in flight or waiting to be retried."""
        if not self._stop_signal and self._health.halt_reason:
            self._health = _BackendHealth(self._connection.settings.retries)
        if not (deadline := context.deadline):
            return await self._execute_with_retries(request, context)
        with suppress(TimeoutError):
            if not deadline.has_expired:
                async with asyncio.timeout(deadline.remaining_s):
                    return await self._execute_with_retries(request, context)
        detail = ", after: ".join(filter(None, [deadline.message, self._outage_message]))
        return CallResult(failure="error", detail=detail)

    def _get_halt_reason(self) -> str | None:
        if self._stop_signal and self._stop_signal.error:
            return str(self._stop_signal.error)
        return self._health.halt_reason

    async def _execute_with_retries(self, request: Request, context: CallContext) -> CallResult:
        start, health = time.perf_counter(), self._health
        try:
            try:  # setting up the retry loop would be a tenth of a call's CPU
                result = await self._attempt_call(request, context)
            except Outage as outage:
                result = await retry_outages(
                    partial(self._attempt_call, request, context),
                    partial(self._should_retry, health, health.response_count),
                    partial(sleep_unless_halted, self._get_halt_reason),
                    outage,
                )
        except (Outage, CallRefused) as error:
            return CallResult(failure="error", detail=replace_surrogates(str(error), "?"))
        except HarnessError as error:
            named_error = InputError(f"backend '{self._connection.name}': {error}")
            stop_error = named_error if isinstance(error, InputError) else error
            if self._stop_signal:
                self._stop_signal.stop_session(stop_error)
            else:
                self._health.halt_backend(stop_error)
            return CallResult(failure="error", detail=str(error))
        result.waited_ms = max(0, (time.perf_counter() - start) * 1000 - (result.latency_ms or 0))
        if self._stop_signal:
            return result  # the store keeps a slow reply, and `CachingExecutor` applies the timeout
        return apply_timeout(result, self._connection.settings.timeout_s)

    def _should_retry(
        self, health: _BackendHealth, response_count: int, attempt: FailedAttempt
    ) -> bool:
        """`response_count` is that of `health` at the call's first failure."""
        outage, _, delay_s = attempt
        is_throttled = outage.rate_limited or outage.retry_after
        if is_throttled and delay_s <= get_retry_policy().outage_timeout_s:
            pause_s = delay_s if outage.retry_after is None else outage.retry_after
            self._rate_limiter.pause_calls(pause_s)
        return health.should_retry(attempt, health.response_count > response_count)

    async def _attempt_call(self, request: Request, context: CallContext) -> CallResult:
        async with self._slots:
            await self._health.wait_for_check()
            result = await self._send_within_budget(context, request)
            if result.failure == "rejected":
                await self._health.check_settings(
                    request, partial(self._send_within_budget, context)
                )
            return result

    async def _send_within_budget(self, context: CallContext, request: Request) -> CallResult:
        connection, spending = self._connection, self._spending
        max_amount = connection.measure_max_usage(request)
        budget, reserved_amount = spending.select_budget(connection.is_token_limited), None
        if max_amount and not connection.is_simulated and not self._get_halt_reason():
            reserved_amount = await budget.reserve_cost(max_amount)
            if reserved_amount is None:
                self._health.halt_backend(budget.exhaustion_message)
        usage, is_confirmed = Usage(units=0), True
        is_unpriced = connection.is_live and not connection.price
        try:
            await self._rate_limiter.acquire_permit(request)  # last, so that calls stay spaced
            if reason := self._get_halt_reason():
                return CallResult(failure="error", detail=reason)
            if context.send_nested:
                send_request = partial(self._send_until, context.deadline)
                result = await context.send_nested(request, send_request)
            else:
                result = await self._send_until(context.deadline, request)
            usage, is_confirmed = result.usage, result.failure not in ("timeout", "error")
            if is_unpriced and result.failure != "rejected":
                spending.record_unreserved_cost(usage.cost_usd)
            return result
        except Outage as outage:
            is_confirmed = not outage.maybe_billed
            if outage.maybe_billed and (is_unpriced or isinstance(outage, UnreadableReply)):
                spending.record_unreserved_cost(None)
            self._record_outage(outage)
            raise
        finally:
            if reserved_amount is not None:
                amount = connection.measure_usage(usage) or 0
                budget.settle_reservation(reserved_amount, amount, is_confirmed=is_confirmed)

    def _record_outage(self, outage: Outage) -> None:
        """Logs the first outage, so that a long retry loop does not look like a hang. A service
        has a deadline instead, and its log must not get a message that could quote a query."""
        self._outage_message = replace_surrogates(str(outage), "?")
        if self._stop_signal and self._connection.settings.retries and not self._has_logged_outage:
            self._has_logged_outage = True
            message = f"backend '{self._connection.name}': {self._outage_message}. Retrying"
            _logger.warning(escape_control_characters(message))

    async def _send_until(self, deadline: Deadline | None, request: Request) -> CallResult:
        try:
            result = await self._send_request(request)
        except asyncio.CancelledError:
            if not (deadline and deadline.has_expired):
                raise
            # The provider may bill the call, so it is accounted for as a timeout is.
            usage = estimate_usage(request)
            return CallResult(failure="error", detail=deadline.message, usage=usage)
        except (SystemExit, KeyboardInterrupt) as error:
            if self._stop_signal:
                raise
            # In a service, they would stop the event loop that all queries share.
            return CallResult(failure="error", detail=type(error).__name__)
        self._outage_message = ""
        return result

    async def _send_request(self, request: Request) -> CallResult:
        connection, timeout_s = self._connection, self._connection.settings.timeout_s
        if connection.prepare_call:
            await run_in_thread(connection.prepare_call)
        self._in_flight_count += 1
        result = CallResult(
            in_flight=1 if connection.is_timed_alone else self._in_flight_count,
            timeout_s=timeout_s,
            concurrency=connection.concurrency,
        )
        start = time.perf_counter()
        try:
            # An in-process model cannot be cancelled, and would slow the next call if abandoned.
            async with asyncio.timeout(None if connection.is_local else timeout_s):
                output = await call_sync_or_async(connection.backend.complete, request)
            elapsed_ms = (time.perf_counter() - start) * 1000
            reply = validate_reply(output, request)
            result.reply = replace(reply, usage=None)
            result.usage = get_billed_usage(request, reply)
            result.latency_ms = reply.latency_ms or elapsed_ms
        except TimeoutError:
            result.failure, result.latency_ms = "timeout", timeout_s * 1000
            result.usage = estimate_usage(request)
        except Rejected as error:
            result.failure, result.detail = "rejected", replace_surrogates(str(error), "?")
            result.latency_ms = (time.perf_counter() - start) * 1000
            if isinstance(error, UnexplainedRejection):
                self._health.record_rejection(request)
        except HarnessError:
            raise
        except Exception as error:  # a defect in the user's backend or function
            message = collapse_whitespace(replace_surrogates(str(error), "?"))[:300]
            detail = redact_error(type(error).__name__, message, request)
            self._health.record_exception(detail)
            return CallResult(failure="error", detail=detail)
        finally:
            self._in_flight_count -= 1
        self._health.record_response(result)
        return result


def validate_reply(output: object, request: Request) -> Reply:
    """Converts a backend's return value to a reply that the store can read back."""
    reply = Reply(output) if isinstance(output, str) else output
    if not isinstance(reply, Reply):
        raise TypeError(f"complete() must return a Reply or text, got {type(output).__name__}")
    reply = replace(
        reply,
        text=replace_surrogates(str(reply.text or ""), "?"),
        model=replace_surrogates(str(reply.model or ""), "?"),
        scores=None if reply.scores is None else list(map(_to_score, reply.scores)),
        usage=sanitize_usage(reply.usage) if isinstance(reply.usage, Usage) else reply.usage,
    )
    (reply,) = REPLY_VALIDATOR.validate_python((reply,))
    if request.job == "embed" and not is_matrix(reply.vectors or [], len(request.snippets)):
        raise Outage("the reply lacks a usable vector for each text", maybe_billed=True)
    return reply


def is_matrix(vectors: list[list[float]], row_count: int) -> bool:
    return len(vectors) == row_count and all(
        len(vector) == len(vectors[0]) > 0 and math.isfinite(sum(vector)) for vector in vectors
    )


def _to_score(value: object) -> float:
    return float(value) if hasattr(value, "__float__") else math.nan


class _BackendHealth:
    """Decides when to give up a backend: after a long outage, after consecutive exceptions, or if
    it rejects even a minimal request. No call is sent once `halt_reason` is set."""

    def __init__(self, max_retries: int) -> None:
        self.halt_reason: str | None = None
        self.response_count = 0
        self._max_retries = max_retries
        self._outage_start: float | None = None  # of the first failure since the last response
        self._exception_count = self._rejection_count = 0  # consecutive
        self._rejected_queries: set[str] = set()
        self._rejection_threshold = _MIN_CONSECUTIVE_REJECTIONS
        self._check_lock = asyncio.Lock()
        self._settings_error: InputError | None = None

    def halt_backend(self, reason: object) -> None:
        """The first reason is kept, since it causes the later ones."""
        self.halt_reason = self.halt_reason or str(reason)

    def record_response(self, result: CallResult) -> None:
        self._outage_start, self._exception_count = None, 0
        self.response_count += 1
        if not result.failure:
            self._rejection_count = 0
            self._rejected_queries.clear()

    def record_exception(self, detail: str) -> None:
        self._exception_count += 1
        if self._exception_count >= _MAX_CONSECUTIVE_EXCEPTIONS:
            self.halt_backend(detail)

    def record_rejection(self, request: Request) -> None:
        """Counts a rejection whose message names no cause."""
        self._rejection_count += 1
        self._rejected_queries.add(request.query or request.snippets[0].text)

    def should_retry(self, attempt: FailedAttempt, have_others_succeeded: bool) -> bool:
        self._outage_start = self._outage_start or time.monotonic()
        outage_s = time.monotonic() + attempt.delay_s - self._outage_start
        # A rate limit that lets other calls through is a queue, and uses up no retries.
        is_queued = attempt.outage.rate_limited and have_others_succeeded
        is_exhausted = attempt.number > self._max_retries and not is_queued
        is_down = is_exhausted and not have_others_succeeded and self._max_retries
        if is_down or outage_s > get_retry_policy().outage_timeout_s:
            self.halt_backend(attempt.outage)
        return not (self.halt_reason or is_exhausted)

    async def wait_for_check(self) -> None:
        """Holds a new call back while `check_settings` has a request in flight."""
        if self._check_lock.locked():
            async with self._check_lock:
                pass
        if self._settings_error:
            raise self._settings_error

    async def check_settings(self, rejected: Request, send_request: RequestSender) -> None:
        """After several unexplained rejections, sends a minimal request that holds no user text,
        and raises InputError if that is rejected too. A single query never triggers the check, so
        that reranking one query falls back instead of raising."""
        rejection_count = self._rejection_count
        is_due = rejection_count >= self._rejection_threshold and len(self._rejected_queries) > 1
        if not is_due or self._check_lock.locked() or self._settings_error:
            return
        async with self._check_lock:
            self._rejection_threshold *= 2  # bounds the number of checks on a working backend
            request = _create_minimal_request(rejected)
            with suppress(Outage):  # which is no evidence either way
                result = await send_request(request)
                if result.failure == "rejected":
                    hint = "Check api, base_url, model and extra"
                    if len(request.messages) > 1:
                        hint += ". If the model has no system role, set prompt to a template "
                        hint += "without a system block"
                    self._settings_error = InputError(
                        f"{rejection_count} consecutive requests and a minimal test request were "
                        f"rejected ({result.detail}). {hint}"
                    )
                    raise self._settings_error


def _create_minimal_request(template: Request) -> Request:
    """The request has the message roles and the reply format of `template`, but other text."""
    snippet_count = 2 if template.job in ("rank", "score") else 1
    snippets = (Snippet("a", "first"), Snippet("b", "second"))[:snippet_count]
    lines = ["Query: test", *(f"[{label}] {text}" for label, text in snippets), "Reply in JSON."]
    contents = {"system": "You rank texts.", "user": "\n".join(lines)}
    messages = tuple(Message(role, contents[role]) for role, _ in template.messages)
    return Request(
        "test",
        snippets,
        messages,
        template.job,
        template.wants_json,
        wants_logprobs=template.wants_logprobs,
        rubric=template.rubric,
    )


class _RateLimiter:
    def __init__(self, settings: BackendSettings, is_halted: Callable[[], object]) -> None:
        self._settings, self._is_halted = settings, is_halted
        self._paused_until = self._next_permit_time = 0.0

    async def acquire_permit(self, request: Request) -> None:
        while (delay_s := max(self._paused_until, self._next_permit_time) - time.monotonic()) > 0:
            if self._is_halted():
                break
            await sleep_unless_halted(self._is_halted, delay_s)
        request_limit = self._settings.requests_per_minute
        token_limit = self._settings.tokens_per_minute
        interval_minutes = max(
            1 / request_limit if request_limit else 0,
            estimate_usage(request).input / token_limit if token_limit else 0,
        )
        self._next_permit_time = time.monotonic() + 60 * interval_minutes

    def pause_calls(self, duration_s: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + duration_s)


async def sleep_unless_halted(is_halted: Callable[[], object], duration_s: float) -> None:
    end_time = time.monotonic() + duration_s
    while (delay_s := end_time - time.monotonic()) > 0 and not is_halted():
        await asyncio.sleep(min(delay_s, _POLL_INTERVAL_S))
