"""The default output of `run` and `report`: the decision, one table and the next step.

One rule selects the content: each item is shown, in order of severity, if it fits in `MAX_LINES`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import chain, islice
from typing import Literal, NamedTuple

from rich.cells import cell_len

from harness._utils.formatting import format_count, format_names
from harness.analysis.notes import (
    describe_bundled_data,
    describe_drift,
    describe_earlier_run,
    describe_labels,
    describe_system_changes,
    iter_holdout_notes,
    iter_race_notes,
)
from harness.analysis.summary import Summary
from harness.analysis.warnings import SIMULATED_WARNING
from harness.report.summary_tables import (
    build_collection_tables,
    build_comparison_table,
    build_cutoff_table,
    build_earlier_run_table,
    build_partial_table,
    build_secondary_tables,
    describe_gates,
    list_metrics,
    sort_systems,
)
from harness.report.table import Cell, Table, fits_line_width, get_line_width
from harness.results.collection import DatasetResults
from harness.results.result import Result

MAX_LINES = 25
_MAX_WARNINGS = 3  # of one kind, above the table's rows in severity
_MAX_NAME_WIDTH = 36  # a longer name gets a line of its own, instead of displacing a column
_MAX_CANDIDATES = 100  # bounds the number of layouts that are tried
# A saved verdict is only text, so its warnings are recognized by how verdict.py starts them.
_WARNING_PREFIXES = "Take care", "Warning:", "Truncation may", "Depth decided"


class Severity(IntEnum):
    REQUIRED = 0  # it changes the decision's meaning, and is shown even beyond `MAX_LINES`
    CAUSE = 1  # the decision's first reason, and the main figures of the other tables
    WARNING = 2
    ROW = 3
    REASON = 4
    NOTE = 5
    DETAIL = 6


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
    table = build_comparison_table(summary, list_metrics(summary))
    names = list(sort_systems(summary))
    required_names = {names[0], summary.baseline, summary.decision and summary.decision.system}
    rows = [
        Item("row", Severity.REQUIRED if name in required_names else Severity.ROW, row_index=index)
        for index, name in enumerate(names)
    ]
    row_notes = [
        Item("note", Severity.DETAIL, f"{name.text}: {name.note}.")
        for name, *_ in table.rows
        if name.note
    ]
    table_count = sum(bool(other.rows) for other in build_secondary_tables(summary))
    items = [*_rank_warnings(_iter_sentences(result)), *rows, *row_notes]
    return Brief(_remove_repeats(items), table, table_count)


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
        items.append(item._replace(text=f"{subject}: {item.text}"))
    items = list(_rank_warnings(items))
    items.append(Item("note", Severity.CAUSE, other_tables[-1].legend))
    items += [
        Item("row", Severity.ROW if index else Severity.REQUIRED, row_index=index)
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
    yield from (Item("drift", Severity.REASON, text) for text in describe_drift(summary))
    yield Item("verdict", Severity.REQUIRED, opening)
    cause = next((reason for reason in reasons if not reason.startswith(_WARNING_PREFIXES)), None)
    for reason in reasons:
        severity = Severity.WARNING if reason.startswith(_WARNING_PREFIXES) else Severity.REASON
        if reason == cause:
            severity = Severity.CAUSE if summary.complete else Severity.REQUIRED
        if not reason.endswith(f": {SIMULATED_WARNING}."):  # `_iter_provenance` states that
            yield Item("reason", severity, reason)
    yield from (Item("failed gate", Severity.REASON, g.text) for g in gates if not g.passed)
    yield from (Item("note", Severity.REQUIRED, text) for text in _iter_provenance(result))
    yield from (Item("note", Severity.CAUSE, text) for text in _iter_main_figures(summary))
    findings = [finding.text for finding in summary.findings]
    changes = [*describe_earlier_run(summary), *describe_system_changes(summary).values()]
    stated_causes = [f"Incomplete: {cause}." for cause in summary.causes[:1]]
    notes = [note for note in summary.notes if note not in stated_causes]
    for text in chain(changes, findings[:1], notes, findings[1:]):
        yield Item("note", Severity.NOTE, text)
    yield from (Item("passed gate", Severity.NOTE, gate.text) for gate in gates if gate.passed)


def _rank_warnings(items: Iterable[Item]) -> Iterator[Item]:
    """Require the first drift and the first failed gate. Only the next few displace rows."""
    counts = Counter[str]()
    for item in items:
        counts[item.kind] += 1
        if item.kind in ("drift", "failed gate") and counts[item.kind] <= _MAX_WARNINGS:
            is_first = counts[item.kind] == 1
            item = item._replace(severity=Severity.REQUIRED if is_first else Severity.WARNING)
        yield item


def _iter_provenance(result: Result) -> Iterator[str]:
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
    extents = [text for text in describe_labels(summary).values() if text not in summary.verdict[0]]
    if extents:
        yield f"The scores rest on data that is {' and '.join(extents)}."
    if not summary.is_tuning_run:
        yield from iter_holdout_notes(summary)


def _iter_main_figures(summary: Summary) -> Iterator[str]:
    """Yield the extent of early stopping, and from each other table the row of the recommended
    system, or else of the best."""
    yield from islice(iter_race_notes(summary), 1)
    recommended = summary.decision and summary.decision.system
    label = recommended and summary.get_label(recommended)

    def select_row(table: Table) -> list[str]:
        row = next((row for row in table.rows if row[0].text == label), table.rows[0])
        return [cell.marked_text for cell in row]

    if (table := build_cutoff_table(summary)).rows:
        name, rule, recall, kept, *_ = select_row(table)
        yield f"Cut-off of {name}: {rule} keeps {kept} a query, at a recall of {recall}."
    if (table := build_partial_table(summary)).rows:
        name, value, difference = select_row(table)
        yield f"{table.legend} The best is {name}: {summary.headline} {value} ({difference})."
    if (table := build_earlier_run_table(summary)).rows:
        name, change, cost, latency = select_row(table)
        yield (
            f"{name} vs the earlier run: {summary.headline} {change.rstrip('*?')}; "
            f"{cost} per 1,000 queries; p95 {latency}."
        )


def _list_optional_titles(result: Result | DatasetResults, table: Table) -> list[str]:
    """List the columns that a narrow terminal may omit, the least important first."""
    if isinstance(result, dict):
        return table.header[-2:0:-1]
    titles = [*list_metrics(result.typed_summary)[:0:-1], "judged", "planted", "order", "p95"]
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
