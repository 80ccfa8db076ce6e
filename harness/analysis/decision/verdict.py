"""The decision in words: one sentence and at most four reasons, and each system's reasons."""

import math
from collections.abc import Iterator
from itertools import islice

from harness._utils.formatting import (
    format_approximate,
    format_count,
    format_duration,
    format_names,
    format_percent,
    format_ratio,
    format_usd,
)
from harness.analysis.decision.assessment import Assessment, Requirement, compute_query_cost
from harness.analysis.decision.rules import Compliance, Contender, Rejection
from harness.analysis.diagnosis import DepthSummary
from harness.analysis.notes import NOTABLE_RATIO
from harness.analysis.records import CutoffSettings, QueryRecord, get_metric_values
from harness.analysis.summary import UNCONFIRMED, Decision, Summary
from harness.analysis.system import SUBJECT_KINDS
from harness.analysis.warnings import iter_warnings
from harness.rankers.settings import CANDIDATES
from harness.statistics.descriptive import compute_mean
from harness.statistics.paired import Difference

_MAX_REASONS = 4
CONSTRAINT_FORMATS = {
    "max_p95_ms": ("p95 latency", format_duration),
    "max_cost_per_1000_usd": ("cost per 1,000 queries", format_usd),
    "max_fallback_query_rate": ("share of queries that fell back", format_percent),
}
_SCORE_TOLERANCE = 0.0005  # scores are displayed with three decimals


def write_verdict(summary: Summary, decision: Decision, assessment: Assessment | None) -> list[str]:
    """Returns the verdict's sentences. `summary` must have each system's decision."""
    baseline = get_prose_label(summary.baseline, summary)
    if not summary.complete:
        return [
            "No decision: this run is incomplete.",
            f"Cause: {summary.causes[0]}.",
            "Finished calls are stored, so the same command resumes once that is fixed.",
        ]
    if not assessment:
        cause = summary.systems[summary.baseline].cause
        return [f"No decision: the baseline, {baseline}, gave no valid reply ({cause})."]
    if len(summary.systems) == 1:
        value = summary.get_headline_value(summary.baseline)
        return [f"Keep {baseline}.", f"No other system ran; its {summary.headline} is {value:.3f}."]
    opening = {
        "ship": f"Ship {get_prose_label(decision.system or summary.baseline, summary)}.",
        "keep_baseline": f"Keep the baseline, {baseline}.",
    }.get(
        decision.outcome, f"Inconclusive: no system is shown to be worth shipping over {baseline}."
    )
    names = _sort_by_relevance(summary, decision, assessment)
    warnings = _describe_warnings(summary, decision.system or _select_subject(names, summary))
    losers = [name for name in names if name != decision.system and name in assessment.contenders]
    losers.sort(key=lambda name: summary.systems[name].kind not in SUBJECT_KINDS)
    for iter_causes in (_iter_depth_warnings, _iter_truncation_warnings):
        warnings += islice(iter_causes(losers, summary, decision, assessment), 1)
    reasons = list(_iter_reasons(names, summary, decision, assessment))
    if cutoff := assessment.evidence.run.cutoff:
        subjects = [decision.system or _select_subject(names, summary), *names]
        warnings = _describe_context_cost(subjects, summary, cutoff) + warnings
    return [opening, *reasons[: max(1, _MAX_REASONS - len(warnings))], *warnings]


def _describe_context_cost(
    names: list[str], summary: Summary, settings: CutoffSettings
) -> list[str]:
    """Whether the first of `names` that has a cut-off pays for itself in shorter prompts."""
    cutoffs = {name: s.cutoff for name, s in summary.scored_systems.items() if s.cutoff}
    name = next((name for name in names if name in cutoffs), None)
    if name is None or summary.baseline not in cutoffs or settings.context_price is None:
        return []
    cutoff, reference = cutoffs[name], cutoffs[summary.baseline]
    if cutoff.tokens is None or reference.tokens is None:
        return ["context_price is not used, since the dataset has no corpus to count tokens in."]
    saving = (reference.tokens - cutoff.tokens) * settings.context_price / 1000
    cost = compute_query_cost(name, summary) - compute_query_cost(summary.baseline, summary)
    if not math.isfinite(cost):
        conclusion = "its own added cost is unknown"
    elif cutoff.rule == "own" and cutoff.recall < settings.min_recall:
        conclusion = f"its recall is below min_recall ({settings.min_recall:g})"
    elif cutoff.relevant_candidates < reference.relevant_candidates:
        conclusion = "it has fewer relevant candidates, so the recalls are not comparable"
    else:
        conclusion = (
            f"it costs {format_usd(abs(cost))} {'less' if cost < 0 else 'more'} to run, so it "
            f"{'pays' if saving > cost else 'does not pay'} for itself"
        )
    query_count = summary.systems[name].queries
    sample = f" (on {query_count:,} queries)" * (query_count != summary.queries)
    return [
        f"{get_prose_label(name, summary)} keeps {cutoff.tokens:,.0f} tokens a query at a recall "
        f"of {cutoff.recall:.2f}{sample}, against {reference.tokens:,.0f} at "
        f"{reference.recall:.2f} for "
        f"{get_prose_label(summary.baseline, summary)}. That {'adds' if saving < 0 else 'saves'} "
        f"{format_usd(abs(saving))} of context per 1,000 queries; {conclusion}."
    ]


def _iter_reasons(
    names: list[str], summary: Summary, decision: Decision, assessment: Assessment
) -> Iterator[str]:
    leader, subject = names[0], _select_subject(names, summary)
    outcome = _describe_outcome(leader, summary, assessment)
    nearest = assessment.contenders.get(leader)
    if not decision.system and nearest and nearest.gain.upper >= 0:  # a loss is no near miss
        shortfall = " and ".join(iter_shortfalls(nearest, assessment, summary.headline))
        outcome += f" It is the nearest miss{shortfall and ', by '}{shortfall}."
    yield outcome
    if decision.equivalence and assessment.best:
        yield _describe_equivalence(leader, assessment.best.name, decision, assessment, summary)
    elif decision.queries_needed and assessment.fewest_queries:
        count, name = assessment.fewest_queries
        query_count, cost = format_approximate(count), decision.cost_needed_usd
        cost_text = "an unknown cost" if cost is None else f"a further {format_usd(cost)}"
        effect = "would settle it" + ("" if name == leader else f" for {summary.get_label(name)}")
        if summary.labels.source == "audited":
            is_available = count <= summary.queries
            advice = "" if is_available else f": add queries, since the run has {summary.queries:,}"
            yield f"About {query_count} audited queries in all {effect}{advice}."
        else:
            yield f"About {query_count} queries in all {effect}, at {cost_text}."
    for requirement in assessment.requirements[summary.baseline]:
        if requirement.compliance == Compliance.FAILS and not decision.system:
            yield f"The baseline has a problem too: {describe_requirement(requirement)}."
            break
    # A reader will ask about the LLM, and about the highest score if that is not recommended.
    described = {leader, assessment.best.name if decision.equivalence and assessment.best else None}
    best = max(assessment.contenders.values(), key=lambda c: c.gain.estimate.mean, default=None)
    is_excluded = best and best.outcome != "ship" and not best.rejection
    others = [subject, best.name] if best and is_excluded else [subject]
    others += [name for name in names if not summary.systems[name].has_quality] + names
    others = [name for name in dict.fromkeys(others) if name not in described]
    for name in others[: 2 if is_excluded and subject != leader else 1]:
        yield _describe_outcome(name, summary, assessment, is_subject=name == subject)


def _describe_warnings(summary: Summary, name: str) -> list[str]:
    warnings = "; ".join(iter_warnings(summary, name)) if summary.systems[name].has_quality else ""
    return [f"Take care with {summary.get_label(name)}: {warnings}."] if warnings else []


def _iter_depth_warnings(
    losers: list[str], summary: Summary, decision: Decision, assessment: Assessment
) -> Iterator[str]:
    """Warns of each system that could not have won at its depth, whatever its order. A system is
    exempt if the run has its settings at a depth that suffices."""
    run, winner = assessment.evidence.run, decision.system or summary.baseline
    score = summary.get_headline_value(winner)
    required_score = score + (0 if decision.system else assessment.settings.min_gain)

    def find_limiting_depth(name: str) -> DepthSummary | None:
        source = summary.systems.get(run.systems[name].after or "")
        if not (source and source.depths and source.queries == summary.systems[winner].queries):
            return None
        max_depth = run.systems[name].depth or math.inf
        row = next((row for row in source.depths if row.depth >= max_depth), source.depths[-1])
        # If no depth could beat the baseline by `min_gain`, this depth did not decide.
        target = required_score if (source.ceiling or 0) > required_score else score
        return row if (row.ceiling or 0) < target - _SCORE_TOLERANCE else None

    for name in losers:
        variants = (n for n in run.systems if run.differ_only_in_depth(name, n))
        if run.has_pooled_labels:  # which give no ceiling
            max_depth = max(map(run.get_depth, variants))
            if decision.system and max_depth < run.get_depth(winner):
                yield (
                    f"Depth may have decided this: {summary.get_label(name)} reranks to a depth of "
                    f"{run.get_depth(name):,}, and {summary.get_label(winner)} to "
                    f"{run.get_depth(winner):,}. Try a larger depth."
                )
        elif (row := find_limiting_depth(name)) and all(map(find_limiting_depth, variants)):
            yield (
                f"Depth decided this: {summary.get_label(name)} reranks to a depth of "
                f"{row.depth:,}, whose ceiling is {row.ceiling:.3f}, and "
                f"{get_prose_label(winner, summary)} scores {score:.3f}. Try a larger depth."
            )


def _iter_truncation_warnings(
    names: list[str], summary: Summary, decision: Decision, assessment: Assessment
) -> Iterator[str]:
    """Warns of each system that lost, and may lose more than `min_gain` by truncation.

    The estimate assumes that a relevant document's evidence is equally likely at any position, and
    that the system would have scored 1 with it.
    """
    run, contenders = assessment.evidence.run, assessment.contenders
    losers = [n for n in names if contenders[n].rival or not contenders[n].has_shown_gain]
    tried_kinds = {s.kind for n, s in run.systems.items() if run.get_reading(n).passages != "first"}

    def list_shares(name: str, records: list[QueryRecord]) -> list[float]:
        return [max(r.entries[s].unread_share for s in run.get_stages(name)) for r in records]

    for name in [*losers, summary.baseline] if decision.system else losers:
        is_runner_up = name == summary.baseline or contenders[name].has_shown_gain
        winner = decision.system if is_runner_up else None
        records = run.select_queries(name, winner or name).records
        shares, values = (
            list_shares(name, records),
            get_metric_values(name, summary.headline, records),
        )
        max_loss = compute_mean(s * (1 - v) for s, v in zip(shares, values, strict=True)) or 0
        is_even = winner and sum(list_shares(winner, records)) >= sum(shares)
        is_tried = run.systems[name].kind in tried_kinds
        if max_loss > max(assessment.settings.min_gain, 0.01) and not (is_even or is_tried):
            unread_share = format_percent(compute_mean(filter(None, shares)))
            word_limit = min(run.get_reading(s).snippet_words for s in run.get_stages(name))
            yield (
                f"Truncation may have decided this: {summary.get_label(name)} did not read "
                f"{unread_share} of the relevant text in {sum(map(bool, shares)):,} of "
                f"{len(records):,} queries, with snippets of {word_limit:,} words. "
                'Try passages = "lexical", or a larger snippet_words.'
            )


def _select_subject(names: list[str], summary: Summary) -> str:
    """The question is about the LLM, so the best one is answered for even if it does not lead."""
    return next((name for name in names if summary.systems[name].kind in SUBJECT_KINDS), names[0])


def _sort_by_relevance(summary: Summary, decision: Decision, assessment: Assessment) -> list[str]:
    """The recommendation, those that can ship, those whose quality is not rejected and the rest;
    each by its distance from shipping, and then by the lower end of its gain."""

    def get_sort_key(name: str) -> tuple[int, float, float]:
        if (contender := assessment.contenders.get(name)) is None:
            return 3, 0, 0
        rank = 0 if contender.outcome == "ship" else 2 if contender.rejection else 1
        distance = sum(_iter_relative_shortfalls(contender, assessment))
        return -1 if name == decision.system else rank, distance, -contender.gain.lower

    return sorted((name for name in summary.systems if name != summary.baseline), key=get_sort_key)


def _describe_outcome(
    name: str, summary: Summary, assessment: Assessment, *, is_subject: bool = False
) -> str:
    system, label = summary.systems[name], summary.get_label(name)
    assert system.decision
    reason, recommended = system.decision.reasons[0], assessment.recommended
    earlier_stage = assessment.evidence.run.systems[name].after or ""
    if recommended and name == recommended.name:
        cost, latency = system.cost_per_1000_usd, system.latency_ms.p95
        cost_text = "an unknown cost" if cost is None else f"{format_usd(cost)} per 1,000 queries"
        latency_text = (
            "" if latency is None else f" and a p95 latency of {format_duration(latency)}"
        )
        sentence = f"{reason[0].upper()}{reason[1:]}, at {cost_text}{latency_text}."
        if earlier_stage in assessment.contenders:  # which may account for most of that gain
            gain = _describe_stage_gain(name, earlier_stage, assessment)
            sentence += f" It runs after {summary.get_label(earlier_stage)}, and {gain}."
        return sentence
    label += f" ({SUBJECT_KINDS[system.kind]})" if is_subject and not system.simulated else ""
    if system.decision.outcome == "reject":
        return f"Do not ship {label}: {reason}."
    if system.decision.outcome == "inconclusive":
        return f"{label} is undecided: {reason}."
    contender = assessment.contenders[name]
    if recommended and recommended.name == earlier_stage:
        return (
            f"{label} is not shown to be worth adding after {summary.get_label(earlier_stage)}: "
            f"{_describe_stage_gain(name, earlier_stage, assessment)}."
        )
    lower, upper = get_interval(contender.gain)
    return (
        f"{label} could ship too, with a gain of {lower:+.3f} to {upper:+.3f}, but "
        f"{_describe_disadvantage(contender, assessment)}."
    )


def _describe_stage_gain(name: str, earlier_stage: str, assessment: Assessment) -> str:
    """What a stage itself adds. Its gain over the baseline includes that of `earlier_stage`."""
    added = assessment.evidence.compare_systems(name, earlier_stage)
    lower, upper = get_interval(added)
    return (
        f"its gain over that stage is {lower:+.3f} to {upper:+.3f} "
        f"(estimate {added.estimate.mean:+.3f})"
    )


def _describe_disadvantage(contender: Contender, assessment: Assessment) -> str:
    """Why a system that can ship is not the recommended one."""
    assert assessment.recommended
    if not contender.costs_no_more_than(assessment.recommended):
        return "its cost is unknown" if contender.cost == math.inf else "it costs more"
    if assessment.recommended.costs_no_more_than(contender):
        return "it is no better, and not known to be cheaper"
    return f"it is more than {assessment.settings.min_gain:g} behind the best"


def _describe_equivalence(
    name: str, best: str, decision: Decision, assessment: Assessment, summary: Summary
) -> str:
    lead = assessment.evidence.compare_systems(best, name).estimate.mean
    label, min_gain = summary.get_label(best), assessment.settings.min_gain
    if decision.equivalence == "shown":
        return f"It is as good as {label} within {min_gain:g}, and cheaper."
    return (
        f"It is cheaper than {label} and {lead:.3f} behind it; that they are within "
        f"{min_gain:g} is estimated, not shown."
    )


def explain_unmeasured(summary: Summary) -> list[str]:
    """The verdict of a complete run whose labels support no comparison."""
    if problem := summary.labels.problem:
        return [
            f"No decision: {problem}.",
            "Its model-labelled scores compare nothing. Use another judge.backend or judge.prompt.",
        ]
    return [
        "No decision: quality was not measured, since the dataset has no judgments.",
        "Add qrels under [dataset], or a [judge] table to have a model grade the top results.",
    ]


def qualify_verdict(verdict: list[str], summary: Summary) -> list[str]:
    """Adds the provenance of the queries and labels to a decision's opening and reasons."""
    labels, (opening, *reasons) = summary.labels, verdict
    clauses = []
    if labels.model_written_queries:
        clauses.append("model-written queries")
        reasons.append("Users' queries may give another result: confirm the decision on those.")
    if labels.has_model_labels:
        clauses.append(_describe_model_labels(summary, reasons))
    if summary.is_tuning_run:
        clauses.append(UNCONFIRMED)
    prefix = "provisional: " * bool(summary.provisional_cause)
    return [f"{opening[:-1]} ({prefix}{'; '.join(clauses)}).", *reasons] if clauses else verdict


def _describe_model_labels(summary: Summary, reasons: list[str]) -> str:
    """Returns a clause for the opening sentence, and adds any warning to `reasons`."""
    labels = summary.labels
    if not labels.needs_audit and labels.audit:
        return f"audited on {format_count(labels.audit.queries, 'query')}"
    if labels.source == "audited":
        reasons.insert(
            0,
            "The audit lacks pooled documents, which count as not relevant: grade the newest "
            "audit file in the result directory, and name it as audit_qrels.",
        )
        return "the audit is outdated"
    judge = labels.judge if labels.is_pooled else None
    if judge and judge.shared_with:
        names = format_names(list(map(summary.get_label, judge.shared_with)))
        reasons.insert(
            0,
            f"Warning: the judge uses the same model as {names}, or one of its family. A model "
            "overstates the gain of rankings like its own, so audit the labels before you act.",
        )
    if judge and judge.simulated:
        reasons.append("The model labels are simulated, and say nothing about real relevance.")
    return f"{summary.labels.provenance['labels']}, not audited"


def get_prose_label(name: str, summary: Summary) -> str:
    return "the first stage" if name == CANDIDATES else summary.get_label(name)


def get_interval(difference: Difference) -> list[float]:
    """The bounds that the decision used, within what a difference of two metrics can be."""
    return [max(-1, difference.lower), min(1, difference.upper)]


def iter_reasons(contender: Contender, assessment: Assessment, summary: Summary) -> Iterator[str]:
    """Yields the reasons for the outcome of `contender`, the decisive one first."""
    requirements = assessment.requirements[contender.name]
    for requirement in requirements:
        if requirement.compliance == Compliance.FAILS:
            yield describe_requirement(requirement)
    if contender.rival:
        yield _describe_rival(contender, contender.rival, assessment, summary)
    for requirement in requirements:
        if requirement.compliance == Compliance.UNMEASURED and not contender.rejection:
            yield describe_requirement(requirement)
    if contender.is_reversible:
        baseline, remedy = get_prose_label(summary.baseline, summary), _suggest_grading(summary)
        yield f"unjudged documents could reverse its comparison with {baseline}, so {remedy}"
    if contender.loses_on_traffic and not contender.rejection:
        yield (
            f"weighted by the queries' frequency, its gain in {summary.headline} is "
            f"{contender.weighted_gain:+.3f}, so it is worse on your traffic"
        )
    if contender.rejection != Rejection.UNLIKELY_CHOICE:  # its gain may be undecided
        yield _describe_gain(contender, assessment.settings.min_gain, summary)


def _suggest_grading(summary: Summary) -> str:
    """How to grade unjudged documents. People's grades cannot be added to a model's."""
    if summary.labels.source == "audited":
        return "grade the audit's rows that have no text, which are private documents"
    if summary.labels.is_pooled:
        return "use a judge that grades them all (private ones need external = false), or audit it"
    if summary.labels.has_model_labels:
        return "add a [judge]"
    return "grade unjudged.csv and add it as more_qrels, or add a [judge]"


def describe_advantage(first: str, second: str, summary: Summary) -> str:
    """How much faster or cheaper `first` is, as a suffix. Empty unless it is at least twofold."""
    systems = summary.systems[first], summary.systems[second]
    advantages = []
    if all(system.after for system in systems):  # otherwise one includes retrieval and one does not
        for adjective, (smaller, larger) in (
            ("faster", [system.latency_ms.p95 for system in systems]),
            ("cheaper", [system.cost_per_1000_usd for system in systems]),
        ):
            if smaller and larger and larger / smaller >= NOTABLE_RATIO:
                advantages.append(f"{format_ratio(larger / smaller)} {adjective}")
    return "".join(f", and {advantage}" for advantage in advantages)


def describe_requirement(requirement: Requirement) -> str:
    result = requirement.result
    load = "; this machine's load may have decided that" if requirement.may_be_load else ""
    if not requirement.setting and requirement.compliance == Compliance.UNMEASURED:
        return f"its gate on {result.value} cannot be checked ({result.reason})"
    if not requirement.setting:
        return f"it fails its gate on {result.value} ({result.reason}){load}"
    quantity, format_value = CONSTRAINT_FORMATS[requirement.setting]
    if result.observed is None:
        return f"its {quantity} is unknown, so {requirement.setting} cannot be checked"
    observed, limit = format_value(result.observed), format_value(result.max)
    value = "just" if observed == limit else f"{observed},"  # they can round to the same text
    return f"its {quantity} is {value} above {requirement.setting} ({limit}){load}"


def iter_shortfalls(contender: Contender, assessment: Assessment, headline: str) -> Iterator[str]:
    """By how much a system misses each constraint, and the gain that it must show."""
    for result, compliance, setting, _ in assessment.requirements[contender.name]:
        if setting and compliance == Compliance.FAILS and result.observed and result.max:
            quantity, format_value = CONSTRAINT_FORMATS[setting]
            yield f"{format_value(result.observed - result.max)} of {quantity}"
    if not (contender.has_shown_gain or contender.is_reversible):
        shortfall = contender.threshold - get_interval(contender.gain)[0]
        yield f"{max(shortfall, 0.001):.3f} of {headline} at the lower end"


def _iter_relative_shortfalls(contender: Contender, assessment: Assessment) -> Iterator[float]:
    """Each obstacle to shipping, as the share by which a figure must shrink. 1 if it has none."""
    for result, compliance, *_ in assessment.requirements[contender.name]:
        if compliance <= Compliance.UNMEASURED:
            limit, observed = result.max or 0, result.observed or 0
            yield 1 - limit / observed if 0 < limit < observed else 1
    if contender.is_reversible or contender.loses_on_traffic:
        yield 1
    if not contender.has_shown_gain:  # the figure is the margin of error
        gain = contender.gain
        yield (contender.threshold - gain.lower) / max(gain.estimate.mean - gain.lower, 1e-9)


def _describe_rival(
    contender: Contender, rival: Contender, assessment: Assessment, summary: Summary
) -> str:
    label = get_prose_label(rival.name, summary)
    estimate = assessment.evidence.compare_systems(rival.name, contender.name).estimate
    lead, advantage = estimate.mean, describe_advantage(rival.name, contender.name, summary)
    # With early stopping, each system's gain has its own queries, so the gains do not subtract.
    sample = f" on {_describe_sample(estimate.count, summary)}" * bool(assessment.evidence.run.race)
    if contender.rejection == Rejection.BEATEN:
        return f"{label} is better by {lead:.3f}{sample}{advantage}"
    if not advantage and lead <= assessment.settings.min_gain:
        advantage = ", and not known to cost more"
    position = f"ahead by {lead:.3f}" if lead > 0 else f"behind by only {abs(lead):.3f}"
    return f"it is unlikely to be the best choice, since {label} was {position}{sample}{advantage}"


def _describe_sample(query_count: int, summary: Summary) -> str:
    if summary.labels.source == "audited":
        return f"model labels corrected with {query_count:,} audited queries"
    return format_count(query_count, "query")


def _describe_gain(contender: Contender, min_gain: float, summary: Summary) -> str:
    estimate, baseline = contender.gain.estimate, get_prose_label(summary.baseline, summary)
    lower, upper = get_interval(contender.gain)
    evidence = (
        f"its gain in {summary.headline} over {baseline} is {lower:+.3f} to {upper:+.3f} "
        f"(estimate {estimate.mean:+.3f}, on {_describe_sample(estimate.count, summary)})"
    )
    is_below = contender.rejection == Rejection.BELOW_THRESHOLD
    if contender.threshold < 0:
        if contender.has_shown_gain:
            return f"{evidence}, so it is as good within {min_gain:g}, and cheaper"
        return f"{evidence}, and so {'loses' if is_below else 'may lose'} more than {min_gain:g}"
    relation = (
        "above" if contender.has_shown_gain else "below" if is_below else "not shown to exceed"
    )
    return f"{evidence}, {relation} the minimum gain of {min_gain:g}"
