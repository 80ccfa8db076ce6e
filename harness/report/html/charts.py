"""Charts as matplotlib figures, at fixed sizes: automatic layout would render each twice."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from io import BytesIO, StringIO
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from harness._utils.formatting import escape_control_characters, format_percent
from harness.analysis.diagnosis import DepthSummary
from harness.analysis.serving import ServingSummary, Signal

# Each colour is replaced with a variable of page.css, so that a chart follows the theme.
_CSS_VARIABLES = {
    (TEXT_COLOR := "#1c2430"): "text",
    (GREY := "#5d6877"): "grey",
    (GRID_COLOR := "#e2e6eb"): "border",
    (BLUE := "#2360a8"): "blue",
    (GREEN := "#17703f"): "green",
    (RED := "#b93a26"): "red",
    (BACKGROUND_COLOR := "#ffffff"): "background",
}
AXES_WIDTH, AXES_HEIGHT = 330, 190  # in points
_LEFT_MARGIN, _BOTTOM_MARGIN, _MARGIN = 56, 36, 12
_RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",  # emits text elements, which inherit the page's font
    "svg.hashsalt": "report",  # makes the output deterministic
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "DejaVu Sans",  # bundled with matplotlib, which avoids a font search
    "font.size": 10.5,
    "text.color": GREY,
    "axes.labelcolor": GREY,
    "axes.edgecolor": GREY,
    "axes.facecolor": "none",
    "axes.linewidth": 0.6,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    "xtick.color": GREY,
    "ytick.color": GREY,
    "ytick.left": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
}
# Needed only in an SVG file. Inline, the style would apply to the page, and ids would collide.
_STANDALONE_MARKUP = re.compile(
    r'<style.*?</style>|<metadata>.*?</metadata>| xmlns(:xlink)?="[^"]*"|(?<=<g) id="[^"]*"', re.S
)
_POINT_MARKUP = Markup(
    '<span class="point" role="img" style="left:{:.1%};bottom:{:.1%}" aria-label="{}"{}></span>'
)


class Tooltip(NamedTuple):
    x: float  # in figure coordinates, like y
    y: float
    text: str
    query_index: int | None = None  # charts.js adds that query's id and text, if the page has them


class ChartFigure(Figure):
    """A figure with tooltips. If it sets none, each line marker gets one with its coordinates."""

    def __init__(self, width: float, height: float, axis_titles: tuple[str, str] = ("", "")):
        super().__init__((width / 72, height / 72), frameon=False)
        self.axis_titles = axis_titles
        self.tooltips: list[Tooltip] = []

    def add_captions(self, title: str, lines: Sequence[str]) -> None:
        """Draw the text that the page shows around the chart, for use outside the page."""
        style: dict[str, Any] = {"parse_math": False, "usetex": False, "color": TEXT_COLOR}
        self.text(0, 1.04, escape_control_characters(title), weight="bold", **style)
        text = escape_control_characters("\n".join(lines))
        self.text(0, -0.03, text, va="top", size="small", **style)
        self.frameon = True

    def savefig(self, fname: Any, **options: Any) -> None:
        options.setdefault("bbox_inches", "tight")  # the captions are outside the figure
        super().savefig(fname, **options)

    def _repr_png_(self) -> bytes:
        """A notebook displays a figure by itself only after pyplot has been used."""
        self.savefig(buffer := BytesIO(), format="png", dpi=120)
        return buffer.getvalue()

    def create_tooltip(self, x: float, y: float, text: str) -> Tooltip:
        """Create a tooltip at the data coordinates `x` and `y`. The axis limits must be final."""
        [axes] = self.axes
        axes.autoscale_view()
        left, bottom = (axes.transData - self.transFigure).transform((x, y))
        return Tooltip(left, bottom, text)

    def iter_marker_tooltips(self) -> Iterator[Tooltip]:
        x_title, y_title = self.axis_titles
        lines = [line for axes in self.axes for line in axes.lines if line.get_marker() != "None"]
        for line in lines:
            label = str(line.get_label())
            prefix = "" if label.startswith("_") else f"{label}\n"  # matplotlib's default label
            for x, y in np.asarray(line.get_xydata()):
                text = f"{prefix}{x_title}: {round(x, 1):,g}\n{y_title}: {y:.3f}"
                yield self.create_tooltip(x, y, text)


def apply_style[**P](plot: Callable[P, ChartFigure]) -> Callable[P, ChartFigure]:
    @wraps(plot)
    def plot_with_style(*args: P.args, **kwargs: P.kwargs) -> ChartFigure:
        with rc_context(_RC_PARAMS):
            return plot(*args, **kwargs)

    return plot_with_style


def render_svg(figure: ChartFigure) -> Markup:
    """Return an SVG element, followed by a positioned element for each tooltip."""
    with rc_context(_RC_PARAMS), StringIO() as buffer:
        FigureCanvasSVG(figure).print_svg(buffer)  # type: ignore[no-untyped-call]
        text = buffer.getvalue()
    svg = " ".join(_STANDALONE_MARKUP.sub("", text[text.index("<svg") :]).split())
    for color, variable in _CSS_VARIABLES.items():
        svg = svg.replace(f": {color}", f": var(--{variable})")
    tooltips = figure.tooltips or figure.iter_marker_tooltips()
    svg = svg.replace("<svg", '<svg aria-hidden="true"', 1)
    return Markup(svg) + Markup().join(map(_render_tooltip, tooltips))


def _render_tooltip(tooltip: Tooltip) -> Markup:
    x, y, text, query_index = tooltip
    attribute = "" if query_index is None else Markup(' data-query="{}"').format(query_index)
    return _POINT_MARKUP.format(x, y, escape_control_characters(text), attribute)


def create_axes(x_title: str, y_title: str) -> tuple[ChartFigure, Axes]:
    width, height = _LEFT_MARGIN + AXES_WIDTH + _MARGIN, _BOTTOM_MARGIN + AXES_HEIGHT + _MARGIN
    figure = ChartFigure(width, height, (x_title, y_title))
    axes = figure.add_axes(
        (_LEFT_MARGIN / width, _BOTTOM_MARGIN / height, AXES_WIDTH / width, AXES_HEIGHT / height)
    )
    axes.grid(axis="y", color=GRID_COLOR)
    axes.set_axisbelow(True)
    axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
    # Figure text instead of axis labels, whose positioning would measure every tick label.
    figure.text((_LEFT_MARGIN + AXES_WIDTH / 2) / width, 3 / height, x_title, ha="center")
    center_y = (_BOTTOM_MARGIN + AXES_HEIGHT / 2) / height
    figure.text(2 / width, center_y, y_title, rotation=90, va="center")
    return figure, axes


MAX_BARS = 120
_LEFT, _BOTTOM, _TOP = 0.15, 0.16, 0.94  # the plot area of a bar chart, in figure coordinates
SIGNAL_STYLES: dict[Signal, tuple[str, str, str, str]] = {  # name, colour, marker, its glyph
    "score_margin": ("score margin", BLUE, "o", "●"),
    "query_words": ("query words", RED, "s", "■"),
    "head_query": ("head or tail", TEXT_COLOR, "^", "▲"),
}


class _Bar(NamedTuple):
    height: float
    tooltip: str
    query_index: int | None = None


@apply_style
def plot_differences(deltas: Sequence[float], axis_limit: float) -> ChartFigure:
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


@apply_style
def plot_position_wins(shares: Sequence[float]) -> ChartFigure:
    y_ticks = {max(shares): f"{max(shares):.0%}", 0: "0"}
    bars = [
        _Bar(share, f"position {position}: ranked first in {format_percent(share)} of calls")
        for position, share in enumerate(shares, 1)
    ]
    return _plot_bars(bars, y_ticks, ("shown first", f"last of {len(shares)}"), 1 / len(shares))


@apply_style
def plot_depths(rows: Sequence[DepthSummary]) -> ChartFigure:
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


@apply_style
def plot_deadline_curve(serving: ServingSummary, headline: str) -> ChartFigure:
    figure, axes = create_axes("deadline (ms)", headline)
    points = serving.deadline_curve
    axes.plot([p.deadline_ms for p in points], [p.value for p in points], "o-", color=BLUE, ms=4)
    axes.axhline(points[0].value - points[0].delta, color=GREY, linestyle="--", linewidth=0.8)
    return figure


@apply_style
def plot_routing_curve(serving: ServingSummary, headline: str, routed_value: float) -> ChartFigure:
    figure, axes = create_axes("queries reranked (%)", headline)
    axes.plot([0, 100], [serving.unrouted_value, routed_value], "--", color=GREY, linewidth=0.8)
    for signal, group in groupby(serving.routing_curve, lambda point: point.signal):
        shares, values = zip(*[(100 * point.share, point.value) for point in group], strict=True)
        label, color, marker, _ = SIGNAL_STYLES[signal]
        axes.plot(
            shares, values, color=color, marker=marker, markersize=4, linewidth=1, label=label
        )
    return figure


def _plot_bars(
    bars: Sequence[_Bar],
    y_ticks: Mapping[float, str],
    x_labels: tuple[str, str],
    reference_value: float | None = None,
) -> ChartFigure:
    """Plot `bars` without `Axes`, which would multiply the rendering time of each system."""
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
