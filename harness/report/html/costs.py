"""The sections that compare quality with cost and latency: by system, depth and serving rule."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from harness._utils.formatting import (
    format_count,
    format_duration,
    format_number,
    format_percent,
    format_usd,
)
from harness.analysis.comparison import Change
from harness.analysis.decision.assessment import apply_live_rates
from harness.analysis.diagnosis import compare_depth_steps, find_frontier
from harness.analysis.serving import RoutingPoint, ServingSummary
from harness.analysis.summary import Summary
from harness.analysis.system import SystemSummary
from harness.report.html import charts, scatter
from harness.report.html.section import (
    Chart,
    Section,
    describe_system,
    describe_unscored_systems,
    select_detailed_systems,
)
from harness.report.summary_tables import (
    build_cutoff_table,
    build_system_cell,
    get_gain_interval,
    get_headline_interval,
    sort_systems,
)
from harness.report.table import Cell, Row, Table, format_interval
from harness.results.result import Result


class _CostAxis(NamedTuple):
    name: str
    title: str
    get_value: Callable[[SystemSummary], float | None]
    format_value: Callable[[float], str]
    limit: float | None


def build_cost_section(result: Result) -> Section:
    summary, settings = apply_live_rates(result.typed_summary, result.run), result.run.decision
    axes = [
        _CostAxis(
            "cost",
            "cost per 1,000 queries",
            lambda system: system.cost_per_1000_usd,
            format_usd,
            settings.max_cost_per_1000_usd,
        ),
        _CostAxis(
            "latency",
            "p95 latency",
            lambda system: system.latency_ms.p95,
            format_duration,
            settings.max_p95_ms,
        ),
    ]
    systems = {name: system for name, system in sort_systems(summary).items() if system.is_scored}
    baseline = systems.get(summary.baseline)
    baseline_value = baseline.metrics[summary.headline] if baseline else None
    sentences = [
        "Higher and further left is better. The blue line is the frontier: the best quality at "
        "each cost, among the systems drawn. A green marker is the recommendation, and a hollow "
        "one is rejected. Vertical lines are 95% intervals; two can overlap even where the paired "
        "test separates them. A bare number labels the dot at the other end of its line.",
        "Costs are at the rates of live calls, as in the decision, and not of batch jobs."
        * any(
            s.cost_per_1000_usd != result.typed_summary.systems[n].cost_per_1000_usd
            for n, s in summary.systems.items()
        ),
        "The dashed line is the baseline's quality." if baseline else "",
    ]
    cost_charts = []
    for axis in axes:
        costs = {name: axis.get_value(system) for name, system in systems.items()}
        points = {
            name: _build_point(summary, name, number, cost, axis)
            for number, (name, cost) in enumerate(costs.items(), 1)
            if cost is not None
        }
        labels = ", ".join(summary.get_label(name) for name in systems if name not in points)
        caption = f"No point, since the {axis.name} is unknown: {labels}." if labels else ""
        if len(costs) > 1 and any(costs.values()):
            caption += _describe_limit(summary, axis)
            frontier = find_frontier({name: (p.x, p.y) for name, p in points.items()})
            drawn_points = _select_points(summary, points, frontier)
            caption += f" On the frontier: {', '.join(str(points[n].number) for n in frontier)}."
            if omitted_count := len(points) - len(drawn_points):
                caption += f" Not drawn: {format_count(omitted_count, 'system')} off the frontier."
            titles = axis.title, summary.headline
            figure = scatter.plot_scatter(
                list(drawn_points.values()),
                [points[name] for name in frontier],
                baseline_value,
                axis.limit,
                titles,
                axis.format_value,
            )
            legend = [(p.number, describe_system(summary, n)) for n, p in drawn_points.items()]
            cost_charts.append(Chart(f"Quality against {axis.name}", figure, caption, legend))
        else:
            if points:
                sentences.append(f"Every known {axis.title} is {axis.format_value(0)}.")
            sentences.append(caption)
    intro = " ".join(filter(None, [*sentences, describe_unscored_systems(summary)]))
    return Section("Cost", "What the quality costs", intro, cost_charts, has_scores=True)


def _describe_limit(summary: Summary, axis: _CostAxis) -> str:
    """Count the systems above the constraint, including those that the chart omits."""
    if axis.limit is None:
        return ""
    systems = [
        system
        for system in summary.systems.values()
        if not system.unfinished_queries and (axis.get_value(system) or 0) > axis.limit
    ]
    text = f" Above the limit of {axis.format_value(axis.limit)}: "
    text += format_count(len(systems), "system")
    if count := sum(not system.is_scored for system in systems):
        text += f", including {count:,} not shown here, each measured on its own queries"
    return f"{text}."


def _select_points(
    summary: Summary, points: dict[str, scatter.Point], frontier: list[str]
) -> dict[str, scatter.Point]:
    """Select the frontier, the largest x and the detailed systems: more would cover the chart."""
    names = {*select_detailed_systems(summary, points), max(points, key=lambda n: points[n].x)}
    return {name: point for name, point in points.items() if name in names or name in frontier}


def _build_point(
    summary: Summary, name: str, number: int, cost: float, axis: _CostAxis
) -> scatter.Point:
    system, quality = summary.systems[name], summary.get_headline_value(name)
    style: scatter.MarkerStyle = "default"
    if name == summary.recommended_name:
        style = "recommended"
    elif system.decision and system.decision.outcome == "reject":
        style = "rejected"
    interval = get_headline_interval(system)
    lines = [
        describe_system(summary, name) + ("" if style == "default" else f": {style}"),
        f"{summary.headline} {quality:.3f}"
        + (f" ({format_interval(interval, '.3f')})" if interval else ""),
        f"{axis.title} {axis.format_value(cost)}",
    ]
    return scatter.Point(number, style, "\n".join(lines), cost, quality, interval)


def _build_step_table(result: Result) -> Table:
    summary, rows = result.typed_summary, list[Row]()
    systems = {name: system for name, system in summary.systems.items() if system.has_quality}
    steps = list(compare_depth_steps(result.run, systems))
    for step in steps:
        is_decided = step.start_name == summary.baseline
        interval = get_gain_interval(systems[step.name]) if is_decided else step.ci95
        rows.append(
            [
                build_system_cell(summary, step.name),
                f"{step.start_depth:,} → {step.depth:,}",
                Cell(f"{step.delta:+.3f}", format_interval(interval)),
                _build_change_cell(step.cost_per_1000_usd, format_usd),
                _build_change_cell(step.p95_ms, format_duration),
                f"{step.query_count:,}",
            ]
        )
    header = ["system", "depth", f"gain in {summary.headline}", "added $/1,000", "added p95"]
    legend = (
        "Each row compares two systems that differ only in depth, on the queries that both ranked. "
        "Depth 0 is the order that the system is given. Under the gain: its 95% interval, which is "
        "not corrected for the number of steps, or the decision's for a step from the baseline."
    )
    if summary.early_stopping:
        legend += " Each system's cost and latency cover its own queries, as in the main table."
    legend += " The audit corrects these gains." * any(step.is_audited for step in steps)
    return Table([*header, "queries"], rows, legend, "Measured steps")


def _build_change_cell(change: Change, format_value: Callable[[float | None], str]) -> Cell:
    if (difference := change.difference) is None:
        return Cell(format_value(None))
    note = f"{format_value(change.earlier)} → {format_value(change.current)}"
    text = ("+" if difference >= 0 else "-") + format_value(abs(difference))
    return Cell(text, note if change.earlier else "")


_MAX_DEPTH_CHARTS = 3


def build_depth_section(result: Result) -> Section:
    summary = result.typed_summary
    headline, systems = summary.headline, summary.scored_systems
    rows = [
        [
            build_system_cell(summary, name),
            *(
                Cell(format_number(value), bar_fraction=value)
                for value in (system.metrics[headline], system.reranker_ndcg)
            ),
        ]
        for name, system in systems.items()
    ]
    legend = (
        "Reranker nDCG is measured against the best order of what the system was given, so a "
        "document that retrieval missed is not held against it. It leaves out queries with "
        "nothing relevant to rank, and is not comparable between rerank depths."
    )
    header = ["system", f"system {headline}", f"reranker nDCG@{summary.k}"]
    depths_by_stage = {name: system.depths for name, system in systems.items() if system.depths}
    tables = [
        _build_step_table(result),
        *(_build_ceiling_table(summary, name) for name in depths_by_stage),
        Table(header, rows, legend, "Ranking quality apart from retrieval", is_collapsed=True),
    ]
    depth_charts = [
        Chart(f"Depth of {describe_system(summary, name)}", charts.plot_depths(depths))
        for name, depths in list(depths_by_stage.items())[:_MAX_DEPTH_CHARTS]
        if len(depths) > 1
    ]
    intro = (
        "Recall is the share of the relevant documents that lie within a depth. The ceiling is "
        f"the {headline} that a perfect reranker of that depth would reach: where it flattens, "
        "reranking deeper buys nothing."
    ) * bool(depths_by_stage)
    if depths_by_stage and summary.slate_size:
        intro += " Both are measured before the slate's rules."
    if summary.labels.is_pooled:
        intro += (
            " The judge grades only the systems' top results, so there is no recall or ceiling."
        )
    intro += " A system with several depths, such as depth = [10, 20], has a step for each."
    title = "Depth: what each step gains and costs"
    return Section("Depth", title, intro.strip(), depth_charts, tables, has_scores=True)


def _build_ceiling_table(summary: Summary, name: str) -> Table:
    depths = summary.systems[name].depths
    steps = list(pairwise(depths))
    gains = (Change(earlier=a.ceiling, current=b.ceiling).difference for a, b in steps)
    return Table(
        ["depth", *(f"{row.depth:,}" for row in depths)],
        [
            ["recall", *(format_number(row.recall) for row in depths)],
            ["ceiling", *(format_number(row.ceiling) for row in depths)],
            ["gain of the step", "-", *(format_number(gain, "+.3f") for gain in gains)],
            ["added documents a query", "-", *(f"+{b.depth - a.depth:,}" for a, b in steps)],
        ],
        title=f"Recall and ceiling of {describe_system(summary, name)}",
    )


_MAX_CHARTED_SYSTEMS = 2
_SERVING_INTRO = (
    "What a deadline, or reranking only some queries, would do to each system. It is computed "
    "from the calls that were already made."
)
_DEADLINE_LEGEND = (
    "A late query gets the order of the last stage that finished in time. The latency is that of "
    "the model's calls: queueing and retries in a service add to it."
)
_ROUTING_LEGEND = (
    "Each query is routed by a rule fitted on other queries; the rule shown is fitted on all. "
    "Random routing reranks the same share. The intervals are not corrected for choosing the "
    "best row."
)


def build_cutoff_section(result: Result) -> Section:
    summary, settings, cutoff_charts = result.typed_summary, result.run.cutoff, []
    cutoffs = {name: s.cutoff for name, s in summary.scored_systems.items() if s.cutoff}
    names = select_detailed_systems(summary, cutoffs)
    if settings and names:
        by_label = {summary.get_label(name): cutoffs[name] for name in names}
        cutoff_charts.append(
            Chart(
                "Recall against what is kept",
                scatter.plot_cutoffs(by_label, settings.min_recall),
                "A marker is a cut-off, and its line is the same rule at other values. The dashed "
                "line is min_recall.",
                list(enumerate(by_label, 1)),
            )
        )
    return Section(
        "Cut-off",
        "How many results to keep",
        charts=cutoff_charts,
        tables=[build_cutoff_table(summary)],
        has_scores=True,
        system_count=len(cutoffs),
    )


def build_serving_section(summary: Summary) -> Section:
    """Tabulate the scored systems, and chart the systems with the highest priority."""
    systems = {name: s.serving for name, s in summary.scored_systems.items() if s.serving}
    names = select_detailed_systems(summary, systems)
    serving_charts, tables, sentences = [], [], [_SERVING_INTRO]
    if len(names) > _MAX_CHARTED_SYSTEMS:
        sentences.append(f"Only the first {_MAX_CHARTED_SYSTEMS} systems have charts.")
    for index, name in enumerate(names):
        serving, label, headline = systems[name], summary.get_label(name), summary.headline
        is_charted = index < _MAX_CHARTED_SYSTEMS
        if serving.routed_rate < 1:
            sentences.append(f"{label} reranked {format_percent(serving.routed_rate)} of queries.")
        if serving.late_rate:
            sentences.append(f"{label} was late on {format_percent(serving.late_rate)} of queries.")
        if serving.deadline_curve:
            tables.append(_build_deadline_table(serving, label, headline))
        if is_charted and len(serving.deadline_curve) > 1:
            figure = charts.plot_deadline_curve(serving, headline)
            caption = "The dashed line is the first stage."
            serving_charts.append(Chart(f"{label}: quality against the deadline", figure, caption))
        if serving.routing_curve:
            tables.append(_build_routing_table(serving, label, headline))
        if is_charted and serving.routing_curve:
            figure = charts.plot_routing_curve(serving, headline, summary.get_headline_value(name))
            styles = dict.fromkeys(charts.SIGNAL_STYLES[p.signal] for p in serving.routing_curve)
            legend = ", ".join(f"{glyph} {signal_name}" for signal_name, _, _, glyph in styles)
            caption = f"{legend}. The dashed line is random routing."
            serving_charts.append(
                Chart(f"{label}: quality against the share reranked", figure, caption)
            )
    return Section(
        "Serving",
        "Deadlines and routing",
        " ".join(sentences),
        serving_charts,
        tables,
        has_scores=True,
        system_count=len(systems),
    )


def _build_deadline_table(serving: ServingSummary, label: str, headline: str) -> Table:
    rows: list[Row] = [
        [
            format_duration(point.deadline_ms),
            format_percent(point.late_rate),
            format_number(point.value),
            f"{point.delta:+.3f}",
        ]
        for point in serving.deadline_curve
    ]
    header = ["deadline", "late queries", headline, "vs first stage"]
    return Table(header, rows, _DEADLINE_LEGEND, f"{label}: deadlines", is_collapsed=True)


def _build_routing_table(serving: ServingSummary, label: str, headline: str) -> Table:
    rows: list[Row] = [
        [
            _format_rule(point),
            format_percent(point.share),
            format_number(point.value),
            format_number(point.random_value),
            Cell(f"{point.advantage:+.3f}", format_interval(point.ci95)),
            format_usd(point.cost_per_1000_usd),
            format_usd(point.random_cost_per_1000_usd),
        ]
        for point in serving.routing_curve
    ]
    header = ["rerank when", "share", headline, "at random", "vs random"]
    header += ["$/1,000", "$/1,000 at random"]
    return Table(header, rows, _ROUTING_LEGEND, f"{label}: routing", is_collapsed=True)


def _format_rule(point: RoutingPoint) -> str:
    if point.signal == "head_query":
        return "head query" if point.threshold else "tail query"
    return f"{charts.SIGNAL_STYLES[point.signal][0]} {point.operator} {point.threshold:.4g}"
