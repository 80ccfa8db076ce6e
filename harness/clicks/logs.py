"""Reads the impression and outcome logs into compact frames indexed by line number."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness._utils.formatting import normalize_query
from harness._utils.values import require_known
from harness.clicks.settings import LogSettings
from harness.core import InputError
from harness.data.eligibility.rules import parse_flag
from harness.data.eligibility.values import is_null_marker
from harness.data.readers import Columns, Table, TableSchema
from harness.data.readers.cells import (
    check_ids,
    parse_cells,
    read_numbers,
    read_required_texts,
    read_texts,
    reject_rows,
)
from harness.data.readers.columns import DOCUMENT_ID, to_spellings
from harness.data.timestamps import read_timestamps

_SHARED_COLUMNS = {
    "request_id": "request_id | search_id",
    "document_id": f"{DOCUMENT_ID} | document doc",
}
# `harness.Explorer` logs these. Unlike `propensity`, which is the probability that a position is
# examined, `selection_propensity` is the probability that the document was selected for it.
_RANDOMIZATION_COLUMNS = ("selection_propensity", "unswapped_position")
IMPRESSIONS = TableSchema(
    "impressions",
    {
        **_SHARED_COLUMNS,
        "shown_at": "shown_at | timestamp time",
        "query": "query | query_text",
        "position": "position | rank",
        **{name: name for name in ("user_id", "exposed", "propensity", "explored")},
        **{name: name for name in _RANDOMIZATION_COLUMNS},
    },
    required=("request_id", "shown_at", "query", "document_id", "position"),
)
OUTCOMES = TableSchema(
    "outcomes",
    {
        **_SHARED_COLUMNS,
        "event_id": "event_id",
        "occurred_at": "occurred_at | timestamp time",
        "event": "event | event_type",
        "dwell_s": "dwell_s",
    },
    required=("event_id", "occurred_at", "request_id", "document_id", "event"),
)
FEATURE_PREFIX = "logged."  # of a feature's column name
_UBI_KEY = re.compile(r"action_name|event_attributes|query_response_(hit|object)_ids")
_UBI_HINT = (
    "This looks like User Behavior Insights (UBI) data, which must be converted to two tables. "
    "Impressions, with a row for each of a query's query_response_hit_ids: request_id (query_id), "
    "shown_at (timestamp), query (user_query), document_id, position (from 1) and user_id "
    "(client_id). Outcomes, with a row for each event: a unique event_id, occurred_at (timestamp), "
    "request_id (query_id), document_id (event_attributes.object.object_id) and event (action_name)"
)


def _factorize_column(column: pd.Series[Any]) -> tuple[pd.Series[Any], NDArray[np.int32]]:
    """Returns the distinct values, indexed by first line, and each row's index into them."""
    try:
        codes = pd.factorize(column, use_na_sentinel=False)[0].astype(np.int32)
    except TypeError, NotImplementedError:
        raise ValueError(f"the {column.name} must be one value in each row") from None
    return column.iloc[find_first_indices(codes)], codes


def find_first_indices(codes: NDArray[Any]) -> NDArray[np.intp]:
    """Returns the first index of each code. `codes` must be numbered in order of appearance."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def parse_distinct_values(
    column: pd.Series[Any], parse: Callable[[pd.Series[Any]], Any]
) -> NDArray[Any]:
    values, codes = _factorize_column(column)
    return np.asarray(parse(values))[codes]


def read_categorical(
    column: pd.Series[Any], parse: Callable[[pd.Series[Any]], Any] = read_texts
) -> Any:
    """Returns a Categorical of the results of `parse`."""
    values, codes = _factorize_column(column)
    category_codes, categories = pd.factorize(parse(values))
    return pd.Categorical.from_codes(category_codes.astype(np.int32)[codes], categories)


def read_normalized_texts(column: pd.Series[Any]) -> pd.Series[str]:
    return read_texts(column).map(normalize_query)


def read_nullable_texts(column: pd.Series[Any]) -> pd.Series[str]:
    """Replaces null markers, such as `NULL` and `undefined`, with an empty string."""
    cells = read_texts(column)
    is_null = ~cells.str.contains("[0-9]").to_numpy(bool)  # rules out most cells without a loop
    is_null[is_null] = list(map(is_null_marker, cells[is_null]))
    return cells.mask(is_null, "")


def read_id_column(
    column: pd.Series[Any], parse: Callable[[pd.Series[Any]], Any] = read_nullable_texts
) -> Any:
    """Returns a Categorical of ids, or raises LineError for one that a spreadsheet has damaged.

    Args:
        column: Ids of any type, indexed by line number.
        parse: Converts the distinct ids to text. By default, a null marker is "".
    """

    def parse_ids(ids: pd.Series[Any]) -> Any:
        check_ids(ids)
        return parse(ids)

    return read_categorical(column, parse_ids)


def _read_keys(column: pd.Series[Any]) -> pd.Series[str]:
    """Reads the ids of requests or events. Rows that share a null marker would merge."""
    cells = read_required_texts(column)
    reject_rows(cells, read_nullable_texts(cells) == "", "is a null marker, expected an id")
    return cells


def _read_nullable_numbers(table: Table, column: pd.Series[Any]) -> NDArray[np.float64]:
    parse = partial(read_numbers, allow_blank=True, is_localized=table.is_localized)
    return parse_distinct_values(column, lambda cells: parse(read_nullable_texts(cells)))


def check_probabilities(column: pd.Series[float]) -> None:
    """Raises LineError for the first value that cannot be a propensity."""
    reject_rows(column, ~column.between(0, 1, inclusive="right"), "must be above 0 and at most 1")


def _read_flags(column: pd.Series[Any], default: bool) -> list[bool]:
    return parse_cells(column, lambda cell: parse_flag(str(column.name), cell) if cell else default)


def encode_pairs(frame: pd.DataFrame, first: str, second: str) -> NDArray[np.int64]:
    """Returns a unique integer for each pair of values in two categorical columns."""
    major, minor = frame[first].cat, frame[second].cat
    keys = major.codes.to_numpy(np.int64) * len(minor.categories) + minor.codes.to_numpy()
    return np.asarray(keys, np.int64)


@dataclass
class Log:
    table: Table
    rows: pd.DataFrame
    resolution_s: int  # of the timestamps
    has_zone: set[bool]  # the distinct values over all timestamps


def read_impressions(settings: LogSettings, features: Sequence[str] = ()) -> Log:
    valid_names = {*IMPRESSIONS.columns, *OUTCOMES.columns}
    require_known(settings.columns, sorted(valid_names), "column")
    feature_columns = {FEATURE_PREFIX + name: text for name, text in to_spellings(features).items()}
    # One read gives a column one name, so a feature that is also a log column needs a second read.
    log_columns = Columns(IMPRESSIONS, settings.columns)
    separate_columns = {
        name: spelling
        for name, spelling in feature_columns.items()
        if log_columns.match_names([spelling])
    }
    joint_columns = {
        name: feature_columns[name] for name in feature_columns if name not in separate_columns
    }
    schema = replace(IMPRESSIONS, columns={**IMPRESSIONS.columns, **joint_columns})
    table = Table(settings.impressions, schema, settings.columns, settings.encoding)
    frame = _read_log_frame(table)
    if separate_columns:
        schema = TableSchema(IMPRESSIONS.name, separate_columns, required=tuple(separate_columns))
        frame = frame.join(table.with_schema(schema).read_frame())
    with table.translate_errors():
        log = _create_log(table, frame.pop("shown_at"), settings)
        rows = log.rows
        rows["request_id"] = read_id_column(frame.pop("request_id"), _read_keys)
        rows["query"] = read_categorical(frame.pop("query"), read_normalized_texts)
        rows["document_id"] = read_id_column(frame.pop("document_id"), read_required_texts)
        rows["position"] = parse_distinct_values(frame.pop("position"), _read_positions)
        rows["voter"] = _assign_voter_ids(rows, frame)
        for name, default in (("exposed", True), ("explored", False)):
            rows[name] = (
                parse_distinct_values(frame[name], partial(_read_flags, default=default))
                if name in frame
                else default
            )
        for name in ("propensity", *_RANDOMIZATION_COLUMNS, *feature_columns):
            if name in frame:
                rows[name] = _read_nullable_numbers(table, frame[name])
            elif name in feature_columns:
                raise ValueError(f"there is no column '{feature_columns[name]}'")
    return log


def read_outcomes(settings: LogSettings) -> Log:
    table = Table(settings.outcomes, OUTCOMES, settings.columns, settings.encoding)
    frame = _read_log_frame(table)
    with table.translate_errors():
        log = _create_log(table, frame["occurred_at"], settings)
        rows = log.rows
        rows["event_id"] = read_id_column(frame["event_id"], _read_keys)
        rows["request_id"] = read_id_column(frame["request_id"], read_texts)
        rows["document_id"] = read_id_column(frame["document_id"], read_texts)
        rows["event"] = read_categorical(
            frame["event"], lambda events: read_normalized_texts(read_required_texts(events))
        )
        rows["dwell_s"] = (
            _read_nullable_numbers(table, frame["dwell_s"]) if "dwell_s" in frame else np.nan
        )
    return log


def _read_log_frame(table: Table) -> pd.DataFrame:
    try:
        return table.read_frame()
    except InputError as error:
        texts = [str(error)]  # it lists the keys of a table that is not a text file
        if isinstance(table.source, Path):
            with suppress(InputError):
                texts += (text for _, text in islice(table.iter_lines(), 100))
        if any(map(_UBI_KEY.search, texts)):
            raise InputError(f"{error}\n{_UBI_HINT}") from None
        raise


def _create_log(table: Table, column: pd.Series[Any], settings: LogSettings) -> Log:
    values, codes = _factorize_column(column)
    seconds, resolution_s, has_zone = read_timestamps(values, settings)
    return Log(table, pd.DataFrame({"time": seconds[codes]}, column.index), resolution_s, has_zone)


def _read_positions(column: pd.Series[Any]) -> NDArray[np.int32]:
    values = read_numbers(column)
    is_valid = (values >= 1) & (values < 1e9) & (values == np.floor(values))
    reject_rows(column, ~is_valid, "must be a whole number, from 1 for the top result")
    return values.astype(np.int32)


def _assign_voter_ids(rows: pd.DataFrame, frame: pd.DataFrame) -> NDArray[Any]:
    """Returns an integer for each user, or for each request that has no user ID."""
    requests = rows["request_id"].cat.codes.to_numpy(np.int32)
    if "user_id" not in frame:
        return requests
    users = read_id_column(frame.pop("user_id"))
    return np.where(users == "", requests + len(users.categories), users.codes).astype(np.int32)
