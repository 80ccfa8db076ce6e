"""Trains a linear RankNet, a Deep & Cross Network or LambdaMART."""

import threading
from collections.abc import Sequence
from types import ModuleType
from typing import override

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt
from scipy.special import expit

from harness._utils.imports import check_installed, import_optional
from harness.rankers.learned.models import (
    DcnModel,
    DcnVersion,
    LinearModel,
    TrainedModel,
    TreeModel,
    compute_dcn_scores,
    fill_missing,
    normalize_features,
)
from harness.rankers.learned.ranker import Examples, LearnedSettings
from harness.rankers.protocols import Ranker
from harness.rankers.settings import BuildContext
from harness.statistics.descriptive import Floats

_CROSS_LAYER_COUNT = 2  # gives products of up to three features
_HIDDEN_UNIT_COUNT = 16
_BATCH_SIZE = 512  # pairs
_LEARNING_RATE = 0.03  # of the first step; it decays linearly to 0
_training_lock = threading.Lock()  # torch's thread count is shared by the process


class RankNetSettings(LearnedSettings):
    """A linear learned ranker, trained on pairs of documents."""

    steps: PositiveInt = 200
    """The number of training steps."""

    @override
    def fit_model(self, queries: Sequence[Examples]) -> TrainedModel:
        features = np.concatenate([query.features for query in queries])
        means = np.ma.masked_invalid(features).mean(axis=0).filled(0).tolist()
        features, (pairs, pair_weights) = fill_missing(features, means), _create_pairs(queries)
        differences = features[pairs[:, 0]] - features[pairs[:, 1]]
        scale = np.sqrt(np.average(differences**2, axis=0, weights=pair_weights))
        scale[scale == 0] = 1
        differences, weights = differences / scale, np.zeros(len(scale))
        for _ in range(self.steps):
            # At this scale the curvature is at most 1/4 for each feature, so no step overshoots.
            weights = take_gradient_step(weights, differences, pair_weights, 4 / len(scale))
        return LinearModel(
            importance=np.abs(weights).tolist(), means=means, weights=(weights / scale).tolist()
        )


def take_gradient_step(
    weights: Floats, differences: Floats, pair_weights: Floats, step_size: float
) -> Floats:
    """A row of `differences` is a better document's features minus a worse one's."""
    errors = expit(-differences @ weights)
    return np.asarray(
        weights + step_size * (pair_weights * errors) @ differences / pair_weights.sum()
    )


def _create_pairs(queries: Sequence[Examples]) -> tuple[NDArray[np.intp], Floats]:
    """Returns (better, worse) indices into the concatenated examples, and each pair's weight."""
    offsets = np.cumsum([0, *(len(query.grades) for query in queries[:-1])])
    pairs = np.concatenate(
        [
            np.argwhere(query.grades[:, None] > query.grades) + offset
            for query, offset in zip(queries, offsets, strict=True)
        ]
    )
    # A weight is 1 / variance, and the variances of two labels add up in their difference.
    variances = 1 / np.concatenate([query.weights for query in queries])
    return pairs, 1 / variances[pairs].sum(axis=1)


class DcnSettings(RankNetSettings):
    """A Deep & Cross Network: two cross layers in parallel with 16 ReLU units, which can learn
    products of features. It trains on RankNet's loss, and needs the extra `local`."""

    version: DcnVersion = 2
    """The form of a cross layer: 1 is `x0 (x · w) + b + x`, and 2 is `x0 ⊙ (Wx + b) + x`."""

    @override
    def build_ranker(self, context: BuildContext) -> Ranker:
        check_installed("torch", "local")  # before any call is paid for
        return super().build_ranker(context)

    @override
    def fit_model(self, queries: Sequence[Examples]) -> DcnModel:
        """Uses one thread: on tensors this small, more only wait for each other."""
        torch = import_optional("torch", "local")
        with _training_lock:
            thread_count = torch.get_num_threads()
            torch.set_num_threads(1)
            try:
                return self._train_network(torch, queries)
            finally:
                torch.set_num_threads(thread_count)

    def _train_network(self, torch: ModuleType, queries: Sequence[Examples]) -> DcnModel:
        features = np.concatenate([query.features for query in queries])
        observed = np.ma.masked_invalid(features)
        means = observed.mean(axis=0).filled(0).tolist()
        scales = [scale or 1.0 for scale in observed.std(axis=0).filled(0).tolist()]
        inputs = torch.from_numpy(normalize_features(features, means, scales))
        rng = np.random.default_rng(0)  # not torch's generator, which is shared between threads
        parameters = {
            name: torch.tensor(values, requires_grad=True)
            for name, values in self._initialize_parameters(len(means), rng).items()
        }
        optimizer = torch.optim.Adam(parameters.values(), _LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.steps)
        pairs, pair_weights = _create_pairs(queries)
        batches = rng.choice(pairs, (self.steps, _BATCH_SIZE), p=pair_weights / pair_weights.sum())
        for batch in torch.from_numpy(batches):
            better, worse = compute_dcn_scores(inputs[batch], parameters, self.version).T
            optimizer.zero_grad()
            torch.nn.functional.softplus(worse - better).mean().backward()
            optimizer.step()
            schedule.step()
        scores = compute_dcn_scores(inputs.requires_grad_(), parameters, self.version)
        (gradients,) = torch.autograd.grad(scores.sum(), inputs)
        return DcnModel(
            # The factor is 0 for a constant feature, whose weights were never trained.
            importance=(gradients.abs().mean(0) * inputs.std(0)).tolist(),
            version=self.version,
            means=means,
            scales=scales,
            parameters={name: values.tolist() for name, values in parameters.items()},
        )

    def _initialize_parameters(
        self, feature_count: int, rng: np.random.Generator
    ) -> dict[str, Floats]:
        """The cross weights are small, so that the network starts close to a linear model."""
        cross_shape = (_CROSS_LAYER_COUNT, feature_count)
        weight_shape = cross_shape if self.version == 1 else (*cross_shape, feature_count)
        scale = feature_count**-0.5
        return {
            "cross_weights": rng.normal(0, 0.1 * scale, weight_shape),
            "cross_biases": np.zeros(cross_shape),
            "cross_output": np.zeros(feature_count),
            "deep_weights": rng.normal(0, scale, (feature_count, _HIDDEN_UNIT_COUNT)),
            "deep_biases": np.zeros(_HIDDEN_UNIT_COUNT),
            "deep_output": np.zeros(_HIDDEN_UNIT_COUNT),
        }


class LambdaMartSettings(LearnedSettings):
    """A learned ranker of gradient-boosted trees. It needs the extra `learned`."""

    trees: PositiveInt = 100
    """The number of trees."""
    leaves: int = Field(default=7, ge=2, le=10_000)
    """The maximum number of leaves in a tree."""
    learning_rate: PositiveFloat = 0.05
    """The shrinkage of each tree's contribution."""
    min_leaf: PositiveInt = 20
    """The minimum number of documents in a leaf."""

    @override
    def build_ranker(self, context: BuildContext) -> Ranker:
        import_optional("lightgbm", "learned")  # before any call is paid for
        return super().build_ranker(context)

    @override
    def fit_model(self, queries: Sequence[Examples]) -> TreeModel:
        lightgbm = import_optional("lightgbm", "learned")
        features, grades, weights = map(np.concatenate, zip(*queries, strict=True))
        gains, labels = np.unique(grades, return_inverse=True)
        parameters = {
            "objective": "lambdarank",
            "label_gain": gains.tolist(),  # linear, like the metrics' gain
            "num_leaves": self.leaves,
            "learning_rate": self.learning_rate,
            "min_data_in_leaf": self.min_leaf,
            "feature_pre_filter": False,
            "num_threads": 1,  # the same trees on every machine
            "force_col_wise": True,
            "verbosity": -1,
        }
        group_sizes = [len(query.grades) for query in queries]
        data = lightgbm.Dataset(
            features, labels, weight=weights / weights.mean(), group=group_sizes
        )
        booster = lightgbm.train(parameters, data, self.trees)
        return TreeModel(
            importance=booster.feature_importance("gain").tolist(), text=booster.model_to_string()
        )
