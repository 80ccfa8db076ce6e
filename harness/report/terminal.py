"""The output of `run`: a result and its cost."""

from harness._utils.formatting import format_count, format_usd
from harness.analysis.messages.drift import describe_drift
from harness.analysis.summary import Summary
from harness.report.collection import build_collection_tables
from harness.report.secondary_tables import build_secondary_tables
from harness.report.summary_tables import (
    build_comparison_table,
    describe_gates,
    list_metrics,
)
from harness.report.text_table import (
    RESERVED_NAME_WIDTH,
    format_list,
    format_table,
    wrap_text,
)
from harness.results.collection import ResultComparison


def format_result(summary: Summary) -> str:
    """Format the verdict, tables, notes and gates.

    Args:
        summary: The run's summary. Metrics that do not fit the line width are named in a note.
    """
    metrics = list_metrics(summary)
    for metric_count in range(len(metrics), 0, -1):
        table = build_comparison_table(summary, metrics[:metric_count])
        # A longer name gets a separate line instead of displacing a metric.
        name_width = min(table.measure_columns()[0], RESERVED_NAME_WIDTH)
        if name_width <= table.get_available_name_width():
            break
    else:
        if summary.labels.source != "none":
            table.header[1] = "headline"  # the verdict and the legend have its full name
    notes = list(summary.notes)
    if summary.labels.has_grades and (omitted_metrics := metrics[metric_count:]):
        notes.append(f"The report and summary.json also have {', '.join(omitted_metrics)}.")
    gate_lines = [
        wrap_text(gate.text, "gate passed  " if gate.passed else "GATE FAILED  ")
        for gate in describe_gates(summary)
    ]
    paragraphs = [
        "\n".join(map(wrap_text, describe_drift(summary))),
        f"{wrap_text(summary.verdict[0])}\n{format_list(summary.verdict[1:])}".rstrip(),
        *map(format_table, [table, *build_secondary_tables(summary)]),
        format_list(notes),
        "\n".join(gate_lines),
    ]
    return "\n\n".join(filter(None, paragraphs))


def format_collection(comparison: ResultComparison) -> str:
    return "\n\n".join(map(format_table, build_collection_tables(comparison)))


def format_run_cost(summary: Summary, unpriced_call_count: int) -> str:
    """Format the amount that this run paid, which excludes stored calls.

    Args:
        summary: The run's summary.
        unpriced_call_count: The number of live calls to backends with no known price.
    """
    if summary.spent_usd is not None:
        amount = format_usd(summary.spent_usd)
    else:
        amount = f"{format_count(unpriced_call_count, 'call')} at an unknown price"
        if summary.priced_spent_usd:
            amount = f"{format_usd(summary.priced_spent_usd)} and {amount}"
    if summary.unconfirmed_usd:
        estimate = f"up to {format_usd(summary.unconfirmed_usd)} for calls that reported no cost"
        amount = estimate if summary.spent_usd == 0 else f"{estimate}, besides {amount}"
    return f"Paid during this run: {amount}."
