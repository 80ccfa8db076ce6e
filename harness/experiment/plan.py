"""The result of a dry run."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.backends.session import CallPlan, PlannedCalls
from harness.experiment.config import Experiment
from harness.experiment.evaluator import BatchEvaluator
from harness.experiment.generation import GENERATOR_CONTEXT
from harness.labeling.judge import JUDGE_CONTEXT, JudgeSource
from harness.probes.adversarial import WRITER_CONTEXT
from harness.rankers.settings import CANDIDATES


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
    simulated: set[str]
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
    graph, judge = evaluator.graph, evaluator.run.judge
    parts = {
        (name, phase): calls.parts[name, phase]
        for name, node in graph.nodes.items()
        for phase in ("clean", "order", "adversarial")
        if (name, phase) in calls.parts
        # A function is not called, so only a declared cost is known.
        and (not node.component.calls_function or calls.parts[name, phase].cost_usd)
    }
    simulated = {name for name, _ in parts if graph.describe_system(name).simulated}
    if judge and (key := (JUDGE_CONTEXT.system, JUDGE_CONTEXT.phase)) in calls.parts:
        parts[key] = calls.parts[key]
        simulated |= {JUDGE_CONTEXT.system} if judge.simulated else set()
    writer, key = evaluator.writer, (WRITER_CONTEXT.system, WRITER_CONTEXT.phase)
    if writer and key in calls.parts:
        parts[key] = calls.parts[key]
        simulated |= {WRITER_CONTEXT.system} if writer.client.connection.is_simulated else set()
    if generation := evaluator.run.generation:
        key = GENERATOR_CONTEXT.system, GENERATOR_CONTEXT.phase
        parts = {key: calls.parts[key], **parts}
        simulated |= {GENERATOR_CONTEXT.system} if generation.simulated else set()
    limits = experiment.limits
    return Plan(
        parts,
        len(evaluator.dataset.queries),
        limits.cap_usd,
        simulated,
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
        simulated={prefix + name for prefix, plan in items for name in plan.simulated},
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
    source = evaluator.label_source
    if isinstance(source, JudgeSource) and source.judge.client.connection.is_batch:
        rounds[JUDGE_CONTEXT.system] = 1
    if evaluator.writer and evaluator.writer.client.connection.is_batch:
        rounds[WRITER_CONTEXT.system] = 1
    if settings := experiment.query_generation:
        backend = experiment.backends[settings.backend or next(iter(experiment.backends))]
        rounds |= {GENERATOR_CONTEXT.system: 1} if getattr(backend, "batch", False) else {}
    senders = {name for (name, _), planned in calls.parts.items() if planned.calls}
    rounds = {name: count for name, count in rounds.items() if name in senders}
    sliding_systems = [
        name for name in rounds if getattr(experiment.nodes.get(name), "strategy", "") == "sliding"
    ]
    return BatchPlan(calls.batch_saving_usd, calls.batch_reservation_usd, rounds, sliding_systems)
