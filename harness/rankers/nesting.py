"""Tells a `python` system about the calls that its function makes to `harness.rerank`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from harness.rankers.ranking import Ranking, sum_known

# No other system runs at the same time, so process-wide counters are enough. Unlike a context
# variable, they also see the calls that the function makes in threads of its own.
_started_count = _simulated_count = 0
_rankings: ContextVar[list[Ranking]] = ContextVar("rankings")  # of the current query


def record_ranking_start() -> None:
    global _started_count
    _started_count += 1


def get_started_count() -> int:
    return _started_count


def get_simulated_count() -> int:
    return _simulated_count


def record_ranking(ranking: Ranking, *, is_simulated: bool) -> None:
    global _simulated_count
    _simulated_count += is_simulated
    _rankings.get([]).append(ranking)


@contextmanager
def collect_rankings() -> Iterator[list[Ranking]]:
    """The list receives each result of `harness.rerank` in this context."""
    rankings: list[Ranking] = []
    with _rankings.set(rankings):
        yield rankings


def merge_rankings(output: Ranking, rankings: Sequence[Ranking]) -> Ranking:
    """The order of `output`, with the calls of all `rankings`, as if they ran in sequence."""
    return replace(
        output,
        calls=[call for ranking in rankings for call in ranking.calls],
        rounds=sum(ranking.rounds for ranking in rankings),
        latency_ms=sum_known([ranking.latency_ms for ranking in rankings]),
        cost_usd=sum_known([ranking.cost_usd for ranking in rankings]),
        error=next((ranking.error for ranking in rankings if ranking.error), output.error),
        is_late=any(ranking.is_late for ranking in rankings),
    )
