"""Settings for reading click logs and for deriving judgments from them."""

from itertools import pairwise
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from harness._utils.settings import Encoding, Location, Names
from harness.data.settings import TimeSettings, Timestamp


class LogSettings(TimeSettings):
    impressions: Location
    """The impression log, with one row for each document that was shown in a request."""
    outcomes: Location
    """The outcome log, with one row for each event, such as a click."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Your own names for the logs' columns, as in `{ shown_at = "ts" }`."""
    encoding: Encoding = "utf-8"
    """The encoding of both logs, or a table by file name."""
    since: Timestamp | None = None
    """Only requests from this time on are used."""
    before: Timestamp | None = None
    """Only requests and events before this time are used."""
    window_s: PositiveFloat = 1800
    """The maximum delay from an impression to its outcome, in seconds."""


class LabelSettings(LogSettings):
    model: Literal["auto", "sdbn", "pbm", "ips"] = "auto"
    prior: tuple[PositiveFloat, PositiveFloat] = (1, 4)  # pseudo-counts of clicks and skips
    propensity: tuple[float, ...] = ()  # by position
    clip: float | None = Field(default=None, ge=1)
    click_events: Names = ("click",)
    quick_return_s: PositiveFloat | None = None
    quick_return_weight: float = Field(default=0.25, ge=0, le=1)
    thresholds: tuple[PositiveFloat, ...] = Field(default=(0.2, 0.4, 0.6), min_length=1)
    min_users: PositiveInt = 1
    features: Names = ()  # additional impression columns, kept for learned rankers

    @model_validator(mode="after")
    def _check_model_parameters(self) -> Self:
        if self.model != "ips" and (self.propensity or self.clip):
            raise ValueError(
                f"propensity and clip do not apply to model '{self.model}'. Add --model ips"
            )
        if not all(0 < value <= 1 for value in self.propensity):
            raise ValueError(f"propensity must be above 0 and at most 1, got {self.propensity}")
        if any(low >= high for low, high in pairwise(self.thresholds)):
            raise ValueError(f"thresholds must be strictly increasing, got {self.thresholds}")
        return self
