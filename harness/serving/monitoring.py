"""A reranker's circuit breaker and counters. Both are safe across threads."""

import threading
import time
from collections import Counter

from harness.rankers.ranking import Ranking

CIRCUIT_OPEN_MESSAGE = "the circuit breaker is open"
_COUNTER_NAMES = ("queries", "reranked", "skipped", "fallbacks", "late", "errors", "blocked")


class Monitor:
    """After `failure_limit` consecutive failed queries the circuit opens, and only one trial query
    passes in each cooldown. A reply that is invalid or rejected is no failure: one document can
    cause that."""

    def __init__(self, failure_limit: int, cooldown_s: float) -> None:
        self._failure_limit, self._cooldown_s = failure_limit, cooldown_s
        self._lock = threading.Lock()
        self._failure_count, self._next_trial_time = 0, 0.0
        self._counts = Counter(dict.fromkeys((*_COUNTER_NAMES, "calls"), 0))

    @property
    def is_circuit_open(self) -> bool:
        return self._failure_count >= self._failure_limit

    def admit_query(self, deadline_ms: float) -> bool:
        """A trial holds the next one back until its own deadline has passed."""
        with self._lock:
            if not self.is_circuit_open:
                return True
            if time.monotonic() < self._next_trial_time:
                return False
            self._next_trial_time = time.monotonic() + deadline_ms / 1000 + self._cooldown_s
            return True

    def record_ranking(self, ranking: Ranking, *, has_raised: bool) -> None:
        """A backend's failure is a result. An exception (`has_raised`) comes from other code, such
        as the `when` predicate, so it neither opens nor closes the circuit."""
        is_blocked = ranking.error == CIRCUIT_OPEN_MESSAGE
        has_only_timeouts = {call.outcome for call in ranking.calls} == {"timeout"}
        # Without a call, such a query is no evidence that the backend has recovered.
        is_trivial = ranking.is_skipped or len(ranking.order) < 2 or bool(ranking.withheld)
        flags = {
            "queries": True,
            "reranked": not (ranking.fell_back or ranking.is_skipped),
            "skipped": ranking.is_skipped and not ranking.fell_back,
            "fallbacks": ranking.fell_back,
            "late": ranking.is_late,
            "errors": bool(ranking.error) and not (ranking.is_late or is_blocked),
            "blocked": is_blocked,
        }
        with self._lock:
            self._counts.update(flags | {"calls": len(ranking.calls)})
            if is_blocked:
                return
            if has_raised:
                self._next_trial_time = 0
            elif ranking.error or has_only_timeouts:
                self._failure_count += 1
                self._next_trial_time = time.monotonic() + self._cooldown_s
            elif ranking.calls or not is_trivial:
                self._failure_count = 0
            else:
                self._next_trial_time = 0

    def get_counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)
