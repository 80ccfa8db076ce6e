"""Reads an interaction log as sorted integer arrays, and checks it against `split_time`."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness._utils.hashing import hash_values
from harness.core import InputError
from harness.data.eligibility.field_names import FieldMatcher, is_same_key
from harness.data.eligibility.rules import EligibilityRules
from harness.data.eligibility.values import is_null_marker, normalize_integer
from harness.data.fields import flatten_fields
from harness.data.readers import Table, TableSchema, normalize_name
from harness.data.readers.cells import (
    check_ids,
    parse_cells,
    read_required_texts,
    read_texts,
    reject_rows,
)
from harness.data.readers.columns import DOCUMENT_ID, ITEM_ID, USER_ID
from harness.data.settings import DatasetSettings
from harness.data.timestamps import (
    SECONDS_PER_DAY,
    ParsedTimestamps,
    format_timestamp,
    parse_timestamp,
    read_timestamps,
)

_PRIVACY_NAME = re.compile(
    r"priva(te|cy)|opt(ed)?(out|in(?!g))|consent|gdpr|ccpa|sensitive|confidential"
    r"|(internal|local)only|(no|not|never|deny|block|disallow)(external|llm|ai$|shar|send|sell)"
)
# By column of the log, the values that mark a row as not a positive.
_NEGATIVE_VALUES = {
    "event": r".*(impressions?|disliked?|thumbs?.?down|downvoted?|not.?interested)"
    r"|shown|served|exposure|skip(ped)?|hide|dismiss(ed)?|unlike",
    "clicked": r"false|f|no|n|0(\.0+)?|-1(\.0+)?",
}

INTERACTIONS = TableSchema(
    "interactions",
    {
        "user_id": USER_ID,
        "document_id": f"{DOCUMENT_ID} | {ITEM_ID} | document doc",
        "timestamp": "timestamp | time ts event_time datetime created_at | date",
        "allow_external": "allow_external",
        "event": "event | event_type | event_name | action | interaction_type | interaction | type",
        "clicked": "clicked | is_clicked | click | is_click | liked | label",
    },
    required=("user_id", "document_id", "timestamp"),
)
_MIN_CALENDAR_TIME = 10**8  # 1973; a log that is split before it counts from its own start


def check_privacy_names(keys: Iterable[str], matcher: FieldMatcher) -> None:
    """Raises ValueError for a key such as `opt_out`, which would restrict nothing.

    Args:
        keys: The keys of a record that has no `allow_external`.
        matcher: The matcher with the keys that `columns` and `ordinary_fields` declare.
    """
    declared_keys = (*matcher.ordinary_fields, *matcher.column_mapping.values())
    for key in keys:
        if _PRIVACY_NAME.search(normalize_name(key)) and not any(
            is_same_key(key, declared_key) for declared_key in declared_keys
        ):
            raise ValueError(
                f"the field '{key}' looks like a privacy setting, but only allow_external keeps a "
                "user's history on this machine. Add a column allow_external that is false for "
                f'those users, or write ordinary_fields = ["{key}"] under [dataset]'
            )


def _check_positive_rows(frame: pd.DataFrame) -> None:
    """Raises LineError for an impression or a dislike, which would be judged relevant.

    Args:
        frame: The interaction log.
    """
    for name, pattern in _NEGATIVE_VALUES.items():
        if name in frame:
            cells = read_texts(frame[name]).drop_duplicates().rename(f"{name} value")
            reject_rows(
                cells,
                cells.str.fullmatch(pattern, case=False),
                "is not a positive interaction, but every row counts as one. Remove such rows, "
                "or remove that column to count them",
            )


def check_id_spellings(
    name: str, ids: Collection[str], known_ids: Collection[str], table_names: str
) -> None:
    """Raises InputError for an id that matches a known id only as a number.

    Args:
        name: The id column, for the error message.
        ids: The ids of one table.
        known_ids: The ids of the table that it refers to.
        table_names: The names of both tables, for the error message.
    """
    by_digits = {normalize_integer(known_id): known_id for known_id in known_ids}
    for unknown_id in sorted(set(ids).difference(known_ids)):
        if known_id := by_digits.get(normalize_integer(unknown_id)):
            raise InputError(
                f"{table_names}: the {name} values '{unknown_id}' and '{known_id}' differ only in "
                "leading zeros or a decimal point, which a numeric column changes. Export that "
                "column as text"
            )


@dataclass(frozen=True)
class Interactions:
    """Events sorted by user, time and item id, so that the order of a file's rows has no effect."""

    user_ids: pd.Index[str]  # sorted
    item_ids: pd.Index[str]  # sorted
    users: NDArray[np.intp]  # indices into `user_ids`
    items: NDArray[np.intp]  # indices into `item_ids`
    times: NDArray[np.int64]  # Unix seconds

    @classmethod
    def from_columns(
        cls, users: pd.Series[str], items: pd.Series[str], times: NDArray[np.int64]
    ) -> Self:
        user_codes, user_ids = users.factorize(sort=True)
        item_codes, item_ids = items.factorize(sort=True)
        order = np.lexsort((item_codes, times, user_codes))
        columns = user_codes[order], item_codes[order], times[order]
        return cls(pd.Index(user_ids, dtype="str"), pd.Index(item_ids, dtype="str"), *columns)

    def select_events(self, mask: NDArray[np.bool_]) -> Self:
        """Returns the events in `mask`. No id of the other events remains."""
        user_ids, users = _remove_unused_ids(self.user_ids, self.users[mask])
        item_ids, items = _remove_unused_ids(self.item_ids, self.items[mask])
        return type(self)(user_ids, item_ids, users, items, self.times[mask])

    def get_item_indices(self, user_id: str) -> NDArray[np.intp]:
        """Returns the items of a user's events, oldest first."""
        if user_id not in self.user_ids:
            return self.items[:0]
        index = cast(int, self.user_ids.get_loc(user_id))  # the ids are unique
        start, end = self.users.searchsorted([index, index + 1])
        return self.items[start:end]

    def list_items(self, user_id: str) -> list[str]:
        """Returns the distinct ids of a user's items, newest first."""
        indices = dict.fromkeys(self.get_item_indices(user_id)[::-1].tolist())
        return [self._item_id_list[index] for index in indices]

    def iter_pairs_not_in(self, other: Self) -> Iterator[tuple[str, str]]:
        """Yields the user id and item id of each event whose pair is in no event of `other`."""
        users = other.user_ids.get_indexer(self.user_ids)[self.users]
        items = other.item_ids.get_indexer(self.item_ids)[self.items]
        item_count = len(other.item_ids)
        keys = pd.Index(users * item_count + items)
        is_new = (users < 0) | (items < 0) | ~keys.isin(other.users * item_count + other.items)
        user_ids, item_ids = self.user_ids.tolist(), self._item_id_list
        for user, item in zip(self.users[is_new], self.items[is_new], strict=True):
            yield user_ids[user], item_ids[item]

    def count_users(self) -> dict[str, int]:
        """Returns the number of distinct users of each item."""
        item_count = len(self.item_ids)
        items = pd.unique(self.users * item_count + self.items) % max(1, item_count)
        return dict(zip(self._item_id_list, np.bincount(items).tolist(), strict=True))

    def compute_hash(self) -> str:
        digests = [hashlib.sha256(a.data).hexdigest() for a in (self.users, self.items, self.times)]
        return hash_values(self.user_ids.tolist(), self._item_id_list, digests)

    @cached_property
    def _item_id_list(self) -> list[str]:
        """Queries share these strings, where indexing `item_ids` would create new ones."""
        return self.item_ids.tolist()


def _remove_unused_ids(
    ids: pd.Index[str], codes: NDArray[np.intp]
) -> tuple[pd.Index[str], NDArray[np.intp]]:
    is_used = np.bincount(codes, minlength=len(ids)) > 0
    return ids[is_used], (np.cumsum(is_used) - 1)[codes]


class InteractionLog(NamedTuple):
    events: Interactions
    split_time: int
    private_user_ids: set[str]  # the users with `allow_external: false` in any row


def read_log(table: Table, settings: DatasetSettings, rules: EligibilityRules) -> InteractionLog:
    """Reads the whole log, which must have events on both sides of `split_time`.

    Args:
        table: A table with the `INTERACTIONS` schema.
        settings: The `[dataset]` table.
        rules: The rules that parse `allow_external`.
    """
    assert settings.split_time is not None
    split_time = parse_timestamp("dataset.split_time", settings.split_time, settings)
    frame = table.read_frame()
    with table.translate_errors():
        _check_field_names(table, rules, is_column="allow_external" in frame)
        users, items = (_read_ids(frame[key]) for key in ("user_id", "document_id"))
        _check_positive_rows(frame)
        _check_null_users(users)
        timestamps = read_timestamps(frame["timestamp"], settings)
        _check_zones(timestamps, settings)
        _check_split(frame["timestamp"], timestamps, split_time)
        private_user_ids = set()
        if "allow_external" in frame:
            private_user_ids = set(users[_mask_private(frame["allow_external"], rules)].unique())
    events = Interactions.from_columns(users, items, timestamps.seconds)
    is_earlier = events.times < split_time
    earlier_ids, later_ids = (
        events.user_ids[pd.unique(events.users[mask])].tolist()
        for mask in (is_earlier, ~is_earlier)
    )
    check_id_spellings("user_id", later_ids, earlier_ids, table.name)
    return InteractionLog(events, split_time, private_user_ids)


def _check_field_names(table: Table, rules: EligibilityRules, *, is_column: bool) -> None:
    """Refuses a key that resembles or nests `allow_external`, since it would restrict nothing."""
    names = ("allow_external",)
    fields = [
        item for record in table.iter_distinct_layouts() for item in flatten_fields(record.items())
    ]
    if rules.matcher.find_fields(fields, names, names) and not is_column:
        raise ValueError("allow_external must be a top-level column of the interactions")
    if not is_column:
        check_privacy_names(dict(fields), rules.matcher)


def _read_ids(column: pd.Series[Any]) -> pd.Series[str]:
    ids = read_required_texts(column)
    check_ids(column[~ids.duplicated().to_numpy()])
    return ids


def _check_null_users(users: pd.Series[str]) -> None:
    distinct_users = users.drop_duplicates()
    reject_rows(
        distinct_users,
        distinct_users.map(is_null_marker),
        "is a null marker, so all anonymous rows would form one history. Remove them, or use a "
        "session id",
    )


def _check_zones(timestamps: ParsedTimestamps, settings: DatasetSettings) -> None:
    if settings.timezone or False not in timestamps.has_zone:
        return
    hint = 'Set timezone = "UTC", or the zone that they were recorded in, under [dataset]'
    if True in timestamps.has_zone:
        raise ValueError(f"only some timestamps have a time zone. {hint}")
    try:
        utc_offset = pd.Timestamp(str(settings.split_time)).utcoffset()
    except ValueError, OverflowError:  # an epoch time
        return
    if utc_offset:
        raise ValueError(f"its timestamps have no time zone, and split_time is not UTC. {hint}")


def _check_split(column: pd.Series[str], timestamps: ParsedTimestamps, split_time: int) -> None:
    times, split_text = timestamps.seconds, format_timestamp(split_time)
    if not times.min() < split_time <= times.max():
        first, last = (format_timestamp(int(time)) for time in (times.min(), times.max()))
        raise ValueError(f"split_time {split_text} must lie within its events, {first} to {last}")
    if split_time > _MIN_CALENDAR_TIME:
        reason = "is a placeholder for an unknown time, which could follow split_time"
        reject_rows(column, times < SECONDS_PER_DAY, f"{reason}. Remove such rows")
    unit = "minute" if timestamps.resolution_s == 60 else "day"
    reject_rows(
        column,
        (times < split_time) & (split_time < times + timestamps.resolution_s),
        f"could be on either side of split_time {split_text}. Split at the start of a {unit}",
    )


def _mask_private(column: pd.Series[str], rules: EligibilityRules) -> pd.Series[bool]:
    cells = read_texts(column)
    distinct_cells = cells.drop_duplicates()
    is_private = parse_cells(distinct_cells, lambda cell: not rules.parse_external_flag(cell))
    return cells.isin(distinct_cells[is_private])
