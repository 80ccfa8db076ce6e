"""Compares two independent groups of users, with tea-tasting."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy.stats import chisquare
from tea_tasting import Mean
from tea_tasting.aggr import Aggregates

from harness.statistics.descriptive import ALPHA, Z_95

POWER = 0.8
_MAX_LEVERAGE = 1 - 1e-6
type Floats = NDArray[np.float64]


class Ratio(NamedTuple):
    """A metric as sum(numerators) / sum(denominators), with one element for each user."""

    numerators: Floats
    denominators: Floats


class ArmComparison(TypedDict):
    control: float
    treatment: float
    delta: float
    ci95: list[float] | None  # None if the metric is constant in each arm
    p: float


def compute_users_per_arm(variance: float, effect: float) -> int:
    """Returns the sample size at which a two-sided t-test detects `effect` with `POWER`."""
    # The library's solver finds no root if the smallest sample already has that power.
    standardized_effect = min(abs(effect) / math.sqrt(variance), 2)
    metric = Mean("y", effect_size=standardized_effect, alpha=ALPHA, power=POWER, use_t=False)
    solutions = metric.solve_power_from_aggregates(Aggregates(2, {"y": 1}, {"y": 1}), "n_obs")
    # Guenther's correction of the z-test's size: scipy's noncentral t is NaN far in its tail.
    return math.ceil(int(solutions[0].n_obs) / 2 + Z_95**2 / 4)


def compute_sample_ratio_p(control_count: int, treatment_count: int, share: float) -> float:
    """The chi-square test that users enter the treatment with probability `share`."""
    counts = np.array([control_count, treatment_count])
    return float(chisquare(counts, counts.sum() * np.array([1 - share, share])).pvalue)


def compare_arms(
    metric: Ratio, is_treated: NDArray[np.bool_], covariate: Ratio | None = None
) -> ArmComparison:
    """Runs Welch's test of treatment minus control.

    Args:
        metric: The metric. Its denominators must have a positive sum in each arm.
        is_treated: The arm of each user.
        covariate: A metric from before the assignment, for CUPED.
    """
    ratios = [metric, covariate] if covariate else [metric]
    arms = [
        np.array([_compute_pseudo_values(Ratio(y[mask], x[mask])) for y, x in ratios])
        for mask in (~is_treated, is_treated)
    ]
    control, treatment = (float(values[0].mean()) for values in arms)
    scale = max(float(values[0].std()) for values in arms)
    if scale <= 1e-12 * abs(control):
        return ArmComparison(
            control=control, treatment=treatment, delta=treatment - control, ci95=None, p=1.0
        )
    # The library also computes a relative effect, which overflows if a mean is near 0.
    offset = 10 * (scale + abs(control) + abs(treatment))
    result = Mean("y", "x" if covariate else None, confidence_level=1 - ALPHA).analyze_aggregates(
        *_aggregate_arms(arms, offset)
    )
    ci95 = [float(result.effect_size_ci_lower), float(result.effect_size_ci_upper)]
    is_defined = math.isfinite(result.pvalue)  # not if the covariate explains the whole metric
    return ArmComparison(
        control=control,
        treatment=treatment,
        delta=float(result.effect_size),
        ci95=ci95 if is_defined else None,
        p=result.pvalue if is_defined else 1.0,
    )


def _compute_pseudo_values(ratio: Ratio) -> Floats:
    """Returns one value for each user, whose mean is the ratio and whose variance is its own.

    This is the delta method with the jackknife's leverage correction. A very active user pulls
    the ratio towards their own rate, so that the uncorrected variance is too small.
    """
    numerators, denominators = ratio
    if not (total := denominators.sum()):
        return np.zeros(len(numerators))
    value = numerators.sum() / total
    leverage = np.minimum(denominators / total, _MAX_LEVERAGE)
    correction = (1 - 1 / len(numerators)) / (1 - leverage)  # 1 for equal denominators
    residuals = (numerators - value * denominators) / denominators.mean() * correction
    return np.asarray(value + residuals - residuals.mean())


def _aggregate_arms(arms: list[Floats], offset: float) -> Iterator[Aggregates]:
    """Each arm has a row for the metric `y`, and optionally one for the covariate `x`."""
    pooled = np.hstack(arms)
    x_deviations = pooled[-1] - pooled[-1].mean()
    x_squares = x_deviations @ x_deviations if len(pooled) > 1 else 0
    for values in arms:
        y, x = values[0], values[-1]
        (y_variance, covariance), (_, x_variance) = np.cov(y, x).tolist()
        if x_squares:  # CUPED's slope also overfits the most active users: correct it likewise
            residuals = y - x * (x_deviations @ pooled[0]) / x_squares
            leverage = np.minimum((x - pooled[-1].mean()) ** 2 / x_squares, _MAX_LEVERAGE)
            corrected = (residuals - residuals.mean()) / (1 - leverage)
            y_variance += float(corrected.var(ddof=1) - residuals.var(ddof=1))
        means = {"y": float(y.mean()) + offset, "x": float(x.mean())}
        variances = {"y": y_variance, "x": x_variance}
        yield Aggregates(len(y), means, variances, {("x", "y"): covariance})
