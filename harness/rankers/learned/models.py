"""Trained models. Each is plain JSON data, which a result stores: a field name is a stored key."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, override

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from harness._utils.imports import import_optional
from harness.statistics.descriptive import Floats

type DcnVersion = Literal[1, 2]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    importance: list[float]  # by feature, at any scale

    @abstractmethod
    def score_features(self, features: Floats) -> Floats:
        """Returns a score for each row of `features`, in which NaN is a missing value."""


class LinearModel(Model):
    type: Literal["linear"] = "linear"
    means: list[float]
    weights: list[float]

    @override
    def score_features(self, features: Floats) -> Floats:
        return np.asarray((fill_missing(features, self.means) * self.weights).sum(axis=1))


class TreeModel(Model):
    type: Literal["trees"] = "trees"
    text: str  # in LightGBM's text format

    @cached_property
    def _booster(self) -> Any:
        return import_optional("lightgbm", "learned").Booster(model_str=self.text)

    @override
    def score_features(self, features: Floats) -> Floats:
        return np.asarray(self._booster.predict(features, num_threads=1))


class DcnModel(Model):
    type: Literal["dcn"] = "dcn"
    version: DcnVersion
    means: list[float]
    scales: list[float]
    parameters: dict[str, list[Any]]

    @cached_property
    def _arrays(self) -> dict[str, Floats]:
        return {name: np.array(values, float) for name, values in self.parameters.items()}

    @override
    def score_features(self, features: Floats) -> Floats:
        # Equal rows must tie, but a matrix product's rounding can depend on the row index.
        rows, indices = np.unique(
            normalize_features(features, self.means, self.scales), axis=0, return_inverse=True
        )
        return np.asarray(compute_dcn_scores(rows, self._arrays, self.version)[indices])


type TrainedModel = Annotated[LinearModel | TreeModel | DcnModel, Field(discriminator="type")]


class SavedModel(BaseModel):
    model_config = Model.model_config
    model: TrainedModel
    # For each feature system that gave scores, their mean standardized value at each rank.
    scores_by_rank: dict[str, list[float]]


def fill_missing(features: Floats, means: list[float]) -> Floats:
    return np.where(np.isnan(features), means, features)


def normalize_features(features: Floats, means: list[float], scales: list[float]) -> Floats:
    """Standardizes, then compresses the tails, which the cross layers would raise to a power."""
    return np.arcsinh((fill_missing(features, means) - means) / scales)


def apply_cross_layer(x0: Any, x: Any, weight: Any, bias: Any, version: DcnVersion) -> Any:
    """Version 1 is x0 (x . w) + b + x, and version 2 is x0 * (W x + b) + x."""
    if version == 1:
        return x0 * (x @ weight)[..., None] + bias + x
    return x0 * (x @ weight.T + bias) + x


def compute_dcn_scores(x0: Any, parameters: Mapping[str, Any], version: DcnVersion) -> Any:
    """Runs the cross network in parallel with one ReLU layer.

    It takes torch tensors for training, or NumPy arrays, so that serving needs no torch.
    """
    x = x0
    for weight, bias in zip(parameters["cross_weights"], parameters["cross_biases"], strict=True):
        x = apply_cross_layer(x0, x, weight, bias, version)
    hidden = (x0 @ parameters["deep_weights"] + parameters["deep_biases"]).clip(min=0)
    return x @ parameters["cross_output"] + hidden @ parameters["deep_output"]
