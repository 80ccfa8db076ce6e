"""What a reranker records of its queries: circuit breakers, counters and the shadow log."""

import json
import logging
import os
import stat
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from harness.core import InputError
from harness.rankers.ranking import Ranking

_CIRCUIT_OPEN_MESSAGE = "the circuit breaker is open"
_COUNTER_NAMES = ("queries", "reranked", "skipped", "fallbacks", "late", "errors", "blocked")
_logger = logging.getLogger("harness")


@dataclass
class _Circuit:
    failure_count: int = 0  # consecutive
    next_trial_time: float = 0
    ends_query: bool = True  # no stage ran after its last failure


class Monitor:
    """Each stage has a circuit, which opens after `failure_limit` consecutive failures. One trial
    query then passes in each cooldown. A reply that is invalid or rejected is no failure: one
    document can cause that."""

    def __init__(self, stage_names: Iterable[str], failure_limit: int, cooldown_s: float) -> None:
        self._failure_limit, self._cooldown_s = failure_limit, cooldown_s
        self._lock = threading.Lock()
        self._circuits = {name: _Circuit() for name in stage_names}
        self._counts = Counter(dict.fromkeys((*_COUNTER_NAMES, "calls"), 0))

    @property
    def is_circuit_open(self) -> bool:
        return any(c.failure_count >= self._failure_limit for c in self._circuits.values())

    def block_stages(self, deadline_ms: float) -> dict[str, Ranking]:
        """The results of the stages that a new query may not call. Each stands for the stage's
        last failure, so that later stages run only if they did then. A trial holds the next one
        back until its own deadline has passed."""
        blocked = {}
        with self._lock:
            for name, circuit in self._circuits.items():
                if circuit.failure_count < self._failure_limit:
                    continue
                if (now := time.monotonic()) >= circuit.next_trial_time:
                    circuit.next_trial_time = now + deadline_ms / 1000 + self._cooldown_s
                    continue
                is_late = not circuit.ends_query
                blocked[name] = Ranking([], error=_CIRCUIT_OPEN_MESSAGE, is_late=is_late)
                if circuit.ends_query:
                    break
        return blocked

    def record_stages(self, rankings: Mapping[str, Ranking | None]) -> None:
        """Takes the results of a query's started stages, in order. None stands for an exception.
        A backend's failure is a result, so an exception comes from other code, such as the `when`
        predicate, and neither opens nor closes a circuit."""
        with self._lock:
            for name, ranking in rankings.items():
                circuit = self._circuits[name]
                if not ranking:
                    circuit.next_trial_time = 0
                elif ranking.error == _CIRCUIT_OPEN_MESSAGE:
                    continue
                elif ranking.error or {call.outcome for call in ranking.calls} == {"timeout"}:
                    circuit.failure_count += 1
                    circuit.next_trial_time = time.monotonic() + self._cooldown_s
                    circuit.ends_query = name == list(rankings)[-1]
                elif ranking.calls or not _is_trivial(ranking):
                    circuit.failure_count = 0
                else:
                    circuit.next_trial_time = 0

    def record_query(self, ranking: Ranking) -> None:
        is_blocked = ranking.error == _CIRCUIT_OPEN_MESSAGE
        flags = {
            "queries": True,
            "reranked": not (ranking.fell_back or ranking.is_skipped),
            "skipped": ranking.is_skipped and not ranking.fell_back,
            "fallbacks": ranking.fell_back,
            "late": ranking.is_late and not is_blocked,
            "errors": ranking.has_failed and not is_blocked,
            "blocked": is_blocked,
        }
        with self._lock:
            self._counts.update(flags | {"calls": len(ranking.calls)})

    def get_counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)


def _is_trivial(ranking: Ranking) -> bool:
    """Without a call, such a result is no evidence that the backend has recovered."""
    return ranking.is_skipped or len(ranking.order) < 2 or bool(ranking.withheld)


class ShadowLog:
    """The rankings that shadow mode did not return. The log holds no document text."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        try:  # before any call is paid for
            self._append_bytes(b"")
        except OSError as error:
            raise InputError(f"shadow_log {path}: {error.strerror}") from None

    def write_entry(
        self, request: Mapping[str, object], baseline: Sequence[object], ranking: Ranking
    ) -> None:
        """`request` is the result of `describe_request`."""
        entry = {
            **request,
            "baseline": baseline,
            "order": ranking.order,
            "fell_back": ranking.fell_back,
            "skipped": ranking.is_skipped,
            "error": ranking.error,
            "latency_ms": ranking.latency_ms,
            "cost_usd": ranking.cost_usd,
        }
        if ranking.scores:
            entry["scores"] = list(map(_convert_to_json, ranking.scores))
        if ranking.returned_count is not None:
            entry["returned_count"] = ranking.returned_count
        try:
            self._append_bytes(json.dumps(entry, default=str).encode() + b"\n")
        except OSError as error:
            _logger.warning("cannot write shadow_log %s: %s", self._path, error.strerror)

    def _append_bytes(self, content: bytes) -> None:
        """Opens the file for each line, so that processes can share it and it can be rotated.
        The lines hold query text, so an existing file loses its group and world permissions."""
        with open(self._path, "ab", buffering=0, opener=partial(os.open, mode=0o600)) as file:
            mode = os.fstat(file.fileno()).st_mode
            if stat.S_ISREG(mode) and mode & 0o077:
                os.fchmod(file.fileno(), 0o600)
            file.write(content)


def describe_request(
    request_id: object,
    query: str,
    snippets: object,
    tenant: object,
    groups: object,
    query_fields: Mapping[str, object] | None,
) -> dict[str, object]:
    """The part of a shadow log's line that is known on arrival. The values are copies, since the
    caller may change its objects before the line is written."""
    request = {
        "time": datetime.now(UTC).isoformat(),
        "request_id": _convert_to_json(request_id),
        "query": query,
        "tenant": _convert_to_json(tenant),
        "groups": _convert_to_json(groups),
        "query_fields": {str(k): _convert_to_json(v) for k, v in (query_fields or {}).items()},
    }
    if isinstance(snippets, list | tuple) and any(isinstance(item, str) for item in snippets):
        request["ids_are_indices"] = True
    return request


def _convert_object(value: object) -> object:
    """A set of groups or a numpy array becomes a list, and any other object its text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Set):
        return sorted(value, key=str)
    return list(value) if isinstance(value, Collection) and type(value) is not bytes else str(value)


def _convert_to_json(value: object) -> object:
    """Returns `value` if JSON can represent it, otherwise its text, or None if `str` raises."""
    with suppress(Exception):
        return json.loads(json.dumps(value, allow_nan=False, default=_convert_object))
    with suppress(Exception):
        return str(value)
    return None
