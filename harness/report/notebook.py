"""The results that the Python interface returns, which a notebook displays.

`harness.results` may not import a view, so these subclasses add the display. They import the views
on first use, since `show` loads a result too.
"""

from html import escape
from typing import TYPE_CHECKING, Self

from harness._utils.formatting import escape_control_characters
from harness.analysis.notes import describe_drift
from harness.results.collection import DatasetResults
from harness.results.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from harness.report.table import Table


class DisplayableResult(Result):
    """The `Result` that `run` and `load` return. A notebook displays its decision and table."""

    @classmethod
    def from_result(cls, result: Result) -> Self:
        copy = cls.__new__(cls)
        vars(copy).update(vars(result))  # a loaded result caches `summary` as it was saved
        return copy

    @property
    def figures(self) -> dict[str, Figure]:
        """The charts of `report.html` as matplotlib figures, by title."""
        from harness.report.html.page import build_figures

        return build_figures(self)

    def _repr_html_(self) -> str:
        from harness.report.brief import iter_provenance
        from harness.report.summary_tables import build_comparison_table, describe_gates

        summary = self.typed_summary
        opening, *reasons = summary.verdict
        reasons += [f"Gate failed: {g.text}" for g in describe_gates(summary) if not g.passed]
        reasons += filter(None, iter_provenance(self))
        table = build_comparison_table(summary, summary.metric_names, is_detailed=True)
        notes = [finding.text for finding in summary.findings]
        notes += [note for note in summary.notes if note not in reasons]
        return _join_blocks(
            *(
                f"<p><b>{_escape_text(text)}</b></p>"
                for text in (*describe_drift(summary), opening)
            ),
            _render_list(reasons),
            _render_table(table),
            f"<details><summary>Notes</summary>{_render_list(notes)}</details>" if notes else "",
        )


class DisplayableDatasetResults(DatasetResults):
    """The `DatasetResults` that `run` returns. A notebook displays each decision and table."""

    @property
    def figures(self) -> dict[str, Figure]:
        """The figures of every result, by `DATASET/TITLE`."""
        return {
            f"{name}/{title}": figure
            for name, result in self.items()
            for title, figure in DisplayableResult.from_result(result).figures.items()
        }

    def _repr_html_(self) -> str:
        from harness.report.summary_tables import build_collection_tables

        return _join_blocks(
            *map(_render_table, build_collection_tables(self.comparison)),
            *(
                f"<h4>{_escape_text(name)}</h4>{DisplayableResult.from_result(result)._repr_html_()}"
                for name, result in self.items()
            ),
        )


def _join_blocks(*blocks: str) -> str:
    """The classes stop MathJax from reading the text between two dollar signs as a formula."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _render_list(items: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{_escape_text(item)}</li>' for item in items)}</ul>"


def _render_table(table: Table) -> str:
    rows = ["".join(f"<th>{_escape_text(title)}</th>" for title in table.header)]
    rows += [
        "".join(
            f"<td>{_escape_text(cell.marked_text)}"
            + (f"<br><small>{_escape_text(cell.note)}</small></td>" if cell.note else "</td>")
            for cell in row
        )
        for row in table.rows
    ]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table>{body}</table><p><small>{_escape_text(table.legend)}</small></p>"


def _escape_text(text: str) -> str:
    return escape(escape_control_characters(text))
