"""Aggregates the trials of the order probe, and the calls of any probe."""

from collections.abc import Iterable, Iterator, Sequence

from harness.analysis.records import SystemQueryRecord
from harness.analysis.summary import (
    OrderSummary,
    ProbeCalls,
)
from harness.rankers.ranking import CallTotals, Ranking, sum_known
from harness.statistics.descriptive import (
    compute_mean,
    compute_ratio,
    compute_t_interval,
)


def summarize_order(entries: Sequence[SystemQueryRecord]) -> OrderSummary:
    """Summarizes one system's order probe. If any trial failed, only its calls are reported."""
    all_trials = [entry.order_trial for entry in entries if entry.order_trial]
    calls = sum_call_totals([trial.totals for trial in all_trials])
    trials = [] if calls.error else all_trials
    rankings = [entry.ranking for entry in entries if not entry.ranking.error]
    excesses = [t.sensitivity - (t.noise or 0) for t in trials if t.sensitivity is not None]
    reversal_changes = [(t.quality["reversed"] or 0) - (t.quality["given"] or 0) for t in trials]
    return OrderSummary(
        sensitivity=_compute_known_mean(trial.sensitivity for trial in trials),
        noise=_compute_known_mean(trial.noise for trial in trials),
        queries=len(trials),
        given=_compute_known_mean(trial.quality["given"] for trial in trials),
        reversed=_compute_known_mean(trial.quality["reversed"] for trial in trials),
        shuffled=_compute_known_mean(trial.quality["shuffled"] for trial in trials),
        excess_ci95=compute_t_interval(excesses),
        reversal_ci95=compute_t_interval(reversal_changes),
        copy_rate=compute_mean(copy for ranking in rankings for copy in _iter_copies(ranking)),
        **dict(calls),
    )


def _iter_copies(ranking: Ranking) -> Iterator[bool]:
    """For each call that ranked its snippets, whether they kept the order in which they were sent.

    A pair is sent in both orders, so only its winner is informative.
    """
    indices = {document: index for index, document in enumerate(ranking.order)}
    for call in ranking.calls:
        if call.winner is not None and len(call.documents) > 1:
            is_unchanged = list(call.documents) == sorted(call.documents, key=indices.__getitem__)
            yield call.winner == 0 and (is_unchanged or len(call.documents) == 2)


def sum_call_totals(totals: Sequence[CallTotals]) -> ProbeCalls:
    call_count = sum(total.calls for total in totals)
    return ProbeCalls(
        calls=call_count,
        fallback_rate=compute_ratio(sum(total.fallbacks for total in totals), call_count),
        cost_usd=sum_known([total.cost_usd for total in totals]),
        error=next((total.error for total in totals if total.error), None),
    )


def _compute_known_mean(values: Iterable[float | None]) -> float | None:
    return compute_mean(value for value in values if value is not None)
