"""Fits the exploration model to click labels, with scikit-learn."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from harness._utils.imports import import_optional
from harness._utils.settings import validate_settings
from harness._utils.values import as_list
from harness.clicks.labels import ClickJudgments
from harness.clicks.logs import FEATURE_PREFIX
from harness.clicks.storage import LABELS_FILE
from harness.core import InputError
from harness.data.column_mapping import require_mapped_columns
from harness.data.readers import Source, TableSchema
from harness.data.readers.cells import read_ids, read_texts, reject_rows
from harness.data.readers.columns import to_spellings
from harness.data.settings import ReaderSettings
from harness.online.assignment import load_json, save_json
from harness.online.explorer import MAX_LABELS, ExplorationModel, Floats, hash_pair
from harness.online.tables import read_values

_MIN_LABELS = 10
_MAX_TUNING_LABELS = 300  # for the kernel's parameters, which take a factorization in each step
_THRESHOLD_QUANTILE = 0.75


def fit_explorer(
    labels: ClickJudgments | Source,
    features: str | Sequence[str],
    out: str | Path | None = None,
    *,
    min_users: int = 20,
    **options: Any,
) -> ExplorationModel:
    """Fits a Gaussian process that predicts relevance from features, for `harness.Explorer`.

    It uses at most 1,000 labels. The explorer allocates 90% of the selection probability in
    proportion to the expected improvement over the labels' upper quartile, and 10% evenly.

    Args:
        labels: The result or output directory of `judgments`, or a table with the features,
            `estimate` or `grade`, and `variance` or its inverse, `weight`.
        features: The columns that `judgments --feature` kept.
        out: The file to write. It replaces only an earlier model.
        min_users: A pair whose label has this many users is not explored again.
        **options: `columns` and `encoding`.
    """
    if out and Path(out).exists():
        try:
            load_json(ExplorationModel, out)
        except InputError:
            raise InputError(
                f"{out} is not a model, and would be lost. Choose another --out"
            ) from None
    if isinstance(labels, ClickJudgments):
        labels = labels.labels
    elif isinstance(labels, str | Path) and Path(labels).is_dir():
        labels = Path(labels, LABELS_FILE)
    names = list(dict.fromkeys(as_list(features)))
    values, seen_pairs = _read_labels(labels, names, min_users, options)
    if len(values) > MAX_LABELS:
        values = values[np.random.default_rng(0).choice(len(values), MAX_LABELS, replace=False)]
    model = _fit_model(names, values[:, 2:], values[:, 0], values[:, 1], seen_pairs)
    if out:
        save_json(model, Path(out))
    return model


def _read_labels(
    source: Source, features: Sequence[str], min_users: int, options: object
) -> tuple[Floats, frozenset[str]]:
    """Returns rows of target, variance and features, and the pairs that need no exploration."""
    feature_columns = {
        FEATURE_PREFIX + name: f"{FEATURE_PREFIX}{spelling} | {spelling}"
        for name, spelling in to_spellings(features).items()
    }
    columns = to_spellings(["variance", "weight", "query", "document_id", "users"])
    columns |= {"estimate": "estimate | grade", **feature_columns}
    schema = TableSchema("labels", columns, required=("estimate",))
    reader = validate_settings(ReaderSettings, options)
    table = reader.create_table(source, schema)
    frame = table.read_frame()
    require_mapped_columns(reader.columns, [table])
    with table.translate_errors():
        if len(frame) < _MIN_LABELS or not features:
            raise ValueError(
                f"expected at least {_MIN_LABELS} labels and 1 feature, got {len(frame)} and "
                f"{len(features)}"
            )
        if "variance" not in frame and "weight" not in frame:
            raise ValueError("there is no column variance or weight")
        spread = frame["variance" if "variance" in frame else "weight"]
        variances = read_values(table, spread)
        reject_rows(spread, variances <= 0, "must be above 0")
        values = [
            read_values(table, frame["estimate"]),
            variances if "variance" in frame else 1 / variances,
        ]
        for name in features:
            if FEATURE_PREFIX + name not in frame:
                raise ValueError(f"there is no such feature. Run judgments with --feature {name}")
            values.append(read_values(table, frame[FEATURE_PREFIX + name], allow_blank=True))
        if "users" in frame:
            frame = frame[read_values(table, frame["users"]) >= min_users]
        seen_pairs: frozenset[str] = frozenset()
        if "query" in frame and "document_id" in frame:
            queries, ids = read_texts(frame["query"]), read_ids(frame, "document_id")
            seen_pairs = frozenset(map(hash_pair, queries, ids, strict=True))
    return np.column_stack(values), seen_pairs


def _fit_model(
    features: list[str], points: Floats, targets: Floats, variances: Floats, seen: frozenset[str]
) -> ExplorationModel:
    sklearn = import_optional("sklearn", "explore")
    kernels = import_optional("sklearn.gaussian_process.kernels", "explore")
    means = pd.DataFrame(points).mean().fillna(0).to_numpy()
    points = np.where(np.isnan(points), means, points)
    scales = np.where(np.ptp(points, axis=0) > 0, points.std(axis=0), 1)
    prior_mean, target_variance = float(targets.mean()), float(targets.var()) or 1
    # The bounds keep the process uncertain far from the labels, also along a feature that hardly
    # varies among the displayed documents: the old ranker's blind spots are there.
    kernel = kernels.ConstantKernel(1, (0.25, 10)) * kernels.RBF(
        np.ones(len(features)), (0.3, 10)
    ) + kernels.WhiteKernel(0.1, (1e-3, 2))  # the relevance that the features do not explain
    sample = np.random.default_rng(0).permutation(len(points))[:_MAX_TUNING_LABELS]
    regressor = sklearn.gaussian_process.GaussianProcessRegressor(
        kernel, alpha=variances[sample] / target_variance
    )
    with warnings.catch_warnings(action="ignore", category=sklearn.exceptions.ConvergenceWarning):
        regressor.fit(
            ((points - means) / scales)[sample],
            (targets[sample] - prior_mean) / np.sqrt(target_variance),
        )
    signal, noise = regressor.kernel_.k1, regressor.kernel_.k2
    return ExplorationModel(
        features=features,
        feature_means=means.tolist(),
        length_scales=(signal.k2.length_scale * scales).tolist(),
        prior_mean=prior_mean,
        prior_variance=signal.k1.constant_value * target_variance,
        threshold=float(np.quantile(targets, _THRESHOLD_QUANTILE)),
        points=points.tolist(),
        targets=targets.tolist(),
        noise_variances=(variances + noise.noise_level * target_variance).tolist(),
        seen_pairs=seen,
    )
