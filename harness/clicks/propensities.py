"""Examination propensities: from the settings, from the log, or estimated from random swaps."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.clicks.audit import Audit
from harness.clicks.settings import LabelSettings
from harness.data.readers.cells import reject_rows

MIN_SWAP_CLICKS = 30  # for each position; with fewer, its propensity is mostly noise


def read_propensities(
    audit: Audit, settings: LabelSettings, clicks: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Returns the examination probability of each impression.

    Args:
        audit: The audited logs. An estimate from swaps is stored in it.
        settings: Its `propensity` takes precedence over the log's column, and that over swaps.
        clicks: The click weight of each impression.
    """
    rows = audit.impressions.rows
    with audit.impressions.table.translate_errors():
        if settings.propensity:
            by_position = list(settings.propensity)
            reason = f"--propensity has length {len(by_position)}"
        elif has_swaps(rows) and not _has_values(rows, "propensity"):
            by_position = audit.swap_propensities = estimate_swap_propensities(rows, clicks)
            reason = f"the swaps end at position {len(by_position)}. Set --propensity"
        elif "propensity" in rows:
            check_probabilities(rows["propensity"])
            return rows["propensity"].to_numpy()
        else:
            raise ValueError(
                "IPS needs a propensity column, --propensity 1,0.5,... by position, or random "
                "swaps in an unswapped_position column"
            )
        positions = rows["position"]
        reject_rows(positions, positions > len(by_position), f"has no propensity: {reason}")
        return np.asarray(np.array(by_position)[positions - 1])


def has_swaps(rows: pd.DataFrame) -> bool:
    return _has_values(rows, "unswapped_position")


def estimate_swap_propensities(rows: pd.DataFrame, clicks: NDArray[np.float64]) -> list[float]:
    """Returns the propensity of each position, relative to position 1.

    A random swap shows the documents ranked at 1 and at k at both positions, so their relevance
    cancels in the ratio of their click rates.

    Args:
        rows: The impressions. Those without an `unswapped_position` were not randomized.
        clicks: The click weight of each impression.
    """
    cells = pd.Series(clicks, rows.index).groupby([rows["unswapped_position"], rows["position"]])
    rates, counts = cells.mean().to_dict(), cells.sum().to_dict()
    propensities = [1.0]
    for k in range(2, int(rows["unswapped_position"].max()) + 1):
        click_count = counts.get((1, k), 0) + counts.get((k, 1), 0)
        top_rate, lower_rate = (
            rates.get((1, position), np.nan) + rates.get((k, position), np.nan)
            for position in (1, k)
        )
        if click_count < MIN_SWAP_CLICKS or not (top_rate > 0 and lower_rate > 0):
            raise ValueError(
                f"too few swaps of positions 1 and {k} to estimate a propensity: they have "
                f"{click_count:g} clicks, and need {MIN_SWAP_CLICKS}, with clicks at both "
                "positions. Log more requests, or set --propensity"
            )
        propensities.append(min(1.0, float(f"{lower_rate / top_rate:.4g}")))
    return propensities


def summarize_randomization(audit: Audit) -> dict[str, object]:
    """Returns the manifest's optional keys, for a log with exploration or swaps."""
    rows = audit.impressions.rows
    summary: dict[str, object] = {}
    if audit.swap_propensities:
        summary["swap_propensities"] = audit.swap_propensities
    if "selection_propensity" in rows:
        propensities = rows.loc[rows["explored"], "selection_propensity"].dropna()
        with audit.impressions.table.translate_errors():
            check_probabilities(propensities)
        if len(propensities):
            summary["min_selection_propensity"] = float(propensities.min())
    return summary


def check_probabilities(column: pd.Series[float]) -> None:
    """Raises LineError for the first value that cannot be a propensity."""
    reject_rows(column, ~column.between(0, 1, inclusive="right"), "must be above 0 and at most 1")


def _has_values(rows: pd.DataFrame, name: str) -> bool:
    return name in rows and bool(rows[name].notna().any())
