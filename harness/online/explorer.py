"""Randomizes a capped share of result pages, to learn what the ranker's own pages cannot show."""

import logging
import math
import random
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, model_validator

from harness._utils.filesystem import create_private_directory
from harness._utils.formatting import normalize_query
from harness._utils.hashing import hash_texts, hash_values
from harness._utils.settings import Settings, validate_settings
from harness.core import InputError
from harness.online.assignment import JsonSource, load_json

if TYPE_CHECKING:
    from harness.data.readers import Source

_BETS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.7)  # small ones detect small drops, large ones large drops
_THRESHOLD = 100_000

type Floats = NDArray[np.float64]
type Features = Mapping[str, float | None]
MAX_LABELS = 1000  # exact inference takes cubic time

type Group = Literal["control", "explore", "swap"]
_GROUP_COLUMN = "exploration_group"
_UNIFORM_SHARE = 0.1  # bounds every candidate's propensity from below, for off-policy estimates
_logger = logging.getLogger(__name__)


class GuardrailMonitor:
    """A betting CUSUM test that the treated mean is below (1 - `max_drop`) times the control's.

    Each bet's wealth is a supermartingale until that is true, and is floored at 1, so that a long
    healthy period does not delay detection. An outcome of 0 leaves it unchanged.

    Args:
        odds: The probability that a request is treated, over that of being a control.
        max_drop: The largest acceptable relative decrease.
    """

    def __init__(self, odds: float, max_drop: float) -> None:
        self._control_weight = odds * (1 - max_drop)
        self._wealths = [1.0] * len(_BETS)
        self.has_failed = False

    def add_outcome(self, value: float, is_treated: bool) -> None:
        """Adds an outcome between 0 and 1. A failure is permanent."""
        if self.has_failed:
            return
        payoff = value * (-1 if is_treated else self._control_weight) / max(1, self._control_weight)
        self._wealths = [
            max(1, wealth * (1 + bet * payoff))
            for wealth, bet in zip(self._wealths, _BETS, strict=True)
        ]
        self.has_failed = max(self._wealths) >= _THRESHOLD


class ExplorationModel(Settings):
    """A Gaussian process with an RBF kernel. Its field names are the keys of the model file."""

    features: list[str] = Field(min_length=1)
    feature_means: list[float]  # they replace missing values
    length_scales: list[PositiveFloat]  # in the features' units
    prior_mean: float
    prior_variance: PositiveFloat
    threshold: float  # the relevance that a candidate should improve on
    points: list[list[float]] = Field(min_length=1, max_length=MAX_LABELS, repr=False)
    targets: list[float] = Field(repr=False)
    noise_variances: list[PositiveFloat] = Field(repr=False)
    seen_pairs: frozenset[str] = Field(repr=False)  # hashes, so that the file holds no query

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        widths = {len(self.features), len(self.feature_means), len(self.length_scales)}
        heights = {len(self.points), len(self.targets), len(self.noise_variances)}
        if len(widths | set(map(len, self.points))) > 1 or len(heights) > 1:
            raise ValueError("the model's lists have inconsistent lengths")
        return self

    @cached_property
    def posterior(self) -> tuple[Floats, Floats, Floats]:
        """The training points, their inverse covariance, and their weights in the mean."""
        points = np.array(self.points)
        covariance = self._compute_kernel(points, points) + np.diag(self.noise_variances)
        precision = np.asarray(np.linalg.inv(covariance), float)
        return points, precision, precision @ (np.array(self.targets) - self.prior_mean)

    def predict_relevance(self, records: Sequence[Features]) -> tuple[Floats, Floats]:
        """Returns the posterior mean and standard deviation for each record of features."""
        try:
            values = np.array([[row[name] for name in self.features] for row in records], float)
        except KeyError, TypeError, ValueError:
            names = ", ".join(self.features)
            raise InputError(f"features must have a number or None for each of: {names}") from None
        points, precision, weights = self.posterior
        kernel = self._compute_kernel(
            np.where(np.isfinite(values), values, self.feature_means), points
        )
        variances = self.prior_variance - (kernel @ precision * kernel).sum(axis=1)
        return self.prior_mean + kernel @ weights, np.sqrt(np.maximum(variances, 1e-12))

    def compute_expected_improvement(self, records: Sequence[Features]) -> Floats:
        """Returns E[max(relevance - threshold, 0)], high if the mean or the uncertainty is."""
        means, deviations = self.predict_relevance(records)
        z = (means - self.threshold) / deviations
        cdf = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in z])
        density = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
        return np.asarray(np.maximum(deviations * (z * cdf + density), 0))

    def _compute_kernel(self, first: Floats, second: Floats) -> Floats:
        first, second = ((x - self.feature_means) / self.length_scales for x in (first, second))
        distances = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
        return np.asarray(self.prior_variance * np.exp(-distances / 2))


def hash_pair(query: str, document_id: object) -> str:
    return hash_texts([normalize_query(query), str(document_id).strip()])[:16]


class ExplorerSettings(Settings):
    share: float = Field(default=0.05, ge=0, le=0.5)
    """The share of requests that explore, at most 0.5: one in each block of ceil(1 / `share`)."""
    swap_share: float = Field(default=0, ge=0, le=0.5)
    """Of the other requests with a full page, the share in which position 1 is swapped with a
    random other, at most 0.5."""
    page_size: int = Field(default=10, ge=2)
    """The number of displayed documents. Those after it are the candidates."""
    position: int | None = Field(default=None, ge=2)
    """Where the explored document is displayed; by default, last. The page's last document is
    dropped."""
    max_drop: float = Field(default=0.1, ge=0, lt=1)
    """The largest acceptable relative decrease of the outcome, against unchanged requests."""
    seed: int | None = None
    """The seed of the random choices. By default it is random."""
    state_directory: Path | None = Path(".harness")
    """Where a failed guardrail is recorded, so that an explorer with the same options stays stopped
    after a restart. None records nothing."""

    @model_validator(mode="after")
    def _check_position(self) -> Self:
        if self.position and self.position > self.page_size:
            raise ValueError(
                f"position must be at most page_size, {self.page_size}, got {self.position}"
            )
        return self


@dataclass(frozen=True)
class Page[T]:
    order: list[T]
    """The document IDs to display."""
    group: Group
    """`explore`, `swap`, or `control` for an unchanged page."""
    explored: T | None = None
    """The document from beyond the page, if there is one."""
    propensity: float | None = None
    """The probability that `explored` was selected, given that the page explores."""
    unswapped_order: list[T] | None = None  # if the page could have been swapped

    def build_impressions(self, **columns: object) -> list[dict[str, object]]:
        """Returns the page's rows of the impression log, as `judgments` reads them.

        Args:
            **columns: Added to each row: `request_id`, `shown_at`, `query` and `user_id`.
        """
        ranks = {document: rank for rank, document in enumerate(self.unswapped_order or (), 1)}
        return [
            {
                **columns,
                "document_id": document,
                "position": position,
                "explored": document == self.explored,
                "selection_propensity": self.propensity if document == self.explored else None,
                "unswapped_position": ranks.get(document),
                _GROUP_COLUMN: self.group,
            }
            for position, document in enumerate(self.order, 1)
        ]


class Explorer:
    """Gives a capped share of requests one unseen document in a low position. Thread-safe.

    Args:
        model: The result of `fit_explorer` or its path. None selects candidates uniformly.
        **options: Those of `ExplorerSettings`.
    """

    def __init__(self, model: ExplorationModel | JsonSource | None = None, **options: Any) -> None:
        self.settings = settings = validate_settings(ExplorerSettings, options)
        self.model = None if model is None else load_json(ExplorationModel, model)
        if self.model:
            _ = self.model.posterior  # computed now, so that no request waits for it
        self._rng, self._lock = random.Random(settings.seed), threading.Lock()
        # One request in each block explores, so the share is a cap and not only a mean.
        self._block_size = math.ceil(1 / settings.share) if settings.share else 0
        self._request_count = self._explored_index = 0
        explore_share = 1 / self._block_size if self._block_size else 0
        shares: dict[Group, float] = {
            "explore": explore_share,
            "swap": (1 - explore_share) * settings.swap_share,
        }
        self._monitors = {
            group: GuardrailMonitor(share / (1 - sum(shares.values())), settings.max_drop)
            for group, share in shares.items()
            if share
        }
        options_hash = hash_values(
            settings.model_dump(exclude={"state_directory"}, exclude_defaults=True)
        )[:12]
        self._stop_paths = {
            group: settings.state_directory.absolute() / f"explorer-{options_hash}-{group}.stopped"
            for group in self._monitors
            if settings.state_directory
        }
        for group, path in self._stop_paths.items():
            if path.exists():
                self._monitors[group].has_failed = True
                _logger.warning(
                    "Explorer's group '%s' stays stopped until you delete %s", group, path
                )

    @property
    def stopped(self) -> set[Group]:
        """The groups whose guardrail has failed, and whose pages are no longer changed."""
        return {group for group, monitor in self._monitors.items() if monitor.has_failed}

    def build_page[T: Hashable](
        self, query: str, ranking: Iterable[T], features: Mapping[T, Features] | None = None
    ) -> Page[T]:
        """Returns the first page of `ranking`, which may be randomized.

        Args:
            query: The query's text.
            ranking: The IDs of the documents that this user may see, best first. Those after
                the first page are the candidates; no other document is ever displayed.
            features: The model's features, by ID. A document without an entry is not explored.
        """
        if self.model and features is None:
            raise InputError(f"features is required, with: {', '.join(self.model.features)}")
        try:
            ids = list(dict.fromkeys(ranking))
        except TypeError:
            raise InputError("ranking must contain the IDs of eligible documents") from None
        size = self.settings.page_size
        order, (group, draw), stopped = ids[:size], self._draw_group(), self.stopped
        if group == "explore":
            propensities = (
                {} if group in stopped else self.compute_propensities(query, ids[size:], features)
            )
            if not propensities:
                return Page(order, group)
            document = random.Random(draw).choices([*propensities], [*propensities.values()])[0]
            order.insert((self.settings.position or size) - 1, document)
            return Page(order[:size], group, document, propensities[document])
        # Only full pages are swapped, so that every position is compared on the same requests.
        if "swap" not in self._monitors or "swap" in stopped or len(order) < size:
            return Page(order, group)
        if group == "swap":
            index = 1 + int(draw * (size - 1))
            order[0], order[index] = order[index], order[0]
        return Page(order, group, unswapped_order=ids[:size])

    def compute_propensities[T: Hashable](
        self, query: str, candidates: Iterable[T], features: Mapping[T, Features] | None = None
    ) -> dict[T, float]:
        """Returns the probability with which an exploring page selects each unseen candidate."""
        ids = list(candidates)
        scores = np.zeros(len(ids))
        if self.model:
            records, seen_pairs = features or {}, self.model.seen_pairs
            ids = [d for d in ids if d in records and hash_pair(query, d) not in seen_pairs]
            if ids:
                scores = self.model.compute_expected_improvement([records[d] for d in ids])
        if not ids or not scores.any():
            return {document: 1 / len(ids) for document in ids}
        propensities = (1 - _UNIFORM_SHARE) * scores / scores.sum() + _UNIFORM_SHARE / len(ids)
        return dict(zip(ids, propensities.tolist(), strict=True))

    def record_outcome(self, page: Page[Any] | Group, value: float = 1) -> None:
        """Feeds the guardrail. Call it at most once for each page, of every group.

        Args:
            page: The page, or its `group`.
            value: From 0 to 1, higher being better, such as whether the page was clicked. A page
                without a call counts as 0.
        """
        page_group = page.group if isinstance(page, Page) else page
        if page_group not in ("control", "explore", "swap"):
            raise InputError(f"page must be a page or its group, got {page_group!r}")
        if not 0 <= value <= 1:
            raise InputError(f"value must be between 0 and 1, got {value}")
        with self._lock:
            for group, monitor in self._monitors.items():
                if page_group in (group, "control") and not monitor.has_failed:
                    monitor.add_outcome(value, is_treated=page_group == group)
                    if monitor.has_failed:
                        self._record_stop(group)

    def restore_guardrail(self, impressions: Source, outcomes: Source, **options: Any) -> None:
        """Records whether each logged page was clicked, in time order. Call it after a restart.

        Args:
            impressions: The log of the rows of `build_impressions`, under the same `share` and
                `swap_share`. Requests without a group are ignored.
            outcomes: The log of events.
            **options: The log options of `judgments`, as in `since="2026-03-15"`.
        """
        from harness.online.tables import ClickLogSettings, read_logs

        logs = {"impressions": impressions, "outcomes": outcomes}
        settings = validate_settings(ClickLogSettings, logs | options)
        audit, rows = read_logs(settings, _GROUP_COLUMN, _GROUP_COLUMN)  # users are not needed
        rows = rows.assign(time=audit.impressions.rows["time"]).sort_values("time", kind="stable")
        pages = rows[rows["label"] != ""].groupby("request_id", sort=False)
        for group, is_clicked in zip(
            pages["label"].first(), pages["is_clicked"].any(), strict=True
        ):
            self.record_outcome(group, is_clicked)

    def _record_stop(self, group: Group) -> None:
        message = "Explorer stopped the group '%s': its outcome fell by over %g%%"
        _logger.warning(message, group, 100 * self.settings.max_drop)
        if path := self._stop_paths.get(group):
            try:
                create_private_directory(path.parent)
                path.touch()
            except OSError as error:  # the request that reported this outcome must not fail
                _logger.error(
                    "Explorer will resume after a restart. Set state_directory: %s", error
                )

    def _draw_group(self) -> tuple[Group, float]:
        """Returns the next request's group, and a uniform number for the choice within it."""
        with self._lock:
            group: Group = "swap" if self._rng.random() < self.settings.swap_share else "control"
            if self._block_size:
                index = self._request_count % self._block_size
                if index == 0:
                    self._explored_index = self._rng.randrange(self._block_size)
                if index == self._explored_index:
                    group = "explore"
            self._request_count += 1
            return group, self._rng.random()
