"""Which queries are evaluated next, on which systems, and when the probes follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from harness._utils.formatting import format_names
from harness._utils.hashing import shuffle_by_id
from harness.analysis.earlier import PreviousRun
from harness.analysis.records import Look, QueryRecord, RaceMetadata, Run, parse_frequencies
from harness.analysis.summarize import summarize_look
from harness.analysis.summary import Summary
from harness.backends.budget import Spending
from harness.data.queries import Query
from harness.experiment.config import Experiment
from harness.experiment.evaluator import BatchEvaluator, EvaluationBatch, SchedulingPolicy
from harness.experiment.probing import ProbeRunner
from harness.labeling.audit import order_audit_first
from harness.rankers.ranking import sum_known
from harness.rankers.settings import CANDIDATES
from harness.statistics.descriptive import FIRST_LOOK_SIZE, plan_looks

_BUDGET_SHARE = 0.8  # of what remains, that the next batch is expected to spend


@dataclass
class SingleBatchPolicy:
    queries: Sequence[Query]
    remaining_systems: list[str]

    def select_next_batch(self, records: Sequence[QueryRecord]) -> EvaluationBatch | None:
        return None if records else EvaluationBatch(self.queries, self.remaining_systems)


@dataclass
class BudgetPolicy:
    """Evaluates every query, in batches that the remaining budget should cover. If the cap is
    reached, all systems have then finished nearly the same prefix of `queries`."""

    queries: Sequence[Query]  # in the seeded order
    remaining_systems: list[str]
    spending: Spending
    first_size: int

    def select_next_batch(self, records: Sequence[QueryRecord]) -> EvaluationBatch | None:
        start = len(records)
        if start == len(self.queries):
            return None
        size = self._estimate_affordable_count(start) if start else self.first_size
        return EvaluationBatch(self.queries[start : start + size], self.remaining_systems)

    def _estimate_affordable_count(self, evaluated_count: int) -> int:
        counts = [float(len(self.queries))]
        for budget in (self.spending.usd, self.spending.tokens):
            used = budget.spent + budget.unconfirmed
            if not budget.is_exhausted:
                # Stored calls cost nothing, so they say nothing about the queries to come.
                affordable = _BUDGET_SHARE * (budget.limit - used) / used if used else counts[0]
                counts.append(affordable * evaluated_count)
        return max(1, int(min(counts)))


_FIRST_BATCH_JOB_SHARE = 0.2  # of the queries, where each look waits for a provider's batch job


class RacingPolicy:
    def __init__(self, evaluator: BatchEvaluator, summarize: Callable[[], Summary]) -> None:
        """`summarize` gives the summary of the records so far, which holds the decision."""
        self._evaluator, self._summarize = evaluator, summarize
        run = evaluator.run
        self._queries = order_audit_first(evaluator.dataset.answerable_queries, run.audit, run.seed)
        # Every system ranks the audit's queries, so the first look covers them.
        min_size = min(run.audit_size, len(self._queries))
        look_sizes = sorted({max(size, min_size) for size in self._plan_looks()})
        self._set_race(RaceMetadata(look_sizes))
        self._progress_label = ""
        self.remaining_systems = list(evaluator.graph.nodes)
        # A judge grades what the systems return, a cut-off needs every query's scores, and a
        # feed's coverage and diversity depend on the order of unlabelled items.
        needs_every_call = run.judge or run.feed or run.cutoff
        self._omitting_systems = set(() if needs_every_call else evaluator.graph.nodes)

    def select_next_batch(self, records: Sequence[QueryRecord]) -> EvaluationBatch | None:
        look_sizes = self._race.look_sizes
        if not records:
            return self._create_batch(look_sizes[0])
        self._record_savings()
        summary = self._summarize()
        self.remaining_systems = list(summary.scored_systems) if summary.complete else []
        contenders = [name for name in self.remaining_systems if name != summary.baseline]
        looks = [look for look in self._race.looks if look.queries < len(records)]
        self._set_race(replace(self._race, looks=[*looks, Look(len(records), contenders)]))
        is_behind = any(summary.systems[n].queries != len(records) for n in self.remaining_systems)
        has_omitted_queries = self._stop_omitting(summary)
        if is_behind or has_omitted_queries:  # those systems catch up first
            return self._create_batch(len(records))
        is_settled = summary.early_stopping and summary.early_stopping.settled
        is_settled = is_settled and not self._can_traffic_reverse(summary, len(records))
        can_continue = summary.complete and summary.labels.can_compare
        if is_settled or not can_continue or len(records) == look_sizes[-1]:
            self._show_progress("", 0)
            return None
        return self._create_batch(next(size for size in look_sizes if size > len(records)))

    def _set_race(self, race: RaceMetadata) -> None:
        self._race = race
        self._evaluator.run = replace(self._evaluator.run, race=race)

    def _stop_omitting(self, summary: Summary) -> bool:
        """An unjudged document may be relevant, so a comparison that such documents could reverse
        needs every query. Returns whether that adds queries to rank."""
        reversible = [
            name
            for name in self.remaining_systems
            if (gain := summary.systems[name].versus_baseline) and gain.unjudged_could_reverse
        ]
        if not reversible:
            return False
        names = self._evaluator.graph.add_dependencies([*reversible, summary.baseline])
        self._omitting_systems -= names
        return any(self._evaluator.omitted_ids[name] for name in names)

    def _can_traffic_reverse(self, summary: Summary, query_count: int) -> bool:
        """Whether a total loss on one remaining query would make a `weighted_delta` negative."""
        weights = parse_frequencies([query.fields for query in self._queries])
        if not (remaining_weights := weights[query_count:]):
            return False
        min_gain = max(remaining_weights) / (sum(weights[:query_count]) or 1)
        comparisons = (summary.systems[name].versus_baseline for name in self.remaining_systems)
        return any((c.weighted_delta or c.delta) < min_gain for c in comparisons if c)

    def _create_batch(self, size: int) -> EvaluationBatch:
        baseline = self._evaluator.run.baseline
        contenders = [name for name in self.remaining_systems if name != baseline]
        label = f"{len(contenders)} remaining: {format_names(contenders)}"
        self._show_progress(label, len(self._evaluator.records))
        return EvaluationBatch(self._queries[:size], self.remaining_systems, self._omitting_systems)

    def _show_progress(self, label: str, completed_count: int) -> None:
        report_progress, total = self._evaluator.dispatcher.report_progress, len(self._queries)
        if self._progress_label not in ("", label):
            report_progress(self._progress_label, total, total)  # which removes its bar
        if label:
            report_progress(label, completed_count, total)
        self._progress_label = label

    def _plan_looks(self) -> list[int]:
        connections, total = self._evaluator.list_connections(), len(self._queries)
        if any(connection.is_batch for connection in connections):
            first_size = max(FIRST_LOOK_SIZE, round(total * _FIRST_BATCH_JOB_SHARE))
            return [first_size, total] if 2 * first_size <= total else [total]
        # Each batch is a multiple of the concurrency, so that the slots stay full.
        return plan_looks(total, max((c.concurrency for c in connections), default=1))

    def _record_savings(self) -> None:
        """Extrapolates each system's mean calls and cost to the queries that it did not rank."""
        count, calls, costs = 0, 0.0, []
        for node in self._evaluator.graph.nodes.values():
            query_ids = {q.id for q in self._queries} - self._evaluator.omitted_ids[node.name]
            rankings = [r for query_id, r in node.rankings.items() if query_id in query_ids]
            count += len(rankings) * (node.name != CANDIDATES)
            factor = len(self._queries) / len(rankings) - 1 if rankings else 0
            calls += factor * sum(len(ranking.calls) for ranking in rankings)
            cost_usd = sum_known([ranking.cost_usd for ranking in rankings])
            if factor and (cost_usd is not None or node.client):
                costs.append(None if cost_usd is None else factor * cost_usd)
        race = replace(self._race, evaluations=count, saved_calls=round(calls))
        self._set_race(replace(race, saved_usd=sum_known(costs)))


async def run_evaluation(
    experiment: Experiment,
    evaluator: BatchEvaluator,
    policy: SchedulingPolicy,
    *,
    is_dry_run: bool = False,
) -> None:
    """A probe can fail a leader's gate, which gives the policy more to do."""
    probed_systems: list[str] = []
    await evaluator.run_policy(policy)
    while systems := [name for name in policy.remaining_systems if name not in probed_systems]:
        await ProbeRunner(experiment, evaluator, is_dry_run).run_probes(systems)
        probed_systems += systems
        await evaluator.run_policy(policy)


@dataclass
class RunDriver:
    experiment: Experiment
    evaluator: BatchEvaluator
    spending: Spending
    previous: PreviousRun | None

    async def evaluate_systems(self) -> None:
        await run_evaluation(self.experiment, self.evaluator, self._select_policy())

    def _summarize_look(self) -> Summary:
        return summarize_look(self.get_run(), self.experiment.gates, self.previous)

    def get_run(self) -> Run:
        """The run with its systems, spend and records so far."""
        graph, spending = self.evaluator.graph, self.spending
        return replace(
            self.evaluator.get_run(),
            systems={name: graph.describe_system(name) for name in graph.nodes},
            spent_usd=spending.usd.spent,
            unpriced_calls=spending.unpriced_calls,
            unconfirmed_usd=spending.usd.unconfirmed,
            is_cap_reached=spending.usd.is_exhausted or spending.tokens.is_exhausted,
        )

    def _select_policy(self) -> SchedulingPolicy:
        evaluator = self.evaluator
        if self.experiment.decision.early_stopping and evaluator.run.has_labels:
            return RacingPolicy(evaluator, self._summarize_look)
        queries, systems = evaluator.dataset.answerable_queries, list(evaluator.graph.nodes)
        connections = evaluator.list_connections()
        capped = [c for c in connections if (c.price or c.is_remote) and not c.is_simulated]
        if not capped or any(connection.is_batch for connection in connections):
            return SingleBatchPolicy(queries, systems)
        first_size = max(connection.concurrency for connection in capped)
        ordered = shuffle_by_id(queries, evaluator.run.seed)
        return BudgetPolicy(ordered, systems, self.spending, first_size)
