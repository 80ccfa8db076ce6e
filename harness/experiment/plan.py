"""The result of a dry run."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.backends.session import CallPlan, PlannedCalls
from harness.experiment.config import Experiment
from harness.experiment.evaluator import BatchEvaluator
from harness.experiment.generation import GENERATOR_CONTEXT
from harness.labeling.judge import JUDGE_CONTEXT
from harness.probes.adversarial import WRITER_CONTEXT
from harness.rankers.settings import CANDIDATES

_SYSTEM_PHASES = "clean", "order", "adversarial"


@dataclass
class BatchPlan:
    """What the backends with `batch = true` would send."""

    saving_usd: float
    reservation_usd: float
    rounds: dict[str, int]  # by system, for its longest query
    sliding_systems: list[str]


@dataclass
class Plan:
    """What a run would send."""

    parts: dict[tuple[str, str], PlannedCalls]
    """By system and `queries`, `clean`, `order`, `adversarial`, `paraphrases` or `labels`: `calls`,
    `stored`, `input_tokens`, `output_tokens` and `cost_usd`."""
    queries: int
    """The number of queries."""
    cap_usd: float
    """The spend cap."""
    unpriced_tokens: int  # for remote backends whose price is unknown
    max_unpriced_tokens: int
    early_stopping: bool
    batch: BatchPlan
    restricting_fields: list[str]
    has_searched: bool = False  # the dry run queried a search engine for the candidates


async def plan_remaining_pools(evaluator: BatchEvaluator) -> None:
    """Plans for the worst case, in which each system that was not run pools only new documents."""
    depth, pools = evaluator.run.pool_depth, {}
    for record in evaluator.records.values():
        pooled, skipped_count = set(record.list_pool(depth)), len(evaluator.graph.nodes)
        skipped_count -= len(record.entries)
        others = [d for d in record.entries[CANDIDATES].ranking.order if d not in pooled]
        pools[record.id] = others[: skipped_count * depth]
    await evaluator.label_source.label_documents(pools)


def create_plan(calls: CallPlan, evaluator: BatchEvaluator, experiment: Experiment) -> Plan:
    keys = [(GENERATOR_CONTEXT.system, GENERATOR_CONTEXT.phase)]
    keys += [
        (name, phase)
        for name, node in evaluator.graph.nodes.items()
        for phase in _SYSTEM_PHASES
        if (name, phase) in calls.parts
        # A function is not called, so only a declared cost is known.
        and (not node.component.calls_function or calls.parts[name, phase].cost_usd)
    ]
    keys += [(context.system, context.phase) for context in (JUDGE_CONTEXT, WRITER_CONTEXT)]
    limits = experiment.limits
    return Plan(
        {key: calls.parts[key] for key in keys if key in calls.parts},
        len(evaluator.dataset.queries),
        limits.cap_usd,
        calls.unpriced_tokens,
        limits.max_unpriced_tokens,
        experiment.decision.early_stopping,
        _create_batch_plan(calls, evaluator, experiment),
        evaluator.dataset.corpus.rules.list_restricting_fields(),
    )


def merge_plans(plans_by_prefix: Mapping[str, Plan]) -> Plan:
    """Adds up the plans of several datasets. Each key is prepended to its system names."""
    plans, items = plans_by_prefix.values(), plans_by_prefix.items()
    first = next(iter(plans))  # all datasets share [limits] and [decision]
    return Plan(
        parts={
            (p + n, phase): calls for p, plan in items for (n, phase), calls in plan.parts.items()
        },
        queries=sum(plan.queries for plan in plans),
        cap_usd=first.cap_usd,
        unpriced_tokens=sum(plan.unpriced_tokens for plan in plans),
        max_unpriced_tokens=first.max_unpriced_tokens,
        early_stopping=first.early_stopping,
        batch=BatchPlan(
            sum(plan.batch.saving_usd for plan in plans),
            sum(plan.batch.reservation_usd for plan in plans),
            {p + name: count for p, plan in items for name, count in plan.batch.rounds.items()},
            [prefix + name for prefix, plan in items for name in plan.batch.sliding_systems],
        ),
        restricting_fields=[p + name for p, plan in items for name in plan.restricting_fields],
        has_searched=any(plan.has_searched for plan in plans),
    )


def _create_batch_plan(
    calls: CallPlan, evaluator: BatchEvaluator, experiment: Experiment
) -> BatchPlan:
    rounds = {
        name: max((ranking.rounds for ranking in node.rankings.values()), default=0)
        for name, node in evaluator.graph.nodes.items()
        if node.client and node.client.connection.is_batch
    }
    for (name, phase), planned in calls.parts.items():
        if planned.is_batch and phase not in _SYSTEM_PHASES:
            rounds.setdefault(name, 1)
    senders = {name for (name, _), planned in calls.parts.items() if planned.calls}
    rounds = {name: count for name, count in rounds.items() if name in senders}
    sliding_systems = [
        name for name in rounds if getattr(experiment.nodes.get(name), "strategy", "") == "sliding"
    ]
    return BatchPlan(calls.batch_saving_usd, calls.batch_reservation_usd, rounds, sliding_systems)
