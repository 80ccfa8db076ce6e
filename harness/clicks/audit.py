"""Joins outcomes to impressions, drops and counts invalid rows, and computes boosts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from harness._utils.formatting import normalize_query
from harness._utils.values import describe_id_mismatch
from harness.clicks.logs import (
    Log,
    encode_pairs,
    find_first_indices,
    read_impressions,
    read_outcomes,
)
from harness.clicks.settings import LogSettings
from harness.core import InputError
from harness.data.column_mapping import require_mapped_columns
from harness.data.readers.cells import reject_rows
from harness.data.timestamps import SECONDS_PER_DAY, parse_timestamp

_MAX_MISTIMED_FRACTION = 0.1  # a larger fraction indicates a wrong time zone


@dataclass
class Audit:
    impressions: Log
    outcomes: Log  # `impression_line` is the index of the outcome's impression
    counts: dict[str, int] = field(default_factory=dict)
    swap_propensities: list[float] | None = None  # by position, if they were estimated from swaps

    def drop_rows(self, log: Log, reason: str, mask: Any) -> None:
        """Drops the rows in `mask`. A row is counted only under the first reason that applies."""
        mask = np.asarray(mask)
        self.counts[reason] = int(mask.sum())
        if self.counts[reason]:
            log.rows = log.rows[~mask]

    def require_events(self, event_types: list[str]) -> None:
        events = self.outcomes.rows["event"]
        if events.isin(event_types).any():
            return
        for name in ("request_id", "document_id"):
            sides = [
                (log.table.name, log.rows[name].cat.categories.tolist())
                for log in (self.outcomes, self.impressions)
            ]
            if set(sides[0][1]).isdisjoint(sides[1][1]):
                raise InputError(describe_id_mismatch(name.removesuffix("_id"), *sides))
        dropped_counts = [
            f"{reason.replace('_', ' ')}: {count:,}"
            for reason, count in self.counts.items()
            if count and "_" in reason
        ]
        raise InputError(
            f"{self.outcomes.table.name}: no {' or '.join(event_types)} event is left after the "
            f"audit. Its events: {', '.join(events.cat.categories[:10])}. Dropped: "
            f"{'; '.join(dropped_counts) or 'nothing'}. "
            "Set the event types with --click-event or, for signals, with weights"
        )


def audit_logs(settings: LogSettings, features: tuple[str, ...] = ()) -> Audit:
    """Reads and joins both logs.

    Args:
        settings: The log sources, the period and the attribution window.
        features: Additional numeric impression columns to keep.
    """
    since = (
        -np.inf if settings.since is None else parse_timestamp("since", settings.since, settings)
    )
    before = (
        np.inf if settings.before is None else parse_timestamp("before", settings.before, settings)
    )
    impressions, events = read_impressions(settings, features), read_outcomes(settings)
    require_mapped_columns(settings.columns, [impressions.table, events.table])
    audit = Audit(
        impressions, events, {"impressions": len(impressions.rows), "outcomes": len(events.rows)}
    )
    _join_outcomes(audit)
    _check_delays(audit, settings)

    def drop_impressions(reason: str, mask: Any) -> None:
        """Drops the impressions in `mask`, and their outcomes."""
        lines = impressions.rows.index[mask]
        audit.drop_rows(impressions, f"impressions_{reason}", mask)
        audit.drop_rows(events, f"outcomes_{reason}", events.rows["impression_line"].isin(lines))

    drop_impressions("unexposed", ~impressions.rows["exposed"])
    drop_impressions("without_query", impressions.rows["query"] == "")
    drop_impressions(
        "outside_period", ~impressions.rows["time"].between(since, before, inclusive="left")
    )
    audit.drop_rows(events, "outcomes_after_cutoff", events.rows["time"] >= before)
    return audit


def _join_outcomes(audit: Audit) -> None:
    impressions, events = audit.impressions, audit.outcomes
    events.rows = events.rows.sort_values("time", kind="stable")
    audit.drop_rows(events, "outcomes_repeated", events.rows["event_id"].duplicated())
    with impressions.table.translate_errors():
        requests = impressions.rows["request_id"]
        is_inconsistent = _is_inconsistent_in_group(
            requests.cat.codes.to_numpy(), impressions.rows["query"].cat.codes
        )
        reject_rows(requests, is_inconsistent, "has another query in an earlier row")
        keys = pd.Index(encode_pairs(impressions.rows, "request_id", "document_id"))
        is_duplicate = np.zeros(len(keys), bool)
        if not keys.is_unique:
            is_inconsistent = _is_inconsistent_in_group(
                pd.factorize(keys)[0], impressions.rows["position"]
            )
            reject_rows(
                impressions.rows["document_id"], is_inconsistent, "has two positions in one request"
            )
            # Among duplicates, keep an exposed impression, and then the earliest one.
            order = np.lexsort((impressions.rows["time"], ~impressions.rows["exposed"]))
            is_duplicate[order] = keys[order].duplicated()
            keys = keys.delete(np.flatnonzero(is_duplicate))
    audit.drop_rows(impressions, "impressions_repeated", is_duplicate)
    ids = pd.DataFrame(
        {
            name: events.rows[name].cat.set_categories(impressions.rows[name].cat.categories)
            for name in ("request_id", "document_id")
        }
    )
    indices = keys.get_indexer(pd.Index(encode_pairs(ids, "request_id", "document_id")))
    events.rows["impression_line"] = impressions.rows.index[indices]
    events.rows["shown_at"] = impressions.rows["time"].to_numpy()[indices]
    audit.drop_rows(events, "outcomes_without_impression", (indices < 0) | ids.isna().any(axis=1))


def _is_inconsistent_in_group(groups: Any, values: pd.Series[Any]) -> Any:
    """Returns a mask of the rows whose value differs from the first value of their group."""
    cells = values.to_numpy()
    return cells != cells[find_first_indices(groups)][groups]


def _check_delays(audit: Audit, settings: LogSettings) -> None:
    impressions, events = audit.impressions, audit.outcomes
    # Compare at the coarser resolution, so that truncation to the minute cannot make a click
    # precede its impression.
    resolution_s = max(impressions.resolution_s, events.resolution_s)
    delay = (
        events.rows["time"] // resolution_s - events.rows["shown_at"] // resolution_s
    ) * resolution_s
    is_early, is_late = delay < 0, delay > settings.window_s
    is_mixed = len(impressions.has_zone | events.has_zone) > 1 and not settings.timezone
    if is_mixed and (is_early | is_late).mean() > _MAX_MISTIMED_FRACTION:
        raise events.table.create_error(
            delay.index[is_early | is_late].min(),
            "the timestamp is outside its impression's window, and only some timestamps have a "
            'time zone. Set the zone of the others with --timezone (experiment: timezone = "...")',
        )
    audit.drop_rows(events, "outcomes_before_impression", is_early)
    audit.drop_rows(events, "outcomes_past_window", is_late[~is_early])


def compute_boosts(
    audit: Audit, weights: Mapping[str, float], half_life_days: float | None
) -> dict[str, dict[str, float]]:
    """Returns boosts by query and document ID. Only a user's latest event of each type counts.

    Args:
        audit: The audited logs.
        weights: The weight of each event type.
        half_life_days: The half-life of an event's weight, or None for no decay.
    """
    weights = {normalize_query(event): weight for event, weight in weights.items()}
    audit.require_events(list(weights))
    events = audit.outcomes.rows
    events = events.loc[events["event"].isin(weights), ["impression_line", "event", "time"]]
    impressions = audit.impressions.rows[["query", "document_id", "voter"]]
    votes = events.join(impressions, on="impression_line").drop_duplicates(
        [*impressions, "event"], keep="last"
    )
    vote_weights = votes["event"].astype(str).map(weights)
    if half_life_days:
        vote_weights *= 0.5 ** (
            (votes["time"].max() - votes["time"]) / SECONDS_PER_DAY / half_life_days
        )
    sums = vote_weights.groupby([votes["query"], votes["document_id"]], observed=True).sum()
    boosts: dict[str, dict[str, float]] = {}
    for (query, document), boost in zip(sums.index, sums.tolist(), strict=True):
        boosts.setdefault(query, {})[document] = boost
    return boosts


def find_head_queries(impressions: pd.DataFrame) -> set[str]:
    """Returns the most frequent queries, which cover half of the distinct (query, user) pairs."""
    user_queries = impressions.drop_duplicates("request_id").drop_duplicates(["query", "voter"])
    user_counts = user_queries["query"].value_counts()
    min_user_count = user_counts[user_counts.cumsum() >= user_counts.sum() / 2].iloc[0]
    return set(user_counts.index[user_counts >= max(min_user_count, 2)])
