"""The cells of a paired comparison, and the output of `score`, which needs no run's summary."""

from typing import TYPE_CHECKING

from harness._utils.formatting import format_approximate, format_count, format_p_value
from harness.analysis.comparison import Comparison
from harness.report.table import Cell, Mark, Row, Style, Table, format_table

if TYPE_CHECKING:
    from harness.results.scoring import Scores

_RESOLVED_MARK = Mark("*", "The difference is resolved: it is statistically significant.")
UNJUDGED_MARK = Mark("?", "Unjudged documents could reverse the comparison.")


def build_difference_cell(comparison: Comparison) -> Cell:
    """Show the mean difference and its margin of error. Only a resolved difference is coloured."""
    margin = f" ±{comparison.ci95[1] - comparison.delta:.3f}" if comparison.ci95 else ""
    marks = [_RESOLVED_MARK] * comparison.resolved
    marks += [UNJUDGED_MARK] * comparison.unjudged_could_reverse
    style: Style = "" if not comparison.resolved else "good" if comparison.delta > 0 else "bad"
    return Cell(f"{comparison.delta:+.3f}{margin}", style=style, marks=marks)


def format_test_result(comparison: Comparison | None) -> list[str]:
    """Format the columns p and W/T/L."""
    if not comparison:
        return ["-", "-"]
    counts = f"{comparison.wins:,}/{comparison.ties:,}/{comparison.losses:,}"
    return [format_p_value(comparison.p), counts]


def format_scores(scores: Scores) -> str:
    """Format the mean of each metric, with one row for each run.

    Args:
        scores: With two or more runs, each is also compared with the baseline.
    """
    means, comparisons, rows = scores.means, scores.comparisons, list[Row]()
    metrics = list(means[scores.baseline])
    for run, values in means.items():
        cells: list[Cell | str] = [f"{value:.4f}" for value in values.values()]
        note = ""
        if comparison := comparisons.get(run):
            cells += [build_difference_cell(comparison), *format_test_result(comparison)]
            if comparison.queries_needed:
                query_count = format_approximate(comparison.queries_needed)
                note = f"not resolved: that would take about {query_count} queries"
        elif comparisons:
            cells += ["baseline", "-", "-"]
        rows.append([Cell(run, note), *cells])
    header = ["run", *metrics]
    means_title = "Model-labelled means" if scores.is_model_labelled else "Means"
    legend = f"{means_title} over {format_count(len(scores.queries), 'judged query')}."
    if comparisons:
        header += ["vs baseline", "p", "W/T/L"]
        legend += (
            f" vs baseline: the difference in {metrics[0]}, with its 95% interval. p: "
            f"paired {scores.test} test, with Holm's correction. W/T/L: queries won, tied and lost."
        )
    if comparisons and scores.human_values:
        legend += " The human grades correct each difference, and only their queries are counted."
    return format_table(Table(header, rows, legend))
