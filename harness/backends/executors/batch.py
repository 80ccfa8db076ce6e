"""Collects the calls that wait at the same time, and sends them as batch jobs."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from harness.backends.batches.decoding import LineOutcome, check_rejections, decode_line
from harness.backends.batches.journal import JobJournal, JobRecord, RequestOutline
from harness.backends.batches.protocol import BatchApi, InputLine
from harness.backends.batches.registry import create_batch_api
from harness.backends.batches.runner import JobRunner
from harness.backends.batches.spending import JobSpending
from harness.backends.call_cache import CallCache
from harness.backends.call_result import CallResult, StoredResult, replace_surrogates
from harness.backends.connection import Connection
from harness.backends.costs.budget import Spending
from harness.backends.executors.protocol import CallContext
from harness.core import HarnessError, InputError, Outage, Rejected, Request

_MAX_RESUBMISSIONS = 3  # each can take a day
_IDLE_DELAY_S = 0.05
_IDLE_ITERATIONS = 50  # of the event loop; more than lie between a reply and its next request


@dataclass
class _PendingCall:
    request: Request
    future: asyncio.Future[CallResult]
    result: CallResult | None = None
    failure_count: int = 0


class BatchExecutor:
    """Callers get their results together, so that their next requests form one round again."""

    def __init__(self, connection: Connection, spending: Spending, cache: CallCache) -> None:
        self._connection, self._cache = connection, cache
        self._api = create_batch_api(connection)
        self._journal = JobJournal(cache.store, connection.identity or "")
        self._runner = JobRunner(self._api, self._journal, connection, cache.stop_signal)
        self._spending = JobSpending(connection, spending)
        self._calls: dict[str, _PendingCall] = {}  # by store key
        self._worker: asyncio.Task[None] | None = None
        self._max_round_size: int | None = None  # set once the provider's queue limit is reached
        self._halt_reason: str | None = None

    async def execute_call(self, request: Request, context: CallContext) -> CallResult:
        key = self._connection.compute_key(request)
        assert key
        future = asyncio.get_running_loop().create_future()
        call = self._calls.setdefault(key, _PendingCall(request, future))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._process_calls())
        return await asyncio.shield(call.future)

    async def aclose(self) -> None:
        """Jobs keep running at the provider, and the next run collects them."""
        if self._worker:
            self._worker.cancel()
            await asyncio.wait([self._worker])
        await self._api.client.aclose()

    async def _process_calls(self) -> None:
        while self._calls:
            await self._wait_until_idle()
            try:
                if not self._halt_reason:
                    await self._run_round()
            except* HarnessError as errors:
                assert isinstance(errors.exceptions[0], HarnessError)
                self._halt_backend(errors.exceptions[0])
            except* Exception as errors:  # a defect must reach the callers, or they would hang
                while self._calls:
                    self._calls.popitem()[1].future.set_exception(errors.exceptions[0])
            for key, call in list(self._calls.items()):
                if call.result or self._halt_reason:
                    result = call.result or _create_error(self._halt_reason)
                    self._calls.pop(key).future.set_result(result)

    async def _wait_until_idle(self) -> None:
        """Until no request arrives, and no query is still replaying its stored rounds."""
        call_count = None
        while call_count != len(self._calls):
            call_count = len(self._calls)
            await asyncio.sleep(_IDLE_DELAY_S)
            idle_count = 0
            while idle_count < _IDLE_ITERATIONS:
                await asyncio.sleep(0)
                idle_count = 0 if self._cache.is_replaying else idle_count + 1

    async def _run_round(self) -> None:
        open_jobs, unsent = self._journal.load_jobs(), dict(self._calls)
        for key, call in self._calls.items():  # a job may have been collected since it was queued
            if (stored := self._cache.load_result(key)) and not stored.failure:
                call.result = StoredResult(stored.reply, usage=stored.usage, latency_ms=None)
                del unsent[key]
        async with asyncio.TaskGroup() as group:
            for record in open_jobs:
                if keys := unsent.keys() & record.requests.keys():
                    unsent = {key: call for key, call in unsent.items() if key not in keys}
                    self._start_job(group, record)
            for lines in _split_lines(await self._select_lines(unsent), self._api):
                outlines = {line.key: RequestOutline.from_request(line.request) for line in lines}
                self._start_job(group, JobRecord(outlines), lines)

    async def _select_lines(self, calls: dict[str, _PendingCall]) -> list[InputLine]:
        keys = list(calls)[: self._max_round_size]
        count = await self._spending.count_affordable([calls[key].request for key in keys])
        if keys and not count:
            self._halt_reason = self._spending.budget.exhaustion_message
        elif count < len(keys):
            self._runner.log_warning(
                f"the limit covers the worst case of only {count:,} of {len(keys):,} requests, so "
                "the others wait for a later job. Raise it under [limits], or lower max_tokens"
            )
        return [self._api.encode_line(key, calls[key].request) for key in keys[:count]]

    def _start_job(
        self, group: asyncio.TaskGroup, record: JobRecord, lines: Sequence[InputLine] = ()
    ) -> None:
        """Without `lines`, it resumes a job of an earlier run, whatever the budget is."""
        amount = sum(self._spending.get_max_amount(r) for _, r in self._iter_requests(record))
        self._spending.budget.hold_amount(amount)
        group.create_task(self._run_job(record, lines, amount))

    async def _run_job(self, record: JobRecord, lines: Sequence[InputLine], amount: float) -> None:
        is_outstanding = False
        try:
            if lines:
                await self._runner.submit_job(record, lines)
            is_outstanding = True
            output, backend = await self._runner.wait_for_output(record), self._api.client.backend
            outcomes = {
                key: decode_line(backend, output, key, request)
                for key, request in self._iter_requests(record)
            }
            results = {key: o for key, o in outcomes.items() if isinstance(o, CallResult)}
            self._journal.close_job(record, results)
            is_outstanding = False
            self._spending.record_outcomes((r, outcomes[k]) for k, r in self._iter_requests(record))
            if output.exceeds_queue_limit and len(outcomes) > 1:
                self._max_round_size = len(outcomes) // 2
            elif lines:
                check_rejections(outcomes.values(), [line.request for line in lines])
                self._apply_outcomes(outcomes)
            else:  # what failed in an earlier run's job is sent again, as in any resumed run
                self._apply_outcomes(dict(results))
        except HarnessError as error:
            self._halt_backend(error)
        finally:
            self._spending.budget.release_amount(amount, is_confirmed=not is_outstanding)

    def _iter_requests(self, record: JobRecord) -> Iterator[tuple[str, Request]]:
        """A job of an earlier run can contain requests that this run does not make."""
        for key, outline in record.requests.items():
            call = self._calls.get(key)
            yield key, call.request if call else outline.create_placeholder()

    def _apply_outcomes(self, outcomes: dict[str, LineOutcome]) -> None:
        max_failure_count = min(self._connection.settings.retries, _MAX_RESUBMISSIONS)
        for key, outcome in outcomes.items():
            if not (call := self._calls.get(key)):
                continue
            if isinstance(outcome, CallResult):
                call.result = outcome
            elif isinstance(outcome, Rejected):
                detail = replace_surrogates(outcome)
                call.result = CallResult(failure="rejected", detail=detail, latency_ms=None)
            elif isinstance(outcome, Outage):
                call.failure_count += 1
                if call.failure_count > max_failure_count:
                    call.result = _create_error(outcome)
            else:
                self._halt_backend(outcome)

    def _halt_backend(self, error: HarnessError) -> None:
        """An outage halts this backend only. Any other error stops the session."""
        self._halt_reason = self._halt_reason or str(error)
        if isinstance(error, InputError):
            error = InputError(f"backend '{self._connection.name}': {error}")
        if not isinstance(error, Outage):
            self._cache.stop_signal.stop_session(error)


def _create_error(cause: object) -> CallResult:
    return CallResult(failure="error", detail=replace_surrogates(cause), latency_ms=None)


def _split_lines(lines: Iterable[InputLine], api: BatchApi) -> list[list[InputLine]]:
    """Into as few jobs as the provider's limits allow."""
    jobs: list[list[InputLine]] = []
    byte_count = 0
    for line in lines:
        line_size = len(line.content) + 1  # with its separator
        if not jobs or len(jobs[-1]) >= api.max_requests or byte_count + line_size > api.max_bytes:
            jobs.append([])
            byte_count = 0
        jobs[-1].append(line)
        byte_count += line_size
    return jobs
