"""Estimates the effect of unjudged documents on comparisons."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from harness._utils.hashing import create_rng
from harness.analysis.records import QueryRecord, Run, score_orders
from harness.metrics import Metric
from harness.rankers.settings import CANDIDATES
from harness.statistics.descriptive import ALPHA, Floats
from harness.statistics.paired import MeanEstimate

_RELEVANCE_ODDS_RATIO = 2  # known precision is a lower bound, since it counts unjudged as 0
_Z_95_ONE_SIDED = 1.644854
_TOTAL_DRAW_COUNT, _MIN_DRAWS_PER_QUERY = 1000, 2
_MIN_POOL_DEPTH = 5
_TOLERANCE = 1e-9


class _PoolShape(NamedTuple):
    tail_share: float  # of the ranks
    min_ratio: float  # of the relevant documents in the tail to those outside the pool


_BASELINE_POOL = _PoolShape(0.5, 2)
_CHALLENGER_POOL = _PoolShape(0.2, 10)  # stricter, since a good order declines steeply


class UnjudgedDocument(NamedTuple):
    weight: float  # how much its grade would change the systems' differences from the baseline
    record: QueryRecord
    document: str
    best_rank: int


def can_unjudged_reverse(first: str, second: str, run: Run) -> bool:
    """Whether plausible grades for the unjudged documents would change the comparison.

    They must move the difference by more than `min_gain`, and either put the trailing system ahead
    with a probability over 5%, or raise the leader's lead enough to change its outcome. The order
    of `first` and `second` does not matter.
    """
    names, headline = (first, second), run.headline
    pool_depths = {
        name: depth
        for name in {*names, run.baseline, CANDIDATES}
        if (depth := _find_pool_depth(name, run))
    }
    # Judgments that list only relevant documents do not say which others were examined. Unless
    # they are one system's pool, they miss every system's relevant results at the same rate.
    if not (pool_depths or any(r.model_labelled or 0 in r.grades.values() for r in run.records)):
        return False
    unjudged = [_list_unjudged(names, pool_depths, headline.k, record) for record in run.records]
    if not any(unjudged):
        return False
    known = subtract_scores(names, headline, ((r, r.grades) for r in run.records))
    if (float(known.sum()), first) < (0, second):  # the leader first; a name breaks a tie
        names, known = (second, first), -known
    completed, deviation = _simulate_differences(
        names, unjudged, run, is_leader_pooled=names[0] in pool_depths
    )
    lowest, min_gain = completed.mean() - _Z_95_ONE_SIDED * deviation, run.decision.min_gain
    if lowest < min(0, known.mean() - min_gain) - _TOLERANCE:
        return True
    estimates = [MeanEstimate.from_values(known), MeanEstimate.from_values(completed)]
    # A baseline's larger lead only confirms that it stays, unless the two seemed to be equal.
    is_confirmed = names[0] == run.baseline and estimates[0].compute_bound(1, ALPHA) > min_gain
    is_raised = completed.mean() > known.mean() + min_gain and not is_confirmed
    return bool(is_raised) and have_different_outcomes(estimates, run)


def have_different_outcomes(estimates: Sequence[MeanEstimate], run: Run) -> bool:
    """Whether their 95% intervals disagree on being above `min_gain`, below it or across it."""
    min_gain = run.decision.min_gain
    outcomes = {
        tuple(estimate.compute_bound(side, ALPHA) > min_gain for side in (-1, 1))
        for estimate in estimates
    }
    return len(outcomes) > 1


def subtract_scores(
    names: tuple[str, str], metric: Metric, pairs: Iterable[tuple[QueryRecord, dict[str, float]]]
) -> Floats:
    """The first system's `metric` minus the second's, for each pair of a query and its grades."""
    items = ((r, r.entries[name].final_order, grades) for r, grades in pairs for name in names)
    values = score_orders(metric, items)
    return np.subtract(values[::2], values[1::2])


def _list_unjudged(
    names: tuple[str, str], pool_depths: dict[str, int], k: int | None, record: QueryRecord
) -> list[str]:
    """The documents in either system's top `k` that have no grade, and were not examined."""
    # Each pool contains nearly all grades, so people examined only what the pools share.
    pools = [set(record.list_final_parents(name)[:depth]) for name, depth in pool_depths.items()]
    pool = set.intersection(*pools) if pools else set()
    top_documents = dict.fromkeys(d for n in names for d in record.list_final_parents(n)[:k])
    return [d for d in top_documents if record.grades.get(d, 0 if d in pool else -1) < 0]


def _find_pool_depth(name: str, run: Run) -> int:
    """The depth to which people graded the results of the system `name` and little else, or 0.

    Relevance declines gradually with the rank, so the tail of a top `depth` has fewer relevant
    documents than lie outside that top. A pool's tail has significantly more.
    """
    ranks: list[float] = []
    for record in run.records:
        order = record.list_final_parents(name)
        relevant = {document for document, grade in record.grades.items() if grade > 0}
        found = [rank for rank, document in enumerate(order, 1) if document in relevant]
        if found != list(range(1, len(relevant) + 1)):  # a perfect order ends abruptly too
            ranks += found + [math.inf] * (len(relevant) - len(found))
    if name in (run.baseline, CANDIDATES):
        # Near the end of the results, few relevant documents lie beyond a depth in any case.
        length = max(run.k, *(len(r.list_final_parents(name)) for r in run.records))
        depths = np.array([run.k, length, *range(_MIN_POOL_DEPTH, length // 2 + 1)])
        shape = _BASELINE_POOL
    else:
        depths, shape = np.array([run.k]), _CHALLENGER_POOL
    head_counts, counts = np.searchsorted(
        np.sort(ranks), [depths - depths * shape.tail_share, depths], side="right"
    )
    excess = counts - head_counts - shape.min_ratio * (len(ranks) - counts)
    z_scores = excess / np.sqrt(np.maximum(1, len(ranks) - head_counts))
    return int(depths[z_scores.argmax()]) if z_scores.max() > _Z_95_ONE_SIDED else 0


def _simulate_differences(
    names: tuple[str, str],
    unjudged: Sequence[Sequence[str]],
    run: Run,
    *,
    is_leader_pooled: bool,
) -> tuple[Floats, float]:
    """Each query's expected lead of `names[0]`, and the standard deviation of the mean lead.

    An unjudged document is relevant at twice the odds that a result of `names[0]` is known to be,
    with the grade of one of its relevant results. If only its results were graded, they say
    nothing about the documents that a better system finds, which then get the highest grade.
    """
    headline, rng = run.headline, create_rng(run.seed, "unjudged")
    known_grades = [
        record.grades.get(document, 0)
        for record in run.records
        for document in record.list_final_parents(names[0])[: headline.k]
    ]
    relevant_grades = [grade for grade in known_grades if grade > 0] or [headline.rel]
    relevant_weight = _RELEVANCE_ODDS_RATIO * len(relevant_grades)
    rate = relevant_weight / (relevant_weight + sum(grade <= 0 for grade in known_grades))
    draw_count = max(_MIN_DRAWS_PER_QUERY, _TOTAL_DRAW_COUNT // len(run.records))
    if is_leader_pooled:
        relevant_grades, rate, draw_count = [max(relevant_grades)], 1, _MIN_DRAWS_PER_QUERY

    def draw_grades(documents: Sequence[str]) -> dict[str, float]:
        return {d: rng.choice(relevant_grades) if rng.random() < rate else 0 for d in documents}

    pairs = (
        (record, record.grades | draw_grades(documents))
        for record, documents in zip(run.records, unjudged, strict=True)
        for _ in range(draw_count if documents else 1)
    )
    # A query without unjudged documents is scored once, for all its draws.
    repeats = [
        n for documents in unjudged for n in ([1] * draw_count if documents else [draw_count])
    ]
    draws = subtract_scores(names, headline, pairs).repeat(repeats).reshape(-1, draw_count)
    return draws.mean(axis=1), math.sqrt(draws.var(axis=1, ddof=1).sum()) / len(run.records)


def find_unjudged_documents(system_names: Collection[str], run: Run) -> list[UnjudgedDocument]:
    """Returns the unjudged documents in the top k of any of `system_names`, by falling weight."""
    documents, baseline = [], run.baseline
    discounts = [1 / math.log2(rank + 1) for rank in range(1, min(run.k, 100_000) + 1)]
    for record in run.records:
        indices_by_document: dict[str, dict[str, int]] = defaultdict(dict)
        for name in system_names:
            for index, document in enumerate(record.list_final_parents(name)[: len(discounts)]):
                if document not in record.grades:
                    indices_by_document[document][name] = index
        for document, indices in indices_by_document.items():
            baseline_discount = discounts[indices[baseline]] if baseline in indices else 0
            weight = baseline_discount * (len(system_names) - len(indices))
            weight += sum([abs(discounts[index] - baseline_discount) for index in indices.values()])
            documents.append(UnjudgedDocument(weight, record, document, min(indices.values()) + 1))
    return sorted(documents, key=lambda document: (-document.weight, document.best_rank))
