"""The terminal output of `run`, a dry run and `compare`."""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from harness._utils.formatting import format_cost, format_count, format_usd
from harness.analysis.notes import describe_drift
from harness.analysis.summary import Summary
from harness.rankers.ranking import sum_known
from harness.report.brief import Brief, format_brief
from harness.report.summary_tables import (
    build_collection_tables,
    build_comparison_table,
    build_earlier_run_table,
    build_secondary_tables,
    describe_gates,
)
from harness.report.table import (
    Table,
    fits_line_width,
    format_list,
    format_table,
    join_paragraphs,
    wrap_text,
)
from harness.results.collection import DatasetResults, ResultComparison
from harness.results.result import Result
from harness.statistics.descriptive import FIRST_LOOK_SIZE

if TYPE_CHECKING:
    from harness.experiment.plan import Plan

_PREFIXES = {  # by `Item.kind`
    "drift": "",
    "verdict": "",
    "reason": "- ",
    "failed gate": "GATE FAILED  ",
    "passed gate": "gate passed  ",
    "note": "- ",
}


def format_brief_result(result: Result | DatasetResults, footer: Sequence[str]) -> str:
    """Format the default output of `run`.

    Args:
        result: The result of one dataset or of several.
        footer: The last lines. The first is a sentence, which is wrapped; the others are not.
    """

    def render(brief: Brief, omissions: str) -> str:
        lines = {
            kind: [wrap_text(text, prefix) for text in brief.list_texts(kind)]
            for kind, prefix in _PREFIXES.items()
        }
        above = [*lines["drift"], *lines["verdict"], *lines["reason"]]
        below = [*lines["failed gate"], *lines["passed gate"], *lines["note"]]
        below += [wrap_text(f"{footer[0]} {omissions}"), *footer[1:]]
        table = format_table(brief.table, is_compact=True)
        return join_paragraphs("\n".join(above), table, "\n".join(below))

    return format_brief(result, render)


def format_result(summary: Summary) -> str:
    """Format the verdict, and every table, note and gate.

    Args:
        summary: The run's summary. Metrics that do not fit the line width are named in a note.
    """
    metrics = summary.metric_names
    for metric_count in range(len(metrics), 0, -1):
        table = build_comparison_table(summary, metrics[:metric_count])
        if fits_line_width(table):  # a longer name gets a line instead of displacing a metric
            break
    else:
        if summary.labels.source != "none":
            table.header[1] = "headline"  # the verdict and the legend have its full name
    notes = list(summary.notes)
    if summary.labels.has_grades and (omitted_metrics := metrics[metric_count:]):
        notes.append(f"The report and summary.json also have {', '.join(omitted_metrics)}.")
    gate_lines = [
        wrap_text(gate.text, _PREFIXES["passed gate" if gate.passed else "failed gate"])
        for gate in describe_gates(summary)
    ]
    return join_paragraphs(
        "\n".join(map(wrap_text, describe_drift(summary))),
        f"{wrap_text(summary.verdict[0])}\n{format_list(summary.verdict[1:])}".rstrip(),
        *map(format_table, [table, *build_secondary_tables(summary)]),
        format_list(finding.text for finding in summary.findings),
        format_list(notes),
        "\n".join(gate_lines),
    )


def format_collection(comparison: ResultComparison) -> str:
    paragraphs = list(map(format_table, build_collection_tables(comparison)))
    for name, summary in comparison.paired_summaries.items():
        table = build_earlier_run_table(summary)
        paragraphs += [wrap_text(f"== {name}"), format_table(table) or wrap_text(table.legend)]
    return join_paragraphs(*paragraphs)


def format_run_cost(results: Collection[Result]) -> str:
    """Format the amount that this run paid for `results`, which excludes stored calls."""
    priced_usd = sum(result.typed_summary.priced_spent_usd for result in results)
    amount = format_usd(priced_usd)
    if unpriced_count := sum(result.run.unpriced_calls for result in results):
        calls = f"{format_count(unpriced_count, 'call')} at an unknown price"
        amount = f"{amount} and {calls}" if priced_usd else calls
    if unconfirmed_usd := sum(result.typed_summary.unconfirmed_usd for result in results):
        estimate = f"up to {format_usd(unconfirmed_usd)} for calls that reported no cost"
        amount = f"{estimate}, besides {amount}" if priced_usd or unpriced_count else estimate
    return f"Paid during this run: {amount}."


_EARLY_STOPPING_NOTES = {
    True: "These figures are for every query on every system. Early stopping usually takes fewer.",
    False: "To stop once the decision is settled, set early_stopping = true under [decision].",
}


def format_plan(plan: Plan, is_verbose: bool = False) -> str:
    """Format the estimated calls and tokens, and then the cost.

    Args:
        plan: The result of a dry run.
        is_verbose: Whether to start with a sample prompt.
    """
    rows, costs = [], []
    for (name, part), totals in plan.parts.items():
        costs.append(0 if totals.is_simulated else totals.cost_usd)
        counts = totals.calls, totals.stored, totals.input_tokens, totals.output_tokens
        cost_text = "simulated" if totals.is_simulated else format_usd(totals.cost_usd)
        rows.append([name, part, *(f"{count:,}" for count in counts), cost_text])
    header = ["system", "part", "calls", "stored", "input tokens", "output tokens", "cost"]
    call_count, cost_usd = sum(totals.calls for totals in plan.parts.values()), sum_known(costs)
    status = "Nothing was sent."
    if plan.has_searched:
        status = "The search engine was queried for the candidates, and no backend was called."
    assumptions = (
        "Tokens are estimated at 4 bytes each, without any thinking. Where later calls depend on "
        "replies, their number is an estimate too."
    )
    if any(part == "queries" and totals.calls for (_, part), totals in plan.parts.items()):
        assumptions += " Words of each sampled document stand in for its model-written query."
    notes = [_describe_restrictions(plan), " ".join(_describe_batches(plan)), assumptions]
    if call_count and plan.queries > FIRST_LOOK_SIZE:
        notes.append(_EARLY_STOPPING_NOTES[plan.early_stopping])
    prompt = _format_sample_prompt(plan)
    if prompt and not is_verbose:
        notes.append("--verbose prints a sample prompt.")
    estimate = (
        f"{format_count(plan.queries, 'query')} would take "
        f"{format_count(call_count, 'new call')}, at {format_cost(cost_usd)}; "
        f"the cap on known prices is {format_usd(plan.cap_usd)}"
        f"{', which would stop the run' if (cost_usd or 0) > plan.cap_usd else ''}."
    )
    return join_paragraphs(
        prompt * is_verbose,
        format_table(Table(header, rows)),
        format_list(filter(None, [*notes, _describe_token_limit(plan)])),
        f"{wrap_text(status)}\n{estimate}",  # not wrapped, so that the last line has the cost
    )


def _format_sample_prompt(plan: Plan) -> str:
    for (name, _), totals in plan.parts.items():
        if totals.example and totals.example.messages:
            paragraphs = [f"--- {role}\n{content}" for role, content in totals.example.messages]
            if rubric := totals.example.rubric:
                levels = (f"{grade}: {level}" for grade, level in enumerate(rubric))
                paragraphs.append("\n".join(["--- rubric, in each snippet's question", *levels]))
            return join_paragraphs(f"A prompt of {name}:", *paragraphs)
    return ""


def _describe_restrictions(plan: Plan) -> str:
    return (
        f"Fields that restrict access: {', '.join(plan.restricting_fields) or 'none'}. "
        "Any other field restricts nothing until dataset.columns maps it."
    )


def _describe_batches(plan: Plan) -> Iterator[str]:
    batch = plan.batch
    if not batch.rounds:
        return
    if batch.saving_usd:
        yield f"Batch rates save {format_usd(batch.saving_usd)} against live calls."
    rounds = (f"{name}: {format_count(n, 'sequential round')}" for name, n in batch.rounds.items())
    yield f"Each round is a batch job, which can take a day ({'; '.join(rounds)})."
    if any(
        name in batch.rounds and phase in ("order", "adversarial") for name, phase in plan.parts
    ):
        yield "Each probe takes as many rounds again."
    if names := [name for name in batch.sliding_systems if batch.rounds[name] > 2]:
        yield f'For {", ".join(names)}, strategy = "heats" sends the windows of a round together.'
    if batch.reservation_usd > plan.cap_usd:
        yield (
            f"The jobs reserve up to {format_usd(batch.reservation_usd)} in all, which exceeds the "
            "cap and can split a round into sequential jobs. Raise max_usd, or lower max_tokens."
        )


def _describe_token_limit(plan: Plan) -> str:
    if not plan.unpriced_tokens:
        return ""
    exceeds_limit = plan.unpriced_tokens > plan.max_unpriced_tokens
    return (
        f"Remote backends with no known price would use {plan.unpriced_tokens:,} tokens; their "
        f"limit (max_unpriced_tokens) is {plan.max_unpriced_tokens:,} tokens"
        f"{', which would stop the run' if exceeds_limit else ''}."
    )
