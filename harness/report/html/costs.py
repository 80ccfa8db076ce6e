"""The section that charts quality against cost and latency."""

from collections.abc import Callable
from typing import NamedTuple

from harness._utils.formatting import format_count, format_duration, format_usd
from harness.analysis.decision.settings import DecisionSettings
from harness.analysis.summary import Summary, SystemSummary
from harness.report.html import scatter
from harness.report.html.blocks import Chart, Section, describe_system, format_interval
from harness.report.html.selection import (
    describe_unscored_systems,
    get_recommended_name,
    select_detailed_systems,
)
from harness.report.summary_tables import sort_systems


class _CostAxis(NamedTuple):
    name: str
    title: str
    get_value: Callable[[SystemSummary], float | None]
    format_value: Callable[[float], str]
    limit: float | None


def build_cost_section(summary: Summary, settings: DecisionSettings) -> Section:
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
        "test separates them.",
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
            if axis.limit is not None:
                excluded_count = sum(point.x > axis.limit for point in points.values())
                caption += f" Above the limit of {axis.format_value(axis.limit)}: "
                caption += f"{format_count(excluded_count, 'system')}."
            drawn_points = _select_points(summary, points)
            if omitted_count := len(points) - len(drawn_points):
                caption += f" Not drawn: {format_count(omitted_count, 'system')} off the frontier."
            titles = axis.title, summary.headline
            svg = scatter.plot_scatter(
                list(drawn_points.values()), baseline_value, axis.limit, titles, axis.format_value
            )
            legend = [(p.number, describe_system(summary, n)) for n, p in drawn_points.items()]
            cost_charts.append(Chart(f"Quality against {axis.name}", svg, caption, legend))
        else:
            if points:
                sentences.append(f"Every known {axis.title} is {axis.format_value(0)}.")
            sentences.append(caption)
    intro = " ".join(filter(None, [*sentences, describe_unscored_systems(summary)]))
    return Section("Cost", "What the quality costs", intro, cost_charts, has_scores=True)


def _select_points(summary: Summary, points: dict[str, scatter.Point]) -> dict[str, scatter.Point]:
    """The markers of a large grid would cover the chart. The frontier and the largest x stay."""
    frontier = scatter.find_frontier(list(points.values()))
    names = {*select_detailed_systems(summary, points), max(points, key=lambda n: points[n].x)}
    return {name: point for name, point in points.items() if name in names or point in frontier}


def _build_point(
    summary: Summary, name: str, number: int, cost: float, axis: _CostAxis
) -> scatter.Point:
    system, quality = summary.systems[name], summary.get_headline_value(name)
    style: scatter.MarkerStyle = "default"
    if name == get_recommended_name(summary):
        style = "recommended"
    elif system.decision and system.decision.outcome == "reject":
        style = "rejected"
    lines = [
        describe_system(summary, name) + ("" if style == "default" else f": {style}"),
        f"{summary.headline} {quality:.3f}"
        + (f" ({format_interval(system.ci95, '.3f')})" if system.ci95 else ""),
        f"{axis.title} {axis.format_value(cost)}",
    ]
    return scatter.Point(number, style, "\n".join(lines), cost, quality, system.ci95)
