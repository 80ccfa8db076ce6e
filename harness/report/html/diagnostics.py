"""The sections that break a result down by input, slate rule, slice, feature and fallback."""

from itertools import batched

from harness._utils.formatting import format_duration, format_number, format_percent, format_usd
from harness.analysis.notes import UNOBSERVED_NOTE
from harness.analysis.records import Run
from harness.analysis.slices import BASELINE_SCORE, SliceValue
from harness.analysis.summary import Summary
from harness.data.feeds import ITEM_FIELD
from harness.report.html.section import (
    Section,
    describe_passages,
    describe_system,
    list_readers,
    select_detailed_systems,
    truncate_text,
)
from harness.report.summary_tables import build_feed_table, build_system_cell
from harness.report.table import Cell, Mark, Row, Table, format_interval

_MAX_SLICE_FIELDS = 15
_MAX_SLICE_COLUMNS = 6  # systems beside the baseline; more would not fit a desktop screen
_MAX_SLICE_VALUE_LENGTH = 120
_MAX_INSTRUCTION_LENGTH = 300
_FINDING_MARK = Mark("*", "A finding: the gain in this slice differs from that elsewhere.")
_MAX_EXPANDED_ROWS = 10  # a longer table starts collapsed
_REGRESSION_LEGEND = (
    "No gain is shown, because by regression to the mean even an equally good system beats the "
    "baseline where the baseline scored low, and trails it where it scored high."
)


def build_reading_section(summary: Summary, run: Run) -> Section:
    rows = list[Row]()
    for name in list_readers(run):
        system, reading = summary.systems[name], run.get_reading(name)
        instruction = truncate_text(reading.instruction, _MAX_INSTRUCTION_LENGTH)
        limit = system.truncation
        note = limit and f"the model cut {limit.truncated_count:,} at {limit.max_tokens:,} tokens"
        rows.append(
            [
                build_system_cell(summary, name),
                f"{run.get_depth(name):,}",
                Cell(describe_passages(reading), style="wrap"),
                Cell(f"{system.snippets.cut:,}", note or ""),
                Cell(", ".join(reading.fields) or "-", style="wrap"),
                Cell(instruction or "-", style="wrap"),
            ]
        )
    intro = (
        "A reranker sees only the documents within its depth, and only this part of each. "
        "The query view shows the passage and the fields that it read."
    )
    header = ["system", "depth", "text", "snippets cut", "fields", "instruction"]
    return Section("Reading", "What each system read", intro, tables=[Table(header, rows)])


def build_slate_section(summary: Summary) -> Section:
    headline = summary.headline
    rows: list[Row] = [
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
    tables = [Table(header, rows)]
    return Section("Slate", "What the slate's rules cost", intro, tables=tables, has_scores=True)


def build_slices_section(summary: Summary) -> Section:
    names = select_detailed_systems(summary, summary.scored_systems)
    baseline = [name for name in names if name == summary.baseline]
    others = [name for name in names if name != summary.baseline]
    column_groups = [
        [*baseline, *part] for part in batched(others, _MAX_SLICE_COLUMNS, strict=False)
    ] or [baseline]
    fields = [field for field, groups in summary.slices.items() if names and len(groups) > 1]
    fields.sort(key=lambda field: field not in {finding.field for finding in summary.findings})
    tables = [
        _build_slice_table(summary, field, columns, is_continued=index > 0)
        for field in fields[:_MAX_SLICE_FIELDS]
        for index, columns in enumerate(column_groups)
    ]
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


def _build_slice_table(
    summary: Summary, field: str, names: list[str], *, is_continued: bool
) -> Table:
    groups, has_gains = summary.slices[field], not field.startswith(BASELINE_SCORE)
    findings = {(f.system, f.value) for f in summary.findings if f.field == field}
    rows = [
        [
            Cell(truncate_text(value, _MAX_SLICE_VALUE_LENGTH)),
            Cell(f"{group.queries:,}"),
            *(
                _build_slice_cell(group.systems[n], has_gains, (n, value) in findings)
                for n in names
            ),
        ]
        for value, group in groups.items()
    ]
    other_count = summary.queries - sum(group.queries for group in groups.values())
    legend = (
        f"Queries with a rarer value, not shown: {other_count:,}."
        if other_count and not (summary.feed and field == ITEM_FIELD)
        else ""
    )
    legend += "" if has_gains else _REGRESSION_LEGEND
    header = [field, "queries", *(describe_system(summary, name) for name in names)]
    title = f"By {field}{', further systems' * is_continued}"
    return Table(header, rows, legend, title, len(rows) > _MAX_EXPANDED_ROWS)


def build_findings_section(summary: Summary) -> Section:
    finding_rows = [
        [Cell(finding.text, style="wrap prose"), Cell(f"{finding.p:.2g}")]
        for finding in summary.findings
    ]
    length_rows: list[Row] = [
        [
            build_system_cell(summary, name),
            format_percent(bias.longer_first_rate),
            format_percent(bias.input_longer_first_rate),
            f"{bias.queries:,}",
        ]
        for name, system in summary.systems.items()
        if (bias := system.length_bias)
    ]
    intro = "A finding needs a test that is corrected for all slices and systems."
    intro += "" if finding_rows else " This run has none."
    length_header = ["system", "longer first", "in its input", "queries"]
    legend = "How often the longer of two documents of equal grade is first. 50% is no preference."
    tables = [
        Table(["finding", "p"], finding_rows),
        Table(
            length_header,
            length_rows,
            legend,
            "Document length",
            len(length_rows) > _MAX_EXPANDED_ROWS,
        ),
    ]
    return Section("Findings", "Findings: why and where a system wins", intro, tables=tables)


def _build_slice_cell(slice_value: SliceValue, has_gain: bool, is_finding: bool) -> Cell:
    delta = slice_value.delta if has_gain else None
    note = "" if delta is None else f"{delta:+.3f}\n{format_interval(slice_value.ci95)}"
    return Cell(format_number(slice_value.value), note, marks=[_FINDING_MARK] * is_finding)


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
    return Section("Features", "Feature importance", intro, tables=tables)


def build_feed_section(summary: Summary) -> Section:
    title = "Users, items, coverage and diversity"
    tables = [build_feed_table(summary, is_detailed=True)]
    return Section("Feed", title, UNOBSERVED_NOTE, tables=tables, has_scores=True)


def build_fallbacks_section(summary: Summary) -> Section:
    systems = {name: system for name, system in summary.systems.items() if system.calls}
    call_rows = [_build_call_row(summary, name) for name in systems]
    header = ["system", "calls", "valid", "queries with a fallback", "rounds a query"]
    header += ["tokens in", "tokens out", "cost", "p50", "p95", "p99"]
    reason_rows = [
        [
            Cell(summary.get_label(name)),
            Cell(reason, style="wrap"),
            Cell(f"{count:,}"),
            Cell(format_percent(count / system.calls), bar_fraction=count / system.calls),
        ]
        for name, system in systems.items()
        for reason, count in system.reasons.items()
    ]
    intro = (
        "After a timeout, an invalid reply or a rejection, the documents keep the order that they "
        "came in, and that order is scored. The probes' calls are not counted here."
    )
    intro += "" if reason_rows else " Every call was valid."
    reason_header = ["system", "reason", "calls", "share of calls"]
    tables = [
        Table(header, call_rows, "p50, p95 and p99 are the latency of a whole query."),
        Table(reason_header, reason_rows, title="Why calls were not valid"),
    ]
    return Section("Fallbacks", "Calls and fallbacks", intro, tables=tables)


def _build_call_row(summary: Summary, name: str) -> Row:
    """Build a system's row. With unfinished queries, per-query values are biased and omitted."""
    system = summary.systems[name]
    is_finished, latency = not system.unfinished_queries, system.latency_ms
    percentiles_ms = latency.p50, latency.p95, latency.p99
    return [
        build_system_cell(summary, name),
        f"{system.calls:,}",
        f"{system.outcomes.valid:,}",
        format_percent(system.fallback_query_rate if is_finished else None),
        format_number(system.rounds if is_finished else None, ".1f"),
        f"{system.tokens.input:,}",
        f"{system.tokens.output:,}",
        format_usd(system.cost_usd) if is_finished else "-",
        *(format_duration(ms) if is_finished else "-" for ms in percentiles_ms),
    ]
