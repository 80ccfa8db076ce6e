"""Measures length bias, and tests it and the slices as one family, so that chance is rarely
stated as a finding. The unit of every test is the query."""

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from harness.analysis.diagnosis import (
    BASELINE_SCORE,
    LENGTH_DEPTH,
    QUERY_LENGTH,
    RELEVANT_DOCUMENTS,
    Finding,
    LengthBias,
    Slicing,
)
from harness.analysis.notes import describe_labels
from harness.analysis.records import QueryRecord, Run, get_metric_values
from harness.analysis.summary import Summary
from harness.rankers.settings import CANDIDATES
from harness.statistics.descriptive import ALPHA
from harness.statistics.paired import Floats, adjust_p_values

type Mask = NDArray[np.bool_]

_MIN_SLICE_SIZE = 10  # queries, both inside and outside a tested slice
_MIN_LENGTH_EFFECT = 0.05  # queries share documents, so a smaller effect may be that of a few
_RELEVANCE_P = 0.01  # below it, length predicts relevance
_MAX_VALUE_LENGTH = 40  # characters of a field's name or value in a finding's text
_SLICE_PHRASES = {
    BASELINE_SCORE: "where the baseline scores {}",
    QUERY_LENGTH: "on queries of {} words",
    RELEVANT_DOCUMENTS: "with {} relevant documents",
}


def measure_length_bias(name: str, run: Run) -> LengthBias | None:
    """Compares the order of the system `name` with length, in pairs of documents of equal grade.

    Unscored documents, windows and position effects carry over the input's own preference. So
    `p` is low only if the system's preference also exceeds the input's, or holds in the pairs that
    the input ordered the other way. None if no query has such a pair.
    """
    records = [record for record in run.records if record.entries[name].input_lengths]
    if not records:
        return None
    tables = np.stack([_tabulate_input(record, name, run) for record in records], axis=1)
    lengths, ranks, scores, grades = tables
    grades = _select_comparable_grades(grades, lengths, run)
    # In each pair, the first document precedes the second in the input.
    first, second = np.triu_indices(LENGTH_DEPTH, 1)
    input_signs = np.sign(lengths[:, first] - lengths[:, second])  # 1 if the longer one is first
    signs = input_signs * np.sign(ranks[:, second] - ranks[:, first])
    is_pair = (grades[:, first] == grades[:, second]) & (np.abs(signs) == 1)
    is_pair &= scores[:, first] != scores[:, second]  # a tie is no preference
    preferences, input_preferences = (_average_rows(s, is_pair) for s in (signs, input_signs))
    if not len(preferences):
        return None
    side = 1 if preferences.mean() > 0 else -1
    opposed = _average_rows(signs, is_pair & (input_signs == -side))
    own_p = min(map(_test_positive, (side * (preferences - input_preferences), side * opposed)))
    return LengthBias(
        longer_first_rate=(1 + float(preferences.mean())) / 2,
        input_longer_first_rate=(1 + float(input_preferences.mean())) / 2,
        queries=len(preferences),
        # One factor of 2 is for the two sides, and the other for the two tests of `own_p`.
        p_uncorrected=min(1, 2 * max(_test_positive(side * preferences), 2 * own_p)),
    )


def _tabulate_input(record: QueryRecord, name: str, run: Run) -> Floats:
    """Rows of length, output rank, score and grade, in input order. NaN is unknown."""
    entry, table = record.entries[name], np.full((4, LENGTH_DEPTH), np.nan)
    input_order = record.entries[run.systems[name].after or CANDIDATES].ranking.order
    ranks = {document: rank for rank, document in enumerate(entry.ranking.order)}
    scores = entry.ranking.get_scores_by_id()
    chunk_grades = record.provenance and record.provenance.chunk_grades
    get_grade = chunk_grades.get if chunk_grades else record.get_grade
    columns = [
        (length or None, ranks.get(document), scores.get(document), get_grade(document))
        for document, length in zip(input_order, entry.input_lengths, strict=False)
    ]
    table[:, : len(columns)] = np.array(columns, dtype=float).T
    return table


def _select_comparable_grades(grades: Floats, lengths: Floats, run: Run) -> Floats:
    """Returns `grades`, by query and input rank, with NaN for each document that must not count."""
    is_unjudged = ~(grades >= 0) & ~np.isnan(lengths)
    has_only_relevant = all(g > 0 for record in run.records for g in record.grades.values())
    if has_only_relevant and not run.has_pooled_labels:
        # Unlisted documents are then not relevant, except those that the judgments missed. These
        # would look like a bias if length predicts relevance.
        signs = np.sign(lengths[:, :, None] - lengths[:, None, :]).reshape(len(grades), -1)
        is_pair = ((grades > 0)[:, :, None] & is_unjudged[:, None, :]).reshape(len(grades), -1)
        means = _average_rows(signs, is_pair & ~np.isnan(signs))
        is_predictive = 2 * min(_test_positive(means), _test_positive(-means)) < _RELEVANCE_P
        return np.where(is_unjudged, np.nan if is_predictive else 0, grades)
    # Below the input's top, a pool has a document because some system promoted it. That selection
    # would attribute one system's preference, reversed, to the others.
    is_selected = is_unjudged.any(axis=1)[:, None] & (np.arange(LENGTH_DEPTH) >= run.pool_depth)
    return np.where(is_unjudged | is_selected, np.nan, grades)


def _average_rows(values: Floats, mask: Mask) -> Floats:
    """The mean of `values` under `mask`, for each row in which `mask` selects any."""
    counts = mask.sum(axis=1)
    means: Floats = np.where(mask, values, 0).sum(axis=1)[counts > 0] / counts[counts > 0]
    return means


def _test_positive(values: Floats) -> float:
    """The one-sided p-value of a sign-flip test, by its normal approximation."""
    norm = math.sqrt(float(values @ values))
    return math.erfc(float(values.sum()) / norm / math.sqrt(2)) / 2 if norm else 1


def list_findings(
    summary: Summary, run: Run, slicings: Sequence[Slicing], names: Collection[str]
) -> list[Finding]:
    """The findings that remain after Holm's correction over all tests, the strongest first.

    Args:
        summary: The summary, with each system's `length_bias`.
        run: The run.
        slicings: The result of `slice_queries`.
        names: The systems that have every query, whose slices are tested.
    """
    tests = list(_iter_length_tests(summary))
    if run.baseline in names:
        for name in (name for name in names if name != run.baseline):
            tests += _iter_slice_tests(name, summary, run, slicings)
    suffix = "".join(f" ({extent})" for extent in describe_labels(summary).values())
    findings: dict[tuple[str, str | None], Finding] = {}
    pairs = zip(adjust_p_values([test.p for test in tests]), tests, strict=True)
    for adjusted_p, test in sorted(pairs, key=lambda pair: pair[1].p):
        p = adjusted_p / run.get_alpha_share(summary.systems[test.system].queries)
        if p < ALPHA:  # the slices of one field are complementary, so one finding covers them
            finding = test.model_copy(update={"p": p, "text": f"{test.text}{suffix}."})
            findings.setdefault((test.system, test.field), finding)
    return list(findings.values())


def _iter_length_tests(summary: Summary) -> Iterator[Finding]:
    for name, system in summary.systems.items():
        if bias := system.length_bias:
            rate = bias.longer_first_rate
            size, comparative = ("long", "longer") if rate > 0.5 else ("short", "shorter")
            yield Finding(
                system=name,
                kind="favours_long" if rate > 0.5 else "favours_short",
                p=bias.p_uncorrected if abs(rate - 0.5) >= _MIN_LENGTH_EFFECT else 1,
                text=f"{summary.get_label(name)} favours {size} documents: the {comparative} one "
                f"wins {max(rate, 1 - rate):.0%} of pairs of equal grade",
            )


def _iter_slice_tests(
    name: str, summary: Summary, run: Run, slicings: Sequence[Slicing]
) -> Iterator[Finding]:
    """Tests the gain of the system `name` in each slice against its gain on the other queries."""
    values, baseline_values = (
        np.array(get_metric_values(n, run.headline.name, run.records)) for n in (name, run.baseline)
    )
    gains = values - baseline_values
    for field, variable, groups in slicings:
        for value, indices in groups.items():
            if not _MIN_SLICE_SIZE <= len(indices) <= len(gains) - _MIN_SLICE_SIZE:
                continue
            mask = np.zeros(len(gains), dtype=bool)
            mask[indices] = True
            inside, outside = gains[mask].mean(), gains[~mask].mean()
            side = 1 if inside > outside else -1
            p = _test_slice(side * gains, mask)
            if variable == BASELINE_SCORE:
                # Regression to the mean is at most complete: the system's score is then unrelated
                # to the baseline's. So that score must itself differ in the gain's direction.
                p = max(p, _test_slice(side * values, mask))
            if variable in (BASELINE_SCORE, RELEVANT_DOCUMENTS) and inside * outside >= 0:
                p = 1  # they bound the possible gain, so its size varies for any better system
            phrase = (
                _SLICE_PHRASES[variable].format(value)
                if variable
                else f"where {field[:_MAX_VALUE_LENGTH]} is {value[:_MAX_VALUE_LENGTH]}"
            )
            yield Finding(
                system=name,
                kind="slice",
                field=field,
                value=value,
                p=p,
                text=f"{summary.get_label(name)} gains {inside:+.3f} {phrase}, "
                f"and {outside:+.3f} elsewhere",
            )


def _test_slice(values: Floats, mask: Mask) -> float:
    """Twice the one-sided p-value of a higher mean of `values` inside `mask` than outside."""
    from scipy.special import stdtr

    if np.ptp(values) < 1e-9:
        return 1
    inside, outside = values[mask], values[~mask]
    # Welch's variance is too low for a small slice in which most queries tie, and the variance
    # under permutation for a small slice with a wide spread.
    variance = max(
        inside.var(ddof=1) / len(inside) + outside.var(ddof=1) / len(outside),
        values.var(ddof=1) * (1 / len(inside) + 1 / len(outside)),
    )
    statistic = (inside.mean() - outside.mean()) / math.sqrt(variance)
    return min(1, 2 * float(stdtr(min(len(inside), len(outside)) - 1, -statistic)))
