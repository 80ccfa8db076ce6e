"""The sections that break quality down by slate rule, query slice and feature."""

from harness._utils.formatting import format_number, format_percent
from harness.analysis.summary import SliceValue, Summary
from harness.data.feeds.feed import ITEM_FIELD
from harness.report.html.blocks import (
    Cell,
    Section,
    Table,
    build_system_cell,
    describe_system,
    drop_empty_tables,
    format_interval,
    truncate_text,
)
from harness.report.html.selection import select_detailed_systems

_MAX_SLICE_FIELDS = 12
_MAX_SLICE_VALUE_LENGTH = 120
_MAX_EXPANDED_ROWS = 10  # a longer table starts collapsed


def build_slate_section(summary: Summary) -> Section:
    headline = summary.headline
    rows: list[list[Cell | str]] = [
        [
            build_system_cell(summary, name),
            format_number(system.slate.unconstrained),
            format_number(system.metrics[headline]),
            format_number(system.slate.cost),
            f"{system.slate.short_queries:,} of {summary.queries:,}",
        ]
        for name, system in summary.scored_systems.items()
        if system.slate
    ]
    header = ["system", f"{headline} without the rules", "with them", "cost", "slates left short"]
    intro = "The systems' metrics are those of the final slate, after its rules."
    tables = drop_empty_tables(Table(header, rows))
    return Section("Slate", "What the slate's rules cost", intro, tables=tables, has_scores=True)


def build_slices_section(summary: Summary) -> Section:
    names = select_detailed_systems(summary, summary.scored_systems)
    names.sort(key=lambda name: name != summary.baseline)
    header = ["queries", *(describe_system(summary, name) for name in names)]
    fields = [field for field, groups in summary.slices.items() if names and len(groups) > 1]
    tables = []
    for field in fields[:_MAX_SLICE_FIELDS]:
        groups = summary.slices[field]
        rows = [
            [
                Cell(truncate_text(value, _MAX_SLICE_VALUE_LENGTH)),
                Cell(f"{group.queries:,}"),
                *(_build_slice_cell(group.systems[name]) for name in names),
            ]
            for value, group in groups.items()
        ]
        other_count = summary.queries - sum(group.queries for group in groups.values())
        legend = (
            f"Queries with a rarer value, not shown: {other_count:,}."
            if other_count and not (summary.feed and field == ITEM_FIELD)
            else ""
        )
        is_collapsed = len(rows) > _MAX_EXPANDED_ROWS
        tables.append(Table([field, *header], rows, legend, f"By {field}", is_collapsed))
    intro = (
        f"{summary.headline} for each kind of query; under it, the difference from the baseline "
        "and its 95% interval. These intervals are not corrected for the number of slices, so "
        "take one that stands out as a lead to check."
    )
    if omitted_fields := fields[_MAX_SLICE_FIELDS:]:
        intro += f" Further fields, in summary.json only: {len(omitted_fields):,}."
    return Section(
        "Slices",
        "Slices by kind of query",
        intro,
        tables=tables,
        has_scores=True,
        system_count=len(summary.scored_systems),
    )


def _build_slice_cell(slice_value: SliceValue) -> Cell:
    delta = slice_value.delta
    note = "" if delta is None else f"{delta:+.3f}\n{format_interval(slice_value.ci95)}"
    return Cell(format_number(slice_value.value), note)


def build_features_section(summary: Summary) -> Section:
    tables = []
    for name, system in summary.scored_systems.items():
        shares = sorted(system.feature_importance.items(), key=lambda item: -item[1])
        rows = [
            [Cell(feature), Cell(format_percent(share), bar_fraction=share)]
            for feature, share in shares
        ]
        is_collapsed = len(rows) > _MAX_EXPANDED_ROWS
        tables.append(Table(["feature", "share"], rows, "", summary.get_label(name), is_collapsed))
    intro = "Each feature's share of what a learned ranker relies on."
    return Section("Features", "Feature importance", intro, tables=drop_empty_tables(*tables))
