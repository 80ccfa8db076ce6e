"""Reads a table of logged actions for an off-policy estimate."""

from typing import Any

import numpy as np
import pandas as pd

from harness._utils.settings import validate_settings
from harness.clicks.propensities import check_probabilities
from harness.core import InputError
from harness.data.readers import Source
from harness.data.readers.cells import reject_rows
from harness.data.settings import ReaderSettings
from harness.online.tables import read_columns, read_values
from harness.statistics.off_policy import OffPolicyEstimate, estimate_policy_value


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
        values = pd.DataFrame({name: read_values(frame[name]) for name in names}, frame.index)
        check_probabilities(values[propensity])
        targets = values[target] if target else pd.Series(1 / (uniform or 1), frame.index)
        reject_rows(targets, ~targets.between(0, 1), "must be between 0 and 1")
        if np.count_nonzero(targets) < 2:
            raise ValueError("fewer than 2 logged actions have a target probability above 0")
    weights = targets / values[propensity]
    return estimate_policy_value(values[reward].to_numpy(), weights.to_numpy())
