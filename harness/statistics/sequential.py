"""Confidence bounds that stay valid when a mean is tested at several sample sizes."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from harness.statistics.descriptive import Z_POWER

_MAX_SAMPLE_SIZE = 10_000_000


@dataclass(frozen=True)
class MeanEstimate:
    """The mean of observations that lie between -1 and 1."""

    mean: float
    variance: float  # of one observation
    count: int
    extra_variance: float = 0  # of the mean, from a source other than these observations

    @classmethod
    def from_values(cls, values: NDArray[np.float64]) -> MeanEstimate:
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


def estimate_required_count(estimate: MeanEstimate, threshold: float, alpha: float) -> int | None:
    """The sample size at which the mean would be shown above `threshold` (by the guarded bound) or
    below it, four times in five, if the estimate were the truth. None if no size would do."""
    if estimate.count < 2:
        return None
    count = estimate.count
    while (count := math.ceil(count * 1.05)) <= _MAX_SAMPLE_SIZE:
        margin = Z_POWER * math.sqrt(estimate.variance / count)
        low = replace(estimate, mean=estimate.mean - margin, count=count)
        high = replace(estimate, mean=estimate.mean + margin, count=count)
        if (
            low.compute_guarded_bound(-1, alpha) > threshold
            or high.compute_bound(1, alpha) < threshold
        ):
            return count
    return None


@lru_cache(maxsize=4096)
def _get_t_quantile(degrees_of_freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 1 - alpha / 2))
