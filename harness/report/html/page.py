"""The page: its first screen, its sections and its query view."""

import base64
import hashlib
import textwrap
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import PurePath
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from harness._utils.formatting import (
    escape_control_characters,
    format_count,
    format_duration,
    format_usd,
)
from harness.analysis.decision.verdict import CONSTRAINT_FORMATS
from harness.analysis.notes import (
    describe_bundled_data,
    describe_drift,
    describe_earlier_run,
    describe_system_changes,
)
from harness.analysis.records import Run
from harness.analysis.summary import Summary
from harness.rankers.settings import CANDIDATES
from harness.report.html import costs, decision, diagnostics, probes
from harness.report.html.charts import render_svg
from harness.report.html.queries import build_query_view
from harness.report.html.section import (
    MAX_DETAILED_SYSTEMS,
    Section,
    describe_passages,
    format_labels,
    list_readers,
    sort_by_priority,
)
from harness.report.summary_tables import describe_cutoff, describe_gates, describe_limits
from harness.results.collection import DatasetResults
from harness.results.result import Result

_MAX_MODELS = 3
_ENCODER_RETRIEVERS = "two-tower", "hybrid"  # the others have an unused `model` setting
_HASH_LENGTH = 12
# Settings that are shown unless they have these defaults.
_OPTIONAL_KEYS = {"scope": "candidates", "strategy": "sliding", "shuffles": 1, "when": None}


class SystemDescription(NamedTuple):
    label: str
    role: str  # "recommended", "baseline", a status other than "ok", or empty
    details: str


class Check(NamedTuple):
    """A gate or the constraints, as one line of the first screen."""

    status: str
    style: str
    text: str
    limits: str = ""


class Overview(NamedTuple):
    experiment: str
    dataset: str
    date: str
    systems: list[SystemDescription]
    provenance: str
    dataset_links: dict[str, str]
    query_kind: str  # adjectives, each followed by a space
    bundled_data: str
    checks: list[Check]
    cutoff: str
    earlier_run: list[str]  # the last sentence lists the changed settings
    changes: list[str]  # since the earlier run


def build_overview(result: Result, datasets: DatasetResults | None = None) -> Overview:
    summary, run = result.typed_summary, result.run
    created = datetime.fromisoformat(result.created) if result.created else datetime.now(UTC)
    roles: dict[str | None, str] = {
        n: s.status for n, s in summary.systems.items() if not s.is_scored
    }
    roles |= {summary.baseline: "baseline", summary.recommended_name: "recommended"}
    dataset = _get_dataset_name(run)
    for key, member in datasets.items() if datasets else ():
        if member is result and key != dataset:
            dataset = f"{key} ({dataset})"
    hashes = ", ".join(
        f"{part} {run.hashes[part][:_HASH_LENGTH]}" for part in ("corpus", "queries", "judgments")
    )
    is_held_out = bool(summary.holdout and summary.holdout.evaluated)
    changes = describe_system_changes(summary)
    return Overview(
        experiment=run.experiment_file
        or f"configuration {run.hashes['configuration'][:_HASH_LENGTH]}",
        dataset=dataset,
        date=f"{created.day} {created:%B %Y} (UTC)",
        systems=[
            SystemDescription(
                summary.get_label(name), roles.get(name, ""), _describe_setup(result, name)
            )
            for name in sort_by_priority(summary)
        ],
        provenance=f"Spent during this run, probes included: {format_usd(summary.spent_usd)}. "
        f"Seed {run.seed}. Hashes, in full in receipt.json: {hashes}.",
        dataset_links=decision.build_dataset_links(result, datasets) if datasets else {},
        query_kind="held-out " * is_held_out
        + "model-written " * bool(summary.labels.model_written_queries),
        bundled_data=describe_bundled_data(run),
        checks=_list_checks(summary, run),
        cutoff=describe_cutoff(summary, summary.recommended_name or summary.baseline),
        earlier_run=describe_earlier_run(summary),
        changes=[changes[name] for name in sort_by_priority(summary) if name in changes],
    )


def _list_checks(summary: Summary, run: Run) -> list[Check]:
    """List the constraints, and then the failed, the skipped and the passed gates."""
    limits = [
        f"{quantity} at most {format_value(limit)}"
        for key, (quantity, format_value) in CONSTRAINT_FORMATS.items()
        if (limit := getattr(run.decision, key)) is not None
    ]
    skipped = dict[tuple[str, str], list[str]]()
    for gate in run.gate_tables:
        if f"{gate['system']}: {gate['value']}" in summary.skipped_gates:
            labels = skipped.setdefault((gate["value"], describe_limits(gate)), [])
            labels.append(summary.get_label(gate["system"]))
    gates = describe_gates(summary)
    return [
        *[Check("Constraints", "", "; ".join(limits))] * bool(limits),
        *(Check("Gate failed", "bad", g.text, g.limits) for g in gates if not g.passed),
        *(
            Check(
                f"{format_count(len(labels), 'gate')} skipped",
                "",
                f"{value}, since early stopping eliminated {format_labels(labels)}",
                bounds,
            )
            for (value, bounds), labels in skipped.items()
        ),
        *(Check("Gate passed", "good", g.text, g.limits) for g in gates if g.passed),
    ]


def _get_dataset_name(run: Run) -> str:
    """Return the dataset's name, or only the end of its path, since the page may be shared."""
    settings = run.dataset_table
    names = (
        "/".join(PurePath(location).parts[-part_count:])
        for key, part_count in (("path", 1), ("interactions", 2), ("queries", 2), ("corpus", 2))
        if isinstance(location := settings.get(key), str)
    )
    return settings.get("name") or next(filter(None, names), "unnamed")


def _get_configured_model(run: Run, name: str) -> str:
    if name == CANDIDATES and run.systems[name].kind not in _ENCODER_RETRIEVERS:
        return ""
    settings = run.tables[name]
    backend = run.backend_tables.get(settings.get("backend", ""), {})
    model = PurePath((backend or settings).get("model") or "")  # an endpoint ignores `model`
    return model.name if model.is_absolute() else "/".join(model.parts)


def _describe_setup(result: Result, name: str) -> str:
    summary = result.typed_summary
    system = summary.systems[name]
    settings = {} if name == CANDIDATES else result.run.tables[name]
    is_cascade = system.after != CANDIDATES
    reading = result.run.get_reading(name)
    is_default = reading.passages == "first" and not (
        settings.get("snippet_words") or system.snippets.cut
    )
    parts = [
        f"first stage: {system.kind}" if name == CANDIDATES else system.kind,
        ", ".join(system.models[:_MAX_MODELS]) or _get_configured_model(result.run, name),
        f"depth {result.run.get_depth(name):,}",
        f"after {summary.get_label(system.after)}" if system.after and is_cascade else "",
        describe_passages(reading) if not is_default and name in list_readers(result.run) else "",
        f"fields {', '.join(reading.fields)}" if reading.fields else "",
        f"prompt {system.prompt.name}" if system.prompt else "",
        *(
            f"{key} {settings[key]}"
            for key, default in _OPTIONAL_KEYS.items()
            if settings.get(key, default) != default
        ),
        f"deadline {format_duration(ms)}" if (ms := settings.get("deadline_ms")) else "",
    ]
    return " · ".join(filter(None, parts))


MAX_PAGE_BYTES = 9_500_000  # the query view is limited to what the sections do not use
_TEMPLATE_BYTES = 10_000  # an upper bound on the markup of page.html.j2
_STYLES = "page.css", "queries.css"
_SCRIPTS = "dom.js", "tables.js", "charts.js", "rankings.js", "queries.js"  # they share one scope


def _escape_template_value(value: object) -> object:
    return escape_control_characters(value) if type(value) is str else value


_templates = Environment(
    loader=PackageLoader(__package__, "assets"),
    autoescape=True,
    finalize=_escape_template_value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(
    render_svg=render_svg, format_count=format_count, max_detailed_systems=MAX_DETAILED_SYSTEMS
)


def _build_sections(result: Result, datasets: DatasetResults | None = None) -> list[Section]:
    summary = result.typed_summary
    can_compare = summary.labels.can_compare
    sections = (
        decision.build_decision_section(summary, result.run.decision),
        decision.build_datasets_section(result, datasets) if datasets else None,
        decision.build_systems_section(summary),
        can_compare and diagnostics.build_findings_section(summary),
        diagnostics.build_reading_section(summary, result.run),
        decision.build_labels_section(summary),
        can_compare and costs.build_cost_section(result),
        costs.build_cutoff_section(result),
        decision.build_early_stopping_section(summary),
        decision.build_differences_section(result),
        probes.build_order_section(summary),
        probes.build_adversarial_section(result),
        can_compare and costs.build_depth_section(result),
        can_compare and costs.build_serving_section(summary),
        diagnostics.build_feed_section(summary),
        can_compare and diagnostics.build_slate_section(summary),
        can_compare and diagnostics.build_slices_section(summary),
        diagnostics.build_features_section(summary),
        diagnostics.build_fallbacks_section(summary),
    )
    return [section for section in sections if section and not section.is_empty]


def build_figures(result: Result) -> dict[str, Figure]:
    """Return the page's charts by title, each with its title and its legend drawn in it."""
    figures: dict[str, Figure] = {}
    for chart in (chart for section in _build_sections(result) for chart in section.charts):
        title = f"Differences: {chart.system}" if chart.system else chart.title
        legend = [f"{number}. {label}" for number, label in chart.point_labels]
        chart.figure.add_captions(title, [*textwrap.wrap(chart.caption.strip()), *legend])
        figures[title] = chart.figure
    return figures


def render_page(result: Result, datasets: DatasetResults | None = None) -> str:
    """Render `report.html`.

    Args:
        result: The run to report. Sections that do not apply to it are omitted.
        datasets: The results of all datasets, if the experiment has several.
    """
    summary, overview = result.typed_summary, build_overview(result, datasets)
    sections_html = _templates.get_template("sections.html.j2").render(
        summary=summary,
        overview=overview,
        has_different_decisions=bool(datasets and decision.has_different_decisions(datasets)),
        drift=describe_drift(summary),
        sections=_build_sections(result, datasets),
    )
    style, script = _read_assets(_STYLES), _read_assets(_SCRIPTS)
    used_bytes = _TEMPLATE_BYTES + len(f"{sections_html}{style}{script}".encode())
    return _templates.get_template("page.html.j2").render(
        summary=summary,
        overview=overview,
        sections_html=Markup(sections_html),
        query_view=build_query_view(result, MAX_PAGE_BYTES - used_bytes),
        style=style,
        script=script,
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )


def _read_assets(names: Iterable[str]) -> Markup:
    directory = files(__package__) / "assets"
    return Markup("\n".join((directory / name).read_text(encoding="utf-8") for name in names))
