"""Means, percentiles, agreement and the sizes of sequential looks. They need no numpy."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

type Floats = NDArray[np.float64]
Test = Literal["t", "permutation"]  # of a paired difference
ALPHA = 0.05
Z_95 = 1.959964  # two-sided
Z_POWER = 0.841621  # 80% power

FIRST_LOOK_SIZE = 30
_GROWTH_FACTOR = 1.4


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
    values: Sequence[float] | Floats, alpha: float = ALPHA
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


def compute_kappa(pairs: Sequence[tuple[Hashable, Hashable]]) -> float | None:
    """Cohen's unweighted kappa. None if both raters always give one and the same label."""
    first, second = (Counter(labels) for labels in zip(*pairs, strict=True))
    expected = sum(count * second[label] for label, count in first.items()) / len(pairs) ** 2
    observed = sum(a == b for a, b in pairs) / len(pairs)
    return (observed - expected) / (1 - expected) if expected < 1 else None


def plan_looks(total: int, multiple: int = 1) -> list[int]:
    """Growing sample sizes that end in `total`. They grow by multiples of `multiple`."""
    sizes, size = [], min(-(-FIRST_LOOK_SIZE // multiple) * multiple, 2 * FIRST_LOOK_SIZE)
    while size * 1.1 < total:  # a look just before the last would save next to nothing
        sizes.append(size)
        size += max(1, round(size * (_GROWTH_FACTOR - 1) / multiple)) * multiple
    return [*sizes, total]


def get_alpha_share(look_sizes: Sequence[int], count: int) -> float:
    """The share of the error rate that the look at `count` observations may spend.

    The last look keeps half, and the others divide the rest evenly.
    """
    if len(look_sizes) < 2:
        return 1
    return 0.5 if count >= look_sizes[-1] else 0.5 / (len(look_sizes) - 1)
