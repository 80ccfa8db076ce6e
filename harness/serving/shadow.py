"""The log of what a reranker in shadow mode would have returned. It holds no document text."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from harness.core import InputError
from harness.rankers.ranking import Ranking

_logger = logging.getLogger("harness")


class ShadowLog:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        try:  # before any call is paid for
            self._path.open("ab").close()
        except OSError as error:
            raise InputError(f"shadow_log {path}: {error.strerror}") from None

    def write_entry(
        self, request_id: object, query: str, baseline: Sequence[object], ranking: Ranking
    ) -> None:
        entry = {
            "time": datetime.now(UTC).isoformat(),
            "request_id": _convert_to_json(request_id),
            "query": query,
            "baseline": baseline,
            "order": ranking.order,
            "fell_back": ranking.fell_back,
            "skipped": ranking.is_skipped,
            "error": ranking.error,
            "latency_ms": ranking.latency_ms,
            "cost_usd": ranking.cost_usd,
        }
        try:  # one append for each line, so that processes can share the file and it can be rotated
            with self._path.open("ab", buffering=0) as file:
                file.write(json.dumps(entry, default=str).encode() + b"\n")
        except OSError as error:
            _logger.warning("cannot write shadow_log %s: %s", self._path, error.strerror)


def _convert_to_json(value: object) -> object:
    """Returns `value` if JSON can represent it, otherwise its text, or None if `str` raises."""
    with suppress(Exception):
        return json.loads(json.dumps(value, allow_nan=False, default=str))
    with suppress(Exception):
        return str(value)
    return None
