"""What a deadline or a routing rule would do to a system, computed from its recorded queries."""

import math
from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, Context, Decimal
from typing import TYPE_CHECKING, Annotated, Literal

from harness._utils.formatting import normalize_query
from harness.analysis.fields import Direction, GainInterval, Loss, Neutral, SummaryModel
from harness.analysis.records import QueryRecord, Run, select_run_records
from harness.rankers.settings import CANDIDATES
from harness.statistics.descriptive import compute_t_interval

if TYPE_CHECKING:
    from harness.statistics.descriptive import Floats

Signal = Literal["score_margin", "query_words", "head_query"]
_Quality = Annotated[float, Direction.HIGHER_IS_BETTER]
_Share = Annotated[float, Direction.NEUTRAL]
_LATENCY_PERCENTILES = (10, 25, 50, 75, 90, 95, 100)
_TWO_DIGITS = Context(prec=2, rounding=ROUND_CEILING)
_MIN_QUERIES = 20
_TARGET_SHARES = (0.1, 0.25, 0.5, 0.75)


class DeadlinePoint(SummaryModel):
    deadline_ms: Annotated[float, Direction.NEUTRAL]
    """A deadline, from the 10th percentile of latency to the maximum or the system's own
    deadline."""
    late_rate: Annotated[float, Direction.LOWER_IS_BETTER]
    """The share of queries that would exceed `deadline_ms`."""
    value: _Quality
    """The headline metric, if a late query gets the order of the last stage that finished in
    time."""
    delta: _Quality
    """The gain over the first stage."""
    ci95: GainInterval
    """The 95% interval of `delta`."""


class RoutingPoint(SummaryModel):
    """The rule is fitted on all queries. The other fields are measured on held-out queries.

    The curve needs 20 queries and a system without `when`. Its intervals do not account for
    picking the best rule.
    """

    signal: Signal
    """`score_margin` is the first stage's best score minus its second, `query_words` the query's
    length, and `head_query` 1 if its `traffic` field is `head` and 0 if `tail`."""
    operator: Literal["<=", ">="]
    """A query is reranked if its `signal` has this relation to `threshold`."""
    threshold: Annotated[float, Direction.NEUTRAL]
    """The value that `signal` is compared with."""
    share: _Share
    """The share of queries that the rule reranks."""
    value: _Quality
    """The headline metric."""
    cost_per_1000_usd: Loss
    """The cost of 1,000 queries under the rule."""
    random_value: _Quality
    """The expected headline metric if the same share is chosen at random."""
    random_cost_per_1000_usd: Loss
    """The cost of 1,000 queries if the same share is chosen at random."""
    ci95: GainInterval
    """The 95% interval of `value` minus `random_value`."""

    @property
    def advantage(self) -> float:
        return self.value - self.random_value


class ServingSummary(SummaryModel):
    deadline_ms: Neutral
    """The system's own deadline."""
    late_rate: Annotated[float, Direction.LOWER_IS_BETTER]
    """The share of queries that exceeded `deadline_ms`."""
    routed_rate: _Share
    """The share of queries for which `when` was true."""
    unrouted_value: _Quality
    """The headline metric of the order that the system is given."""
    deadline_curve: list[DeadlinePoint]
    """Quality under other deadlines."""
    routing_curve: list[RoutingPoint]
    """Quality and cost if only some queries are reranked."""


def summarize_serving(name: str, run: Run) -> ServingSummary | None:
    """Returns None unless the system reranks with a model, or has `deadline_ms` or `when`.

    Args:
        name: The system.
        run: The run on the queries on which it was scored.
    """
    import numpy as np

    system, headline = run.systems[name], run.headline.name
    entries = [record.entries[name] for record in select_run_records(run.records, name)]
    if not (system.after and entries and all(headline in entry.metrics for entry in entries)):
        return None
    table = run.tables[name]
    deadline_ms, has_predicate = table.get("deadline_ms"), "when" in table
    has_model = "models" in system.metadata or any(entry.ranking.calls for entry in entries)
    if not (has_model or deadline_ms or has_predicate):
        return None
    return ServingSummary(
        deadline_ms=deadline_ms,
        late_rate=sum(entry.ranking.is_late for entry in entries) / len(entries),
        routed_rate=sum(not entry.ranking.is_skipped for entry in entries) / len(entries),
        unrouted_value=float(
            np.mean([r.entries[system.after].metrics[headline] for r in run.records])
        ),
        deadline_curve=_compute_deadline_curve(name, run, deadline_ms),
        # With a predicate, the gain of the skipped queries was never measured.
        routing_curve=[] if has_predicate else compute_routing_curve(name, run),
    )


def _compute_deadline_curve(name: str, run: Run, limit_ms: float | None) -> list[DeadlinePoint]:
    """The curve ends at `limit_ms`, the system's own deadline: later orders were discarded."""
    import numpy as np

    headline = run.headline.name
    earlier = run.list_input_chain(name)[1:][::-1]  # first to last
    entries = [record.entries[name] for record in run.records]
    latencies = np.array([entry.latency_ms for entry in entries], float)
    is_run = np.array([not entry.is_omitted for entry in entries])
    if np.isnan(latencies[is_run]).any() or not latencies[is_run].any():
        return []
    values = np.array([entry.metrics[headline] for entry in entries])
    earlier_values = np.array(
        [[r.entries[s].metrics[headline] for r in run.records] for s in earlier]
    )
    earlier_latencies = np.array(
        [[r.entries[s].latency_ms for r in run.records] for s in earlier], float
    )
    was_late = np.array([entry.ranking.is_late for entry in entries])
    percentiles = np.percentile(latencies[is_run], _LATENCY_PERCENTILES, method="inverted_cdf")
    deadlines = {float(_TWO_DIGITS.plus(Decimal(str(ms)))) for ms in percentiles if ms}
    if limit_ms:
        deadlines = {ms for ms in deadlines if ms < limit_ms} | {limit_ms}
    points = []
    for deadline_ms in sorted(deadlines):
        is_late = was_late | (latencies > deadline_ms)
        fallback_values = earlier_values[0]
        for stage_values, stage_ms in zip(earlier_values, earlier_latencies, strict=True):
            fallback_values = np.where(stage_ms <= deadline_ms, stage_values, fallback_values)
        served_values = np.where(is_late, fallback_values, values)
        gains = served_values - earlier_values[0]
        points.append(
            DeadlinePoint(
                deadline_ms=deadline_ms,
                late_rate=is_late[is_run].mean(),
                value=served_values.mean(),
                delta=gains.mean(),
                ci95=compute_t_interval(gains),
            )
        )
    return points


def compute_routing_curve(name: str, run: Run) -> list[RoutingPoint]:
    """A query that is not routed has the quality and the cost of the system's previous stage.

    Args:
        name: A system that reranks.
        run: The run on the queries on which it was scored.
    """
    import numpy as np

    from harness.statistics.cutoff import assign_folds
    from harness.statistics.routing import (
        Rule,
        compute_advantage_interval,
        fit_rule,
        route_held_out,
    )

    texts = [normalize_query(record.text or record.id) for record in run.records]
    if len(set(texts)) < _MIN_QUERIES:
        return []
    headline, after = run.headline.name, run.systems[name].after or CANDIDATES
    entries = [record.entries[name] for record in run.records]
    base_values = np.array([record.entries[after].metrics[headline] for record in run.records])
    gains = np.array([entry.metrics[headline] for entry in entries]) - base_values
    total_costs = np.array([entry.cost_usd for entry in entries], float)  # NaN if unknown
    stage_costs = np.array([entry.ranking.cost_usd for entry in entries], float)
    folds = assign_folds(texts, run.seed, "routing")

    def compute_cost(is_routed: np.ndarray | float) -> float | None:
        costs = total_costs - stage_costs + is_routed * stage_costs
        cost = 1000 * float(np.mean(costs[[not entry.is_omitted for entry in entries]]))
        return None if math.isnan(cost) else cost

    points: dict[tuple[Signal, Rule], RoutingPoint] = {}
    for signal, signals in _iter_signals(run.records):
        for target_share in _TARGET_SHARES:
            rule = fit_rule(signals, gains, target_share)
            is_routed = route_held_out(signals, gains, folds, target_share)
            share = float(is_routed.mean())
            if (signal, rule) not in points and 0 < share < 1:
                points[signal, rule] = RoutingPoint(
                    signal=signal,
                    operator="<=" if rule.sign > 0 else ">=",
                    threshold=rule.threshold,
                    share=share,
                    value=np.mean(base_values + is_routed * gains),
                    cost_per_1000_usd=compute_cost(is_routed),
                    random_value=np.mean(base_values + share * gains),
                    random_cost_per_1000_usd=compute_cost(share),
                    ci95=compute_advantage_interval(is_routed, gains),
                )
    return sorted(points.values(), key=lambda point: (point.signal, point.share))


def _iter_signals(records: Sequence[QueryRecord]) -> Iterator[tuple[Signal, Floats]]:
    """The signals that are known for every query, and are not constant."""
    import numpy as np

    from harness.clicks.manifest import TRAFFIC_FIELD

    is_head = {"head": 1, "tail": 0}
    columns: dict[Signal, list[float | None]] = {
        "score_margin": [_get_score_margin(record) for record in records],
        "query_words": [len(record.text.split()) for record in records],
        "head_query": [is_head.get(r.fields.get(TRAFFIC_FIELD, "").lower()) for r in records],
    }
    for signal, column in columns.items():
        signals = np.array(column, float)
        if np.isfinite(signals).all() and np.ptp(signals):
            yield signal, signals


def _get_score_margin(record: QueryRecord) -> float | None:
    """The first stage's best score minus its second; 0 with fewer than two candidates."""
    ranking = record.entries[CANDIDATES].ranking
    if len(ranking.order) < 2:
        return 0
    best, second = (ranking.scores or (None, None))[:2]
    return None if best is None or second is None else best - second
