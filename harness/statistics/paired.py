"""Paired tests and estimates, their bounds at several sample sizes, and Holm's correction."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from harness.statistics.descriptive import ALPHA, Z_95, Z_POWER, Floats, Test, compute_t_interval

_TIE_TOLERANCE = 1e-12
_PERMUTATION_COUNT = 10_000
_MIN_TIE_COUNT = 20
_MIN_EQUAL_COUNT = 6  # from which a sign test is significant
_MIN_TUNING_COUNT = 10  # a weight that is fitted to fewer observations understates the variance
_PRIOR_SQUARES = 0.5  # added to a sample's sum of squares, which is too low if most queries tie
_MAX_SAMPLE_SIZE = 10_000_000
_BISECTION_STEPS = 26


@dataclass(frozen=True)
class MeanEstimate:
    """The mean of observations that lie between -1 and 1."""

    mean: float
    variance: float  # of one observation
    count: int
    extra_variance: float = 0  # of the mean, from a source other than these observations

    @classmethod
    def from_values(cls, values: Floats) -> MeanEstimate:
        variance = float(values.var(ddof=1)) if len(values) > 1 else math.inf
        return cls(float(values.mean()), variance, len(values))

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.variance / self.count + self.extra_variance)

    def compute_bound(self, side: int, alpha: float) -> float:
        """Student's lower (`side` -1) or upper (+1) end of the two-sided 1 - `alpha` interval."""
        if self.count < 2:
            return side
        return self.mean + side * _get_t_quantile(self.count - 1, alpha) * self.standard_error

    def compute_guarded_bound(self, side: int, alpha: float) -> float:
        """The same after adding the worst possible observation, which is `side`.

        A sample that happens to lack the rare large losses has too high a mean and too low a
        variance, so that Student's bound alone fails far more often than `alpha`.
        """
        if self.count < 2:
            return side
        count, deviation = self.count + 1, side - self.mean
        variance = self.variance * (self.count - 1) / self.count + deviation**2 / count
        guarded = MeanEstimate(self.mean + deviation / count, variance, count, self.extra_variance)
        return guarded.compute_bound(side, alpha)


def compute_gaffke_bound(values: Floats, alpha: float, count: int | None = None) -> float:
    """Gaffke's one-sided 1 - `alpha` lower bound for the mean of `values` between -1 and 1.

    It is the `alpha` quantile of the mean of `values` and one more value of -1, under uniform
    Dirichlet weights, by the saddlepoint approximation of Lugannani and Rice. The extra value
    accounts for rare large losses that the sample lacks. With `count`, the result is that of a
    sample of this size with the same empirical distribution.
    """
    worst = min(-1.0, float(values.min()))
    gaps = np.append(values - worst, 0)
    weights = np.append(np.full(len(values), (count or len(values)) / len(values)), 1)
    if gaps.max() < 1e-3:
        return worst
    # Each shift > 0 is the saddlepoint of one quantile, which rises with the shift.
    low, high = -30.0, 8.0
    for _ in range(_BISECTION_STEPS):
        shift = math.exp(middle := (low + high) / 2)
        shifted = gaps + shift
        harmonic_mean = float(weights.sum() / (weights / shifted).sum())
        root = math.sqrt(max(1e-12, 2 * float((weights * np.log(shifted / harmonic_mean)).sum())))
        score = math.sqrt(max(1e-12, float((weights * (1 - harmonic_mean / shifted) ** 2).sum())))
        density = math.exp(-(root**2) / 2) / math.sqrt(2 * math.pi)
        tail = math.erfc(root / math.sqrt(2)) / 2 + density * (1 / score - 1 / root)
        low, high = (middle, high) if tail < alpha else (low, middle)
    return worst + harmonic_mean - shift


def estimate_required_count(
    estimate: MeanEstimate, threshold: float, compute_lower_bound: Callable[[int], float]
) -> int | None:
    """The sample size at which the lower bound would exceed `threshold` with 80% power, if
    `estimate` were the truth. None if no size would do.

    `compute_lower_bound` gives the bound that the same estimate would have at a sample size.
    """

    def is_sufficient(count: int) -> bool:
        margin = Z_POWER * math.sqrt(estimate.variance / count)
        return compute_lower_bound(count) - margin > threshold

    counts = range(estimate.count + 1, _MAX_SAMPLE_SIZE)
    index = bisect_left(counts, True, key=is_sufficient)
    return counts[index] if index < len(counts) else None


@lru_cache(maxsize=4096)
def _get_t_quantile(degrees_of_freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - alpha / 2))


@dataclass(frozen=True)
class PairedComparison:
    delta: float  # the mean difference
    ci95: list[float] | None
    p: float
    p_uncorrected: float
    wins: int
    ties: int
    losses: int
    resolved: bool  # p < ALPHA
    queries_needed: int | None


def run_paired_test(
    values: Floats, test: Test = "t", seed: int = 0, alpha_share: float = 1
) -> PairedComparison:
    """Runs a two-sided test that the mean of `values` is 0.

    Args:
        values: The difference within each pair, such as two systems' scores on one query.
        test: Student's paired t-test, or a sign-flip permutation test.
        seed: Seeds the permutations.
        alpha_share: The share of the error rate that this test may spend, if it is one of several
            looks at a growing sample. It widens the interval, and raises `p`.
    """
    differences = np.where(np.abs(values) < _TIE_TOLERANCE, 0.0, values)
    if len(differences) < 2 or not differences.any():
        p = 1.0
    elif test == "t" and np.ptp(differences) > _TIE_TOLERANCE:
        p = _run_t_test(MeanEstimate.from_values(differences))
    else:  # equal differences have no variance, so the t-test would give p = 0 from two queries
        p = _run_permutation_test(differences, seed)
    return PairedComparison(
        delta=float(differences.mean()),
        ci95=compute_t_interval(differences, ALPHA * alpha_share),
        p=min(1, p / alpha_share),
        p_uncorrected=p,
        wins=int((differences > 0).sum()),
        ties=int((differences == 0).sum()),
        losses=int((differences < 0).sum()),
        resolved=p < ALPHA * alpha_share,
        queries_needed=_estimate_sample_size(MeanEstimate.from_values(differences)),
    )


def compare_by_estimate(
    differences: Floats, estimate: MeanEstimate, alpha_share: float = 1
) -> PairedComparison:
    """Runs a t-test on `estimate`, which is a more precise one of the mean of `differences`."""
    comparison = run_paired_test(differences, alpha_share=alpha_share)
    is_degenerate = estimate.count < 2 or estimate.variance < _TIE_TOLERANCE**2
    p = comparison.p_uncorrected if is_degenerate else _run_t_test(estimate)
    return replace(
        comparison,
        delta=estimate.mean,
        ci95=[estimate.compute_bound(side, ALPHA * alpha_share) for side in (-1, 1)],
        p=min(1, p / alpha_share),
        p_uncorrected=p,
        resolved=p < ALPHA * alpha_share,
        queries_needed=_estimate_sample_size(estimate),
    )


def apply_holm_correction(
    comparisons: Mapping[str, PairedComparison],
) -> dict[str, PairedComparison]:
    """Returns copies of a family of comparisons, with Holm's correction applied to each `p`."""
    p_values = adjust_p_values([comparison.p for comparison in comparisons.values()])
    return {
        name: replace(
            comparison,
            p=p,
            resolved=p < ALPHA,
            queries_needed=None if p < ALPHA else comparison.queries_needed,
        )
        for (name, comparison), p in zip(comparisons.items(), p_values, strict=True)
    }


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Holm's step-down adjustment, in the order of `p_values`."""
    count = len(p_values)
    adjusted, running_max = [0.0] * count, 0.0
    for rank, index in enumerate(sorted(range(count), key=p_values.__getitem__)):
        adjusted[index] = running_max = min(1.0, max(running_max, p_values[index] * (count - rank)))
    return adjusted


def _run_t_test(estimate: MeanEstimate) -> float:
    from scipy.special import stdtr

    return float(2 * stdtr(estimate.count - 1, -abs(estimate.mean) / estimate.standard_error))


def _run_permutation_test(differences: Floats, seed: int) -> float:
    generator, observed = np.random.default_rng(abs(seed)), abs(differences.sum()) - 1e-9
    extreme_count = 0
    for _ in range(_PERMUTATION_COUNT // 100):
        signs = generator.integers(0, 2, (100, len(differences))) * 2 - 1
        extreme_count += int((np.abs(signs @ differences) >= observed).sum())
    return (1 + extreme_count) / (1 + _PERMUTATION_COUNT)


def _estimate_sample_size(estimate: MeanEstimate) -> int | None:
    """The number of queries that detects a difference of this size with 80% power."""
    if estimate.count < 2 or abs(estimate.mean) < _TIE_TOLERANCE:
        return None
    size = estimate.variance * ((Z_95 + Z_POWER) / estimate.mean) ** 2
    return max(math.ceil(size) + 2, 2 * estimate.count)  # the current size was not enough


def estimate_corrected_mean(
    values: Floats, predictions: Floats, other_predictions: Floats
) -> MeanEstimate:
    """Prediction-powered inference, with the weight of PPI++ (Angelopoulos et al., 2023).

    Args:
        values: The true values of a random sample of the units.
        predictions: A model's values for the same units. They may be biased in any way.
        other_predictions: Its values for the remaining units.
    """
    count, other_count = len(values), len(other_predictions)
    if other_count < 2:
        return MeanEstimate.from_values(values)
    variance = float(np.concatenate([predictions, other_predictions]).var(ddof=1))
    if not values.any():
        # The sample can miss the few units that are not 0, and its interval would have no width.
        return replace(MeanEstimate.from_values(values), extra_variance=variance / count)
    if count < _MIN_TUNING_COUNT:
        return MeanEstimate.from_values(values)
    covariance = np.cov(values, predictions, ddof=0)[0, 1]
    slope = covariance / ((1 + count / other_count) * variance) if variance > 1e-18 else 0
    weight = float(np.clip(slope, 0, 1))
    residuals = values - weight * predictions
    return MeanEstimate(
        mean=float(residuals.mean() + weight * other_predictions.mean()),
        variance=float(residuals.var(ddof=1)),
        count=count,
        extra_variance=weight**2 * float(other_predictions.var(ddof=1)) / other_count,
    )


def add_known_values(estimate: MeanEstimate, unit_count: int, values: Floats) -> MeanEstimate:
    """The stratified mean over the `unit_count` units of `estimate`, and the known `values`."""
    if not len(values):
        return estimate
    total_count = unit_count + len(values)
    share = unit_count / total_count
    # It covers the variance within `values`, and that of the two strata's sizes.
    all_values = np.concatenate([np.full(unit_count, estimate.mean), values])
    return MeanEstimate(
        mean=float(all_values.mean()),
        variance=share**2 * estimate.variance,
        count=estimate.count,
        extra_variance=share**2 * estimate.extra_variance + float(all_values.var()) / total_count,
    )


@dataclass(frozen=True)
class Difference:
    """One system minus another, on the queries that both have."""

    values: Floats  # by query; under an audit, by audited query
    alpha: float = ALPHA  # the error rate of the bounds
    corrected: MeanEstimate | None = None  # by an audit
    can_reverse: Callable[[], bool] = lambda: False  # through unjudged documents; it is slow

    @cached_property
    def estimate(self) -> MeanEstimate:
        return self.corrected or MeanEstimate.from_values(self.values)

    @cached_property
    def lower(self) -> float:
        return self.compute_lower_bound(self.estimate.count)

    @property
    def upper(self) -> float:
        # A few equal differences give an interval of no width, which shows nothing.
        min_count = _MIN_EQUAL_COUNT if self.estimate.mean else _MIN_TIE_COUNT
        is_degenerate = self.estimate.variance < _TIE_TOLERANCE and self.estimate.count < min_count
        return 1 if is_degenerate else self.estimate.compute_bound(1, self.alpha)

    @property
    def padded_error(self) -> float:
        """The standard error, enlarged for small samples."""
        return math.sqrt(self.estimate.standard_error**2 + _PRIOR_SQUARES / self.estimate.count**2)

    def run_test(self, test: Test, seed: int = 0, alpha_share: float = 1) -> PairedComparison:
        """Runs a two-sided test. The arguments are those of `run_paired_test`."""
        if self.corrected:
            return compare_by_estimate(self.values, self.corrected, alpha_share)
        return run_paired_test(self.values, test, seed, alpha_share)

    def is_shown_above(self, threshold: float) -> bool:
        # The first test follows from the second, and is much faster.
        mean, error = self.estimate.mean, self.estimate.standard_error
        return mean - error > threshold and self.lower > threshold

    def compute_lower_bound(self, count: int) -> float:
        """The lower bound, had `count` queries given the same estimate."""
        if not (estimate := self.corrected):
            return compute_gaffke_bound(self.values, self.alpha, count)
        # Gaffke's bound cannot use the judge's predictions, so it only caps Student's. That one
        # alone is too high for rare total losses once `alpha` is divided over several systems.
        scale = math.sqrt(estimate.variance / max(float(self.values.var(ddof=1)), _TIE_TOLERANCE))
        values = estimate.mean + (self.values - self.values.mean()) * min(1, scale)
        return min(
            replace(estimate, count=count).compute_guarded_bound(-1, self.alpha),
            compute_gaffke_bound(values, self.alpha, count),
        )
