"""Examination propensities: from settings, the log, random swaps or the position-based model."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import optimize, sparse

from harness.clicks.audit import Audit
from harness.clicks.logs import check_probabilities
from harness.clicks.manifest import PositionBias
from harness.clicks.settings import LabelSettings
from harness.data.readers.cells import reject_rows
from harness.statistics.descriptive import Floats

_MIN_SWAP_CLICKS = 30  # for each position; with fewer, its propensity is mostly noise

_MAX_POSITION = 100  # lower positions share its propensity
_PRIOR_SD = 0.5  # of a log propensity
_MAX_SEPARATED_SD = 0.25  # with a larger posterior SD, the prior has over 1/4 of the precision
_PRIOR_CLICKS = 5  # shrinks each position's click rate towards the overall rate


def read_propensities(audit: Audit, settings: LabelSettings, clicks: Floats) -> Floats:
    """Returns the examination probability of each impression.

    Args:
        audit: The audited logs. An estimate from swaps is stored in it.
        settings: Supplies `propensity`, which precedes the log's column, which precedes swaps.
        clicks: The click weight of each impression.
    """
    rows = audit.impressions.rows
    with audit.impressions.table.translate_errors():
        if settings.propensity:
            by_position = list(settings.propensity)
            reason = f"--propensity has length {len(by_position)}"
        elif _has_values(rows, "unswapped_position") and not _has_values(rows, "propensity"):
            by_position = audit.swap_propensities = _estimate_swap_propensities(rows, clicks)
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


def _estimate_swap_propensities(rows: pd.DataFrame, clicks: Floats) -> list[float]:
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
        if click_count < _MIN_SWAP_CLICKS or not (top_rate > 0 and lower_rate > 0):
            raise ValueError(
                f"too few swaps of positions 1 and {k} to estimate a propensity: they have "
                f"{click_count:g} clicks, and need {_MIN_SWAP_CLICKS}, with clicks at both "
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


def _has_values(rows: pd.DataFrame, name: str) -> bool:
    return name in rows and bool(rows[name].notna().any())


class PositionModel(NamedTuple):
    """P(click) = the position's propensity * the document's attraction. Only a document that was
    shown at several positions for one query separates the two factors."""

    positions: NDArray[np.intp]  # the positions in the log, ascending
    propensities: Floats  # relative to the top position
    is_confounded: NDArray[np.bool_]

    def get_propensities(self, positions: NDArray[Any]) -> Floats:
        return np.asarray(np.interp(positions, self.positions, self.propensities))

    def summarize_bias(self) -> PositionBias:
        return {
            "positions": self.positions.tolist(),
            "propensities": self.propensities.tolist(),
            "confounded_positions": self.positions[self.is_confounded].tolist(),
        }


def fit_position_model(
    pair_indices: NDArray[Any], positions: NDArray[Any], weights: Floats, clicks: Floats
) -> PositionModel:
    """Returns the maximum a posteriori propensities. Each argument has one value per impression.

    Args:
        pair_indices: The index of the (query, document) pair.
        positions: The position, from 1.
        weights: The weight of the impression; 0 excludes it.
        clicks: The click weight.
    """
    cells = (pair_indices, np.minimum(positions, _MAX_POSITION))
    view_counts, click_counts = (sparse.csr_array((v, cells)) for v in (weights, weights * clicks))
    seen_positions = np.flatnonzero(view_counts.sum(axis=0))
    view_counts, click_counts = view_counts[:, seen_positions], click_counts[:, seen_positions]
    prior_means = _compute_prior_means(view_counts.sum(axis=0), click_counts.sum(axis=0))
    is_informative = ((view_counts > 0).sum(axis=1) > 1) & (click_counts.sum(axis=1) > 0)
    log_propensities, variances = _maximize_posterior(
        view_counts[is_informative], click_counts[is_informative], prior_means
    )
    # Rounded, so that floating-point summation order cannot change a grade.
    propensities = np.exp(log_propensities).round(4).clip(0.0001, 1)
    return PositionModel(seen_positions, propensities, variances > _MAX_SEPARATED_SD**2)


def _compute_prior_means(view_counts: Floats, click_counts: Floats) -> Floats:
    """Attributes half of the decrease in log click rate to position, and half to relevance.

    Attributing all of it to position would assume that the logged ranker was random, and
    attributing none gives the raw click rate. The midpoint minimizes the worst-case error.
    """
    if not click_counts.any():
        return np.zeros(len(view_counts))
    pooled_views = view_counts + _PRIOR_CLICKS * view_counts.sum() / click_counts.sum()
    rates = optimize.isotonic_regression(
        (click_counts + _PRIOR_CLICKS) / pooled_views, weights=pooled_views, increasing=False
    ).x
    return np.asarray(np.log(rates / rates[0]) / 2)


def _maximize_posterior(
    view_counts: Any, click_counts: Any, prior_means: Floats
) -> tuple[Floats, Floats]:
    """Returns the log propensities and their variances, from sparse pair-by-position counts.

    Given a pair's click count, its clicks are multinomial over positions, in proportion to views
    times propensity. Its attraction cancels, so it needs no prior that could bias the result.
    """
    pair_clicks, position_clicks = click_counts.sum(axis=1), click_counts.sum(axis=0)
    precision = _PRIOR_SD**-2

    def compute_loss(offsets: Floats) -> tuple[float, Floats]:
        logs = prior_means + np.append(0, offsets)  # the top position is the reference
        examinations = view_counts @ np.exp(logs)
        loss = pair_clicks @ np.log(examinations) - position_clicks @ logs
        gradient = (pair_clicks / examinations) @ view_counts * np.exp(logs) - position_clicks
        return loss + precision * offsets @ offsets / 2, gradient[1:] + precision * offsets

    def compute_hessian(offsets: Floats) -> Floats:
        examinations = view_counts * np.exp(prior_means + np.append(0, offsets))
        shares = examinations / examinations.sum(axis=1)[:, None]
        expected_clicks = shares * pair_clicks[:, None]
        information = np.diag(expected_clicks.sum(axis=0)) - (shares.T @ expected_clicks).toarray()
        return np.asarray(information[1:, 1:] + precision * np.eye(len(offsets)))

    offsets = np.zeros(len(prior_means) - 1)
    variances = offsets + _PRIOR_SD**2
    if len(pair_clicks):
        offsets = optimize.minimize(
            compute_loss, offsets, jac=True, hess=compute_hessian, method="trust-exact"
        ).x
        variances = np.linalg.inv(compute_hessian(offsets)).diagonal()
    return prior_means + np.append(0, offsets), np.append(0, variances)
