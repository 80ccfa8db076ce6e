"""The default output of `run` and `report`: the decision, one table and the next step.

One rule selects the content: each item is shown, in order of severity, if it fits in `MAX_LINES`.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import chain, islice
from typing import Literal, NamedTuple

from rich.cells import cell_len

from harness._utils.formatting import format_count, format_names
from harness.analysis.notes import (
    UNOBSERVED_NOTE,
    describe_bundled_data,
    describe_drift,
    describe_earlier_run,
    describe_system_changes,
    iter_holdout_notes,
    iter_race_notes,
)
from harness.analysis.summary import Summary
from harness.analysis.system import SUBJECT_KINDS
from harness.analysis.warnings import SIMULATED_WARNING
from harness.clicks.manifest import JUDGED_ONLY_NOTE
from harness.report.summary_tables import (
    build_collection_tables,
    build_comparison_table,
    build_earlier_run_table,
    build_partial_table,
    build_secondary_tables,
    describe_cutoff,
    describe_gates,
    describe_overlap_columns,
    select_subject,
    sort_systems,
)
from harness.report.table import Cell, Table, fits_line_width, get_line_width
from harness.results.collection import DatasetResults
from harness.results.result import Result

MAX_LINES = 25
_LEADING_ROW_COUNT = 4
_MAX_NAME_WIDTH = 36  # a longer name gets a line of its own, instead of displacing a column
_MAX_CANDIDATES = 100  # bounds the number of layouts that are tried
# A saved verdict or note is only text, so the important ones are recognized by their wording.
_WARNING_PATTERN = re.compile(
    "Take care|Warning:|Truncation may|Depth (decided|may)|The (audit lacks|baseline has)"
    f"|Limited to|.*: the run file lacks|{re.escape(UNOBSERVED_NOTE)}|{re.escape(JUDGED_ONLY_NOTE)}"
)
_SUBJECT_PATTERN = re.compile("|".join(re.escape(f"({noun})") for noun in SUBJECT_KINDS.values()))


class Severity(IntEnum):
    REQUIRED = 0  # it changes the decision's meaning, and is shown even beyond `MAX_LINES`
    CAUSE = 1  # the decision's first reason, and the reason for not shipping the LLM
    WARNING = 2
    LEADING_ROW = 3
    FIGURE = 4  # the main figures of the other tables
    ROW = 5  # the other rows, failed gates and drifts
    REASON = 6
    NOTE = 7


class Item(NamedTuple):
    """A sentence, or a row of the table. The first three kinds are above the table."""

    kind: Literal["drift", "verdict", "reason", "row", "failed gate", "passed gate", "note"]
    severity: Severity
    text: str = ""
    row_index: int = 0


class Brief(NamedTuple):
    items: Sequence[Item]  # in display order
    table: Table
    other_table_count: int = 0

    def list_texts(self, kind: str) -> list[str]:
        return [item.text for item in self.items if item.kind == kind]


def format_brief(result: Result | DatasetResults, render: Callable[[Brief, str], str]) -> str:
    """Render the most severe items that fit in `MAX_LINES`.

    Args:
        result: The result of one dataset or of several.
        render: Formats a selection, and the sentence on what it omits, as the whole output.
    """
    full = _build_datasets_brief(result) if isinstance(result, dict) else _build_brief(result)
    table = _fit_columns(full.table, _list_optional_titles(result, full.table))
    omitted_column_count = len(set(full.table.header[2:]) - set(table.header))

    def render_selection(selection: set[Item]) -> str:
        items = [item for item in full.items if item in selection]
        rows = [table.rows[item.row_index] for item in items if item.kind == "row"]
        omissions = _describe_omissions(full, selection, omitted_column_count)
        return render(Brief(items, Table(table.header, rows)), omissions)

    selection = {item for item in full.items if item.severity == Severity.REQUIRED}
    candidates = sorted((i for i in full.items if i not in selection), key=lambda i: i.severity)
    for item in candidates[:_MAX_CANDIDATES]:
        if _count_lines(render_selection(selection | {item})) <= MAX_LINES:
            selection.add(item)
    return render_selection(selection)


def _count_lines(text: str) -> int:
    """Count the lines that `text` occupies, including those that the terminal wraps."""
    width = get_line_width()
    return sum(max(1, math.ceil(cell_len(line) / width)) for line in text.split("\n"))


def _describe_omissions(full: Brief, selection: set[Item], column_count: int) -> str:
    nouns = {"row": "system", "failed gate": "failed gate", "drift": "warning"}
    counts = Counter(
        nouns.get(item.kind, "warning" if item.severity == Severity.WARNING else "note")
        for item in full.items
        if item not in selection
    )
    counts.update(column=column_count, table=full.other_table_count)
    parts = [
        format_count(counts[noun], noun)
        for noun in ("failed gate", "warning", "system", "column", "table", "note")
        if counts[noun]
    ]
    return f"Not shown: {', '.join(parts)} (see --verbose)." if parts else ""


def _build_brief(result: Result) -> Brief:
    summary = result.typed_summary
    table = build_comparison_table(summary, summary.metric_names)
    names = list(sort_systems(summary))
    required_names = {
        names[0],
        summary.baseline,
        _get_chosen_name(summary),
        select_subject(summary),
    }
    rows = [
        Item("row", Severity.REQUIRED if name in required_names else _rank_row(index), "", index)
        for index, name in enumerate(names)
    ]
    table_count = sum(bool(other.rows) for other in build_secondary_tables(summary))
    items = [*_require_first_alerts(_iter_sentences(result)), *rows]
    return Brief(_remove_repeats(items), table, table_count)


def _get_chosen_name(summary: Summary) -> str:
    return summary.recommended_name or summary.baseline


def _rank_row(index: int) -> Severity:
    return Severity.LEADING_ROW if index < _LEADING_ROW_COUNT else Severity.ROW


def _build_datasets_brief(results: DatasetResults) -> Brief:
    """A sentence that several datasets share is shown once, after their names."""
    table, *other_tables = build_collection_tables(results.comparison)
    names_by_item = dict[Item, list[str]]()
    for name, result in results.items():
        for item in _remove_repeats(_iter_sentences(result)):
            names_by_item.setdefault(item, []).append(name)
    items = []
    for item, names in names_by_item.items():
        subject = "Every dataset" if len(names) == len(results) > 1 else ", ".join(names)
        # Each dataset has its own reasons, so requiring them would not bound the length.
        severity = max(item.severity, Severity.CAUSE) if item.kind == "reason" else item.severity
        items.append(item._replace(text=f"{subject}: {item.text}", severity=severity))
    items = list(_require_first_alerts(items))
    items.append(Item("note", Severity.CAUSE, other_tables[-1].legend))
    items += [
        Item("row", _rank_row(index) if index else Severity.REQUIRED, row_index=index)
        for index in range(len(table.rows))
    ]
    return Brief(_remove_repeats(items), table, len(other_tables) + len(results))


def _remove_repeats(items: Iterable[Item]) -> list[Item]:
    """Keep the first item with each text, and every row."""
    unique_items = dict[object, Item]()
    for item in items:
        if item.text or item.kind == "row":
            unique_items.setdefault(item.text or item, item)
    return list(unique_items.values())


def _iter_sentences(result: Result) -> Iterator[Item]:
    summary = result.typed_summary
    opening, *reasons = summary.verdict
    gates = describe_gates(summary)
    yield from (Item("drift", Severity.ROW, text) for text in describe_drift(summary))
    yield Item("verdict", Severity.REQUIRED, opening)
    is_shipping = summary.recommended_name
    warning_severity = Severity.REQUIRED if is_shipping else Severity.WARNING
    cause = next((reason for reason in reasons if not _WARNING_PATTERN.match(reason)), None)
    for reason in reasons:
        severity = warning_severity if _WARNING_PATTERN.match(reason) else Severity.REASON
        if reason == cause or _SUBJECT_PATTERN.search(reason):
            severity = Severity.CAUSE if summary.complete else Severity.REQUIRED
        if not reason.endswith(f": {SIMULATED_WARNING}."):  # `iter_provenance` states that
            yield Item("reason", severity, reason)
    yield from (Item("failed gate", Severity.ROW, g.text) for g in gates if not g.passed)
    yield from (Item("note", Severity.REQUIRED, text) for text in iter_provenance(result))
    yield from (Item("note", Severity.FIGURE, text) for text in _iter_main_figures(summary))
    changes = describe_system_changes(summary)
    changes.pop(select_subject(summary), None)  # a main figure
    stated = [f"Incomplete: {cause}." for cause in summary.causes[:1]]
    stated += describe_earlier_run(summary)
    notes = [note for note in summary.notes if note not in stated]
    findings = [finding.text for finding in summary.findings]
    settings = describe_earlier_run(summary)[-1:]
    for text in chain(settings, findings[:1], notes, findings[1:], changes.values()):
        yield Item(
            "note", Severity.WARNING if _WARNING_PATTERN.match(text) else Severity.NOTE, text
        )
    if summary.labels.source == "none":  # these titles do not explain themselves
        yield Item("note", Severity.NOTE, describe_overlap_columns(summary))
    yield from (Item("passed gate", Severity.NOTE, gate.text) for gate in gates if gate.passed)


def _require_first_alerts(items: Iterable[Item]) -> Iterator[Item]:
    """Require the first drift and the first failed gate. Omitted ones are counted."""
    remaining_kinds = {"drift", "failed gate"}
    for item in items:
        yield item._replace(severity=Severity.REQUIRED) if item.kind in remaining_kinds else item
        remaining_kinds.discard(item.kind)


def iter_provenance(result: Result) -> Iterator[str]:
    """Yield what the figures rest on, where the verdict's first sentence may not state it."""
    summary = result.typed_summary
    if names := [name for name, system in summary.systems.items() if system.leak]:
        yield f"A leak flatters {format_names(names)}: allow_leak let the labels be seen."
    if summary.simulated:
        models = [("the judge", summary.labels.judge), ("the writer", summary.query_generation)]
        names = [name for name, model in models if model and model.simulated]
        names += [name for name, system in summary.systems.items() if system.simulated]
        subject = " and ".join(names) if len(names) <= 2 else f"{len(names):,} models"
        yield f"Simulated: {subject}. That says nothing about any real model."
    yield describe_bundled_data(result.run)
    extents = [
        text for text in summary.labels.provenance.values() if text not in summary.verdict[0]
    ]
    if extents:
        yield f"The scores rest on data that is {' and '.join(extents)}."
    if not summary.is_tuning_run:
        yield from iter_holdout_notes(summary)


def _iter_main_figures(summary: Summary) -> Iterator[str]:
    """Yield the extent of early stopping, and the other tables' figures for the main systems."""
    yield from islice(iter_race_notes(summary), 1)
    subject = select_subject(summary)

    def find_subject_row(table: Table) -> list[str]:
        rows = (row for row in table.rows if row[0].text == summary.get_label(subject))
        return [cell.text for cell in next(rows, ())]

    if row := find_subject_row(table := build_partial_table(summary)):
        name, value, difference = row
        yield f"{table.legend} {name}: {summary.headline} {value}, vs baseline {difference}."
    if row := find_subject_row(build_earlier_run_table(summary)):
        name, change, cost, latency = row
        yield (
            f"{name} vs the earlier run: {summary.headline} {change}; "
            f"{cost} per 1,000 queries; p95 {latency}."
        )
    yield " ".join(describe_earlier_run(summary)[:-1])
    for name in dict.fromkeys([_get_chosen_name(summary), subject]):
        if text := describe_cutoff(summary, name):
            yield f"Cut-off of {text}"


def _list_optional_titles(result: Result | DatasetResults, table: Table) -> list[str]:
    """List the columns that a narrow terminal may omit, the least important first."""
    if isinstance(result, dict):
        return table.header[-2:0:-1]
    titles = [*result.typed_summary.metric_names[:0:-1], "judged", "planted", "order"]
    titles += ["fallback", "p95"]
    return [title for title in titles if title in table.header]


def _fit_columns(table: Table, optional_titles: Iterable[str]) -> Table:
    """Omit columns until `table` fits a line. Their marks move to a last, untitled column."""
    fitted = Table(table.header, [[row[0]._replace(note=""), *row[1:]] for row in table.rows])
    rows, omitted_indexes = fitted.rows, list[int]()
    for title in optional_titles:
        if fits_line_width(fitted, _MAX_NAME_WIDTH):
            break
        omitted_indexes.append(table.header.index(title, 1))
        indexes = [index for index in range(len(table.header)) if index not in omitted_indexes]
        marks = [[mark for index in omitted_indexes for mark in row[index].marks] for row in rows]
        fitted = Table(
            [table.header[index] for index in indexes] + [""] * any(marks),
            (
                [row[index] for index in indexes] + [Cell("", marks=row_marks)] * any(marks)
                for row, row_marks in zip(rows, marks, strict=True)
            ),
        )
    if not fits_line_width(fitted, _MAX_NAME_WIDTH) and len(fitted.header[1]) > len("headline"):
        fitted.header[1] = "headline"  # the verdict has the metric's full name
    return fitted
