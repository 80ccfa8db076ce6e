"""Assembles the summary of a run."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from harness.analysis.decision.assessment import Assessment
from harness.analysis.decision.outcome import add_decision, add_early_stopping, choose_system
from harness.analysis.earlier import (
    PreviousRun,
    add_earlier_comparisons,
    pair_summaries,
    summarize_earlier_run,
)
from harness.analysis.evidence import Evidence, compare_with_baseline, measure_overlap
from harness.analysis.feed import summarize_feed, summarize_item_slices
from harness.analysis.findings import list_findings
from harness.analysis.gates import Gate
from harness.analysis.generation import summarize_generation
from harness.analysis.labels import summarize_labels
from harness.analysis.notes import iter_notes
from harness.analysis.probes import sum_call_totals
from harness.analysis.records import FORMAT, Run
from harness.analysis.slices import slice_queries, summarize_partial, summarize_slices
from harness.analysis.summary import DatasetSummary, HoldoutSummary, Summary
from harness.analysis.system import SystemSummary, add_diagnostics, summarize_system
from harness.core import InputError
from harness.data.feeds import ITEM_FIELD
from harness.data.queries import MODEL_WRITTEN


def summarize_run(
    run: Run, gates: Sequence[Gate] = (), previous: PreviousRun | None = None
) -> Summary:
    """Computes the whole summary.

    Args:
        run: The run, with one record per query.
        gates: The gates to check.
        previous: The `--against` result.
    """
    summary, assessment = _summarize_to_decision(run, gates, previous, run.systems)
    if previous:
        summary.earlier_run = summarize_earlier_run(summary, run, previous)
    _add_conclusions(summary, assessment, run)
    return summary


def summarize_look(run: Run, gates: Sequence[Gate], previous: PreviousRun | None) -> Summary:
    """Computes the summary as far as the decision, which is all that early stopping reads."""
    diagnosed_systems = {gate.system for gate in gates if gate.needs_diagnostics}
    return _summarize_to_decision(run, gates, previous, diagnosed_systems)[0]


def apply_baseline(summary: Summary, run: Run) -> Summary:
    """Returns a copy of `summary` with all that depends on `run.baseline` recomputed."""
    if summary.systems[run.baseline].status == "eliminated":
        raise InputError(
            f"'{run.baseline}' cannot be the baseline: early stopping eliminated it, so it "
            "lacks queries that the others have"
        )
    summary, evidence = summary.copy_figures(), Evidence(run)
    summary.baseline = run.baseline
    _add_comparisons(summary, evidence, summary.systems)
    _add_conclusions(summary, add_decision(summary, evidence), run)
    return summary


def _summarize_to_decision(
    run: Run,
    gates: Sequence[Gate],
    previous: PreviousRun | None,
    diagnosed_systems: Collection[str],
) -> tuple[Summary, Assessment | None]:
    summary, evidence, pairs = _summarize_systems(run), Evidence(run), {}
    for name in diagnosed_systems:
        add_diagnostics(summary.systems[name], name, run, has_grades=summary.labels.has_grades)
    _add_comparisons(summary, evidence, diagnosed_systems)
    if previous:
        add_earlier_comparisons(summary, run, previous)
        names = {gate.system for gate in gates if gate.max_drop is not None}
        pairs = {name: pair_summaries(name, summary, run, previous) for name in names}
    summary.gates = [gate.check_summary(summary, pairs.get(gate.system)) for gate in gates]
    assessment = add_decision(summary, evidence)
    if run.race:
        add_early_stopping(summary, assessment, run.race)
    return summary, assessment


def _add_comparisons(
    summary: Summary, evidence: Evidence, diagnosed_systems: Iterable[str]
) -> None:
    """Sets `versus_baseline`, and for `diagnosed_systems` the `overlap`, which is slow."""
    baseline = summary.systems[summary.baseline]
    names = [
        name
        for name, system in summary.systems.items()
        if system.has_quality and baseline.is_scored and system is not baseline
    ]
    comparisons = compare_with_baseline(names if summary.labels.can_compare else (), evidence)
    for name, system in summary.systems.items():
        system.versus_baseline = comparisons.get(name)
    for name in diagnosed_systems:
        overlap = measure_overlap(name, evidence.run) if name in names else None
        summary.systems[name].overlap = overlap


def _add_conclusions(summary: Summary, assessment: Assessment | None, run: Run) -> None:
    """Sets the parts that depend on which systems remain."""
    names = [n for n in summary.scored_systems if all(n in r.entries for r in run.records)]
    summary.choice = choose_system(summary, assessment)
    slicings = slice_queries(names, run) if summary.labels.can_compare else []
    summary.slices = summarize_slices(slicings, names, run)
    summary.findings = list_findings(summary, run, slicings, names) if slicings else []
    if run.feed:
        summary.feed = summarize_feed(run.feed)
    if run.feed and summary.slices:
        summary.slices[ITEM_FIELD] = summarize_item_slices(names, run)
    if run.is_cap_reached and (prefix := summarize_partial(run)):
        summary.partial = prefix
    summary.notes = list(iter_notes(summary, run))


def _summarize_systems(run: Run) -> Summary:
    """The summary without the parts that compare systems."""
    labels = summarize_labels(run)
    if written_count := sum(record.id.startswith(MODEL_WRITTEN) for record in run.records):
        labels.model_written_queries = written_count
    systems = {
        name: summarize_system(name, run, has_grades=labels.has_grades) for name in run.systems
    }
    causes = [cause for name, system in systems.items() for cause in _iter_causes(name, system)]
    entries = (item for record in run.unanswerable_records for item in record.entries.items())
    errors = {name: entry.ranking.error for name, entry in entries if entry.ranking.error}
    causes += [f"{name} (queries with answerable: false): {e}" for name, e in errors.items()]
    if (judge := labels.judge) and judge.error:
        causes.append(f"the judge: {judge.error}")
    writer = sum_call_totals([run.writer_totals]) if run.writer_totals else None
    if writer and writer.error:
        causes.append(f"the adversarial writer: {writer.error}")
    generation = summarize_generation(run.generation) if run.generation else None
    if generation and generation.error:
        causes.insert(0, f"the writer of the queries: {generation.error}")
    max_grade = max(max(record.grades.values(), default=0) for record in run.records)
    summary = Summary(
        format=FORMAT,
        complete=not causes,
        causes=causes,
        queries=len(run.records),
        limit=run.limit,
        # One call at an unknown price makes the sum unknown.
        spent_usd=None if run.unpriced_calls else run.spent_usd,
        priced_spent_usd=run.spent_usd,
        unconfirmed_usd=run.unconfirmed_usd,
        simulated=any(part.simulated for part in (*systems.values(), judge, generation) if part),
        headline=run.headline.name,
        k=run.k,
        max_grade=max_grade if labels.can_compare else None,
        slate_size=run.slate_size,
        judged_only=bool(run.headline.judged_only),
        test=run.test,
        dataset=DatasetSummary(**run.counts, exclude_self=run.dataset_table["exclude_self"]),
        clicks=run.clicks,
        labels=labels,
        writer=writer,
        baseline=run.baseline,
        systems=systems,
        choice=None,
        gates=[],
        slices={},
        verdict=[],
        notes=[],
    )
    if generation:
        summary.query_generation = generation
    if run.dataset_table.get("holdout"):
        count = run.earlier_system_count if run.is_holdout else None
        summary.holdout = HoldoutSummary(evaluated=run.is_holdout, earlier_systems=count)
    return summary


def _iter_causes(name: str, system: SystemSummary) -> Iterator[str]:
    """The errors of one system that make the run incomplete."""
    label = system.format_label(name)
    if system.unfinished_queries:
        yield f"{label}: {system.cause}"
    for probe_name, probe in (("order", system.order), ("adversarial", system.adversarial)):
        if probe and probe.error:
            yield f"{label} ({probe_name} probe): {probe.error}"
