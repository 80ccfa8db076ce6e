"""Breaks quality down by depth, by stage, by subset of the queries and by query."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise, takewhile
from typing import Annotated, Literal, NamedTuple

from harness._utils.hashing import shuffle_by_id
from harness.analysis.calls import CallSummary, summarize_calls
from harness.analysis.comparison import Change
from harness.analysis.fields import (
    Direction,
    Gain,
    GainInterval,
    Loss,
    LossCount,
    Size,
    SummaryModel,
)
from harness.analysis.records import (
    QueryRecord,
    Run,
    get_metric_values,
    score_orders,
    select_run_records,
)
from harness.metrics import Metric
from harness.statistics.descriptive import compute_mean, compute_t_interval

_DEPTHS = (1, 3, 5, 10, 20, 30, 50, 100, 200, 500, 1000)
_MAX_SLICES_PER_FIELD = 30
_MISSING_VALUE = "(none)"

# The variables by which every run is sliced.
BASELINE_SCORE = "baseline_score"
QUERY_LENGTH = "query_length"
RELEVANT_DOCUMENTS = "relevant_documents"
# These bound the cost of measuring length bias.
LENGTH_DEPTH = 30  # documents of a system's input
LENGTH_SAMPLE_SIZE = 1000  # queries


class SliceValue(SummaryModel):
    value: Gain
    """The headline metric."""
    delta: Gain = None
    """The difference from the baseline. In a `baseline_score` slice it includes regression to the
    mean, and is not a gain."""
    ci95: GainInterval = None
    """The uncorrected 95% interval of `delta`."""


class SliceSummary(SummaryModel):
    queries: Size
    """The number of queries in the subset."""
    systems: dict[str, SliceValue]
    """The figures on that subset, by system."""


class Slicing(NamedTuple):
    field: str  # its key in `slices`
    variable: str | None  # None for a query field
    groups: dict[str, list[int]]  # indices of `Run.records`, by value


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


class Finding(SummaryModel):
    """All slices and length biases of all systems are one family of tests, with Holm's
    correction at 5%. An audit does not correct findings, and eliminated systems have no slices.

    A slice is a finding if the gain in it differs from the gain on the other queries, with at
    least 10 on each side. A field is sliced by its 30 commonest values. The baseline's score and
    the number of relevant documents limit the possible gain, so their slices count only if the
    system gains on one side and loses on the other, or scores lower where the baseline scores
    higher. To exclude regression to the mean, only the lowest and highest ranges of
    `baseline_score` are tested, and the system's own score must differ in the direction of its
    gain.
    """

    system: str
    """The system that the finding is about."""
    kind: Literal["favours_long", "favours_short", "slice"]
    """A length bias, or a slice in which the gain differs from that on the other queries."""
    field: str | None = None
    """For a slice, its key in `slices`."""
    value: str | None = None
    """For a slice, its key under `field`."""
    p: Annotated[float, Direction.NEUTRAL]
    """The p-value, corrected for all slices, systems and looks."""
    text: str
    """The finding as one sentence."""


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


def list_ceiling_gains(depths: Sequence[DepthSummary]) -> list[float | None]:
    """The increase of the ceiling from each of `depths` to the next."""
    return [Change(earlier=a.ceiling, current=b.ceiling).difference for a, b in pairwise(depths)]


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


def slice_queries(system_names: Collection[str], run: Run) -> list[Slicing]:
    """Groups the queries by the most frequent values of each field, and by each variable.

    `system_names` are the systems that have a score for every query.
    """
    from harness.rankers.tokenizer import count_words

    records, slicings = run.records, []
    fields = dict.fromkeys(field for record in records for field in record.fields)
    for field in fields:
        groups = defaultdict(list)
        for index, record in enumerate(records):
            groups[record.fields.get(field, _MISSING_VALUE)].append(index)
        if len(groups) < len(records) or len(groups) <= _MAX_SLICES_PER_FIELD:
            values = sorted(groups, key=lambda value: (-len(groups[value]), value))
            frequent_groups = {value: groups[value] for value in values[:_MAX_SLICES_PER_FIELD]}
            slicings.append(Slicing(field, None, frequent_groups))
    variables: dict[str, Sequence[float]] = {}
    headline = run.headline
    if run.baseline in system_names:
        scores = get_metric_values(run.baseline, headline.name, records)
        variables[BASELINE_SCORE] = [round(score, 3) for score in scores]
    if not run.feed:  # its queries are users
        variables[QUERY_LENGTH] = [count_words(record.text) for record in records]
    variables[RELEVANT_DOCUMENTS] = [
        sum(grade >= headline.rel for grade in record.grades.values()) for record in records
    ]
    for variable, numbers in variables.items():
        key = f"{variable} (computed)" if variable in fields else variable
        slicings.append(Slicing(key, variable, _split_into_terciles(numbers)))
    return slicings


def _split_into_terciles(values: Sequence[float]) -> dict[str, list[int]]:
    """The indices of up to three ranges of `values`, ascending. Equal values share a range."""
    count, indices = len(values), sorted(range(len(values)), key=values.__getitem__)
    steps = [i for i in range(1, count) if values[indices[i - 1]] < values[indices[i]]]
    cuts: set[int] = set()
    for target in (count / 3, 2 * count / 3):
        cuts.add(min((abs(i - target), i) for i in {*steps} - cuts or {count})[1])
    groups = {}
    for start, end in pairwise(sorted({0, *cuts, count})):
        low, high = values[indices[start]], values[indices[end - 1]]
        groups[f"{low:g}" if low == high else f"{low:g} to {high:g}"] = indices[start:end]
    return groups


def summarize_slices(
    slicings: Sequence[Slicing], system_names: Collection[str], run: Run
) -> dict[str, dict[str, SliceSummary]]:
    """The headline metric of the systems `system_names` in each slice."""
    records, headline = run.records, run.headline.name
    return {
        field: {
            value: summarize_slice(
                [records[i] for i in indices], system_names, run.baseline, headline
            )
            for value, indices in groups.items()
        }
        for field, _, groups in slicings
    }


def summarize_slice(
    records: Sequence[QueryRecord], system_names: Collection[str], baseline: str, headline: str
) -> SliceSummary:
    values = {name: get_metric_values(name, headline, records) for name in system_names}
    systems = {}
    for name in system_names:
        mean = compute_mean(values[name])
        if name == baseline or baseline not in values:
            systems[name] = SliceValue(value=mean)
        else:
            differences = [a - b for a, b in zip(values[name], values[baseline], strict=True)]
            systems[name] = SliceValue(
                value=mean, delta=compute_mean(differences), ci95=compute_t_interval(differences)
            )
    return SliceSummary(queries=len(records), systems=systems)


def summarize_partial(run: Run) -> SliceSummary | None:
    """Covers the longest prefix of the seeded order that every system finished. Any other subset
    would favour the queries that are cheap or quick. None if that is no query, or all of them."""
    ordered = shuffle_by_id(run.records, run.seed)
    prefix = list(
        takewhile(
            lambda r: all(e.metrics and not e.ranking.error for e in r.entries.values()), ordered
        )
    )
    if not 0 < len(prefix) < len(run.records):
        return None
    names = [
        name
        for name in run.systems
        if all(name in record.entries for record in prefix)
        and summarize_calls(prefix, [name]).fallback_rate < 1
    ]
    return summarize_slice(prefix, names, run.baseline, run.headline.name)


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
