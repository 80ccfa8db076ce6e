"""Cell text for a paired comparison."""

from harness.analysis.summary import Comparison


def format_difference(comparison: Comparison | None) -> str:
    """Format the mean difference, its margin of error, and its markers padded to equal width."""
    if not comparison:
        return "-"
    margin = f" ±{comparison.ci95[1] - comparison.delta:.3f}" if comparison.ci95 else ""
    markers = "*" * comparison.resolved + "?" * comparison.unjudged_could_reverse
    return f"{comparison.delta:+.3f}{margin}{markers:2}"


def format_win_tie_loss(comparison: Comparison) -> str:
    return f"{comparison.wins:,}/{comparison.ties:,}/{comparison.losses:,}"
