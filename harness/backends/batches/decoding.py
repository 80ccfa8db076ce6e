"""Converts a job's output lines to call results."""

from collections.abc import Collection
from dataclasses import replace

from harness.backends.batches.protocol import JobOutput
from harness.backends.call_result import CallResult, StoredResult, validate_reply
from harness.backends.costs import pricing
from harness.backends.costs.tiers import BATCH_TIER
from harness.backends.http.backend import HttpBackend
from harness.backends.http.errors import UnexplainedRejection
from harness.core import HarnessError, InputError, Outage, Request

type LineOutcome = CallResult | HarnessError
_MIN_REJECTION_COUNT = 5


def decode_line(backend: HttpBackend, output: JobOutput, key: str, request: Request) -> LineOutcome:
    if key not in output.lines:
        if output.failure:
            return Outage(f"the batch job has no results ({output.failure})")
        return Outage("the batch job's results lack this request", maybe_billed=True)
    status, body = output.lines[key]
    try:
        reply = validate_reply(backend.decode_response(request, status, {}, body), request)
    except HarnessError as error:
        return error
    usage = replace(pricing.get_billed_usage(request, reply), service_tier=BATCH_TIER)
    return StoredResult(replace(reply, usage=None), usage=usage, latency_ms=None)


def check_rejections(outcomes: Collection[LineOutcome], requests: Collection[Request]) -> None:
    """Raises InputError if the cause of the rejections must be the settings, not the requests."""
    if (
        len(outcomes) >= _MIN_REJECTION_COUNT
        and all(isinstance(outcome, UnexplainedRejection) for outcome in outcomes)
        and len({request.query for request in requests}) > 1
    ):
        raise InputError(
            f"all {len(outcomes):,} requests of a batch job were rejected "
            f"({next(iter(outcomes))}). Check api, base_url, model and extra"
        )
