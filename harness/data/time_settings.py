"""How timestamps are read. Settings import this, so it loads neither pandas nor numpy."""

from datetime import date, datetime
from typing import Literal, Self
from zoneinfo import available_timezones

from pydantic import model_validator

from harness._utils.settings import Settings
from harness._utils.validation import suggest_name

Timestamp = float | str | datetime | date


class TimeSettings(Settings):
    timezone: str | None = None
    """The time zone of the log's timestamps that name none. The default is UTC."""
    dates: Literal["dmy", "mdy"] | None = None
    """Whether the day or the month comes first in a date such as `03/04/2026`. It is required if no
    date in the column shows which."""

    @model_validator(mode="after")
    def _check_timezone(self) -> Self:
        if self.timezone and self.timezone not in (zones := available_timezones()):
            raise ValueError(
                f"unknown timezone '{self.timezone}'. {suggest_name(self.timezone, zones)}"
            )
        return self
