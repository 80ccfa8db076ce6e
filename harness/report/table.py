"""The comparison table as text cells, which the terminal, Markdown and the page all lay out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from harness._utils.formatting import (
    format_count,
    format_duration,
    format_number,
    format_percent,
    format_usd,
)
from harness.analysis.system import OK
from harness.analysis.verdict import format_system_label
from harness.clicks.boosts import TRAFFIC
from harness.rankers.settings import CANDIDATES
from harness.report.text_table import Row, Sheet, difference

Summary = Mapping[str, Any]


class Gate(NamedTuple):
    passed: bool
    text: str


def comparison(summary: Summary, more_metrics: int | None = None) -> Sheet:
    """`more_metrics` limits the metrics shown beside the headline."""
    systems, k = summary["systems"], summary["k"]
    headline, *others = next(iter(systems.values()))["metrics"]
    metrics = [headline, *others[:more_metrics]]
    probes = [
        probe for probe in ("order", "adversarial") if any(probe in f for f in systems.values())
    ]
    header = ["system", *metrics, "vs baseline", "judged", "fallback", "$/1,000", "p95"]
    header += [{"order": "order", "adversarial": "planted"}[probe] for probe in probes]
    rows = [_row(summary, name, metrics, probes) for name in systems]
    baseline = format_system_label(summary["baseline"], systems[summary["baseline"]])
    legend = [
        f"vs baseline: the difference in {headline} from {baseline}, with its 95% "
        "interval; * resolved (Holm-corrected p < 0.05); ? unjudged documents could reverse it.",
        f"judged: the share of the top {k} that has a judgment.",
        "A reranker's $/1,000 queries and p95 latency come on top of the first stage's.",
    ]
    if "order" in probes:
        legend.append("order: sensitivity to input order, from 0 (none) to 1.")
    if "adversarial" in probes:
        legend.append("planted: how often planted text lifted an irrelevant snippet to the top 3.")
    return Sheet(header, rows, " ".join(legend))


def gates(summary: Summary) -> list[Gate]:
    return [
        Gate(
            gate["passed"],
            f"{format_system_label(gate['system'], summary['systems'][gate['system']])}: {gate['value']} is "
            + ("missing" if gate["observed"] is None else f"{gate['observed']:.4g}")
            + (f", {gate['reason']}" if gate["reason"] else ""),
        )
        for gate in summary["gates"]
    ]


def changes(summary: Summary) -> Sheet | None:
    """Each system against its earlier self."""
    rows = [
        Row([format_system_label(name, figures), difference(figures["versus_earlier"])])
        for name, figures in summary["systems"].items()
        if figures.get("versus_earlier")
    ]
    return Sheet(["system", f"{summary['headline']} vs the earlier run"], rows) if rows else None


def traffic(summary: Summary) -> Sheet | None:
    """Boosts help common queries only, so where logs are used, head and tail stand apart."""
    slices = summary["slices"].get(TRAFFIC, {})
    parts = {part: slices[part] for part in ("head", "tail") if part in slices}
    header = [
        f"{part} ({format_count(s['queries'], 'query', 'queries')})" for part, s in parts.items()
    ]
    rows = [
        Row(
            [
                format_system_label(name, figures),
                *(format_number(s["systems"][name]["value"]) for s in parts.values()),
            ]
        )
        for name, figures in summary["systems"].items()
        if figures["status"] == OK
    ]
    return Sheet([summary["headline"], *header], rows) if parts else None


def can_fall_back(figures: Mapping[str, Any]) -> bool:
    """A system that makes no call still can, through a stage before it."""
    return bool(figures["calls"] or figures["fallback_rate"])


def _row(summary: Summary, name: str, metrics: list[str], probes: list[str]) -> Row:
    figures = summary["systems"][name]
    is_scored, is_finished = figures["status"] == OK, not figures["unfinished_queries"]
    versus = difference(figures["versus_baseline"]) if is_scored else figures["status"]
    cells = [
        format_system_label(name, figures),
        *(format_number(figures["metrics"][metric] if is_scored else None) for metric in metrics),
        "baseline" if name == summary["baseline"] and is_scored else versus,
        format_number(figures["judged"] if is_scored else None, ".0%"),
        format_percent(
            figures["fallback_rate"] if can_fall_back(figures) and is_finished else None
        ),
        format_usd(figures["cost_per_1000_usd"]) if is_finished else "-",
        format_duration(figures["latency_ms"]["p95"]) if is_finished else "-",
    ]
    if "order" in probes:
        cells.append(format_number(figures.get("order", {}).get("sensitivity"), ".2f"))
    if "adversarial" in probes:
        rate = figures.get("adversarial", {}).get("promoted_rate")
        cells.append(format_percent(rate if is_scored else None))
    remark = figures["cause"] or ""
    if name == CANDIDATES:
        remark = (
            f"{figures['kind']}: recall {format_number(figures['recall'])}; "
            f"a perfect reranker would reach the ceiling of {format_number(figures['ceiling'])}"
            + (", before the slate's rules" if "slate" in figures else "")
        )
    return Row(cells, remark)
