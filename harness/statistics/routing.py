"""Threshold rules that select the queries to rerank, and their cross-validation."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.statistics.cutoff import FOLD_COUNT
from harness.statistics.descriptive import Floats, compute_t_interval

# Each fold's rule depends on the other folds' gains, which doubles the variance of the mean if the
# signal is uninformative.
_INTERVAL_FACTOR = math.sqrt(2)


class Rule(NamedTuple):
    sign: int  # 1 routes the signals at or below the threshold; -1, those at or above it
    threshold: float

    def select_queries(self, signals: Floats) -> NDArray[np.bool_]:
        return self.sign * signals <= self.sign * self.threshold


def fit_rule(signals: Floats, gains: Floats, target_share: float) -> Rule:
    """Of the rules nearest to `target_share` at each end of the signal's range, the one that
    gains more over random routing."""
    rules, centered_gains = [], gains - gains.mean()
    for sign in (1, -1):
        thresholds, counts = np.unique(sign * signals, return_counts=True)
        # The last threshold would route every query.
        shares = counts.cumsum()[: max(1, len(counts) - 1)] / len(signals)
        rules.append(Rule(sign, float(sign * thresholds[np.abs(shares - target_share).argmin()])))
    return max(rules, key=lambda rule: centered_gains[rule.select_queries(signals)].sum())


def route_held_out(
    signals: Floats, gains: Floats, folds: NDArray[np.int64], target_share: float
) -> NDArray[np.bool_]:
    """Routes each fold by a rule that was fitted on the other folds."""
    is_routed = np.zeros(len(signals), bool)
    for is_held_out in (folds == fold for fold in range(FOLD_COUNT)):
        rule = fit_rule(signals[~is_held_out], gains[~is_held_out], target_share)
        is_routed[is_held_out] = rule.select_queries(signals[is_held_out])
    return is_routed


def compute_advantage_interval(is_routed: NDArray[np.bool_], gains: Floats) -> list[float] | None:
    """The 95% interval of the mean gain over random routing of the same share."""
    advantages = (is_routed - is_routed.mean()) * (gains - gains.mean())
    mean = advantages.mean()
    return compute_t_interval(mean + _INTERVAL_FACTOR * (advantages - mean))
