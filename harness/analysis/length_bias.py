"""Measures a system's preference for long or short documents. The unit of its test is the query."""

import math

import numpy as np
from numpy.typing import NDArray

from harness.analysis.diagnosis import LENGTH_DEPTH, LengthBias
from harness.analysis.records import QueryRecord, Run
from harness.rankers.settings import CANDIDATES
from harness.statistics.descriptive import Floats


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
    is_unjudged = ~(grades >= 0) & ~np.isnan(lengths)
    relevance_preference = _measure_relevance_preference(lengths, grades > 0, is_unjudged)
    grades = _select_comparable_grades(grades, is_unjudged, run)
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
    # Some unjudged documents are relevant, so up to half of their pairs have unequal grades.
    margin = max(0, side * relevance_preference) / 2
    margins = margin * (is_unjudged[:, first] | is_unjudged[:, second])
    excess = _average_rows(side * signs - margins, is_pair)
    opposed = _average_rows(signs, is_pair & (input_signs == -side))
    own_p = min(map(_test_positive, (side * (preferences - input_preferences), side * opposed)))
    return LengthBias(
        longer_first_rate=(1 + float(preferences.mean())) / 2,
        input_longer_first_rate=(1 + float(input_preferences.mean())) / 2,
        queries=len(preferences),
        # One factor of 2 is for the two sides, and the other for the two tests of `own_p`.
        p_uncorrected=min(1, 2 * max(_test_positive(excess), 2 * own_p)),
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


def _measure_relevance_preference(
    lengths: Floats, is_relevant: NDArray[np.bool_], is_unjudged: NDArray[np.bool_]
) -> float:
    """From -1 to 1: how much more often a relevant document is longer than an unjudged one."""
    signs = np.sign(lengths[:, :, None] - lengths[:, None, :])
    signs = signs[is_relevant[:, :, None] & is_unjudged[:, None, :] & (np.abs(signs) == 1)]
    return float(signs.mean()) if len(signs) else 0


def _select_comparable_grades(grades: Floats, is_unjudged: NDArray[np.bool_], run: Run) -> Floats:
    """Returns `grades`, by query and input rank, with NaN for each document that must not count.

    An unjudged document has grade 0, as in the metrics, unless its query's labels are a pool. Below
    the input's top, a pool has a document because some system promoted it. That selection would
    attribute one system's preference, reversed, to the others.
    """
    is_top = np.arange(LENGTH_DEPTH) < run.pool_depth
    is_top_judged = ~is_unjudged[:, is_top].any(axis=1)
    is_pool = is_unjudged.any(axis=1) & (is_top_judged | run.has_pooled_labels)
    is_excluded = is_pool[:, None] & (is_unjudged | ~is_top)
    return np.where(is_excluded, np.nan, np.where(is_unjudged, 0, grades))


def _average_rows(values: Floats, mask: NDArray[np.bool_]) -> Floats:
    """The mean of `values` under `mask`, for each row in which `mask` selects any."""
    counts = mask.sum(axis=1)
    means: Floats = np.where(mask, values, 0).sum(axis=1)[counts > 0] / counts[counts > 0]
    return means


def _test_positive(values: Floats) -> float:
    """The one-sided p-value of a sign-flip test, by its normal approximation."""
    norm = math.sqrt(float(values @ values))
    return math.erfc(float(values.sum()) / norm / math.sqrt(2)) / 2 if norm else 1
