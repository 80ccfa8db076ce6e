"""The charts with a numbered marker for each system: quality against cost, and the cut-offs."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import count, pairwise
from operator import attrgetter
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from harness.analysis.cutoff import CutoffSummary
from harness.report.html.charts import (
    AXES_HEIGHT,
    AXES_WIDTH,
    BACKGROUND_COLOR,
    BLUE,
    GREEN,
    GREY,
    RED,
    ChartFigure,
    apply_style,
    create_axes,
)

_MARKER_DIAMETER = 16  # in points
_SAMPLES_PER_SEGMENT = 25  # of the frontier, so that they are less than a diameter apart
_MIN_BREAK_RATIO, _MIN_LOG_SCALE_RATIO, _MAX_LIMIT_RATIO = 30, 10, 2
_MIN_AXIS_RATIO = 1.5  # a narrower axis would exaggerate small differences
# Positions on the x-axis, which spans from 0 to 1.
_OUTLIER_X, _BREAK_X, _RIGHT_X, _MIN_TICK_DISTANCE = 0.05, 0.13, 0.94, 0.16

MarkerStyle = Literal["recommended", "rejected", "default"]
_FILL_AND_TEXT_COLORS: dict[MarkerStyle, tuple[str, str]] = {
    "recommended": (GREEN, BACKGROUND_COLOR),
    "rejected": (BACKGROUND_COLOR, GREY),
    "default": (BLUE, BACKGROUND_COLOR),
}


class Point(NamedTuple):
    number: int
    style: MarkerStyle
    tooltip: str
    x: float
    y: float
    ci95: Sequence[float] | None


class CostScale:
    """Maps costs to the x-axis. Values far below the rest share one position before an axis break.

    Args:
        values: The costs, of which at least one is positive.
        limit: A constraint. It extends the axis only if it is near the values.
    """

    def __init__(self, values: Sequence[float], limit: float | None) -> None:
        distinct = sorted(set(values))
        gaps = [(a, b) for a, b in pairwise(distinct) if b > _MIN_BREAK_RATIO * a]
        # The gap from zero is infinite, so it is the break only if there is no other.
        gap = max(gaps, key=lambda gap: gap[1] / gap[0] if gap[0] else 0, default=None)
        self.max_outlier = gap[0] if gap else None
        self.min_value, self.max_value = gap[1] if gap else distinct[0], distinct[-1]
        if limit and 1 / _MAX_LIMIT_RATIO <= limit / self.min_value < 1:
            self.min_value = limit
        if limit and 1 < limit / self.max_value <= _MAX_LIMIT_RATIO:
            self.max_value = limit
        margin = math.sqrt(max(1, _MIN_AXIS_RATIO * self.min_value / self.max_value))
        self.min_value, self.max_value = self.min_value / margin, self.max_value * margin
        self.is_log = self.max_value > _MIN_LOG_SCALE_RATIO * self.min_value
        self.left_x = _BREAK_X + 0.08 if gap else 1 - _RIGHT_X

    def compute_position(self, value: float) -> float:
        if self.max_outlier is not None and value <= self.max_outlier:
            return _OUTLIER_X
        if value < self.min_value:
            return self.left_x - _OUTLIER_X
        transform = math.log if self.is_log else float
        low, high = transform(self.min_value), transform(self.max_value)
        fraction = (transform(value) - low) / (high - low)
        return self.left_x + fraction * (_RIGHT_X - self.left_x)

    def build_ticks(self, format_value: Callable[[float], str]) -> dict[float, str]:
        """Return labels by position. No two overlap or have the same text."""
        locator = LogLocator(subs=(1, 2, 5)) if self.is_log else MaxNLocator(5, steps=[1, 2, 5, 10])
        values = locator.tick_values(self.min_value, self.max_value)
        values = [value for value in values if self.min_value <= value <= self.max_value]
        ticks = {}
        if self.max_outlier is not None:
            ticks[_OUTLIER_X] = "≤" * bool(self.max_outlier) + format_value(self.max_outlier)
        for value in values:
            x, label = self.compute_position(value), format_value(value)
            if x - max(ticks, default=-1) >= _MIN_TICK_DISTANCE and label not in ticks.values():
                ticks[x] = label
        return ticks


@apply_style
def plot_scatter(
    points: Sequence[Point],
    frontier: Sequence[Point],
    baseline_value: float | None,
    limit: float | None,
    axis_titles: tuple[str, str],
    format_cost: Callable[[float], str],
) -> ChartFigure:
    """Plot the systems, their frontier and the constraint.

    Args:
        points: One for each system. At least one has a positive `x`.
        frontier: The points on the Pareto frontier, by ascending `x`.
        baseline_value: The y value of a dashed reference line, if any.
        limit: The largest x value that the constraint allows, if any.
        axis_titles: The titles of the x-axis and the y-axis.
        format_cost: Formats a value on the x-axis.
    """
    scale, (x_title, y_title) = CostScale([point.x for point in points], limit), axis_titles
    figure, axes = create_axes(x_title + " (log scale)" * scale.is_log, y_title)
    xs = [scale.compute_position(point.x) for point in points]
    lower_bounds = [point.ci95[0] if point.ci95 else point.y for point in points]
    upper_bounds = [point.ci95[1] if point.ci95 else point.y for point in points]
    axes.vlines(xs, lower_bounds, upper_bounds, GREY, linewidth=1.5, alpha=0.4)
    y_values = [*lower_bounds, *upper_bounds]
    if baseline_value is not None:
        axes.axhline(baseline_value, color=GREY, linewidth=0.7, linestyle="--")
        y_values.append(baseline_value)
    padding = max(0.02, (max(y_values) - min(y_values)) / 12)
    bottom, top = min(y_values) - padding, max(y_values) + padding
    ticks = scale.build_ticks(format_cost)
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(xlim=(0, 1), ylim=(bottom, top))
    if scale.max_outlier is not None:
        axes.text(_BREAK_X, bottom, "//", ha="center", va="center")
    if limit is not None:
        _draw_constraint(axes, scale.compute_position(limit), f"limit {format_cost(limit)}")
    frontier_xs = [*(scale.compute_position(point.x) for point in frontier), 1]
    frontier_ys = [point.y for point in (*frontier, frontier[-1])]
    [line] = axes.step(frontier_xs, frontier_ys, where="post", color=BLUE, linewidth=1.2)
    vertices = np.asarray(line.get_path().interpolated(_SAMPLES_PER_SEGMENT).vertices)
    positioned = [point._replace(x=x) for point, x in zip(points, xs, strict=True)]
    _draw_markers(figure, positioned, vertices.tolist())
    return figure


@apply_style
def plot_cutoffs(cutoffs: Mapping[str, CutoffSummary], min_recall: float) -> ChartFigure:
    """Plot each system's recall against what it keeps, with a numbered marker at its cut-off.

    Args:
        cutoffs: By label, in the order of the numbers. The first one's curve is highlighted.
        min_recall: The y value of a dashed reference line.
    """
    key = "tokens" if all(cutoff.tokens is not None for cutoff in cutoffs.values()) else "kept"
    unit, get_x = "tokens" if key == "tokens" else "documents", attrgetter(key)
    figure, axes = create_axes(f"{unit} kept per query", "recall")
    axes.axhline(min_recall, color=GREY, linestyle="--", linewidth=0.8)
    points = []
    for number, (label, cutoff) in enumerate(cutoffs.items(), 1):
        xs, recalls = list(map(get_x, cutoff.curve)), [p.recall for p in cutoff.curve]
        axes.plot(xs, recalls, color=BLUE if number == 1 else GREY, linewidth=1, zorder=1.5)
        tooltip = f"{label}\n{unit}: {get_x(cutoff):,.1f}\nrecall: {cutoff.recall:.3f}"
        points.append(Point(number, "default", tooltip, get_x(cutoff), cutoff.recall, None))
    axes.update_datalim([(point.x, point.y) for point in points])
    axes.autoscale_view()
    # The last relevant documents are so deep that whole curves would crowd the markers together.
    max_x = min(axes.get_xlim()[1], 1.5 * max(point.x for point in points) or 1)
    axes.set(xlim=(0, max_x), ylim=axes.get_ylim())
    _draw_markers(figure, points)
    return figure


def _draw_markers(
    figure: ChartFigure, points: Sequence[Point], obstacles: Sequence[Sequence[float]] = ()
) -> None:
    """Positions are in data coordinates. The axis limits must be final, and x must start at 0."""
    [axes] = figure.axes
    bottom, top = axes.get_ylim()
    x_scale, y_scale = AXES_WIDTH / axes.get_xlim()[1], AXES_HEIGHT / (top - bottom)
    centers = compute_marker_centers(
        [(point.x * x_scale, (point.y - bottom) * y_scale) for point in points],
        [(x * x_scale, (y - bottom) * y_scale) for x, y in obstacles],
    )
    for point, (x, y) in zip(points, centers, strict=True):
        center = x / x_scale, bottom + y / y_scale
        _draw_marker(axes, point, center)
        figure.tooltips.append(figure.create_tooltip(*center, point.tooltip))


def compute_marker_centers(
    anchors: Sequence[tuple[float, float]], obstacles: Sequence[tuple[float, float]] = ()
) -> list[tuple[float, float]]:
    """Return a centre for each marker, in points: its anchor, or the nearest free position.

    A marker whose anchor is near another anchor is always moved, so that it hides neither. A
    moved marker also avoids the positions `obstacles`.
    """
    radius = _MARKER_DIAMETER / 2
    is_isolated = [sum(math.dist(a, b) < _MARKER_DIAMETER for b in anchors) == 1 for a in anchors]
    occupied = [*anchors, *obstacles]

    def find_free_position(x: float, y: float) -> tuple[float, float]:
        for step in count():
            distance, angle = radius * (2.2 + step // 12), (step + 0.5) * math.tau / 12
            center = x + distance * math.cos(angle), y + distance * math.sin(angle)
            is_inside = radius <= center[0] <= AXES_WIDTH and radius <= center[1] <= AXES_HEIGHT
            is_free = all(math.dist(center, other) > _MARKER_DIAMETER for other in occupied)
            if (is_inside and is_free) or distance > AXES_WIDTH:
                break
        occupied.append(center if is_inside else (x, y))
        return occupied[-1]

    pairs = zip(anchors, is_isolated, strict=True)
    return [anchor if is_free else find_free_position(*anchor) for anchor, is_free in pairs]


def _draw_constraint(axes: Axes, x: float, label: str) -> None:
    if x < 1:
        axes.axvspan(x, 1, color=RED, alpha=0.1, linewidth=0)
        axes.axvline(x, color=RED, linewidth=0.8)
    else:
        x, label = 1, f"{label} →"
    alignment = "right" if x > 0.5 else "left"
    axes.text(x, 1.01, label, color=RED, ha=alignment, transform=axes.transAxes)


def _draw_marker(axes: Axes, point: Point, center: tuple[float, float]) -> None:
    anchor = point.x, point.y
    fill_color, text_color = _FILL_AND_TEXT_COLORS[point.style]
    edge_color = GREY if point.style == "rejected" else fill_color
    is_moved = math.dist(anchor, center) > 1e-9
    diameter = _MARKER_DIAMETER / 2.5 if is_moved else _MARKER_DIAMETER - 1
    axes.plot(*anchor, "o", ms=diameter, mfc=fill_color, mec=edge_color, clip_on=False)
    if is_moved:  # only the number moves: a second disc would look like a data point
        axes.plot(*zip(anchor, center, strict=True), color=GREY, linewidth=0.5, zorder=1.6)
        axes.plot(*center, "o", ms=_MARKER_DIAMETER - 3, mfc=BACKGROUND_COLOR, mew=0, zorder=1.7)
        text_color = edge_color
    label, size = str(point.number), "medium" if point.number < 100 else "xx-small"
    axes.text(*center, label, color=text_color, size=size, ha="center", va="center_baseline")
