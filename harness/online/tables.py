"""Reads named columns from a table, or from the impression and outcome logs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness._utils.formatting import normalize_query
from harness._utils.settings import Names
from harness._utils.values import require_known, suggest_name
from harness.clicks import logs
from harness.clicks.audit import Audit, audit_logs
from harness.clicks.settings import LogSettings
from harness.core import InputError
from harness.data.column_mapping import require_mapped_columns
from harness.data.readers import Source, Table, TableSchema, normalize_name
from harness.data.readers.cells import read_numbers, reject_rows
from harness.data.readers.columns import to_spellings
from harness.data.settings import ReaderSettings
from harness.statistics.two_sample import Ratio

_NUMBER_BY_FLAG = {"true": "1", "yes": "1", "t": "1", "false": "0", "no": "0", "f": "0"}

_USER_COUNT = "users"  # as a denominator, 1 for each user
_PRE_PERIOD_PREFIX = "pre_"
_CLICK_METRICS = frozenset({"clicks", "clicked_requests", "clicked"})


class ClickLogSettings(LogSettings):
    click_events: Names = ("click",)


def read_columns(
    source: Source, reader: ReaderSettings | LogSettings, names: Sequence[str]
) -> tuple[Table, pd.DataFrame]:
    """Reads the columns that the user named. The first name locates the header row."""
    if len(set(map(normalize_name, names))) < len(set(names)):
        raise InputError(f"one column is spelled in two ways among: {', '.join(names)}")
    schema = TableSchema("rows", to_spellings(names), required=(names[0],))
    table = Table(source, schema, reader.columns, reader.encoding)
    frame = table.read_frame()
    if isinstance(reader, ReaderSettings):  # `audit_logs` checks the mapping of the logs
        require_mapped_columns(reader.columns, [table])
    for name in names:
        if name not in frame:
            suggestion = suggest_name(name, map(str, next(table.iter_records())[1]))
            raise InputError(f"{table.name}: there is no column '{name}'. {suggestion}")
    return table, frame


def read_values(
    table: Table, column: pd.Series[Any], allow_blank: bool = False
) -> NDArray[np.float64]:
    """Parses finite numbers, and flags as 0 or 1. A blank cell is NaN, if it is allowed."""

    def parse_cells(cells: pd.Series[Any]) -> NDArray[np.float64]:
        texts = logs.read_nullable_texts(cells)
        texts = texts.str.lower().map(_NUMBER_BY_FLAG).fillna(texts)
        values = read_numbers(texts, allow_blank=allow_blank, is_localized=table.is_localized)
        reject_rows(cells, np.isinf(values), "is not finite")
        return values

    return logs.parse_distinct_values(column, parse_cells)


def read_logs(settings: ClickLogSettings, unit: str, label: str) -> tuple[Audit, pd.DataFrame]:
    """Audits the logs. Returns the audit, and a row for each of its impressions.

    Args:
        settings: The logs, and the events that are clicks.
        unit: The impression column that is returned as `user`. It is "" for an anonymous user.
        label: The impression column that is returned as `label`, in normalized form.
    """
    audit = audit_logs(settings)
    log, events = audit.impressions, audit.outcomes.rows
    cells = read_columns(settings.impressions, settings, [unit, label])[1].loc[log.rows.index]
    is_click = events["event"].isin([normalize_query(name) for name in settings.click_events])
    with log.table.translate_errors():
        rows = log.rows[["request_id", "position"]].assign(
            user=logs.read_id_column(cells[unit]),
            label=_read_labels(cells[label]),
            is_clicked=log.rows.index.isin(events.loc[is_click, "impression_line"]),
        )
    return audit, rows


def _read_labels(column: pd.Series[Any]) -> Any:
    """Returns a Categorical of arm or team names, ignoring letter case. A null marker is ""."""
    return logs.read_categorical(
        column, lambda cells: logs.read_normalized_texts(cells).replace("null", "")
    )


def describe_anonymous_requests(rows: pd.DataFrame) -> list[str]:
    count = rows.loc[rows["user"] == "", "request_id"].nunique()
    return [f"Requests without a user ID, which are excluded: {count:,}."] if count else []


@dataclass
class Users:
    arms: pd.Series[str]  # by user ID
    totals: pd.DataFrame  # the sum of each column, by user ID
    row_counts: pd.DataFrame  # the number of values in each sum
    notes: list[str]

    def get_ratio(self, metric: str) -> Ratio:
        """Returns a column's mean over its rows, or for `a/b` the ratio of two sums."""
        names = _split_metric(metric)
        if len(names) == 1:
            denominators = self.row_counts[names[0]]
        elif names[1] == _USER_COUNT:
            denominators = pd.Series(1, self.totals.index)
        else:
            denominators = self.totals[names[1]]
        if (denominators < 0).any():
            raise InputError(f"the denominator of '{metric}' is negative for some users")
        return Ratio(self.totals[names[0]].to_numpy(float), denominators.to_numpy(float))


def _split_metric(metric: str) -> list[str]:
    names = [name.strip() for name in metric.split("/")]
    if len(names) > 2 or not all(names):
        raise InputError(f"a metric must be NAME or NUMERATOR/DENOMINATOR, got '{metric}'")
    return names


def list_columns(metrics: Collection[str]) -> list[str]:
    """Returns the distinct columns that `metrics` read."""
    names = (
        name
        for metric in metrics
        for index, name in enumerate(_split_metric(metric))
        if (index, name) != (1, _USER_COUNT)
    )
    return list(dict.fromkeys(names))


def read_user_table(
    source: Source,
    reader: ReaderSettings,
    unit: str,
    arm: str,
    metrics: Collection[str],
    covariates: Collection[str],
) -> Users:
    """Reads a table with one or more rows for each user. Only covariates may be blank."""
    metric_columns, names = list_columns(metrics), list_columns([*metrics, *covariates])
    table, frame = read_columns(source, reader, [unit, arm, *names])
    with table.translate_errors():
        rows = pd.DataFrame(
            {"user": logs.read_id_column(frame[unit]), "label": _read_labels(frame[arm])},
            frame.index,
        )
        reject_rows(frame[unit], rows["user"] == "", "does not identify a user")
        reject_rows(frame[arm], rows["label"] == "", "does not name an arm")
        values = pd.DataFrame(
            {name: read_values(table, frame[name], name not in metric_columns) for name in names},
            frame.index,
        )
    arms, groups = _find_arms(rows, table.name), values.groupby(rows["user"], observed=True)
    note = (
        f"{len(rows):,} rows belong to {len(arms):,} users. A metric NAME is the mean of the rows, "
        f"with its variance by user; NAME/{_USER_COUNT} is the total for each user."
    )
    return Users(arms, groups.sum(), groups.count(), [note] if len(rows) > len(arms) else [])


def read_user_logs(
    settings: ClickLogSettings, unit: str, arm: str, metrics: Collection[str]
) -> Users:
    """Counts each user's requests and events. `pre_NAME` is the count before `settings.since`."""
    names = list_columns(metrics)
    audit, rows = read_logs(settings, unit, arm)
    if _CLICK_METRICS.intersection(map(normalize_query, names)):
        audit.require_events(list(map(normalize_query, settings.click_events)))
    totals = _count_events(audit, rows)
    notes = describe_anonymous_requests(rows)
    rows = rows[rows["user"] != ""]
    # Requests outside the test have no arm.
    if unassigned_count := rows.loc[rows["label"] == "", "request_id"].nunique():
        notes.append(f"Requests without an arm, which are excluded: {unassigned_count:,}.")
    arms = _find_arms(rows[rows["label"] != ""], audit.impressions.table.name)
    if arms.empty:
        raise InputError(f"no request in the period has both '{unit}' and '{arm}'")
    if any(name.startswith(_PRE_PERIOD_PREFIX) for name in set(names) - set(totals)):
        if settings.since is None:
            raise InputError(f"{_PRE_PERIOD_PREFIX}NAME needs --since, the start of the test")
        pre_period = settings.model_copy(update={"since": None, "before": settings.since})
        # These requests have no arm, so the user ID serves as their label.
        pre_totals = _count_events(*read_logs(pre_period, unit, unit))
        totals = totals.join(pre_totals.add_prefix(_PRE_PERIOD_PREFIX))
    totals = totals.loc[arms.index].fillna(0)
    require_known(map(normalize_query, names), list(totals.columns), "metric in the logs named")
    totals = pd.DataFrame({name: totals[normalize_query(name)] for name in names})
    return Users(arms, totals, pd.DataFrame(1, totals.index, totals.columns), notes)


def _count_events(audit: Audit, rows: pd.DataFrame) -> pd.DataFrame:
    """Returns each user's counts in the impressions that have a label."""
    assigned_rows = rows[rows["label"] != ""].astype({"user": str})
    groups = assigned_rows.groupby("user")
    clicked_groups = assigned_rows[assigned_rows["is_clicked"]].groupby("user")
    events = audit.outcomes.rows.join(assigned_rows["user"], on="impression_line", how="inner")
    event_counts = events.groupby(["user", events["event"].astype(str)]).size().unstack()
    totals = pd.DataFrame(
        {
            **{str(event): counts for event, counts in event_counts.items()},
            "requests": groups["request_id"].nunique(),
            "impressions": groups.size(),
            "clicks": groups["is_clicked"].sum(),
            "clicked_requests": clicked_groups["request_id"].nunique(),
            "clicked": groups["is_clicked"].any(),
        }
    )
    return totals.astype(float)


def _find_arms(rows: pd.DataFrame, table_name: str) -> pd.Series[str]:
    """Returns each user's arm, or raises InputError if a user has several."""
    groups = rows.groupby("user", observed=True)["label"]
    arm_counts = groups.nunique()
    ids = arm_counts.index.astype(str)
    float_ids = ids[ids.str.endswith(".0")]
    if len(respelt := float_ids[ids.get_indexer(float_ids.str.removesuffix(".0")) >= 0]):
        raise InputError(
            f"{table_name}: the user id '{respelt[0][:60]}' also occurs without '.0', which would "
            "count one user twice. Export that column as text"
        )
    if mixed_count := int(np.count_nonzero(arm_counts > 1)):
        raise InputError(
            f"{table_name}: {mixed_count:,} of {len(arm_counts):,} users are in both arms, such "
            f"as '{str(arm_counts.idxmax())[:60]}'. The assignment was by request or session, or "
            "its salt changed. Assign by user, with harness.assign_arm, and restart the test"
        )
    return groups.first().astype(str)
