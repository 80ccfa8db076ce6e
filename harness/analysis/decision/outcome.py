"""Adds the decision, the choice and the course of early stopping to a summary."""

import math
from dataclasses import asdict

from harness.analysis.decision.assessment import (
    Assessment,
    Requirement,
    apply_live_rates,
    assess_run,
    compute_query_cost,
)
from harness.analysis.decision.rules import Compliance, Contender, is_cheaper
from harness.analysis.decision.verdict import (
    explain_unmeasured,
    get_interval,
    iter_reasons,
    qualify_verdict,
    write_verdict,
)
from harness.analysis.evidence import Evidence
from harness.analysis.records import RaceMetadata
from harness.analysis.summary import Choice, Decision, EarlyStoppingSummary, LookSummary, Summary
from harness.analysis.system import SystemDecision


def add_decision(summary: Summary, evidence: Evidence) -> Assessment | None:
    """Sets the decisions and the verdict of `summary`, which must have its gates and its
    comparisons with the baseline. Returns None if the run supports no decision."""
    can_decide = summary.complete and summary.systems[summary.baseline].is_scored
    is_measured = summary.labels.can_compare
    live = apply_live_rates(summary, evidence.run)
    assessment = assess_run(live, evidence) if can_decide and is_measured else None
    for name, system in summary.systems.items():
        system.decision = live.systems[name].decision = _decide_system(name, live, assessment)
    decision = summary.decision = _decide_run(summary, assessment)
    if summary.complete and not is_measured:
        decision.outcome, summary.verdict = "not_measured", explain_unmeasured(summary)
    else:
        verdict = write_verdict(live, decision, assessment)
        summary.verdict = qualify_verdict(verdict, summary) if assessment else verdict
    decision.reasons = summary.verdict[1:]
    return assessment


def choose_system(summary: Summary, assessment: Assessment | None) -> Choice | None:
    """Chooses among the baseline and the systems that meet their gates and constraints."""
    if not (assessment and summary.decision):
        return None
    failed = {
        n for n, item in assessment.contenders.items() if item.compliance <= Compliance.UNMEASURED
    }
    names = [name for name in summary.scored_systems if name not in failed]
    costs = assessment.costs
    names.sort(key=costs.__getitem__)
    gains = {
        n: assessment.evidence.compare_systems(n, summary.baseline).estimate.mean for n in names
    }
    is_audited = summary.labels.source == "audited"  # the scores themselves stay model-labelled
    best = max(names, key=gains.__getitem__ if is_audited else summary.get_headline_value)
    cheaper = (name for name in names if is_cheaper(costs[name], costs[best]))
    cheapest = next((name for name in cheaper if assessment.is_equivalence_shown(name, best)), best)
    if summary.decision.outcome != "inconclusive":
        cheapest = summary.decision.system or summary.baseline
    leads = {name: assessment.evidence.compare_systems(best, name) for name in names}
    undistinguished = [
        name for name, lead in leads.items() if lead.estimate.compute_bound(-1, lead.alpha) <= 0
    ]
    return Choice(best=best, cheapest_as_good=cheapest, not_told_from_best=undistinguished)


def _decide_system(
    name: str, summary: Summary, assessment: Assessment | None
) -> SystemDecision | None:
    system = summary.systems[name]
    if name == summary.baseline:
        return None
    if system.status == "no valid reply":
        reason = f"it gave no valid reply ({system.cause})"
        return SystemDecision(outcome="reject", interval=None, reasons=[reason])
    if not assessment:
        reason = "the baseline gave no valid reply" if summary.complete else "the run is incomplete"
        if summary.complete and not summary.labels.can_compare:
            reason = summary.labels.problem or "quality was not measured"
        return SystemDecision(outcome="inconclusive", interval=None, reasons=[reason])
    contender = assessment.contenders[name]
    return SystemDecision(
        outcome=contender.outcome,
        interval=get_interval(contender.gain),
        reasons=list(iter_reasons(contender, assessment, summary)),
    )


def _decide_run(summary: Summary, assessment: Assessment | None) -> Decision:
    decision = Decision(
        outcome="inconclusive",
        system=None,
        provisional=bool(summary.provisional_cause),
        reasons=[],
    )
    if not assessment:
        return decision
    if (recommended := assessment.recommended) and (best := assessment.best):
        decision.outcome, decision.system = "ship", recommended.name
        if recommended is not best:
            is_shown = assessment.is_equivalence_shown(recommended.name, best.name)
            decision.equivalence = "shown" if is_shown else "estimated"
    elif all(item.outcome == "reject" for item in assessment.contenders.values()):
        decision.outcome = "keep_baseline"
    else:
        decision.queries_needed, decision.cost_needed_usd = _estimate_needs(summary, assessment)
    return decision


def _estimate_needs(summary: Summary, assessment: Assessment) -> tuple[int | None, float | None]:
    """The fewest queries with which a system would ship, and the cost of the additional ones.
    Both are None where more queries cannot help."""
    if not assessment.fewest_queries:
        return None, None
    count, system_name = assessment.fewest_queries
    if summary.labels.source == "audited":  # the count is of audited queries, which people grade
        return count, None
    names = [summary.baseline, system_name]
    cost_usd = (
        sum(compute_query_cost(name, summary) for name in names) * (count - summary.queries) / 1000
    )
    if judge := summary.labels.judge:
        judge_usd = math.inf if judge.cost_usd is None else judge.cost_usd
        cost_usd += judge_usd * (count - summary.queries) / summary.queries
    return count, cost_usd if cost_usd < math.inf else None


def add_early_stopping(summary: Summary, assessment: Assessment | None, race: RaceMetadata) -> None:
    """Marks the systems that early stopping dropped, and skips their gates."""
    total_queries = race.look_sizes[-1]
    summary.early_stopping = EarlyStoppingSummary(
        settled=bool(assessment and assessment.is_settled),
        total_queries=total_queries,
        evaluations=race.evaluations,
        saved_calls=race.saved_calls if assessment else 0,
        saved_usd=race.saved_usd if assessment else 0,
        looks=[LookSummary(**asdict(look)) for look in race.looks],
    )
    if not assessment:  # the run is incomplete: those that are behind had been dropped before
        for system in summary.scored_systems.values():
            if system.queries != summary.queries:
                system.status = "eliminated"
        return
    eliminated = {
        name: contender
        for name, contender in assessment.contenders.items()
        if contender.outcome == "reject" and contender.query_count < total_queries
    }
    skipped = [
        requirement.result
        for name, contender in eliminated.items()
        for requirement in assessment.requirements[name]
        if not (requirement.setting or _must_report_gate(requirement, contender, assessment))
    ]
    summary.gates = [result for result in summary.gates if result not in skipped]
    summary.skipped_gates = list(dict.fromkeys(f"{r.system}: {r.value}" for r in skipped))
    for name in eliminated:
        summary.systems[name].status = "eliminated"


def _must_report_gate(
    requirement: Requirement, contender: Contender, assessment: Assessment
) -> bool:
    """A regression must fail the job, also when it is large enough to eliminate the system. Only
    one that lost to a system that ships may fail a bound unreported."""
    result = requirement.result
    if result.earlier is not None and not result.passed:
        return True
    is_displaced = contender.rejection and assessment.recommended
    return requirement.compliance == Compliance.FAILS and not is_displaced
