"""Applies a click model, to estimate relevance and a grade for each (query, document) pair."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.clicks.audit import Audit
from harness.clicks.logs import FEATURE_PREFIX
from harness.clicks.manifest import ClippingEffect
from harness.clicks.normalization import normalize_query
from harness.clicks.observations import Estimate, Observations
from harness.clicks.position_bias import FloatArray
from harness.clicks.propensities import read_propensities
from harness.clicks.selection import select_model
from harness.clicks.settings import LabelSettings
from harness.core import InputError


def estimate_labels(
    audit: Audit, settings: LabelSettings
) -> tuple[pd.DataFrame, str, dict[str, object]]:
    """Returns the labels, the model's name and its manifest keys. Adds its counts to `audit`."""
    rows = audit.impressions.rows
    observations = Observations(rows, *_compute_clicks(audit, settings))
    model = settings.model
    details: dict[str, object] = {"clipping": None}
    if model in ("auto", "pbm"):
        position_model = observations.fit_positions()
        details["position_bias"] = position_model.summarize_bias()
    if model == "auto":
        model, details["model_selection"] = select_model(rows, observations, settings.prior)
    if model == "sdbn":
        estimate = observations.estimate_sdbn(settings.prior)
    elif model == "pbm":
        estimate = observations.estimate_pbm(settings.prior, position_model)
    else:
        estimate, details["clipping"] = _estimate_ips(audit, observations, settings)
    row_weights, user_counts = observations.compute_row_weights(), estimate.user_counts
    viewer_counts = observations.sum_by_pair(row_weights)
    labels = observations.pairs.assign(
        position=observations.sum_by_pair(row_weights * observations.positions) / viewer_counts,
        click_rate=observations.sum_by_pair(row_weights * observations.clicks) / viewer_counts,
        estimate=estimate.mean.round(9),
        grade=assign_grades(estimate.mean, settings),
        weight=(1 / estimate.variance).round(6),
        users=user_counts.astype(int),
        clicks=estimate.click_counts,
    )
    for name in (FEATURE_PREFIX + feature for feature in settings.features):
        # Use the first impression: a later value may reflect the clicks behind the label.
        first_indices = (
            pd.Series(rows["time"].to_numpy()).groupby(observations.pair_indices).idxmin()
        )
        labels[name] = rows[name].to_numpy()[first_indices]
    audit.counts["pairs_never_examined"] = int((user_counts == 0).sum())
    audit.counts["pairs_below_min_users"] = int(
        ((user_counts > 0) & (user_counts < settings.min_users)).sum()
    )
    labels = labels[user_counts >= settings.min_users]
    if labels.empty:
        raise InputError(f"no document was examined by {settings.min_users} users (--min-users)")
    return labels.sort_values(["query", "document_id"], ignore_index=True), model, details


def _estimate_ips(
    audit: Audit, observations: Observations, settings: LabelSettings
) -> tuple[Estimate, ClippingEffect | None]:
    clicks, sum_by_pair = observations.clicks, observations.sum_by_pair
    row_weights = observations.compute_row_weights()
    user_counts, click_counts = sum_by_pair(row_weights), sum_by_pair(row_weights * clicks)
    propensities = read_propensities(audit, settings, clicks)
    click_weights = np.minimum(1 / propensities, settings.clip or np.inf)
    mean = sum_by_pair(row_weights * clicks * click_weights) / user_counts
    # The rate is smoothed: the observed rate of an unclicked document has variance 0.
    prior_clicks, prior_skips = settings.prior
    examinations = sum_by_pair(row_weights * propensities)
    rate = (
        (np.minimum(click_counts, examinations) + prior_clicks)
        / (examinations + prior_clicks + prior_skips)
    )[observations.pair_indices] * propensities
    variance = sum_by_pair(row_weights * click_weights**2 * rate * (1 - rate)) / user_counts**2
    estimate = Estimate(mean, variance, user_counts, click_counts)
    if not settings.clip:
        return estimate, None
    unclipped_mean = sum_by_pair(row_weights * clicks / propensities) / user_counts
    return estimate, {
        "clicks_clipped": int(((clicks > 0) & (1 / propensities > settings.clip)).sum()),
        "largest_weight": float((1 / propensities[clicks > 0]).max(initial=0)),
        "mean_estimate": float(mean.mean()),
        "mean_estimate_unclipped": float(unclipped_mean.mean()),
        "grades_changed": int(
            (assign_grades(mean, settings) != assign_grades(unclipped_mean, settings)).sum()
        ),
    }


def assign_grades(estimates: FloatArray, settings: LabelSettings) -> NDArray[np.intp]:
    """Returns the number of thresholds that each estimate reaches."""
    return np.digitize(estimates.round(9), settings.thresholds)


def _compute_clicks(audit: Audit, settings: LabelSettings) -> tuple[FloatArray, NDArray[np.int32]]:
    """Returns each impression's click weight, and the last clicked position of its request."""
    log, rows = audit.outcomes, audit.impressions.rows
    event_types = list(map(normalize_query, settings.click_events))
    audit.require_events(event_types)
    audit.drop_rows(log, "outcomes_not_clicks", ~log.rows["event"].isin(event_types))
    if settings.quick_return_s and log.rows["dwell_s"].isna().all():
        raise InputError(f"{log.table.name}: --quick-return-s needs clicks with a dwell_s")
    is_quick_return = log.rows["dwell_s"].to_numpy() < (settings.quick_return_s or -np.inf)
    indices, clicks = rows.index.searchsorted(log.rows["impression_line"]), np.zeros(len(rows))
    np.maximum.at(clicks, indices, np.where(is_quick_return, settings.quick_return_weight, 1))
    requests = rows["request_id"].cat.codes.to_numpy()
    last_click_position = np.zeros(int(requests.max()) + 1, np.int32)
    np.maximum.at(last_click_position, requests[indices], rows["position"].to_numpy()[indices])
    request_count = int(np.count_nonzero(np.bincount(requests)))
    audit.counts |= {
        "clicks": len(indices),
        "quick_returns": int(is_quick_return.sum()),
        "requests": request_count,
        "requests_without_click": request_count - int(np.count_nonzero(last_click_position)),
    }
    return clicks, last_click_position[requests]
