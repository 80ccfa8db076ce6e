"""Answers calls from the store where it can, and stores the results of the other calls."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from harness.backends.call import (
    CallContext,
    CallExecutor,
    CallResult,
    PlaceholderResult,
    StoredResult,
)
from harness.backends.connection import Connection
from harness.backends.store import CallStore, decode_call, encode_call
from harness.core import HarnessError, InputError, Reply, Request

_REPLAYS_PER_YIELD = 16


@dataclass
class StopSignal:
    """Once `error` is set no call starts. Calls in flight finish, since they are paid for."""

    error: HarnessError | None = None

    def stop_session(self, error: HarnessError) -> None:
        """The first error is kept, since it causes the later ones."""
        self.error = self.error or error

    def raise_if_stopped(self) -> None:
        if self.error:
            raise self.error


@dataclass
class CallCache:
    store: CallStore
    stop_signal: StopSignal
    pending_tasks: dict[object, asyncio.Task[CallResult]] = field(default_factory=dict)
    pending_vectors: dict[bytes, asyncio.Event] = field(default_factory=dict)
    placeholder_vectors: set[bytes] = field(default_factory=set)  # counted by a dry run
    _rejections: dict[str, CallResult] = field(default_factory=dict)
    _event_loop_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _replay_count: int = 0

    def copy_for_event_loop(self) -> CallCache:
        """Shares the store and the deferred rejections, but no object that is bound to a loop."""
        return replace(self, pending_tasks={}, _event_loop_lock=asyncio.Lock())

    def load_result(self, key: str, *, ignore_fresh: bool = False) -> CallResult | None:
        try:
            text = self.store.get_call(key, ignore_fresh=ignore_fresh)
            return decode_call(text) if text else None
        except HarnessError as error:
            self.stop_signal.stop_session(error)
        except ValueError:
            self.stop_signal.stop_session(self.store.create_damage_error("a call is unreadable"))
        return CallResult(failure="error", detail="the store cannot be read")

    def save_result(self, key: str, result: CallResult, previous: CallResult | None) -> CallResult:
        """Returns `result`, or an error result if the store cannot be written."""
        if result.failure == "rejected":
            if not (previous and previous.failure == "rejected"):
                self._rejections[key] = result
            return result
        self._rejections.pop(key, None)
        try:
            self.store.put_call(key, encode_call(result))
        except HarnessError as error:
            self.stop_signal.stop_session(error)
            return CallResult(failure="error", detail=str(error))
        return result

    def save_rejections(self) -> None:
        """Deferred until a session ends without error, so that the rejections of a misconfigured
        backend never shadow paid replies."""
        while self._rejections:
            key, result = self._rejections.popitem()
            self.store.put_call(key, encode_call(result))

    @property
    def is_replaying(self) -> bool:
        return self._event_loop_lock.locked()

    async def yield_to_event_loop(self) -> None:
        """Lets one stored call through in each iteration of the loop, or a few while no live call
        is pending. Hundreds at once would delay live responses, and be measured as latency."""
        self._replay_count += 1
        if self._replay_count % _REPLAYS_PER_YIELD and not self.pending_tasks:
            return
        async with self._event_loop_lock:
            await asyncio.sleep(0)


@dataclass
class CachingExecutor:
    inner: CallExecutor
    connection: Connection
    cache: CallCache
    # A rejection costs nothing, and its cause may have been fixed on the server since.
    replays_rejections: bool = False
    on_hit: Callable[[CallContext], None] | None = None

    async def execute_call(self, request: Request, context: CallContext) -> CallResult:
        key = self.connection.compute_key(request) if context.is_cacheable else None
        stored = self.cache.load_result(key, ignore_fresh=context.ignore_fresh) if key else None
        is_resent = stored and stored.failure == "rejected" and not self.replays_rejections
        if stored and self._is_reusable(stored) and not is_resent:
            if self.on_hit:
                self.on_hit(context)
            await self.cache.yield_to_event_loop()
            result = self._require_logprobs(request, stored, is_stored=True)
        else:
            result = await self._execute_once(request, context, key, stored)
        return apply_timeout(result, self.connection.settings.timeout_s)

    def _is_reusable(self, result: CallResult) -> bool:
        """A timeout is sent again once `timeout_s` is higher or `concurrency` is lower."""
        if result.failure != "timeout":
            return True
        has_more_time = self.connection.settings.timeout_s > result.timeout_s
        return not (has_more_time or self.connection.concurrency < result.concurrency)

    def _require_logprobs(
        self, request: Request, result: CallResult, *, is_stored: bool
    ) -> CallResult:
        """Stops the session at the first reply that lacks them. A live one is not stored. A batch
        job's replies already are, so that repeating the command does not pay for the job again."""
        if not (request.wants_logprobs and _is_missing_logprobs(result.reply)):
            return result
        message = (
            f"backend '{self.connection.name}' returned no logprobs, which scoring = \"logprobs\" "
            "needs. Use a server and a model that support them, with thinking disabled"
        )
        if is_stored:
            message += ". If the server has been fixed since, --fresh replaces the stored replies"
        self.cache.stop_signal.stop_session(InputError(message))
        return CallResult(failure="error", detail=message)

    async def _execute_once(
        self, request: Request, context: CallContext, key: str | None, stored: CallResult | None
    ) -> CallResult:
        """Identical calls share one task. It outlives a cancelled caller, since it is paid for."""
        task_key, tasks = key or object(), self.cache.pending_tasks

        async def execute_and_store() -> CallResult:
            try:
                result = await self.inner.execute_call(request, context)
                if isinstance(result, PlaceholderResult):
                    return result
                is_stored = isinstance(result, StoredResult)
                result = self._require_logprobs(request, result, is_stored=is_stored)
                if key and not is_stored and result.failure != "error":
                    return self.cache.save_result(key, result, stored)
                return result
            finally:
                del tasks[task_key]

        while True:
            if task_key not in tasks:
                tasks[task_key] = asyncio.create_task(execute_and_store())
            result = await asyncio.shield(tasks[task_key])
            if self._is_reusable(result):  # otherwise it timed out under another backend's limit
                return result


def apply_timeout(result: CallResult, timeout_s: float) -> CallResult:
    """A reply slower than `timeout_s` is a timeout, even if it comes from the store."""
    if result.latency_ms is None or result.latency_ms <= timeout_s * 1000:
        return result
    return replace(result, reply=Reply(), failure="timeout", latency_ms=timeout_s * 1000)


def _is_missing_logprobs(reply: Reply) -> bool:
    """True if the model generated a first token, and its alternatives are absent."""
    if reply.logprobs or reply.scores is not None or reply.finish == "refusal":
        return False
    return reply.finish == "length" or bool(reply.text and not reply.invalid_reason)
