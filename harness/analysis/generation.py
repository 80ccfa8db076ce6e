"""How a run's queries were generated, and how closely they follow their source documents."""

from collections.abc import Iterator

from harness._utils.formatting import format_cost, format_count, format_percent
from harness.analysis.calls import AuxiliaryCalls, summarize_auxiliary_calls
from harness.analysis.fields import LossCount, Neutral, Size
from harness.analysis.records import GenerationMetadata
from harness.statistics.descriptive import compute_mean


class QueryGenerationSummary(AuxiliaryCalls):
    queries: Size
    """The queries that were kept, on this run's side of `dataset.holdout`."""
    near_copies: LossCount
    """Queries dropped for copying their document's text."""
    duplicates: LossCount
    """Queries dropped for having the words of an earlier query or of an example."""
    source_overlap: Neutral
    """The mean share of a query's BM25 terms that its source document has."""
    example_overlap: Neutral
    """The same for up to 200 of `examples`, each with the document that has most of its terms."""


def summarize_generation(generation: GenerationMetadata) -> QueryGenerationSummary:
    return QueryGenerationSummary(
        **dict(summarize_auxiliary_calls(generation.calls, is_simulated=generation.simulated)),
        queries=len(generation.queries),
        near_copies=generation.near_copy_count,
        duplicates=generation.duplicate_count,
        source_overlap=compute_mean(query.overlap for query in generation.queries),
        example_overlap=generation.example_overlap,
    )


def describe_dropped(summary: QueryGenerationSummary) -> str:
    text = (
        f"{format_count(summary.near_copies, 'near copy')} of a document, "
        f"{format_count(summary.duplicates, 'duplicate')}"
    )
    if summary.failed_calls:
        reason = next(reason for reason in summary.reasons if not reason.startswith("error"))
        text += f", {format_count(summary.failed_calls, 'failed call')}, most often {reason}"
    return text


def iter_generation_notes(summary: QueryGenerationSummary) -> Iterator[str]:
    cost = format_cost(summary.cost_usd)
    yield (
        f"Model-written: {format_count(summary.queries, 'query')}, from "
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
