"""A call's context and result, and the interface of every executor.

A new attribute of a result needs a default, so that earlier rows of the store still load.
"""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from pydantic import ConfigDict, TypeAdapter

from harness._utils.settings import declare_stored_keys
from harness.core import HarnessError, Reply, Request, Snippet, Usage

type RequestSender = Callable[[Request], Awaitable[CallResult]]

OFFLINE_MESSAGE = "not in the store, and --offline sends nothing"
_CLOCK_TOLERANCE_S = 0.001  # a timer can fire slightly before its time
_NO_REPLY = Reply()
_NO_USAGE = Usage(units=0)


@dataclass(slots=True)
class CallResult:
    reply: Reply = _NO_REPLY
    failure: Literal["timeout", "rejected", "error"] | None = None
    detail: str = ""
    usage: Usage = _NO_USAGE
    latency_ms: float | None = 0  # None in a batch job
    waited_ms: float = 0  # for a slot, a rate limit or a retry
    in_flight: int = 1
    timeout_s: float = 0  # this and `concurrency` are the settings under which it was sent
    concurrency: int = 1


class StoredResult(CallResult):
    """A result that its executor has already written to the store."""


class PlaceholderResult(CallResult):
    """A dry run's result, whose reply is random and must never be stored."""


# Until its keys are declared, a dataclass takes its configuration from a container: the tuple.
REPLY_VALIDATOR = TypeAdapter(tuple[Reply], config=ConfigDict(revalidate_instances="always"))
declare_stored_keys(
    Usage,
    "input output cache_read cache_write thinking units estimated cache_write_1h service_tier "
    "cost_usd",
)
declare_stored_keys(
    Reply, "text scores vectors usage finish model latency_ms invalid_reason logprobs"
)
declare_stored_keys(
    CallResult, "reply failure detail usage latency_ms waited_ms in_flight timeout_s concurrency"
)
REPLY_SCHEMA = TypeAdapter(Reply)


class CallRefused(HarnessError):
    """The run did not let a nested call be sent."""


class Deadline(NamedTuple):
    start_time: float  # of the query, by `time.monotonic`
    limit_ms: float

    @property
    def remaining_s(self) -> float:
        return self.start_time + self.limit_ms / 1000 - time.monotonic()

    @property
    def has_expired(self) -> bool:
        return self.remaining_s <= _CLOCK_TOLERANCE_S

    @property
    def message(self) -> str:
        return f"deadline_ms ({self.limit_ms:g}) was exceeded"


class _Injection(Protocol):
    """Text that a probe adds to one document of each request."""

    @property
    def document(self) -> str: ...

    def apply_to_snippets(
        self, query: str, document_ids: Sequence[str], snippets: Sequence[Snippet]
    ) -> tuple[Snippet, ...]: ...


@dataclass(frozen=True, slots=True)
class CallContext:
    """The caller and the conditions of a call. Executors send and store only the request."""

    system: str = ""
    phase: str = "clean"  # or the name of a probe
    is_cacheable: bool = True  # False if the caller stores the reply in another form
    ignore_fresh: bool = False  # `--fresh` reuses the stored reply
    deadline: Deadline | None = None  # of a served query; an experiment lets every call finish
    injection: _Injection | None = None  # a ranker applies it to the request's snippets
    # For a call inside a user's function: sends each attempt within the budget of the outer run.
    send_nested: Callable[[Request, RequestSender], Awaitable[CallResult]] | None = None


class CallExecutor(Protocol):
    async def execute_call(self, request: Request, context: CallContext) -> CallResult:
        """A backend's failure is returned in the result, and never raised."""
