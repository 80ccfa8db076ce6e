"""Per-system charts. They contain no user-supplied text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from harness._utils.formatting import format_percent
from harness.analysis.summary import DepthSummary
from harness.report.html.svg import (
    BLUE,
    GREY,
    RED,
    ChartFigure,
    Tooltip,
    create_axes,
    render_as_svg,
)

MAX_BARS = 120
_LEFT, _BOTTOM, _TOP = 0.15, 0.16, 0.94  # the plot area of a bar chart, in figure coordinates


class _Bar(NamedTuple):
    height: float
    tooltip: str
    query_index: int | None = None


@render_as_svg
def plot_differences(deltas: Sequence[float], axis_limit: float) -> Figure:
    """Plot per-query differences in descending order.

    Args:
        deltas: By query index. Above `MAX_BARS` values, evenly spaced ones are plotted, including
            both extremes.
        axis_limit: The y-axis spans from `-axis_limit` to `axis_limit`.
    """
    indexes = np.linspace(0, len(deltas) - 1, min(len(deltas), MAX_BARS)).round().astype(int)
    y_ticks = {axis_limit: f"{axis_limit:+.2g}", 0: "0", -axis_limit: f"{-axis_limit:+.2g}"}
    query_indexes = np.argsort(deltas)[::-1][indexes].tolist()
    bars = [_Bar(deltas[i], f"difference {deltas[i]:+.3f}", i) for i in query_indexes]
    return _plot_bars(bars, y_ticks, ("gains", "losses"))


@render_as_svg
def plot_position_wins(shares: Sequence[float]) -> Figure:
    y_ticks = {max(shares): f"{max(shares):.0%}", 0: "0"}
    bars = [
        _Bar(share, f"position {position}: ranked first in {format_percent(share)} of calls")
        for position, share in enumerate(shares, 1)
    ]
    return _plot_bars(bars, y_ticks, ("shown first", f"last of {len(shares)}"), 1 / len(shares))


@render_as_svg
def plot_depths(rows: Sequence[DepthSummary]) -> Figure:
    figure, axes = create_axes("depth (log scale)", "")
    positions = np.log([row.depth for row in rows])
    series = (
        ("● ceiling", [row.ceiling for row in rows], BLUE, "o-", 0.97),
        ("■ recall", [row.recall for row in rows], GREY, "s--", 0.77),
    )
    for label, values, color, line_format, label_x in series:
        axes.plot(positions, np.array(values, float), line_format, color=color, markersize=4)
        axes.text(label_x, 0.05, label, color=color, ha="right", transform=axes.transAxes)
    # A tick label is omitted where it would overlap the next one.
    visibility = np.diff(positions, append=np.inf) > positions[-1] / 18
    labels = [
        f"{row.depth:,}" if is_visible else ""
        for row, is_visible in zip(rows, visibility, strict=True)
    ]
    axes.set_xticks(positions, labels)
    axes.set_yticks([0, 0.25, 0.5, 0.75, 1])
    axes.set_ylim(0, 1.03)
    figure.tooltips = [
        figure.create_tooltip(x, value, f"depth {row.depth:,}: {name} {value:.3f}")
        for x, row in zip(positions, rows, strict=True)
        for name, value in (("ceiling", row.ceiling), ("recall", row.recall))
        if value is not None
    ]
    return figure


def _plot_bars(
    bars: Sequence[_Bar],
    y_ticks: Mapping[float, str],
    x_labels: tuple[str, str],
    reference_value: float | None = None,
) -> Figure:
    """Uses no `Axes`, which would multiply the rendering time of a chart that every system has."""
    figure, y_min, y_max = ChartFigure(270, 120), min(y_ticks), max(y_ticks)
    heights = [bar.height for bar in bars]

    def scale_y(value: float) -> float:
        return _BOTTOM + (_TOP - _BOTTOM) * (value - y_min) / (y_max - y_min)

    step, zero_y = (1 - _LEFT) / len(heights), scale_y(0)
    width = min(0.85 * step, 0.15)
    left_edges = [_LEFT + step * (index + 0.5) - width / 2 for index in range(len(heights))]
    for color, sign in ((BLUE, 1), (RED, -1)):
        polygons = [
            [(x, zero_y), (x, scale_y(height)), (x + width, scale_y(height)), (x + width, zero_y)]
            for x, height in zip(left_edges, heights, strict=True)
            if height * sign > 0
        ]
        figure.add_artist(PolyCollection(polygons, facecolors=color, linewidths=0))
    figure.add_artist(Line2D([_LEFT, 1], [zero_y] * 2, color=GREY, linewidth=0.6))
    if reference_value:
        reference_y = scale_y(reference_value)
        figure.add_artist(Line2D([_LEFT, 1], [reference_y] * 2, color=GREY, lw=0.8, linestyle="--"))
    for value, label in y_ticks.items():
        figure.text(_LEFT - 0.02, scale_y(value), label, ha="right", va="center")
    figure.tooltips = [
        Tooltip(x + width / 2, scale_y(bar.height), bar.tooltip, bar.query_index)
        for x, bar in zip(left_edges, bars, strict=True)
    ]
    figure.text(_LEFT, 0.03, x_labels[0])
    figure.text(1, 0.03, x_labels[1], ha="right")
    return figure
