"""Breaks quality down by depth, by stage and by query."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Annotated, NamedTuple

from harness.analysis.calls import CallSummary
from harness.analysis.comparison import Change
from harness.analysis.fields import (
    Direction,
    Gain,
    Loss,
    LossCount,
    Size,
    SummaryModel,
)
from harness.analysis.records import (
    QueryRecord,
    Run,
    score_orders,
    select_run_records,
)
from harness.metrics import Metric
from harness.statistics.descriptive import compute_mean

_DEPTHS = (1, 3, 5, 10, 20, 30, 50, 100, 200, 500, 1000)
# These bound the cost of measuring length bias.
LENGTH_DEPTH = 30  # documents of a system's input
LENGTH_SAMPLE_SIZE = 1000  # queries


class LengthBias(SummaryModel):
    """It is a finding if the rate is significantly and at least 5 points from 50%, and either
    exceeds the input's or holds in the pairs that the input ordered the other way.

    It covers the top 30 of the system's input, on a seeded sample of 1,000 queries. Length is
    what the system reads. Tied scores, and queries that fell back or were skipped, do not count.
    Unjudged documents count as grade 0, so if relevant documents tend to be longer or shorter,
    the preference must also exceed half of that tendency. If a query's labels are a pool, as a
    judge's are, only the input's top k counts. The first stage and feeds have no such figure.
    """

    longer_first_rate: Annotated[float, Direction.NEUTRAL]
    """How often the system ranks the longer of two documents of equal grade first, averaged over
    the queries. 0.5 is no preference."""
    input_longer_first_rate: Annotated[float, Direction.NEUTRAL]
    """The same for the system's input order, on the same pairs."""
    queries: Size
    """The number of queries that have such a pair."""
    p_uncorrected: Annotated[float, Direction.NEUTRAL]
    """The p-value of a preference that the input order does not explain."""


class Mistake(NamedTuple):
    """The first rank at which `system` has a document of a lower grade than it could have had."""

    system: str
    record: QueryRecord
    value: float  # the headline metric
    baseline_value: float
    rank: int
    actual_id: str | None  # None if the system's results end before `rank`
    expected_id: str
    expected_rank: int | None  # None if the system's results lack `expected_id`


class DepthSummary(SummaryModel):
    depth: Size
    """The number of top documents."""
    recall: Gain
    """The share of relevant documents within `depth`."""
    ceiling: Gain
    """The headline metric of a perfect reranker of that depth."""


class SlateSummary(SummaryModel):
    unconstrained: Gain
    """The headline metric without the slate's rules."""
    cost: Loss
    """The part of the headline metric that the rules cost."""
    short_queries: LossCount
    """Queries whose slate has fewer results than its size."""


class DepthStep(NamedTuple):
    """The gain of the system `name` over `start_name`, which differs from it only in depth."""

    start_name: str
    name: str
    start_depth: int  # 0 if `start_name` is the system's input
    depth: int
    query_count: int
    delta: float
    ci95: Sequence[float] | None
    is_audited: bool
    cost_per_1000_usd: Change  # from `start_name`, each system on its own queries
    p95_ms: Change


def compare_depth_steps(run: Run, systems: Mapping[str, CallSummary]) -> Iterator[DepthStep]:
    """Yields each step between consecutive depths of systems whose other settings are equal.

    Args:
        run: The run. Each step uses the queries that both of its systems ranked.
        systems: The systems that have quality figures, by name.
    """
    from harness.analysis.evidence import Evidence  # numpy, which `show` does not load

    evidence, groups = Evidence(run), dict[str, dict[int, str]]()
    for name in systems:
        if (input_name := run.systems[name].after) and input_name in systems:
            key = next(other for other in systems if run.differ_only_in_depth(name, other))
            groups.setdefault(key, {0: input_name}).setdefault(run.get_depth(name), name)
    for names_by_depth in groups.values():
        for (start_depth, start_name), (depth, name) in pairwise(sorted(names_by_depth.items())):
            query_count = len(run.select_queries(name, start_name).records)
            difference = evidence.compare_systems(name, start_name)
            # The interval is Student's under every test, and a step has no p-value.
            gain = difference.run_test("t", alpha_share=run.get_alpha_share(query_count))
            start, end = systems[start_name], systems[name]
            # A reranker's cost and latency exclude the first stage's.
            is_included = start_depth or start_name in run.get_stages(name)
            yield DepthStep(
                start_name,
                name,
                start_depth,
                depth,
                query_count,
                gain.delta,
                gain.ci95,
                is_audited=difference.corrected is not None,
                cost_per_1000_usd=Change(
                    earlier=start.cost_per_1000_usd if is_included else 0,
                    current=end.cost_per_1000_usd,
                ),
                p95_ms=Change(
                    earlier=start.latency_ms.p95 if is_included else 0, current=end.latency_ms.p95
                ),
            )


def find_frontier(points: Mapping[str, tuple[float, float]]) -> list[str]:
    """The Pareto frontier by ascending cost: each system on it outscores all that cost no more.

    Args:
        points: Each system's cost and quality, by name.
    """
    frontier: list[str] = []
    for name in sorted(points, key=lambda name: (points[name][0], -points[name][1])):
        if not frontier or points[name][1] > points[frontier[-1]][1]:
            frontier.append(name)
    return frontier


def compute_query_gain(name: str, record: QueryRecord, run: Run) -> float:
    """The headline metric of the system `name` on one query, minus the baseline's."""
    headline = run.headline.name
    return record.entries[name].metrics[headline] - record.entries[run.baseline].metrics[headline]


def summarize_depths(name: str, run: Run) -> list[DepthSummary]:
    """Recall at each depth of a system's order, and the headline value of a perfect reranker."""
    longest = max([len(record.entries[name].ranking.order) for record in run.records], default=0)
    rerank_depths = [system.depth for system in run.systems.values() if system.after == name]
    depths = sorted({min(d or longest, longest) for d in (*_DEPTHS, *rerank_depths, longest)})
    headline, recalls = run.headline, []

    def iter_ideal_orders() -> Iterator[tuple[QueryRecord, list[str], dict[str, float]]]:
        for record in run.records:
            for recall, order in _iter_depths(record, name, depths, headline):
                recalls.append(recall)
                yield record, order, record.grades

    ceilings = score_orders(headline, iter_ideal_orders())
    return [
        DepthSummary(
            depth=depth,
            recall=compute_mean(recalls[index :: len(depths)]),
            ceiling=compute_mean(ceilings[index :: len(depths)]),
        )
        for index, depth in enumerate(depths)
        if run.records
    ]


def _iter_depths(
    record: QueryRecord, name: str, depths: list[int], headline: Metric
) -> Iterator[tuple[float, list[str]]]:
    """Yields one query's recall at each depth, and the order of a perfect reranker."""
    grades, order = record.grades, record.entries[name].ranking.order
    indices = [index for index, d in enumerate(order) if (record.get_grade(d) or 0) > 0]
    relevant_count = sum(grade >= headline.rel for grade in grades.values())
    for depth in depths:
        positives = [order[index] for index in indices[: bisect_left(indices, depth)]]
        top_documents = record.select_top(order, depth + headline.k) if headline.k else order
        promoted = set(positives)
        ideal_order = sorted(positives, key=lambda d: grades[record.get_parent(d)], reverse=True)
        ideal_order += [document for document in top_documents if document not in promoted]
        found_count = sum(grades[p] >= headline.rel for p in record.list_parents(positives))
        yield found_count / max(1, relevant_count), ideal_order


def compute_reranker_ndcg(name: str, run: Run) -> float | None:
    """nDCG against the ideal order of the system's input, so that retrieval misses do not count.

    Queries whose input has no relevant document are excluded.
    """
    metric = Metric("", "nDCG", run.k, gain=run.headline.gain, scope="candidates")
    metric = replace(metric, judged_only=run.headline.judged_only)
    depth = run.systems[name].depth
    pairs = [(r.list_parents(r.entries[name].ranking.order[:depth]), r.grades) for r in run.records]
    orders = [(o, grades, ()) for o, grades in pairs if any(grades.get(d, 0) > 0 for d in o)]
    return compute_mean(metric.score_orders(orders))


def summarize_slate(name: str, run: Run) -> SlateSummary:
    """Measures how much of the headline metric the slate's constraints cost."""
    size, headline = run.slate_size or 0, run.headline
    pairs = [(record, record.entries[name]) for record in run.records]
    unconstrained = score_orders(
        headline, ((r, e.ranking.order[:size], r.grades) for r, e in pairs)
    )
    constrained = [entry.metrics[headline.name] for _, entry in pairs]
    return SlateSummary(
        unconstrained=compute_mean(unconstrained),
        cost=compute_mean(a - b for a, b in zip(unconstrained, constrained, strict=True)),
        short_queries=sum(len(entry.final_order) < size for _, entry in pairs),
    )


def list_worst_mistakes(name: str, run: Run, count: int) -> list[Mistake]:
    """The mistakes of the system `name` on its `count` worst queries: those with the lowest gain
    over the baseline, and then the lowest headline metric. It omits queries without a mistake."""
    headline = run.headline.name

    def get_sort_key(record: QueryRecord) -> tuple[float, float]:
        return compute_query_gain(name, record, run), record.entries[name].metrics[headline]

    records = sorted(select_run_records(run.records, name), key=get_sort_key)
    return list(islice(filter(None, (_find_mistake(name, r, run) for r in records)), count))


def _find_mistake(name: str, record: QueryRecord, run: Run) -> Mistake | None:
    """The expected document is one that the system ranked within its depth, or that the baseline
    has in its top k. A document that neither saw is a miss of the first stage."""
    headline, entry = run.headline, record.entries[name]

    def get_gain(document: str | None) -> float:
        grade = (document and record.get_grade(document)) or 0
        return max(0, grade) if headline.family == "nDCG" else grade >= headline.rel

    order, baseline_order = (record.list_first_chunks(n) for n in (name, run.baseline))
    ranks = {record.get_parent(document): rank for rank, document in enumerate(order, 1)}
    available: dict[str, str] = {}  # by parent
    for document in (*entry.ranking.order[: run.systems[name].depth], *baseline_order[: run.k]):
        available.setdefault(record.get_parent(document), document)
    if headline.judged_only:
        order = [d for d in order if record.grades.get(record.get_parent(d), -1) >= 0]
    for actual_id in [*order, None][: headline.k][: run.slate_size]:
        expected_id = max(available.values(), key=get_gain, default=None)
        if expected_id and get_gain(expected_id) > get_gain(actual_id):
            return Mistake(
                name,
                record,
                entry.metrics[headline.name],
                record.entries[run.baseline].metrics[headline.name],
                ranks[record.get_parent(actual_id)] if actual_id else len(ranks) + 1,
                actual_id,
                expected_id,
                ranks.get(record.get_parent(expected_id)),
            )
        available.pop(record.get_parent(actual_id or ""), None)
    return None
