"""The output of `report`: Markdown for a pull request."""

import re

from harness._utils.formatting import collapse_whitespace
from harness.analysis.notes import describe_drift
from harness.analysis.summary import Summary
from harness.report.brief import Brief, format_brief
from harness.report.next_step import NextStep
from harness.report.summary_tables import (
    build_collection_tables,
    build_comparison_table,
    build_secondary_tables,
    describe_gates,
)
from harness.report.table import Table, join_paragraphs
from harness.results.collection import DatasetResults, ResultComparison
from harness.results.result import Result

# Characters that apply formatting, or that create a link, a mention or an issue reference.
_SPECIAL_CHARACTERS = re.compile(r"[\\`*\[\]<>|~&$#!]|(?<!\w)[_@]|_(?!\w)|:(?=//)")


def format_brief_markdown(result: Result | DatasetResults, step: NextStep) -> str:
    """Format the default output of `report`, which ends with `step`."""

    def render(brief: Brief, omissions: str) -> str:
        def format_items(kind: str, template: str) -> list[str]:
            return [template.format(_escape_markdown(text)) for text in brief.list_texts(kind)]

        verdict = [*format_items("verdict", "**Verdict.** {}"), *format_items("reason", "- {}")]
        notes = format_items("failed gate", "- **Gate failed**: {}")
        notes += [*format_items("passed gate", "- Gate passed: {}"), *format_items("note", "- {}")]
        fence = "`" * (step.command.count("`") + 1)
        command = f"{fence}{step.command}{fence}"
        return join_paragraphs(
            *format_items("drift", "**{}**"),
            "\n".join(verdict),
            _format_table(brief.table),
            "\n".join(notes),
            f"{omissions} Next, {_escape_markdown(step.text)}:\n{command}".lstrip(),
        )

    return format_brief(result, render)


def format_markdown(summary: Summary) -> str:
    """Format the verdict, tables, gates and notes.

    Args:
        summary: The run's summary. All of its text is escaped.
    """
    list_items = [
        f"- {'Gate passed' if gate.passed else '**Gate failed**'}: {_escape_markdown(gate.text)}"
        for gate in describe_gates(summary)
    ]
    list_items += [f"- {_escape_markdown(finding.text)}" for finding in summary.findings]
    list_items += [f"- {_escape_markdown(note)}" for note in summary.notes]
    return join_paragraphs(
        *(f"**{_escape_markdown(sentence)}**" for sentence in describe_drift(summary)),
        f"**Verdict.** {_escape_markdown(summary.verdict[0])}",
        "\n".join(f"- {_escape_markdown(reason)}" for reason in summary.verdict[1:]),
        _format_table(build_comparison_table(summary, summary.metric_names)),
        *map(_format_table, build_secondary_tables(summary)),
        "\n".join(list_items),
    )


def format_collection_markdown(comparison: ResultComparison) -> str:
    """Format the tables of `compare`, then each result under its name."""
    paragraphs = list(map(_format_table, build_collection_tables(comparison)))
    for name, summary in comparison.summaries.items():
        paragraphs += [f"### {_escape_markdown(name)}", format_markdown(summary)]
    return join_paragraphs(*paragraphs)


def _format_table(table: Table) -> str:
    if not table.rows:
        return ""
    delimiter_row = "|---|" + "--:|" * (len(table.header) - 1)
    notes = [f"{name.text} ({name.note})." for name, *_ in table.rows if name.note]
    lines = [_format_row(table.header), delimiter_row]
    lines += [_format_row([cell.marked_text for cell in row]) for row in table.rows]
    return "\n".join([*lines, "", _escape_markdown(" ".join([*notes, table.legend]))]).strip()


def _format_row(cells: list[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def _escape_markdown(text: str) -> str:
    return _SPECIAL_CHARACTERS.sub(lambda match: f"\\{match[0]}", collapse_whitespace(text))
