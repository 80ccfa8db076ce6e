"""The components of a section, and the selection of the systems that it shows."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from harness._utils.formatting import escape_control_characters, format_count
from harness.analysis.records import Run
from harness.analysis.summary import Summary
from harness.pipeline.reading import Reading
from harness.rankers.registry import SYSTEM_KINDS, load_settings_class
from harness.rankers.settings import ReadingSettings
from harness.report.html.charts import ChartFigure
from harness.report.summary_tables import build_system_cell, sort_systems
from harness.report.table import Table


class Chart(NamedTuple):
    title: str
    figure: ChartFigure
    caption: str = ""
    point_labels: Sequence[tuple[int, str]] = ()  # the legend of numbered points
    system: str = ""  # the label of the system whose queries its bars open


class Section(NamedTuple):
    name: str  # the text of its navigation link
    title: str
    intro: str = ""
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()  # those without rows are omitted
    has_scores: bool = False  # it has quality values that an audit does not correct
    system_count: int = 0  # set if it shows only `select_detailed_systems` of that many systems

    @property
    def is_empty(self) -> bool:
        return not (self.charts or any(table.rows for table in self.tables))

    @property
    def anchor(self) -> str:
        return self.name.lower().replace(" ", "-")


def describe_system(summary: Summary, name: str) -> str:
    """Return the content of `build_system_cell` as one line of text."""
    cell = build_system_cell(summary, name)
    return f"{cell.text}, {cell.note}" if cell.note else cell.text


def list_readers(run: Run) -> list[str]:
    """List the systems that rerank by reading snippets."""
    return [
        name
        for name, system in run.systems.items()
        if system.after and system.kind in SYSTEM_KINDS
        if issubclass(load_settings_class(SYSTEM_KINDS, "kind", system.kind), ReadingSettings)
    ]


def describe_passages(reading: Reading) -> str:
    words = format_count(reading.snippet_words, "word")
    return {
        "first": f"the first {words}",
        "lexical": f"the best passage of {words}",
        "all": f"every passage of {words}",
    }[reading.passages]


def truncate_text(text: str, max_length: int) -> str:
    truncated = text if len(text) <= max_length else text[: max_length - 1] + "…"
    return escape_control_characters(truncated)


MAX_DETAILED_SYSTEMS = 30  # bounds the size and the rendering time of a section
_MAX_LISTED_NAMES = 8


def sort_by_priority(summary: Summary) -> list[str]:
    """List the recommended system, the baseline, and then the others, best first."""
    recommended, baseline = summary.recommended_name, summary.baseline
    return sorted(sort_systems(summary), key=lambda name: (name != recommended, name != baseline))


def select_detailed_systems(summary: Summary, names: Collection[str]) -> list[str]:
    """List the first `MAX_DETAILED_SYSTEMS` of `names`, by priority."""
    return [name for name in sort_by_priority(summary) if name in names][:MAX_DETAILED_SYSTEMS]


def describe_unscored_systems(summary: Summary) -> str:
    """Name the systems that a view of quality omits, with one sentence for each status."""
    labels_by_status = dict[str, list[str]]()
    for name, system in summary.systems.items():
        if not system.is_scored:
            labels_by_status.setdefault(system.status, []).append(summary.get_label(name))
    sentences = []
    for status, labels in labels_by_status.items():
        sentences.append(f"Not shown ({status}): {format_labels(labels)}.")
    return " ".join(sentences)


def format_labels(labels: Sequence[str]) -> str:
    """List the labels of systems or, if there are many, count them."""
    is_long = len(labels) > _MAX_LISTED_NAMES
    return format_count(len(labels), "system") if is_long else ", ".join(labels)
