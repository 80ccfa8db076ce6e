"""A system's calls: outcomes, tokens, cost and latency. Probe calls are excluded."""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low
from typing import Annotated, get_args

from harness.analysis.fields import Direction, Flag, GainCount, Loss, LossCount, Size, SummaryModel
from harness.analysis.records import QueryRecord, select_run_records
from harness.rankers.ranking import FALLBACK_OUTCOMES, CallRecord, Outcome, sum_known
from harness.statistics.descriptive import compute_mean, compute_percentiles

_MAX_REASONS = 20
_MAX_CHARACTERS_PER_TOKEN = 12  # three times the ratio of ordinary text


class Percentiles(SummaryModel):
    """A query's latency assumes that the calls of a round run concurrently, except on an
    embedded model, where they add up. It excludes indexing. Systems that compute on this machine
    run one at a time, so that they do not slow each other.
    """

    p50: Loss
    """The median, in milliseconds. Percentiles are nearest-rank."""
    p95: Loss
    """The 95th percentile."""
    p99: Loss
    """The 99th percentile."""


class OutcomeCounts(SummaryModel):
    valid: GainCount
    """A reply that was used as it came."""
    repaired: LossCount
    """An invalid reply that was repaired."""
    invalid: LossCount
    """A reply that could not be used."""
    timeout: LossCount
    """The call exceeded `timeout_s`, or its query exceeded `deadline_ms`."""
    rejected: LossCount
    """The provider refused the request."""
    error: LossCount
    """An outage, the spend cap or an exception left the query unfinished."""


class TokenCounts(SummaryModel):
    input: LossCount
    """Prompt tokens, including the cached ones."""
    output: LossCount
    """Reply tokens, including thinking."""
    cache_read: GainCount
    """Tokens read from the provider's prompt cache."""
    cache_write: LossCount
    """Tokens written to the provider's prompt cache."""
    thinking: LossCount
    """Reasoning tokens."""


class SnippetCounts(SummaryModel):
    sent: LossCount
    """The number of snippets in all calls."""
    cut: LossCount
    """Snippets truncated at `snippet_words`."""
    withheld: LossCount
    """Snippets not sent to an external backend, because of `allow_external: false`."""


class LoadLevel(SummaryModel):
    in_flight: Size
    """The most calls in flight at this level."""
    calls: Size
    """The number of calls at this level."""
    p50_ms: Annotated[float, Direction.LOWER_IS_BETTER]
    """The median latency of the calls at this level."""
    timeout_rate: Annotated[float, Direction.LOWER_IS_BETTER]
    """The share of the calls at this level that timed out."""


class LoadSummary(SummaryModel):
    light: LoadLevel
    """The calls made with the fewest in flight."""
    heavy: LoadLevel
    """The calls made with the most in flight."""
    latency_grew: Annotated[bool, Direction.LOWER_IS_BETTER]
    """Whether calls were slower under the heavy load."""
    timeouts_grew: Annotated[bool, Direction.LOWER_IS_BETTER]
    """Whether more calls timed out under the heavy load."""


class PositionWins(SummaryModel):
    calls: Size
    """The number of calls counted."""
    shares: Annotated[list[float], Direction.NEUTRAL]
    """By position in the window, the share of calls that ranked it first."""


class CallSummary(SummaryModel):
    """A system's calls, without those of probes."""

    calls: LossCount
    """The number of this stage's calls, without those of probes."""
    rounds: Loss
    """The mean number of consecutive rounds of calls for a query."""
    outcomes: OutcomeCounts
    """The number of calls with each outcome."""
    reasons: dict[str, LossCount]
    """The calls that were not valid, by reason."""
    fallback_rate: Annotated[float, Direction.LOWER_IS_BETTER]
    """The share of calls with an invalid reply, a timeout or a rejection. In a cascade, that of the
    stage where it is highest."""
    repair_rate: Annotated[float, Direction.LOWER_IS_BETTER]
    """The share of calls whose invalid reply was repaired."""
    fallback_query_rate: Loss
    """The share of queries in which a call fell back, or that missed the deadline."""
    tokens: TokenCounts
    """The token counts of all the system's calls."""
    estimated_calls: LossCount
    """Calls that reported no usage, so that their tokens and cost are estimates."""
    short_counted_calls: LossCount
    """Calls with far too few input tokens: the server may have truncated the prompt."""
    snippets: SnippetCounts
    """The number of snippets that were sent, truncated and withheld."""
    cost_usd: Loss
    """The system's cost, with the earlier stages of a cascade, whether or not the calls were
    stored."""
    cost_per_1000_usd: Loss
    """USD per 1,000 queries."""
    latency_ms: Percentiles
    """A query's critical path, with the earlier stages of a cascade."""
    waited_ms: Percentiles
    """A call's wait for a slot, a rate limit or a retry. It is not in `latency_ms`."""
    load: LoadSummary | None
    """Latency and timeouts by the number of calls in flight."""
    models: list[str]
    """The model versions that served the calls."""
    position_wins: PositionWins | None
    """Which positions of a window are ranked first."""


class AuxiliaryCalls(SummaryModel):
    """The calls of a model that is no system: the judge, or the writer of the queries."""

    models: list[str]
    """The model versions that served the calls."""
    simulated: Flag
    """Whether the backend is simulated."""
    calls: LossCount
    """The number of calls. The judge makes one for each pair, or for each of its passages. Query
    generation makes one for each sampled document."""
    failed_calls: LossCount
    """Calls that gave no grade, and left their pair unjudged, or that gave no query."""
    reasons: dict[str, LossCount]
    """The failed calls, by reason."""
    input_tokens: LossCount
    """The input tokens of all the calls."""
    output_tokens: LossCount
    """The output tokens of all the calls."""
    cost_usd: Loss
    """The cost of the calls, which is in no system's cost."""
    error: str | None
    """Why the calls are unfinished."""


def summarize_auxiliary_calls(calls: Sequence[CallRecord], *, is_simulated: bool) -> AuxiliaryCalls:
    return AuxiliaryCalls(
        models=sorted({call.model for call in calls} - {""}),
        simulated=is_simulated,
        calls=len(calls),
        failed_calls=sum(call.outcome in FALLBACK_OUTCOMES for call in calls),
        reasons=_count_failure_reasons(calls),
        input_tokens=sum(call.usage.input for call in calls),
        output_tokens=sum(call.usage.output for call in calls),
        cost_usd=sum_known([call.cost_usd for call in calls]),
        error=next((call.reason for call in calls if call.outcome == "error"), None),
    )


def summarize_calls(records: Sequence[QueryRecord], stages: Sequence[str]) -> CallSummary:
    """Summarizes the calls of one system.

    Args:
        records: One record per query.
        stages: The system, then its upstream stages, whose fallbacks and repairs count too.
    """
    records = select_run_records(records, stages[0])
    entries = [record.entries[stages[0]] for record in records]
    calls = [call for entry in entries for call in entry.ranking.calls]
    outcomes = Counter(call.outcome for call in calls)
    usages = [call.usage for call in calls]
    finished = [entry for entry in entries if not entry.ranking.error]
    latencies = [entry.latency_ms for entry in finished if entry.latency_ms is not None]
    if _has_untimed_call(records, stages):
        latencies = []  # those that are known belong to the queries that needed no call
    timed_calls = [call for call in calls if call.latency_ms is not None]
    cost = sum_known([entry.cost_usd for entry in entries])
    is_complete = entries and len(finished) == len(entries)
    return CallSummary(
        calls=len(calls),
        rounds=compute_mean(entry.ranking.rounds for entry in finished),
        outcomes=OutcomeCounts(**{outcome: outcomes[outcome] for outcome in get_args(Outcome)}),
        reasons=_count_failure_reasons(calls),
        fallback_rate=max(_compute_rate(records, stage, FALLBACK_OUTCOMES) for stage in stages),
        repair_rate=max(_compute_rate(records, stage, ("repaired",)) for stage in stages),
        fallback_query_rate=compute_mean(record.has_fallback(stages) for record in records),
        tokens=TokenCounts(
            **{kind: sum([getattr(u, kind) for u in usages]) for kind in TokenCounts.model_fields}
        ),
        estimated_calls=sum([usage.estimated for usage in usages]),
        short_counted_calls=sum(map(_is_undercounted, calls)),
        snippets=SnippetCounts(
            sent=sum([len(call.documents) for call in calls]),
            cut=sum(entry.truncated_count for entry in entries),
            withheld=sum(entry.ranking.withheld for entry in entries),
        ),
        cost_usd=cost,
        cost_per_1000_usd=1000 * cost / len(entries) if is_complete and cost is not None else None,
        latency_ms=Percentiles(**compute_percentiles(latencies)),
        waited_ms=Percentiles(**compute_percentiles([call.waited_ms for call in timed_calls])),
        load=_summarize_load([call for call in timed_calls if call.outcome != "error"]),
        models=sorted({call.model for call in calls} - {""}),
        position_wins=_count_position_wins(calls),
    )


def _count_failure_reasons(calls: Sequence[CallRecord]) -> dict[str, int]:
    """The most frequent reasons for which calls were not valid, in descending order."""
    reasons = Counter(f"{c.outcome}: {c.reason}".strip(": ") for c in calls if c.outcome != "valid")
    return dict(reasons.most_common(_MAX_REASONS))


def _has_untimed_call(records: Sequence[QueryRecord], stages: Sequence[str]) -> bool:
    rankings = (record.entries[stage].ranking for record in records for stage in stages)
    return any(call.latency_ms is None for ranking in rankings for call in ranking.calls)


def _compute_rate(records: Sequence[QueryRecord], stage: str, outcomes: Sequence[Outcome]) -> float:
    calls = [call for record in records for call in record.entries[stage].ranking.calls]
    return compute_mean([call.outcome in outcomes for call in calls]) or 0.0


def _is_undercounted(call: CallRecord) -> bool:
    """Too few input tokens indicate that the server truncated the prompt silently."""
    return 0 < call.usage.input * _MAX_CHARACTERS_PER_TOKEN < call.prompt_length


def _summarize_load(calls: Sequence[CallRecord]) -> LoadSummary | None:
    """Compares the calls at the lowest concurrency with those at the highest."""
    peak = max([call.in_flight for call in calls], default=0)
    if peak < 2:
        return None
    light_limit = max(min(call.in_flight for call in calls), peak // 4)
    light = _summarize_load_level([call for call in calls if call.in_flight <= light_limit])
    heavy = _summarize_load_level([call for call in calls if call.in_flight > peak * 3 // 4])
    return LoadSummary(
        light=light,
        heavy=heavy,
        latency_grew=heavy.p50_ms > 1.5 * light.p50_ms + 50,
        timeouts_grew=heavy.timeout_rate > light.timeout_rate + 0.2,
    )


def _summarize_load_level(calls: Sequence[CallRecord]) -> LoadLevel:
    return LoadLevel(
        in_flight=max([call.in_flight for call in calls]),
        calls=len(calls),
        p50_ms=median_low([call.latency_ms for call in calls if call.latency_ms is not None]),
        timeout_rate=sum([call.outcome == "timeout" for call in calls]) / len(calls),
    )


def _count_position_wins(calls: Sequence[CallRecord]) -> PositionWins | None:
    """How often each position was ranked first, in windows of the most frequent size."""
    wins = Counter((len(c.documents), c.winner) for c in calls if c.winner is not None)
    if not wins:
        return None
    size, call_count = Counter(size for size, _ in wins.elements()).most_common(1)[0]
    shares = [wins[size, position] / call_count for position in range(size)]
    return PositionWins(calls=call_count, shares=shares)
