"""The sections on the decision and its evidence: systems, labels, looks and differences."""

import os
from pathlib import Path
from urllib.parse import quote

from harness._utils.formatting import format_count, format_usd
from harness.analysis.comparison import Comparison
from harness.analysis.diagnosis import compute_query_gain
from harness.analysis.labels import AgreementSummary, JudgeSummary
from harness.analysis.notes import describe_agreement, describe_scale_mismatch
from harness.analysis.records import DecisionSettings
from harness.analysis.summary import Summary
from harness.report.html import charts
from harness.report.html.section import (
    Chart,
    Section,
    describe_system,
    select_detailed_systems,
    sort_by_priority,
)
from harness.report.summary_tables import (
    build_collection_tables,
    build_comparison_table,
    build_earlier_run_table,
    build_partial_table,
    build_system_cell,
)
from harness.report.table import Cell, Row, Style, Table, format_interval
from harness.results.collection import DatasetResults
from harness.results.output_directory import REPORT
from harness.results.result import Result

_OUTCOME_STYLES: dict[str, Style] = {"ship": "good", "reject": "bad"}


def build_decision_section(summary: Summary, settings: DecisionSettings) -> Section:
    recommended, rows = summary.recommended_name, []
    for name in sort_by_priority(summary):
        system = summary.systems[name]
        if not ((decision := system.decision) and summary.complete):
            continue
        is_alternative = decision.outcome == "ship" and name != recommended
        outcome = "could ship" if is_alternative else decision.outcome
        name_cell = build_system_cell(summary, name)
        rows.append(
            [
                name_cell._replace(style="recommended") if name == recommended else name_cell,
                Cell(outcome, style=_OUTCOME_STYLES.get(decision.outcome, "")),
                Cell(f"{system.queries:,}"),
                Cell(format_interval(decision.interval) or "-"),
                Cell("; ".join(decision.reasons), style="wrap prose"),
            ]
        )
    intro = (
        f"A gain in {summary.headline} over {summary.get_label(summary.baseline)} is worth "
        f"shipping if it exceeds {settings.min_gain:g}. Decide on the lower end of the interval: "
        "the estimate of a system that leads is usually too high. Among several systems one can "
        "lead by chance, and a sample can miss a rare large loss. The interval allows for both"
        f"{', at every look' if summary.early_stopping else ''}."
    )
    header = ["system", "outcome", "queries", "gain", "reasons"]
    tables = [Table(header, rows), build_partial_table(summary)]
    return Section(
        "Decision",
        "The outcome for each system",
        intro if rows and summary.labels.has_grades else "",
        tables=tables,
    )


def build_early_stopping_section(summary: Summary) -> Section | None:
    if not (race := summary.early_stopping):
        return None

    def build_names_cell(names: list[str]) -> Cell:
        return Cell(", ".join(map(summary.get_label, names)) or "-", style="wrap prose")

    rows = []
    previous = [name for name in summary.systems if name != summary.baseline]
    # The look at which a run is interrupted lists no system, although it eliminated none.
    looks = [look for look in race.looks if look.remaining or summary.complete]
    for number, look in enumerate(looks, 1):
        readmitted = [summary.get_label(name) for name in look.remaining if name not in previous]
        note = f"re-admitted: {', '.join(readmitted)}" if readmitted else ""
        rows.append(
            [
                Cell(f"look {number}"),
                Cell(f"{look.queries:,}", bar_fraction=look.queries / race.total_queries),
                build_names_cell([name for name in previous if name not in look.remaining]),
                build_names_cell(look.remaining)._replace(note=note),
            ]
        )
        previous = look.remaining
    intro = (
        "At each look, systems that were rejected or unlikely to be the best choice were "
        f"eliminated. The run used {summary.queries:,} of "
        f"{format_count(race.total_queries, 'query')}."
    )
    if summary.complete and race.saved_calls:
        intro += f" That saved an estimated {format_count(race.saved_calls, 'call')}"
        intro += f" and {format_usd(race.saved_usd)}." if race.saved_usd else "."
    tables = [Table(["look", "queries", "eliminated", "remaining"], rows)]
    return Section("Early stopping", "Early stopping, look by look", intro, tables=tables)


def build_dataset_links(result: Result, datasets: DatasetResults) -> dict[str, str]:
    """Return the relative URL of each other dataset's page, by the dataset's name."""
    return {
        name: quote(Path(os.path.relpath(other.directory / REPORT, result.directory)).as_posix())
        for name, other in datasets.items()
        if other is not result and other.directory and result.directory
    }


def build_datasets_section(result: Result, datasets: DatasetResults) -> Section:
    tables = build_collection_tables(datasets.comparison)[::-1]
    links = build_dataset_links(result, datasets)
    for row, name in zip(tables[0].rows, datasets, strict=True):
        row[0] = row[0]._replace(link=links.get(name, ""))
    intro = "The experiment ran on each of these datasets. Each has its own report, like this one."
    return Section("Datasets", "The decision on each dataset", intro, tables=tables)


def has_different_decisions(datasets: DatasetResults) -> bool:
    decisions = (result.typed_summary.decision for result in datasets.values())
    return len({d and (d.outcome, d.system) for d in decisions}) > 1


def build_systems_section(summary: Summary) -> Section:
    tables = [
        build_comparison_table(summary, summary.metric_names, is_detailed=True),
        build_earlier_run_table(summary, is_detailed=True),
    ]
    is_labelled = summary.labels.source != "none"
    intro = "What was measured. Select a column title to sort." if is_labelled else ""
    return Section("Systems", "The systems side by side", intro, tables=tables)


_MAX_CONFUSION_GRADES = 11


def build_labels_section(summary: Summary) -> Section:
    labels, tables = summary.labels, []
    intro = f"Model-labelled pairs: {labels.model_labelled_pairs:,}. "
    if labels.judge:
        tables.append(_build_judge_table(labels.judge))
    if labels.agreement:
        intro += describe_agreement(labels.agreement)
        tables.append(_build_confusion_table(labels.agreement))
    else:
        intro += "No pair has both a model's grade and a human one, so their agreement is unknown."
    intro = f"{intro} {describe_scale_mismatch(summary)}".strip()
    return Section("Labels", "Model labels, and their agreement with people", intro, tables=tables)


def _build_judge_table(judge: JudgeSummary) -> Table:
    counts = judge.depth, judge.calls, judge.failed_calls, judge.withheld
    row: Row = [
        Cell(", ".join(judge.models[:5]), style="wrap"),
        Cell(judge.prompt, style="wrap"),
        *(f"{count:,}" for count in counts),
        format_usd(judge.cost_usd),
    ]
    return Table(["judge", "prompt", "pool depth", "calls", "failed", "withheld", "cost"], [row])


def _build_confusion_table(agreement: AgreementSummary) -> Table:
    counts = {(cell.human or 0, cell.model or 0): cell.pairs for cell in agreement.confusion}
    grades = sorted({grade for pair in counts for grade in pair})[:_MAX_CONFUSION_GRADES]

    def build_cell(human: float, model: float) -> Cell:
        count = counts.get((human, model), 0)
        style: Style = "good" if human == model else ""
        return Cell(f"{count:,}", style=style, bar_fraction=count / agreement.pairs)

    rows = [[Cell(f"{h:g}"), *(build_cell(h, model) for model in grades)] for h in grades]
    header = ["human grade", *(f"model {grade:g}" for grade in grades)]
    return Table(header, rows, "The two agree on the diagonal.", "Pairs by grade")


def build_differences_section(result: Result) -> Section:
    summary, records = result.typed_summary, result.records
    baseline, headline = summary.baseline, summary.headline
    comparisons = {
        name: system.versus_baseline
        for name, system in summary.scored_systems.items()
        if system.versus_baseline
    }
    names, deltas_by_system = select_detailed_systems(summary, comparisons), {}
    for name in names:
        deltas = [compute_query_gain(name, record, result.run) for record in records]
        if any(round(delta, 9) for delta in deltas):
            deltas_by_system[name] = deltas
    axis_limit = max((max(map(abs, deltas)) for deltas in deltas_by_system.values()), default=0)
    delta_charts = [
        Chart(
            describe_system(summary, name),
            charts.plot_differences(deltas, axis_limit),
            _describe_comparison(comparisons[name]),
            system=summary.get_label(name),
        )
        for name, deltas in deltas_by_system.items()
    ]
    intro = (
        f"Each query's {headline} minus that of {summary.get_label(baseline)}, from the largest "
        "gain to the largest loss. A mean can hide queries that got much worse. "
        "A bar opens its query."
    )
    if len(records) > charts.MAX_BARS:
        intro += f" The bars are {charts.MAX_BARS} evenly spaced queries, with both extremes."
    if tied_names := [name for name in names if name not in deltas_by_system]:
        intro += f" No query differs for {', '.join(map(summary.get_label, tied_names))}."
    title = "Differences, query by query"
    return Section(
        "Differences", title, intro, delta_charts, has_scores=True, system_count=len(comparisons)
    )


def _describe_comparison(comparison: Comparison) -> str:
    won, mean = "Won", "mean"
    if comparison.audited_queries:
        won, mean = "In the audit, won", "corrected mean"
    return (
        f"{won} {comparison.wins:,}, tied {comparison.ties:,}, lost {comparison.losses:,}; "
        f"{mean} {comparison.delta:+.3f}."
    )
