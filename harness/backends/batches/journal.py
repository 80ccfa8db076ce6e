"""The stored record of each job, until its replies are stored and its text is deleted.

Every run first names the store's open jobs, and simultaneous runs share a job. Batch and live
replies are stored separately. A model with no listed batch price is reported at its live rate.

A round that exceeds the provider's limit on a job is split into concurrent jobs, and one that
does not fit the account's queue is halved until it does. A job reserves the worst case of all
its requests. If the spend cap covers only some, the round is split into consecutive jobs; raise
`max_usd` or lower `max_tokens` to avoid that. A failed or expired request is resubmitted up to
three times. Cancelling a job at the provider stops the runs that wait for it, and keeps the
replies so far.

Once a job's replies are stored, its prompts and results are deleted at the provider, and a
failed deletion is reported. A job that is never collected, or an upload whose response is lost,
stays there for weeks.
"""

import logging
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pydantic import TypeAdapter

from harness._utils.formatting import escape_control_characters, format_count
from harness._utils.settings import declare_stored_keys
from harness.backends.call import CallResult
from harness.backends.pricing import count_request_bytes
from harness.backends.store import CallStore, encode_call
from harness.core import Job, Message, Request

_RETENTION_S = 31 * 24 * 3600  # by then, a provider has deleted a job's results
_logger = logging.getLogger("harness")


class RequestOutline(NamedTuple):
    """What decoding and pricing a reply need to know of its request. It contains no text."""

    job: Job
    wants_logprobs: bool
    byte_count: int

    @classmethod
    def from_request(cls, request: Request) -> RequestOutline:
        return cls(request.job, request.wants_logprobs, count_request_bytes(request))

    def create_placeholder(self) -> Request:
        """Private, since an error message cannot be redacted without the request's text."""
        messages = (Message("user", " " * self.byte_count),)
        return Request(
            "", (), messages, self.job, is_private=True, wants_logprobs=self.wants_logprobs
        )


@dataclass
class JobRecord:
    requests: dict[str, RequestOutline]  # by store key, which is also the ID of its line
    label: str = field(default_factory=lambda: f"rerank-harness-{uuid.uuid4().hex}")
    job_id: str | None = None  # None until the provider confirms that the job exists
    previous_job_id: str | None = None  # the account's newest job before this one was created
    submitted_at: float = field(default_factory=time.time)
    was_not_found: bool = False  # the provider answered 404 for `job_id` in an earlier run
    # The provider's resources that hold the job's text. A closed job has only these, no `requests`.
    remote_paths: list[str] = field(default_factory=list)
    is_cancelled: bool = False  # a closed job keeps it, for other runs that still wait for the job

    def describe_job(self) -> str:
        request_count = format_count(len(self.requests), "request")
        return f"batch job {self.job_id or self.label} ({request_count})"


declare_stored_keys(
    JobRecord,
    "requests label job_id previous_job_id submitted_at was_not_found remote_paths is_cancelled",
)
_ADAPTER = TypeAdapter(JobRecord)


def decode_job(text: str) -> JobRecord:
    """Raises ValueError if `text` does not match the schema."""
    return _ADAPTER.validate_json(text)


@dataclass
class JobJournal:
    store: CallStore
    backend_identity: str

    def load_jobs(self) -> list[JobRecord]:
        return _load_jobs(self.store, self.backend_identity)

    def reload_job(self, record: JobRecord) -> JobRecord:
        """The stored record, which has no `requests` once any run has closed the job."""
        return next((job for job in self.load_jobs() if job.label == record.label), JobRecord({}))

    def save_job(self, record: JobRecord) -> None:
        text = _ADAPTER.dump_json(record).decode()
        self.store.put_batch_job(record.label, self.backend_identity, text)

    def close_job(self, record: JobRecord, results: Mapping[str, CallResult]) -> None:
        """Replaces the record with `results` in one transaction."""
        keeps_record = record.remote_paths or record.is_cancelled
        if results or not keeps_record:
            rows = ((key, encode_call(result)) for key, result in results.items())
            self.store.close_batch_job(record.label, rows)
        if keeps_record:  # saving also syncs `results` to disk, before they are deleted
            self.save_job(replace(record, requests={}))


def log_open_jobs(store: CallStore) -> None:
    """Names the open jobs of every backend, since a changed experiment would not find them."""
    for job in _load_jobs(store, None):
        if job.requests and time.time() - job.submitted_at < _RETENTION_S:
            message = (
                f"the store has the open {job.describe_job()}. Only a run with the same backend "
                "settings and prompts collects it. If they have changed, restore them or cancel "
                "the job at the provider, which would otherwise bill it too"
            )
            _logger.warning(escape_control_characters(message))


def _load_jobs(store: CallStore, backend_identity: str | None) -> list[JobRecord]:
    try:
        return list(map(decode_job, store.get_batch_jobs(backend_identity)))
    except ValueError:
        raise store.create_damage_error("a batch job is unreadable") from None
