"""Creates a job at most once, and waits for its output.

Creation is not idempotent at any provider. A job is therefore recorded before it is created, and
a record without an ID is looked up in the provider's list before its requests are sent again.
Runs that share a store hold a lock from reading its records until their jobs are created.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import httpx
from filelock import FileLock, Timeout

from harness._utils.formatting import escape_control_characters
from harness.backends.batches.journal import JobJournal, JobRecord
from harness.backends.batches.providers import (
    JSON_HEADERS,
    BatchApi,
    InputLine,
    JobOutput,
    NotFoundError,
)
from harness.backends.cache import StopSignal
from harness.backends.connection import Connection
from harness.backends.errors import UnreadableReply
from harness.backends.live import sleep_unless_halted
from harness.backends.retry_policy import FailedAttempt, get_retry_policy, retry_outages
from harness.core import HarnessError, InputError, Outage, StorageError

_FIRST_POLL_DELAY_S = 0.05
_MAX_POLL_DELAY_S = 60
_POLL_DELAY_GROWTH = 1.5
_LOCK_POLL_DELAY_S = 0.1
_FORMAT_ERRORS = (LookupError, TypeError, ValueError, AttributeError, httpx.InvalidURL)
_logger = logging.getLogger("harness")


class JobRunner:
    def __init__(
        self, api: BatchApi, journal: JobJournal, connection: Connection, stop_signal: StopSignal
    ) -> None:
        self._api, self._journal = api, journal
        self._connection, self._stop_signal = connection, stop_signal
        self._sleep = partial(sleep_unless_halted, lambda: stop_signal.error)
        self._upload_lock = asyncio.Lock()  # one request body in memory at a time

    @asynccontextmanager
    async def lock_submissions(self) -> AsyncIterator[None]:
        """Excludes other runs with this store and backend. A killed process releases the lock."""
        if not (store_path := self._journal.store.path):
            yield
            return
        lock = FileLock(f"{store_path.resolve()}-{self._journal.backend_identity[:16]}.lock")
        if not _try_lock(lock):
            self.log_warning("waiting for another run with this store to submit its batch jobs")
            while not _try_lock(lock):
                self._raise_if_stopped()
                await self._sleep(_LOCK_POLL_DELAY_S)
        try:
            yield
        finally:
            lock.release()

    async def submit_job(self, record: JobRecord, lines: Sequence[InputLine]) -> None:
        """`record.job_id` stays None if it is unknown whether the job was created."""

        def needs_smaller_job(outage: Outage) -> bool:
            is_queue_full = outage.rate_limited and outage.retry_after is None
            return is_queue_full and self._api.signals_full_queue_by_429 and len(lines) > 1

        async with self._upload_lock:
            path, body = await self._call_with_retries(lambda: self._api.prepare_job(record, lines))
            self._journal.save_job(record)
            try:
                await self._call_with_retries(
                    lambda: self._create_job(record, lines, path, body), needs_smaller_job
                )
            except HarnessError:
                self._journal.close_job(record, {})
                await self.delete_text(record)
                raise
        if record.job_id:
            self._journal.save_job(record)

    async def wait_for_output(self, record: JobRecord) -> JobOutput:
        """If it raises, the record stays in the store for the next run."""
        self.log_warning(
            f"waiting for {record.describe_job()}, which can take a day. "
            "If this run is interrupted, the same command resumes it"
        )
        output = await (
            self._fetch_output(record, record.job_id)
            if record.job_id
            else self._recover_output(record)
        )
        record.is_cancelled = output.is_cancelled
        return output

    async def _fetch_output(self, record: JobRecord, job_id: str) -> JobOutput:
        try:
            output = await self._poll_job(job_id)
        except NotFoundError:
            if not (stored := self._journal.reload_job(record)).requests:
                failure = "another run collected it"
                return JobOutput(
                    failure=failure, is_cancelled=stored.is_cancelled, was_running=True
                )
            if record.was_not_found:
                return JobOutput(failure="not found")
            record.was_not_found = True
            self._journal.save_job(record)
            raise Outage(
                f"batch job {record.job_id} was not found. Run again with a key of the account "
                "that created it. If it is not found then, its requests are sent again"
            ) from None
        if output.lines and output.lines.keys().isdisjoint(record.requests):
            # Treating every line as missing would pay for the whole job again.
            raise Outage(f"no result of batch job {record.job_id} has the ID of a request")
        return output

    async def delete_text(self, record: JobRecord) -> HarnessError | None:
        """Deletes the prompts and replies of a closed job. Returns the error that prevented it."""
        remaining_paths, last_error = [], None
        for path in record.remote_paths:
            try:
                await self._api.client.delete_resource(path)
            except HarnessError as error:
                remaining_paths.append(path)
                last_error = error
        if record.remote_paths:
            record.remote_paths = remaining_paths
            self._journal.close_job(record, {})
        return last_error

    async def retry_deletions(self) -> None:
        """Covers earlier runs too. A refusal is reported once, and an outage until it ends."""
        for record in self._journal.load_jobs():
            if record.requests or not (error := await self.delete_text(record)):
                continue
            is_refused = isinstance(error, InputError)
            self.log_warning(
                f"{', '.join(record.remote_paths)}, with the text of a batch job, could not be "
                f"deleted ({error}). "
                + ("Delete it at the provider" if is_refused else "The next run tries again")
            )
            if is_refused:
                record.remote_paths = []
                self._journal.close_job(record, {})

    def log_warning(self, message: str) -> None:
        _logger.warning(escape_control_characters(f"backend '{self._connection.name}': {message}"))

    async def _create_job(
        self, record: JobRecord, lines: Sequence[InputLine], path: str, body: bytes
    ) -> None:
        record.submitted_at = time.time()
        self._journal.save_job(record)
        requests = [line.request for line in lines]
        try:
            job = await self._api.client.post_json(
                path, requests, content=body, headers=JSON_HEADERS
            )
        except HarnessError as error:
            if not (isinstance(error, Outage) and error.maybe_billed):
                raise
            self.log_warning(f"{error}. Checking whether the batch job was created")
            record.submitted_at = time.time()
            return
        with suppress(*_FORMAT_ERRORS):
            job_id = job[self._api.job_id_key]
            record.job_id = job_id if isinstance(job_id, str) else None

    async def _recover_output(self, record: JobRecord) -> JobOutput:
        checked_ids: set[str] = set()
        # The provider may still be creating the job, so it is absent only after a delay.
        delay_s = get_retry_policy().max_delay_s
        deadline = min(record.submitted_at, time.time()) + delay_s
        while True:
            is_final_check = time.time() >= deadline
            job_ids = await self._call_with_retries(lambda: self._api.find_job_ids(record))
            for job_id in [job_id for job_id in job_ids if job_id not in checked_ids]:
                checked_ids.add(job_id)
                with suppress(NotFoundError):
                    output = await self._poll_job(job_id)
                    if output.lines.keys() <= record.requests.keys():
                        return output
            if is_final_check:
                return JobOutput(failure="not created")
            await self._sleep(delay_s / 8)

    async def _poll_job(self, job_id: str) -> JobOutput:
        delay_s = _FIRST_POLL_DELAY_S
        while not (output := await self._call_with_retries(lambda: self._api.fetch_output(job_id))):
            await self._sleep(delay_s)
            delay_s = min(delay_s * _POLL_DELAY_GROWTH, _MAX_POLL_DELAY_S)
        output.was_running = delay_s > _FIRST_POLL_DELAY_S
        return output

    def _raise_if_stopped(self) -> None:
        if self._stop_signal.error:
            raise HarnessError(str(self._stop_signal.error))

    async def _call_with_retries[T](
        self,
        operation: Callable[[], Awaitable[T]],
        is_final: Callable[[Outage], bool] = lambda _: False,
    ) -> T:
        async def attempt_operation() -> T:
            self._raise_if_stopped()
            try:
                return await operation()
            except _FORMAT_ERRORS:
                raise UnreadableReply("the response is not in the batch API's format") from None

        def should_retry(attempt: FailedAttempt) -> bool:
            has_retries = attempt.number <= self._connection.settings.retries
            return has_retries and not is_final(attempt.outage)

        return await retry_outages(attempt_operation, should_retry, self._sleep)


def _try_lock(lock: FileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    except OSError as error:
        raise StorageError(f"cannot lock {lock.lock_file}: {error.strerror}") from None
    return True
