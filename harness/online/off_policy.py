"""Estimates a policy's mean reward from the log of another policy, by importance weighting."""

from typing import Any, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness._utils.settings import validate_settings
from harness.clicks.logs import check_probabilities
from harness.core import InputError
from harness.data.readers import Source
from harness.data.readers.cells import reject_rows
from harness.data.settings import ReaderSettings
from harness.online.tables import read_columns, read_values
from harness.statistics.descriptive import compute_t_interval

_MIN_EFFECTIVE_SAMPLE_SIZE = 100
_MIN_DISTINCT_REWARDS = 10
_MEAN_WEIGHT_RANGE = (0.8, 1.25)


class Estimate(TypedDict):
    value: float
    standard_error: float
    ci95: list[float] | None  # None if the weights are unreliable


class OffPolicyEstimate(TypedDict):
    """A dict, which `explore off-policy --json` prints. A row's weight is its target probability
    over its logged one."""

    rows: int
    """The number of logged actions."""
    logged_reward: float
    """Their mean reward."""
    ips: Estimate
    """The mean of weight times reward, as `value`, `standard_error` and `ci95`."""
    snips: Estimate
    """The same, divided by the mean weight."""
    mean_weight: float
    """It is near 1 if the log covers the target policy's actions."""
    max_weight: float
    """The largest weight."""
    effective_sample_size: float
    """The squared sum of the weights over the sum of their squares."""
    reliable: bool
    """Whether the diagnostics pass. Otherwise there are no intervals."""
    reasons: list[str]
    """Why it is not reliable."""


def estimate_policy_value(
    rewards: NDArray[np.float64], weights: NDArray[np.float64]
) -> OffPolicyEstimate:
    """Returns IPS and SNIPS, with diagnostics of the weights.

    Args:
        rewards: The reward of each logged action; at least two.
        weights: The target policy's probability of that action over its logged propensity.
    """
    mean_weight = float(weights.mean())
    effective_size = float(weights.sum() ** 2 / (weights**2).sum())
    reasons = []
    if effective_size < _MIN_EFFECTIVE_SAMPLE_SIZE:
        reasons.append(
            f"The effective sample size is {effective_size:.0f} of {len(weights):,} rows, and "
            f"should be at least {_MIN_EFFECTIVE_SAMPLE_SIZE}."
        )
    if not _MEAN_WEIGHT_RANGE[0] <= mean_weight <= _MEAN_WEIGHT_RANGE[1]:
        reasons.append(
            f"The mean weight is {mean_weight:.3g}, and should be near 1: the propensities are "
            "wrong, or the log rarely takes actions that the target policy takes."
        )
    reward_counts = np.unique_counts(rewards[weights > 0]).counts
    if reward_counts.sum() - reward_counts.max() < _MIN_DISTINCT_REWARDS:
        reasons.append(
            f"Fewer than {_MIN_DISTINCT_REWARDS} weighted rewards differ from the most common one, "
            "so their variance cannot be estimated."
        )

    def summarize_terms(terms: NDArray[np.float64]) -> Estimate:
        return Estimate(
            value=float(terms.mean()),
            standard_error=float(terms.std(ddof=1) / np.sqrt(len(terms))),
            ci95=None if reasons else compute_t_interval(terms),
        )

    snips = (weights * rewards).mean() / mean_weight
    return OffPolicyEstimate(
        rows=len(rewards),
        logged_reward=float(rewards.mean()),
        ips=summarize_terms(weights * rewards),
        snips=summarize_terms(snips + weights * (rewards - snips) / mean_weight),  # delta method
        mean_weight=mean_weight,
        max_weight=float(weights.max()),
        effective_sample_size=effective_size,
        reliable=not reasons,
        reasons=reasons,
    )


def estimate_off_policy(
    table: Source,
    *,
    reward: str,
    propensity: str,
    target: str | None = None,
    uniform: int | None = None,
    **options: Any,
) -> OffPolicyEstimate:
    """Estimates the mean reward of a policy that was not run.

    Rows are treated as independent. The estimates are unreliable if the effective sample size is
    under 100, the mean weight is outside 0.8 to 1.25, or fewer than 10 rewards differ from the
    commonest.

    Args:
        table: A file or DataFrame with one row for each logged action.
        reward: The column of the reward.
        propensity: The column of the logging policy's probability of the action.
        target: The column of the target policy's probability of the same action.
        uniform: Instead of `target`, the number of actions among which it chooses uniformly.
        **options: `columns` and `encoding`.
    """
    if (target is None) == (uniform is None):
        raise InputError("set either target or uniform")
    if uniform is not None and uniform < 1:
        raise InputError(f"uniform must be at least 1, got {uniform}")
    names = [reward, propensity, *([target] if target else [])]
    reader, frame = read_columns(table, validate_settings(ReaderSettings, options), names)
    with reader.translate_errors():
        values = pd.DataFrame(
            {name: read_values(reader, frame[name]) for name in names}, frame.index
        )
        check_probabilities(values[propensity])
        targets = values[target] if target else pd.Series(1 / (uniform or 1), frame.index)
        reject_rows(targets, ~targets.between(0, 1), "must be between 0 and 1")
        if np.count_nonzero(targets) < 2:
            raise ValueError("fewer than 2 logged actions have a target probability above 0")
    weights = targets / values[propensity]
    return estimate_policy_value(values[reward].to_numpy(), weights.to_numpy())
