"""The click models: their fit, their selection, and the grade of each (query, document) pair."""

from copy import copy
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness._utils.formatting import normalize_query
from harness.clicks.audit import Audit
from harness.clicks.logs import FEATURE_PREFIX, encode_pairs
from harness.clicks.manifest import ClippingEffect, ModelSelection
from harness.clicks.propensities import PositionModel, fit_position_model, read_propensities
from harness.clicks.settings import LabelSettings
from harness.core import InputError
from harness.statistics.descriptive import Floats

type Prior = tuple[float, float]  # pseudo-counts of clicks and skips


# The grade thresholds and the prior suit a log in which this share of requests has a click.
_MIN_CLICKED_SHARE = 0.5

MIN_HELD_OUT_REQUESTS = 20  # with a click; with fewer, the comparison is mostly noise
_HELD_OUT_MODULUS = 5  # one request in 5 is held out


class Estimate(NamedTuple):
    """The attraction of each pair, and the evidence for it."""

    mean: Floats
    variance: Floats
    user_counts: Floats
    click_counts: Floats


class Observations:
    """The clicks of each impression. One user's impressions of a pair have a total weight of 1."""

    def __init__(
        self, rows: pd.DataFrame, clicks: Floats, last_click_positions: NDArray[np.int32]
    ) -> None:
        self.clicks, self.last_click_positions = clicks, last_click_positions
        self.positions = rows["position"].to_numpy()
        self.pair_indices, keys = pd.factorize(encode_pairs(rows, "query", "document_id"))
        voters = rows["voter"].to_numpy()
        self._vote_indices = pd.factorize(self.pair_indices * (int(voters.max()) + 1) + voters)[0]
        query, document = np.divmod(keys, len(rows["document_id"].cat.categories))
        self.pairs = pd.DataFrame(
            {
                "query": rows["query"].cat.categories[query],
                "document_id": rows["document_id"].cat.categories[document],
            }
        )

    @property
    def is_clicked(self) -> NDArray[np.bool_]:
        """A request's last click counts even if `quick_return_weight` is 0."""
        return np.asarray((self.clicks > 0) | (self.positions == self.last_click_positions))

    def binarize_clicks(self) -> Self:
        """Returns a copy in which a quick return counts as a full click."""
        observations = copy(self)
        observations.clicks = self.is_clicked.astype(float)
        return observations

    def compute_row_weights(self, is_included: Any = True) -> Floats:
        """Returns weights that sum to 1 over the included rows of each user and pair."""
        is_included = np.broadcast_to(is_included, self._vote_indices.shape)
        return np.asarray(
            is_included
            / np.maximum(np.bincount(self._vote_indices, is_included), 1)[self._vote_indices]
        )

    def sum_by_pair(self, values: Floats) -> Floats:
        # Rounded, so that floating-point summation order cannot change a grade.
        return np.asarray(np.bincount(self.pair_indices, values).round(9), float)

    def estimate_sdbn(self, prior: Prior, is_included: Any = True) -> Estimate:
        """Counts a document as examined if it is at or above the last click of its request."""
        is_examined = self.positions <= self.last_click_positions
        return self._estimate_attraction(self.compute_row_weights(is_included & is_examined), prior)

    def estimate_satisfaction(self, is_included: Any) -> Floats:
        """Returns SDBN's probability that a click on each pair is the last of its request."""
        weights = self.compute_row_weights(is_included & self.is_clicked)
        last_counts = self.sum_by_pair(weights * (self.positions == self.last_click_positions))
        return (last_counts + 1) / (self.sum_by_pair(weights) + 2)

    def fit_positions(self, is_included: Any = True) -> PositionModel:
        weights = self.compute_row_weights(is_included)
        return fit_position_model(self.pair_indices, self.positions, weights, self.clicks)

    def estimate_pbm(self, prior: Prior, model: PositionModel, is_included: Any = True) -> Estimate:
        """Counts each impression as a fraction of an examination: its position's propensity."""
        weights = self.compute_row_weights(is_included)
        propensities = model.get_propensities(self.positions)
        return self._estimate_attraction(weights, prior, propensities, self.estimate_engagement())

    def estimate_engagement(self) -> float:
        """Returns the share of requests that count as examined: 1, unless few have a click.

        Clicks identify attraction only up to this factor. Left at 1, it would give every document
        of a log with a low click rate the grade 0.
        """
        clicked_share = np.average(
            self.last_click_positions > 0, weights=self.compute_row_weights()
        )
        return min(1.0, round(float(clicked_share), 6) / _MIN_CLICKED_SHARE) or 1.0

    def _estimate_attraction(
        self,
        weights: Floats,
        prior: Prior,
        propensities: Floats | float = 1,
        engagement: float = 1,
    ) -> Estimate:
        """Returns the mean and variance of the Beta posterior."""
        user_counts, click_counts, examinations = (
            self.sum_by_pair(weights * values) for values in (1, self.clicks, propensities)
        )
        # The prior counts impressions at the pair's own positions. Counted as whole examinations,
        # it would outweigh the evidence at low positions, and rank unclicked documents there first.
        scale = np.divide(
            examinations, user_counts, np.ones(len(self.pairs)), where=user_counts > 0
        )
        total = np.maximum(examinations * engagement, click_counts) + scale * sum(prior)
        mean = (click_counts + scale * prior[0]) / total
        variance = mean * (1 - mean) / (total + 1)
        return Estimate(mean, variance, user_counts, click_counts)


def _select_model(
    rows: pd.DataFrame, observations: Observations, prior: Prior
) -> tuple[Literal["sdbn", "pbm"], ModelSelection]:
    """Returns the model with the higher held-out likelihood, and the evidence for the choice.

    SDBN ignores requests without a click, so both likelihoods are conditional on a click.

    Args:
        rows: The audited impressions.
        observations: The clicks on those impressions.
        prior: The pseudo-counts of clicks and skips.
    """
    requests = rows["request_id"].cat
    # Hashing the ID makes the split independent of row order.
    hashes = pd.util.hash_array(requests.categories.to_numpy(object), categorize=False)
    is_training = (hashes % _HELD_OUT_MODULUS > 0)[requests.codes]
    is_test = ~is_training & (observations.last_click_positions > 0)
    request_indices = pd.factorize(requests.codes[is_test])[0]

    def sum_by_request(values: Floats) -> Floats:
        return np.asarray(np.bincount(request_indices, values), float)

    # A user's requests for one query share one vote, so that a bot cannot select the model.
    row_weights = observations.compute_row_weights(is_test)[is_test]
    request_weights = sum_by_request(row_weights) / np.bincount(request_indices)
    request_count = round(request_weights.sum())
    if request_count < MIN_HELD_OUT_REQUESTS or not is_training.any():
        return "sdbn", {"held_out_requests": request_count, "log_likelihood": None}

    pairs, positions = observations.pair_indices[is_test], observations.positions[is_test]
    offsets = positions - observations.last_click_positions[is_test]
    is_clicked = observations.is_clicked[is_test]

    def compute_bernoulli_logs(probabilities: Floats) -> Floats:
        return np.log(np.where(is_clicked, probabilities, 1 - probabilities))

    def average_given_click(log_likelihoods: Floats, probabilities: Floats) -> float:
        any_click = -np.expm1(sum_by_request(np.log1p(-probabilities)))
        mean = np.average(log_likelihoods - np.log(any_click), weights=request_weights)
        return round(float(mean), 6)

    binary = observations.binarize_clicks()
    position_model = binary.fit_positions(is_training)
    estimate = binary.estimate_pbm(prior, position_model, is_training)
    probabilities = estimate.mean[pairs] * position_model.get_propensities(positions)
    # The engagement sets the scale of the grades, and is not fitted, so other scales are tried.
    engagement = binary.estimate_engagement()
    factors = np.unique(np.linspace(engagement, 2 - engagement, 7))  # only 1, at full engagement
    rescaled = (np.minimum(probabilities * factor, probabilities.max()) for factor in factors)
    pbm = max(average_given_click(sum_by_request(compute_bernoulli_logs(p)), p) for p in rescaled)

    attraction = binary.estimate_sdbn(prior, is_training).mean[pairs]
    satisfaction = binary.estimate_satisfaction(is_training)[pairs]
    logs = compute_bernoulli_logs(attraction)
    # After an earlier click the user continued. After the last, they stopped or skipped the rest.
    continued = np.log1p(-satisfaction) * (is_clicked & (offsets < 0))
    stopped = -np.expm1(sum_by_request(np.log1p(-satisfaction) * (is_clicked & (offsets == 0))))
    skipped = (1 - stopped) * np.exp(sum_by_request(logs * (offsets > 0)))
    sdbn = average_given_click(
        sum_by_request(logs * (offsets <= 0) + continued) + np.log(stopped + skipped), attraction
    )
    return "pbm" if pbm > sdbn else "sdbn", {
        "held_out_requests": request_count,
        "log_likelihood": {"sdbn": sdbn, "pbm": pbm},
    }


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
        model, details["model_selection"] = _select_model(rows, observations, settings.prior)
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
        grade=_assign_grades(estimate.mean, settings),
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
            (_assign_grades(mean, settings) != _assign_grades(unclipped_mean, settings)).sum()
        ),
    }


def _assign_grades(estimates: Floats, settings: LabelSettings) -> NDArray[np.intp]:
    """Returns the number of thresholds that each estimate reaches."""
    return np.digitize(estimates.round(9), settings.thresholds)


def _compute_clicks(audit: Audit, settings: LabelSettings) -> tuple[Floats, NDArray[np.int32]]:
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
