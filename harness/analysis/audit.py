"""Corrects model-labelled differences with the audit's grades, by prediction-powered inference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.analysis.records import QueryRecord, RunMetadata
from harness.analysis.summary import AuditSummary
from harness.data.qrels import Qrels
from harness.labeling.audit import MIN_AUDITED_QUERIES
from harness.statistics.control_variates import Floats, add_known_values, estimate_corrected_mean
from harness.statistics.sequential import MeanEstimate

_MAX_MISSING_SHARE = 0.1  # of one system's pooled documents


class CorrectedDifference(NamedTuple):
    estimate: MeanEstimate
    human_differences: Floats  # on each audited query


def select_audit_grades(metadata: RunMetadata, records: Sequence[QueryRecord]) -> Qrels:
    """The human grades of each audited query. Empty if they cannot correct an estimate."""
    if not metadata.audit:
        return {}
    complete_grades, depth = metadata.audit.complete_grades, metadata.pool_depth
    audited = [r for r in records if r.id in complete_grades and _needs_audit(r, metadata)]
    has_overlap = any(d in complete_grades[r.id] for r in audited for d in r.list_pool(depth))
    if len(audited) < MIN_AUDITED_QUERIES or not has_overlap:
        return {}
    return {r.id: metadata.get_human_grades(r) | complete_grades[r.id] for r in audited}


def _needs_audit(
    record: QueryRecord, metadata: RunMetadata, systems: Sequence[str] | None = None
) -> bool:
    """False if the pool is empty, or has human grades throughout."""
    pool = record.list_pool(metadata.pool_depth, systems)
    return not metadata.get_human_grades(record).keys() >= set(pool)


def summarize_audit(metadata: RunMetadata, records: Sequence[QueryRecord]) -> AuditSummary | None:
    if not (audit := metadata.audit):
        return None
    grades, depth = select_audit_grades(metadata, records), metadata.pool_depth
    audited = [record for record in records if record.id in grades]

    def is_unaudited(name: str) -> bool:
        pairs = [(r.id, d) for r in audited for d in r.list_pool(depth, [name])]
        return sum(d not in grades[q] for q, d in pairs) > _MAX_MISSING_SHARE * len(pairs)

    missing_count = sum(d not in grades[r.id] for r in audited for d in r.list_pool(depth))
    # Unlike a grading file, other judgments may omit a few documents, or all irrelevant ones.
    lists_irrelevant = any(0 in query_grades.values() for query_grades in audit.grades.values())
    has_gaps = lists_irrelevant and any(map(is_unaudited, metadata.systems))
    return AuditSummary(
        queries=len(audited),
        incomplete_queries=sum(record.id in audit.blanks for record in records),
        unknown_queries=audit.unknown_query_count,
        missing_pairs=missing_count,
        outdated=missing_count > 0 if audit.is_grading_file else has_gaps,
    )


def estimate_corrected_difference(
    names: tuple[str, str],
    audit_grades: Qrels,
    metadata: RunMetadata,
    records: Sequence[QueryRecord],
) -> CorrectedDifference:
    """The first system's headline metric minus the second's, as people would grade all queries.

    Args:
        names: The two systems.
        audit_grades: The result of `select_audit_grades`.
        metadata: The run's settings.
        records: The queries that both systems ranked.
    """
    headline, depth = metadata.headline, metadata.pool_depth

    def subtract_scores(record: QueryRecord, grades: dict[str, float]) -> float:
        orders = (record.entries[name].final_order for name in names)
        first, second = (record.score_order(headline, order, grades) for order in orders)
        return first - second

    def predict_difference(record: QueryRecord) -> float:
        if not (metadata.race and metadata.judge):
            first, second = (record.entries[name].metrics[headline.name] for name in names)
            return first - second
        # Elimination shrinks the pool, and so the ideal ranking, of the unaudited queries only.
        # A prediction must be one function of the query, so it uses the pool of these two systems.
        excluded = set(record.model_labelled).difference(record.list_pool(depth, names))
        return subtract_scores(
            record, {d: g for d, g in record.grades.items() if d not in excluded}
        )

    # A query that needs no audit has a known difference, and is complete in an untouched audit
    # file. As part of the sample, such queries would hide the model's bias on the others.
    uncertain = [record for record in records if _needs_audit(record, metadata, names)]
    if sum(record.id in audit_grades for record in uncertain) < MIN_AUDITED_QUERIES:
        uncertain = [record for record in records if _needs_audit(record, metadata)]
    audited = [record for record in uncertain if record.id in audit_grades]
    differences = np.array([subtract_scores(r, audit_grades[r.id]) for r in audited])
    estimate = estimate_corrected_mean(
        differences,
        np.array([predict_difference(record) for record in audited]),
        np.array([predict_difference(r) for r in uncertain if r.id not in audit_grades]),
    )
    uncertain_ids = {record.id for record in uncertain}
    known_differences = [
        subtract_scores(record, audit_grades.get(record.id) or metadata.get_human_grades(record))
        for record in records
        if record.id not in uncertain_ids
    ]
    return CorrectedDifference(
        add_known_values(estimate, len(uncertain), np.array(known_differences)), differences
    )
