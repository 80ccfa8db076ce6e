"""The stored record of each job whose replies are not in the call store yet."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import TypeAdapter

from harness._utils.schema import declare_stored_keys
from harness.backends.call_result import CallResult
from harness.backends.costs.pricing import count_request_bytes
from harness.backends.store import CallStore
from harness.backends.store_schema import encode_call
from harness.core import Job, Message, Request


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


declare_stored_keys(JobRecord, "requests label job_id previous_job_id submitted_at was_not_found")
_ADAPTER = TypeAdapter(JobRecord)


def decode_job(text: str) -> JobRecord:
    """Raises ValueError if `text` does not match the schema."""
    return _ADAPTER.validate_json(text)


@dataclass
class JobJournal:
    store: CallStore
    backend_identity: str

    def load_jobs(self) -> list[JobRecord]:
        try:
            return list(map(decode_job, self.store.get_batch_jobs(self.backend_identity)))
        except ValueError:
            raise self.store.create_damage_error("a batch job is unreadable") from None

    def save_job(self, record: JobRecord) -> None:
        text = _ADAPTER.dump_json(record).decode()
        self.store.put_batch_job(record.label, self.backend_identity, text)

    def close_job(self, record: JobRecord, results: Mapping[str, CallResult]) -> None:
        """Replaces the record with `results` in one transaction."""
        rows = ((key, encode_call(result)) for key, result in results.items())
        self.store.close_batch_job(record.label, rows)
