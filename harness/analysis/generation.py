"""How a run's queries were generated, and how closely they follow their source documents."""

from collections.abc import Iterator

from harness._utils.formatting import format_count, format_percent, format_usd
from harness.analysis.calls import count_failure_reasons
from harness.analysis.fields import Flag, Loss, LossCount, Neutral, Size, SummaryModel
from harness.analysis.records import GenerationMetadata
from harness.rankers.ranking import FALLBACK_OUTCOMES, sum_known
from harness.statistics.descriptive import compute_mean


class QueryGenerationSummary(SummaryModel):
    models: list[str]
    """The model versions that served the calls."""
    simulated: Flag
    """Whether the writer's backend is simulated."""
    calls: LossCount
    """The number of calls, one for each sampled document."""
    queries: Size
    """The queries that were kept, on this run's side of `dataset.holdout`."""
    near_copies: LossCount
    """Queries dropped for copying their document's text."""
    duplicates: LossCount
    """Queries dropped for having the words of an earlier query or of an example."""
    failed_calls: LossCount
    """Calls that gave no query."""
    reasons: dict[str, LossCount]
    """The failed calls, by reason."""
    source_overlap: Neutral
    """The mean share of a query's BM25 terms that its source document has."""
    example_overlap: Neutral
    """The same for up to 200 of `examples`, each with the document that has most of its terms."""
    input_tokens: LossCount
    """The input tokens of all the calls."""
    output_tokens: LossCount
    """The output tokens of all the calls."""
    cost_usd: Loss
    """The cost of the calls, which is in no system's cost."""
    error: str | None
    """Why the calls are unfinished."""


def summarize_generation(generation: GenerationMetadata) -> QueryGenerationSummary:
    calls = generation.calls
    return QueryGenerationSummary(
        models=sorted({call.model for call in calls} - {""}),
        simulated=generation.simulated,
        calls=len(calls),
        queries=len(generation.queries),
        near_copies=generation.near_copy_count,
        duplicates=generation.duplicate_count,
        failed_calls=sum(call.outcome in FALLBACK_OUTCOMES for call in calls),
        reasons=count_failure_reasons(calls),
        source_overlap=compute_mean(query.overlap for query in generation.queries),
        example_overlap=generation.example_overlap,
        input_tokens=sum(call.usage.input for call in calls),
        output_tokens=sum(call.usage.output for call in calls),
        cost_usd=sum_known([call.cost_usd for call in calls]),
        error=next((call.reason for call in calls if call.outcome == "error"), None),
    )


def describe_dropped(summary: QueryGenerationSummary) -> str:
    text = (
        f"{format_count(summary.near_copies, 'near copy', 'near copies')} of a document, "
        f"{format_count(summary.duplicates, 'duplicate')}"
    )
    if summary.failed_calls:
        reason = next(reason for reason in summary.reasons if not reason.startswith("error"))
        text += f", {format_count(summary.failed_calls, 'failed call')}, most often {reason}"
    return text


def iter_generation_notes(summary: QueryGenerationSummary) -> Iterator[str]:
    cost = "an unknown cost" if summary.cost_usd is None else format_usd(summary.cost_usd)
    yield (
        f"Model-written: {format_count(summary.queries, 'query', 'queries')}, from "
        f"{format_count(summary.calls, 'simulated call' if summary.simulated else 'call')} at "
        f"{cost}, which is in no system's cost. Dropped: {describe_dropped(summary)}."
    )
    overlap = format_percent(summary.source_overlap)
    note = f"Overlap with the source document: {overlap} of a query's terms"
    if summary.example_overlap is not None:
        note += (
            f", against {format_percent(summary.example_overlap)} for the examples with the "
            "document that matches each best"
        )
    yield f"{note}. A high overlap favors BM25."
