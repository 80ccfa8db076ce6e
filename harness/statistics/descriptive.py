"""Means, percentiles and their intervals."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # a saved result loads without numpy
    import numpy as np
    from numpy.typing import NDArray

Test = Literal["t", "permutation"]  # of a paired difference
ALPHA = 0.05
Z_95 = 1.959964  # two-sided
Z_POWER = 0.841621  # 80% power


def compute_mean(values: Iterable[float]) -> float | None:
    items = list(values)
    return math.fsum(items) / len(items) if items else None


def compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def compute_percentiles(values: Iterable[float]) -> dict[str, float | None]:
    """Nearest rank: always a value that occurred."""
    ordered = sorted(values)
    return {
        f"p{p}": ordered[-(-p * len(ordered) // 100) - 1] if ordered else None for p in (50, 95, 99)
    }


def compute_t_interval(
    values: Sequence[float] | NDArray[np.float64], alpha: float = ALPHA
) -> list[float] | None:
    """Student's 1 - `alpha` interval of the mean."""
    import numpy as np
    from scipy.special import stdtrit

    if len(values) < 2:
        return None
    error = np.std(values, ddof=1) / math.sqrt(len(values))
    half_width = stdtrit(len(values) - 1, 1 - alpha / 2) * error
    return [float(np.mean(values) - half_width), float(np.mean(values) + half_width)]


def compute_wilson_interval(successes: float, trials: float) -> list[float] | None:
    """The 95% interval of a rate."""
    if not trials:
        return None
    z2 = Z_95**2
    half_width = Z_95 * math.sqrt(successes * (trials - successes) / trials + z2 / 4)
    return [
        min(1.0, max(0.0, (successes + z2 / 2 + s * half_width) / (trials + z2))) for s in (-1, 1)
    ]
