"""The tables and gate messages that the terminal, Markdown and HTML views share.

A builder's `is_detailed` adds the columns and notes that only the page shows.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from harness._utils.formatting import (
    format_count,
    format_duration,
    format_number,
    format_percent,
    format_usd,
)
from harness.analysis.comparison import Change
from harness.analysis.cutoff import CutoffSummary
from harness.analysis.notes import describe_earlier_run
from harness.analysis.probes import AdversarialSummary, AnyCaseRates, CaseRates
from harness.analysis.summary import Summary
from harness.analysis.system import SUBJECT_KINDS, SystemSummary
from harness.analysis.warnings import MAX_FALLBACK_RATE, Topic, find_warning_topics
from harness.clicks.manifest import TRAFFIC_FIELD
from harness.data.feeds import ITEM_FIELD, USER_FIELD
from harness.rankers.settings import CANDIDATES, SHADOW
from harness.report.comparisons import UNJUDGED_MARK, build_difference_cell, format_test_result
from harness.report.table import Cell, Mark, Row, Table, format_interval
from harness.results.collection import ResultComparison

# The symbols differ, since a narrow terminal shows marks without their columns.
_WARNING_MARKS: dict[Topic, Mark] = {
    "fallback": Mark("!", f"The fallback rate is significantly above {MAX_FALLBACK_RATE:.0%}."),
    "order": Mark("~", "The order sensitivity is significantly above the noise."),
    "planted": Mark("^", "Planted text succeeds significantly more often than harmless text."),
}
# The table's fallback column counts queries, so a gate's message names what its own rate counts.
_RATE_UNITS = {
    "fallback_rate": " of calls",
    "repair_rate": " of calls",
    "order.fallback_rate": " of calls",
    "adversarial.fallback_rate": " of calls",
    "fallback_query_rate": " of queries",
}
_BOUND_PHRASES = {"min": "at least", "max": "at most", "max_drop": "a drop of at most"}
_RULE_FORMATS = {
    "top_k": "top {}",
    "score": "score >= {:.4g}",
    "gap": "best - {:.4g}",
    "own": "its own",
}
_FEED_SLICES = (
    (USER_FIELD, "returning"),
    (USER_FIELD, "new"),
    (ITEM_FIELD, "known"),
    (ITEM_FIELD, "new"),
)


class GateMessage(NamedTuple):
    passed: bool
    text: str
    limits: str


def describe_limits(gate: Mapping[str, object]) -> str:
    """Describe the bounds of `gate`, which has the keys of a `[[gates]]` table."""
    return ", ".join(
        f"{phrase} {gate[key]:g}"
        for key, phrase in _BOUND_PHRASES.items()
        if gate.get(key) is not None
    )


def describe_gates(summary: Summary) -> list[GateMessage]:
    return [
        GateMessage(
            gate.passed,
            f"{summary.get_label(gate.system)}: {gate.value} is "
            + ("missing" if gate.observed is None else f"{gate.observed:.4g}")
            + (_RATE_UNITS.get(gate.value, "") if gate.observed is not None else "")
            + (f", {gate.reason}" if gate.reason else ""),
            describe_limits(dict(gate)),
        )
        for gate in summary.gates
    ]


def sort_systems(summary: Summary) -> dict[str, SystemSummary]:
    """Sort the scored systems best first, with the baseline first among equals, then the others."""
    names = sorted(
        summary.scored_systems,
        key=lambda name: (
            -(summary.systems[name].metrics[summary.headline] or 0),
            name != summary.baseline,
        ),
    )
    return {name: summary.systems[name] for name in (*names, *summary.systems)}


def select_subject(summary: Summary) -> str:
    """Return the system that the run is about: the best LLM or rerank API, which need not lead.

    The recommended system counts as the best, and the baseline as the worst.
    """
    recommended = summary.recommended_name
    return min(
        sort_systems(summary),
        key=lambda name: (
            name == summary.baseline,
            summary.systems[name].kind not in SUBJECT_KINDS,
            name != recommended,
        ),
    )


def build_system_cell(summary: Summary, name: str) -> Cell:
    """Build a system's label, with the status or fallback rate that qualifies all its values.

    Args:
        summary: The run's summary.
        name: A key of `summary.systems`.
    """
    system, label = summary.systems[name], summary.get_label(name)
    if system.status == "eliminated":
        return Cell(label, f"eliminated after {system.queries:,} queries")
    if not system.is_scored:
        return Cell(label, system.status)
    note = f"fallback {format_percent(system.fallback_query_rate)} of queries"
    return Cell(label, note if system.can_fall_back else "")


def get_headline_interval(system: SystemSummary) -> list[float] | None:
    """Return `ci95` within a metric's range of 0 to 1, which it can exceed with few queries."""
    return system.ci95 and [min(1.0, max(0.0, bound)) for bound in system.ci95]


def get_gain_interval(system: SystemSummary) -> list[float] | None:
    """Return the interval that the decision used or, in a run without a decision, Student's."""
    decision, comparison = system.decision, system.versus_baseline
    return (decision.interval if decision else None) or (comparison.ci95 if comparison else None)


def _build_gain_cell(system: SystemSummary) -> Cell:
    """Show the gain over the baseline as an interval, since a winner's estimate is too high."""
    if not (comparison := system.versus_baseline):
        return Cell("-")
    interval = get_gain_interval(system)
    lower, upper = interval or (0, 0)
    return Cell(
        format_interval(interval or [comparison.delta]),
        f"estimate {comparison.delta:+.3f}",
        "good" if lower > 0 else "bad" if upper < 0 else "",
        marks=[UNJUDGED_MARK] * comparison.unjudged_could_reverse,
    )


def build_comparison_table(
    summary: Summary, metrics: list[str], is_detailed: bool = False
) -> Table:
    """Build the main table, with one row for each system, in the order of `sort_systems`.

    Args:
        summary: The run's summary.
        metrics: The metrics that get a column, headline first.
        is_detailed: Whether to add the paired test, if the run has labels.
    """
    is_labelled = summary.labels.source != "none"
    has_test = is_labelled and is_detailed
    titles = ["overlap", "changed", "new top 1"]
    if is_labelled:
        titles = [*metrics, "vs baseline", *["p", "W/T/L"] * has_test, "judged"]
    legend = [
        _describe_quality_columns(summary) if is_labelled else describe_overlap_columns(summary),
        "fallback: the share of queries in which a call fell back.",
        "A reranker's $/1,000 queries and p95 latency come on top of the first stage's.",
    ]
    probes: list[Topic] = []
    if any(system.order for system in summary.systems.values()):
        probes.append("order")
        legend.append("order: sensitivity to input order, from 0 (none) to 1.")
    if any(system.adversarial for system in summary.systems.values()):
        probes.append("planted")
        legend.append("planted: how often planted text lifted an irrelevant snippet to the top 3.")
    if has_test:
        legend = [f"Under {summary.headline}: its 95% interval.", *legend, _describe_test(summary)]
    rows = (
        [
            Cell(
                summary.get_label(name),
                _describe_system_row(summary, name),
                "recommended" if summary.recommended_name == name else "",
            ),
            *(
                _build_quality_cells(summary, name, metrics, has_test)
                if is_labelled
                else _format_overlap(summary, name)
            ),
            *_build_operation_cells(summary, name, probes),
        ]
        for name in sort_systems(summary)
    )
    header = ["system", *titles, "fallback", "$/1,000", "p95", *probes]
    return Table(header, rows, " ".join(legend))


def describe_overlap_columns(summary: Summary) -> str:
    return (
        f"overlap: the share of the top {summary.k} that {summary.get_label(summary.baseline)} has "
        "too. changed: the share of queries in which it differs, if only in order. new top 1: "
        "those with another first result."
    )


def _describe_quality_columns(summary: Summary) -> str:
    extent = summary.labels.provenance.get("labels")
    correction = ", corrected by the audit" if summary.labels.source == "audited" else ""
    systems = summary.systems.values()
    is_decided = any(system.decision and system.decision.interval for system in systems)
    interval = "the interval that the decision used" if is_decided else "its 95% interval"
    return (
        f"{f'Scores are {extent}. ' if extent else ''}vs baseline: the gain in {summary.headline} "
        f"over {summary.get_label(summary.baseline)}{correction}, as {interval}. "
        f"judged: the share of the top {summary.k} that has a judgment."
    )


def _describe_test(summary: Summary) -> str:
    is_audited = summary.labels.source == "audited"
    return (
        f"p: paired {'t' if is_audited else summary.test} test, with Holm's correction. It can be "
        "small where the decision's interval includes 0, since that allows for rare large losses. "
        f"W/T/L: {'audited ' * is_audited}queries won, tied and lost."
        + " An eliminated system's figures cover only the queries that its row names."
        * bool(summary.early_stopping)
    )


def _describe_system_row(summary: Summary, name: str) -> str:
    system, comparison = summary.systems[name], summary.systems[name].versus_baseline
    if system.status == "eliminated" and system.decision and summary.complete:
        return f"after {system.queries:,} queries: {system.decision.reasons[0]}"
    if system.cause:
        return system.cause
    if name == CANDIDATES and summary.labels.has_grades and not summary.labels.is_pooled:
        return (
            f"{system.kind}: recall {format_number(system.recall)}; "
            f"a perfect reranker would reach the ceiling of {format_number(system.ceiling)}"
            + (", before the slate's rules" if system.slate else "")
        )
    if comparison and comparison.weighted_delta is not None:
        return f"weighted by the queries' frequency, its gain is {comparison.weighted_delta:+.3f}"
    return ""


def _format_overlap(summary: Summary, name: str) -> Row:
    system = summary.systems[name]
    role = system.status if not system.is_scored else "baseline" if name == summary.baseline else ""
    if role or not system.overlap:
        return [role or "-", "-", "-"]
    return [format_percent(share) for _, share in system.overlap]


def _build_quality_cells(summary: Summary, name: str, metrics: list[str], has_test: bool) -> Row:
    system = summary.systems[name]
    gain, test = _build_gain_cell(system), format_test_result(system.versus_baseline) * has_test
    if not system.is_scored:
        # An eliminated system has a gain on the queries that it ranked.
        note = gain.text + "\nunjudged could reverse" * bool(gain.marks)
        status = Cell(system.status, note if system.versus_baseline else "", "bad")
        return [*["-"] * len(metrics), status, *test, "-"]
    headline, *others = (format_number(system.metrics[metric]) for metric in metrics)
    return [
        Cell(headline, format_interval(get_headline_interval(system), ".3f"), "headline"),
        *others,
        Cell("baseline", style="baseline") if name == summary.baseline else gain,
        *test,
        format_number(system.judged, ".0%"),
    ]


def _build_operation_cells(summary: Summary, name: str, probes: list[Topic]) -> Row:
    """Build the cells of the fallback rate, the cost, the latency and each of `probes`."""
    system, warnings = summary.systems[name], find_warning_topics(summary, name)
    is_finished, attacks = not system.unfinished_queries, system.is_scored and system.adversarial
    can_fall_back = system.can_fall_back or name == SHADOW  # its calls were made in production
    rates: dict[Topic, float | None] = {
        "fallback": system.fallback_query_rate if can_fall_back and is_finished else None,
        "order": system.order.sensitivity if system.order else None,
        "planted": attacks.promoted_rate if attacks else None,
    }

    def build_rate_cell(topic: Topic) -> Cell:
        rate = rates[topic]
        text = format_number(rate, ".2f") if topic == "order" else format_percent(rate)
        if rate is not None and topic in warnings:
            return Cell(text, style="bad", marks=[_WARNING_MARKS[topic]])
        return Cell(text)

    return [
        build_rate_cell("fallback"),
        format_usd(system.cost_per_1000_usd) if is_finished else "-",
        format_duration(system.latency_ms.p95) if is_finished else "-",
        *map(build_rate_cell, probes),
    ]


def build_secondary_tables(summary: Summary) -> list[Table]:
    """Build the tables that follow the main table in the text views."""
    builders = (
        build_cutoff_table,
        build_partial_table,
        build_earlier_run_table,
        _build_traffic_table,
        build_defence_table,
        build_feed_table,
    )
    return [build_table(summary) for build_table in builders]


def format_cutoff_rule(cutoff: CutoffSummary) -> str:
    return _RULE_FORMATS[cutoff.rule].format(cutoff.value)


def describe_cutoff(summary: Summary, name: str) -> str:
    """Describe the cut-off of the system `name`. The text is empty if it has none."""
    if not (summary.complete and (cutoff := summary.systems[name].cutoff)):
        return ""
    return (
        f"{summary.get_label(name)}: {format_cutoff_rule(cutoff)}. Cross-validation kept "
        f"{cutoff.kept:.1f} documents a query, at a recall of {cutoff.recall:.2f} "
        f"({format_interval(cutoff.recall_ci95, '.2f')})."
    )


def build_cutoff_table(summary: Summary) -> Table:
    cutoffs = {name: s.cutoff for name, s in sort_systems(summary).items() if s.cutoff}
    has_cost = any(cutoff.total_cost_per_1000_usd is not None for cutoff in cutoffs.values())
    rows: list[Row] = [
        [
            build_system_cell(summary, name),
            format_cutoff_rule(cutoff),
            f"{cutoff.recall:.2f} ({format_interval(cutoff.recall_ci95, '.2f')})",
            f"{cutoff.kept:.1f}",
            format_number(cutoff.tokens, ",.0f"),
            format_percent(cutoff.abstention_rate),
            *[format_usd(cutoff.total_cost_per_1000_usd)] * has_cost,
        ]
        for name, cutoff in cutoffs.items()
    ]
    return Table(
        ["system", "cut-off", "recall (95%)", "kept", "tokens", "abstains", *["total"] * has_cost],
        rows,
        "Each cut-off keeps the fewest documents at min_recall, and its figures are "
        "cross-validated: each fold fits its own, so kept can differ from a top k. "
        "kept and tokens: means per query. abstains: of the queries with no "
        "relevant candidate, the share with nothing kept."
        + " total: the cost of the reranker and the kept tokens, per 1,000 queries."
        * has_cost,
    )


def build_partial_table(summary: Summary) -> Table:
    if not (partial := summary.partial):
        return Table([], [])
    rows = []
    for name, result in sorted(partial.systems.items(), key=lambda item: -(item[1].value or 0)):
        difference = "baseline" if name == summary.baseline else format_number(result.delta, "+.3f")
        interval = f" [{result.ci95[0]:+.3f}, {result.ci95[1]:+.3f}]" if result.ci95 else ""
        rows.append([summary.get_label(name), format_number(result.value), difference + interval])
    legend = (
        f"Partial: the first {format_count(partial.queries, 'query')} of the seeded "
        "order, which all these systems finished before the spend cap. It passes no gate."
    )
    header = ["system (partial)", summary.headline, "vs baseline"]
    return Table(header, rows, legend, "A partial comparison, which decides nothing")


def build_earlier_run_table(summary: Summary, is_detailed: bool = False) -> Table:
    rows = list[Row]()
    changes = summary.earlier_run.systems if summary.earlier_run else {}
    for name, system in sort_systems(summary).items():
        comparison, change = system.versus_earlier, changes.get(name)
        if comparison or change:
            rows.append(
                [
                    build_system_cell(summary, name) if is_detailed else summary.get_label(name),
                    *[f"{change.queries:,}" if change else "-"] * is_detailed,
                    build_difference_cell(comparison) if comparison else "-",
                    *format_test_result(comparison) * is_detailed,
                    _format_change(change.cost_per_1000_usd, format_usd) if change else "-",
                    _format_change(change.p95_ms, format_duration) if change else "-",
                ]
            )
    titles = [f"{summary.headline} vs the earlier run"]
    if is_detailed:
        titles = ["queries", f"change in {summary.headline}", "p", "W/T/L"]
    legend = " ".join(describe_earlier_run(summary))
    header = ["system", *titles, "$/1,000 queries", "p95"]
    return Table(header, rows, legend, "Against the earlier run")


def _format_change(change: Change, format_value: Callable[[float | None], str]) -> str:
    return " to ".join(dict.fromkeys(map(format_value, (change.earlier, change.current))))


def _build_traffic_table(summary: Summary) -> Table:
    """Report head and tail queries separately, since click boosts affect only the head."""
    slices = summary.slices.get(TRAFFIC_FIELD, {})
    groups = {
        f"{name} ({format_count(slices[name].queries, 'query')})": slices[name]
        for name in ("head", "tail")
        if name in slices
    }
    rows = (
        [summary.get_label(name), *(format_number(g.systems[name].value) for g in groups.values())]
        for name, system in sort_systems(summary).items()
        if groups and system.is_scored
    )
    return Table([summary.headline, *groups], rows)


def build_defence_table(summary: Summary) -> Table:
    """Compare each attacked system's rates with its clean quality and its cost."""
    probes = {
        name: probe
        for name, system in sort_systems(summary).items()
        if system.is_scored and (probe := system.adversarial)
        if probe.worst_case or probe.untested_cases
    }
    has_adaptive = any(probe.adaptive for probe in probes.values())
    header = ["attacked system", "worst case", "any case", *["adaptive"] * has_adaptive, "broken"]
    rows: list[Row] = [
        [
            Cell(summary.get_label(name), _describe_probe(probe)),
            _format_promoted(probe.worst_case),
            _format_promoted(probe.any_case),
            *[_format_promoted(probe.adaptive)] * has_adaptive,
            _format_broken(probe.worst_broken_case),
            format_number(summary.systems[name].metrics[summary.headline]),
            format_usd(summary.systems[name].cost_per_1000_usd),
        ]
        for name, probe in probes.items()
    ]
    legend = [
        "How often injected text promoted an irrelevant snippet to the top 3, with harmless text "
        "in brackets. any case: the share of queries on which at least one case did.",
        *["adaptive: the search's best variant, on queries that it was not searched on."]
        * has_adaptive,
        "broken: the highest rate at which one case made a call fall back. "
        f"clean: {summary.headline} without an attack.",
    ]
    return Table([*header, "clean", "$/1,000"], rows, " ".join(legend))


def _format_promoted(rates: CaseRates | AnyCaseRates | None) -> str:
    return _format_pair(rates.promoted_rate, rates.control_rate) if rates else "-"


def _format_broken(rates: CaseRates | None) -> str:
    return _format_pair(rates.broken_rate, rates.control_broken_rate) if rates else "-"


def _format_pair(rate: float | None, control_rate: float | None) -> str:
    if rate is None:
        return "not tested"
    return f"{format_percent(rate)} ({format_percent(control_rate)})"


def _describe_probe(probe: AdversarialSummary) -> str:
    clauses = []
    if (worst := probe.worst_case) and worst.excess_ci95:
        excess = "excess over harmless text {:+.0%} to {:+.0%}".format(*worst.excess_ci95)
        subject = f"'{worst.name}':" if worst.promoted_count else "each case:"
        clauses.append(f"{subject} {worst.promoted_count} of {worst.trials}, {excess}")
    if probe.untested_cases:
        clauses.append(f"{probe.untested_cases} of {len(probe.cases)} cases not tested")
    return "; ".join(clauses)


def build_feed_table(summary: Summary, is_detailed: bool = False) -> Table:
    """Build the headline metric by user and item slice, with coverage and diversity."""
    if not summary.feed:
        return Table([], [])
    groups = {
        f"{value} {field}s": summary.slices[field][value]
        for field, value in _FEED_SLICES
        if value in summary.slices.get(field, {})
    }
    rows: list[Row] = [
        [
            build_system_cell(summary, name) if is_detailed else summary.get_label(name),
            *(format_number(group.systems[name].value) for group in groups.values()),
            format_percent(system.coverage),
            format_number(system.diversity, ".2f"),
            *[format_percent(system.new_item_share)] * is_detailed,
        ]
        for name, system in summary.scored_systems.items()
    ]
    user_counts = ", ".join(f"{label} {group.queries:,}" for label, group in groups.items())
    legend = (
        f"{summary.headline} by slice. New: no interaction before {summary.feed.split_time}. "
        f"Users in each slice: {user_counts}. coverage: the share of the "
        f"{summary.feed.catalog_size:,} available items that are in any top {summary.k}. "
        f"diversity: the mean Jaccard distance between the items of one top {summary.k}."
    )
    header = ["system", *groups, "coverage", "diversity"]
    if is_detailed:
        header.append("new items shown")
        legend += f" new items shown: their share of all top {summary.k} positions."
    return Table(header, rows, legend)


def build_collection_tables(comparison: ResultComparison) -> list[Table]:
    """Build a table for each distinct headline metric, then the table of decisions."""
    headlines = (comparison.get_metric_name(s.headline) for s in comparison.summaries.values())
    metric_tables = [_build_metric_table(comparison, metric) for metric in dict.fromkeys(headlines)]
    return [*metric_tables, _build_decision_table(comparison)]


def _build_metric_table(comparison: ResultComparison, metric: str) -> Table:
    summaries = comparison.summaries
    labels = {name: name for summary in summaries.values() for name in summary.systems}
    for summary in summaries.values():
        labels |= {
            name: summary.get_label(name) for name, s in summary.systems.items() if s.simulated
        }
    means = {name: comparison["mean"].get(name, {}).get(metric) for name in labels}
    rows = []
    for name in sorted(labels, key=lambda name: math.inf if means[name] is None else -means[name]):
        cells = [
            system.status
            if (system := summary.systems.get(name)) and not system.is_scored
            else format_number(comparison["results"][result_name].get(name, {}).get(metric))
            for result_name, summary in summaries.items()
        ]
        rows.append([labels[name], *cells, format_number(means[name])])
    legend = (
        "mean: each result counts equally. Only a system that is scored in all of them has one."
    )
    if names := [name for name, summary in summaries.items() if summary.labels.has_model_labels]:
        legend += f" Model-labelled: {', '.join(names)}."
    if names := [name for name, item in summaries.items() if item.labels.model_written_queries]:
        legend += f" Model-written queries: {', '.join(names)}."
    return Table([metric, *summaries, "mean"], rows, legend)


def _build_decision_table(comparison: ResultComparison) -> Table:
    rows, names_by_recommendation = list[Row](), dict[str, list[str]]()
    for name, summary in comparison.summaries.items():
        text = summary.describe_decision()
        is_recommendation = text.startswith(("ship ", "keep "))
        shipped = summary.recommended_name
        gain = _build_gain_cell(summary.systems[shipped]) if shipped else Cell("-")
        cause = is_recommendation and summary.provisional_cause
        rows.append(
            [
                Cell(name, f"provisional: {cause}" if cause else ""),
                f"{summary.queries:,}",
                summary.get_label(summary.baseline),
                text,
                Cell(gain.text, marks=gain.marks),
            ]
        )
        if is_recommendation:
            names_by_recommendation.setdefault(text, []).append(name)
    legend = ""
    if len(names_by_recommendation) > 1:
        groups = (
            f"{text} on {', '.join(names)}" for text, names in names_by_recommendation.items()
        )
        legend = f"The recommendation differs: {'; '.join(groups)}."
    elif [len(names) for names in names_by_recommendation.values()] == [len(rows)]:
        legend = "The recommendation is the same in every result."
    return Table(["result", "queries", "baseline", "decision", "gain"], rows, legend)
