"""Paired differences between systems, each with the error rate that it may spend.

An audit's grades correct model-labelled differences, by prediction-powered inference.

The first stage's score is free for every query, but is not used as a control variate: a small
sample extrapolates to the rare queries with large losses, and then ships too often.
"""

from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import cache, partial

import numpy as np

from harness.analysis.comparison import BaselineOverlap, Comparison
from harness.analysis.labels import select_audit_grades
from harness.analysis.records import (
    QueryRecord,
    Run,
    compute_query_overlap,
    get_metric_values,
    parse_frequencies,
    select_run_records,
)
from harness.analysis.unjudged import can_unjudged_reverse, have_different_outcomes, subtract_scores
from harness.data.qrels import MAX_GRADE, Qrels, collapse_grades
from harness.statistics.descriptive import ALPHA, Floats, compute_mean
from harness.statistics.paired import (
    Difference,
    PairedComparison,
    add_known_values,
    apply_holm_correction,
    estimate_corrected_mean,
)


class Evidence:
    """Compares any two systems of a run, on the queries that both have."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.audit_grades = select_audit_grades(run)
        self.compare_systems = cache(self._compare_systems)
        self._get_values = cache(self._read_values)

    def get_alpha(self, query_count: int) -> float:
        """ALPHA, divided over the looks and over the systems other than the baseline."""
        contender_count = max(1, len(self.run.systems) - 1)
        return ALPHA * self.run.get_alpha_share(query_count) / contender_count

    def run_test(self, first: str, second: str) -> PairedComparison:
        """Runs the run's significance test on `first` minus `second`."""
        alpha_share = self.run.get_alpha_share(len(self._subtract_values(first, second)))
        difference = self.compare_systems(first, second)
        return difference.run_test(self.run.test, self.run.seed, alpha_share)

    def can_reverse(self, first: str, second: str) -> bool:
        """Whether grades for the unjudged documents could reverse the comparison."""
        run = self.run.select_queries(first, second)
        if self.audit_grades:
            return _can_withheld_reverse((first, second), self.audit_grades, run)
        # Nobody can grade a feed's unobserved items; a note on every feed explains them.
        return not run.feed and can_unjudged_reverse(first, second, run)

    def compute_weighted_difference(self, first: str, second: str) -> float | None:
        """The mean difference weighted by `frequency`, or None if the queries have none."""
        records = self.run.select_queries(first, second).records
        if not (weights := parse_frequencies([record.fields for record in records])):
            return None
        values = self._subtract_values(first, second)
        corrected = self.compare_systems(first, second).corrected
        correction = corrected.mean - values.mean() if corrected else 0
        return float(np.average(values, weights=weights) + correction)

    def _compare_systems(self, first: str, second: str) -> Difference:
        values = self._subtract_values(first, second)
        alpha = self.get_alpha(len(values))
        if not self.audit_grades:
            return Difference(values, alpha, None, partial(self.can_reverse, first, second))
        run = self.run.select_queries(first, second)
        return replace(_correct_difference((first, second), self.audit_grades, run), alpha=alpha)

    def _subtract_values(self, first: str, second: str) -> Floats:
        differences = self._get_values(first) - self._get_values(second)
        return differences[~np.isnan(differences)]

    def _read_values(self, name: str) -> Floats:
        """The headline metric on each query, or NaN where the system `name` lacks the query."""
        headline = self.run.headline.name
        entries = (record.entries.get(name) for record in self.run.records)
        return np.array([entry.metrics[headline] if entry else np.nan for entry in entries])


def compare_with_baseline(names: Iterable[str], evidence: Evidence) -> dict[str, Comparison]:
    """Compares each of the systems `names` with the baseline, on that system's queries."""
    baseline, comparisons = evidence.run.baseline, {}
    tests = {name: evidence.run_test(name, baseline) for name in names}
    for name, paired in apply_holm_correction(tests).items():
        comparison = comparisons[name] = Comparison(
            **asdict(paired), unjudged_could_reverse=evidence.can_reverse(name, baseline)
        )
        if evidence.audit_grades:
            comparison.audited_queries = len(evidence.audit_grades)
        if (weighted_delta := evidence.compute_weighted_difference(name, baseline)) is not None:
            comparison.weighted_delta = weighted_delta
    return comparisons


def measure_overlap(name: str, run: Run) -> BaselineOverlap:
    baseline, k = run.baseline, run.k
    records = select_run_records(select_run_records(run.records, name), baseline)
    pairs = [
        (record.entries[name].final_order[:k], record.entries[baseline].final_order[:k])
        for record in records
    ]
    return BaselineOverlap(
        shared=compute_mean(compute_query_overlap(name, record, run) for record in records),
        changed_rate=compute_mean(a != b for a, b in pairs),
        first_changed_rate=compute_mean(a[:1] != b[:1] for a, b in pairs),
    )


def _correct_difference(
    names: tuple[str, str],
    audit_grades: Qrels,
    run: Run,
) -> Difference:
    """The first system's headline metric minus the second's, as people would grade all queries.

    Args:
        names: The two systems.
        audit_grades: The result of `select_audit_grades`.
        run: The run on the queries that both systems ranked.
    """
    headline, depth = run.headline, run.pool_depth

    def select_pool_grades(record: QueryRecord) -> dict[str, float]:
        known = (record.provenance and record.provenance.chunk_grades) or record.grades
        grades = {d: known[d] for d in record.list_pool(depth, names) if d in known}
        return collapse_grades(grades, record.parents)

    def predict_differences(records: list[QueryRecord]) -> Floats:
        if not (run.race and run.has_pooled_labels):
            return np.subtract(*(get_metric_values(n, headline.name, records) for n in names))
        # Elimination shrinks the pool, and so the ideal ranking, of the unaudited queries only.
        # A prediction must be one function of the query, so it uses the pool of these two systems.
        return subtract_scores(names, headline, ((r, select_pool_grades(r)) for r in records))

    # A query without results is a known tie, and has no row in an audit file.
    pooled = [record for record in run.records if record.list_pool(depth)]
    audited = [record for record in pooled if record.id in audit_grades]
    differences = subtract_scores(names, headline, ((r, audit_grades[r.id]) for r in audited))
    estimate = estimate_corrected_mean(
        differences,
        predict_differences(audited),
        predict_differences([record for record in pooled if record.id not in audit_grades]),
    )
    ties = np.zeros(len(run.records) - len(pooled))
    return Difference(differences, corrected=add_known_values(estimate, len(pooled), ties))


def _can_withheld_reverse(
    names: tuple[str, str],
    audit_grades: Qrels,
    run: Run,
) -> bool:
    """Whether any grades for the audit's rows without text would change the outcome.

    Private documents are no random sample, so no rate of relevance is assumed for them. The
    arguments are those of `_correct_difference`.
    """
    if not (withheld := run.audit and run.audit.withheld):
        return False
    scale = run.judge.scale if run.judge else [MAX_GRADE]
    max_grade = max([*scale, *(g for grades in audit_grades.values() for g in grades.values())])
    worst, best = dict(audit_grades), dict(audit_grades)

    def sort_options(
        record: QueryRecord, options: list[dict[str, float]]
    ) -> list[dict[str, float]]:
        differences = subtract_scores(names, run.headline, ((record, o) for o in options))
        return [options[index] for index in differences.argsort(stable=True)]

    for record in run.records:
        if record.id in audit_grades and record.id in withheld:
            known = audit_grades[record.id]
            # An extreme gives `max_grade` to the documents that benefit one system most.
            documents = record.list_parents(withheld[record.id])
            order = sort_options(record, [{d: max_grade} for d in documents])
            documents = [document for (document,) in order]
            options = [
                dict.fromkeys(documents, 0.0) | known | dict.fromkeys(part, max_grade)
                for index in range(len(documents) + 1)
                for part in (documents[:index], documents[index:])
            ]
            worst[record.id], *_, best[record.id] = sort_options(record, options)
    estimates = [
        _correct_difference(names, grades, run).estimate for grades in (worst, audit_grades, best)
    ]
    return have_different_outcomes(estimates, run)
