"""Compares two independent groups of users: Welch's test, the delta method and CUPED."""

import math
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

from harness.statistics.descriptive import ALPHA, Floats

_POWER = 0.8
_MAX_LEVERAGE = 1 - 1e-6
_ROUNDING_ERROR = 1e-12  # a smaller relative spread counts as constant


class Ratio(NamedTuple):
    """A metric as sum(numerators) / sum(denominators), with one element for each user."""

    numerators: Floats
    denominators: Floats


class ArmComparison(TypedDict):
    control: float
    treatment: float
    delta: float
    ci95: list[float] | None  # None if the metric is constant in each arm, after CUPED
    p: float


def compute_users_per_arm(variance: float, effect: float) -> int:
    """Returns the sample size at which a two-sided t-test detects `effect` with `_POWER`."""
    # Beyond 2, the normal approximation would give too few users for a t-test.
    standardized_effect = min(abs(effect) / math.sqrt(variance), 2)
    critical_z = float(stats.norm.isf(ALPHA / 2))
    z_score = optimize.brentq(
        lambda z: stats.norm.sf([critical_z - z, critical_z + z]).sum() - _POWER, 0, 10
    )
    total_count: int = math.ceil((2 * z_score / standardized_effect) ** 2)
    return math.ceil(total_count / 2 + critical_z**2 / 4)  # Guenther's correction, from z to t


def compute_sample_ratio_p(control_count: int, treatment_count: int, share: float) -> float:
    """The chi-square test that users enter the treatment with probability `share`."""
    counts = np.array([control_count, treatment_count])
    return float(stats.chisquare(counts, counts.sum() * np.array([1 - share, share])).pvalue)


def compare_arms(
    metric: Ratio, is_treated: NDArray[np.bool_], covariate: Ratio | None = None
) -> ArmComparison:
    """Runs Welch's test of treatment minus control.

    Args:
        metric: The metric. Its denominators must have a positive sum in each arm.
        is_treated: The arm of each user.
        covariate: A metric from before the assignment, for CUPED.
    """
    masks = ~is_treated, is_treated

    def split_arms(ratio: Ratio) -> list[Floats]:
        return [_compute_pseudo_values(Ratio(ratio[0][mask], ratio[1][mask])) for mask in masks]

    arms = split_arms(metric)
    control, treatment = (float(values.mean()) for values in arms)
    noise_floor = _ROUNDING_ERROR * max(abs(control), *(float(values.std()) for values in arms))
    if covariate and max(values.std() for values in arms) > noise_floor:
        arms = _adjust_for_covariate(arms, split_arms(covariate))
    delta = float(arms[1].mean() - arms[0].mean())
    comparison = ArmComparison(control=control, treatment=treatment, delta=delta, ci95=None, p=1.0)
    if max(values.std() for values in arms) > noise_floor:
        counts = np.array([len(values) for values in arms])
        variances = np.array([values.var(ddof=1) for values in arms]) / counts
        degrees_of_freedom = 1 / ((variances / variances.sum()) ** 2 / (counts - 1)).sum()
        null_distribution = stats.t(degrees_of_freedom, scale=math.sqrt(variances.sum()))
        margin = float(null_distribution.isf(ALPHA / 2))
        comparison["ci95"] = [delta - margin, delta + margin]
        comparison["p"] = float(2 * null_distribution.sf(abs(delta)))
    return comparison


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


def _adjust_for_covariate(arms: list[Floats], covariates: list[Floats]) -> list[Floats]:
    """Returns each arm's values minus their regression on the covariate, with one pooled slope.

    The slope overfits the most active users, so the residuals get the same leverage correction.
    """
    pooled_covariates = np.concatenate(covariates)
    if pooled_covariates.std() <= _ROUNDING_ERROR * abs(pooled_covariates.mean()):
        return arms
    deviations = [values - pooled_covariates.mean() for values in covariates]
    sum_of_squares = sum(x @ x for x in deviations)
    pooled_mean = np.concatenate(arms).mean()
    slope = (
        sum(x @ (y - pooled_mean) for x, y in zip(deviations, arms, strict=True)) / sum_of_squares
    )
    adjusted_arms = []
    for x, y in zip(deviations, arms, strict=True):
        residuals = y - slope * x
        leverage = np.minimum(x**2 / sum_of_squares, _MAX_LEVERAGE)
        corrected = (residuals - residuals.mean()) / (1 - leverage)
        adjusted_arms.append(residuals.mean() + corrected - corrected.mean())
    return adjusted_arms
