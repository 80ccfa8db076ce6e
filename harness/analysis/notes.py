"""Sentences that a reader needs in order to interpret a summary."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator

from harness._utils.formatting import (
    format_cost,
    format_count,
    format_duration,
    format_number,
    format_percent,
    format_ratio,
    format_usd,
)
from harness.analysis.comparison import Change
from harness.analysis.generation import iter_generation_notes
from harness.analysis.labels import AgreementSummary, AuditSummary, JudgeSummary
from harness.analysis.records import Run
from harness.analysis.summary import Summary
from harness.analysis.system import SystemSummary
from harness.backends.providers.wire import REASONING_ONLY
from harness.clicks.manifest import JUDGED_ONLY_NOTE
from harness.data.runs import describe_order_issues
from harness.metrics import describe_unreached_threshold, parse_metrics
from harness.rankers.settings import CANDIDATES

UNOBSERVED_NOTE = (
    "An item without an interaction is unobserved, not disliked. It scores 0, so these metrics "
    "favor systems that resemble the one that produced the log."
)
NOTABLE_RATIO = 2  # between two costs or two latencies
_BUNDLED_DATA = {
    "portal": "its documents and queries are model-written, and its judgments model-labelled",
    "feed": "its items are model-written, and its users simulated",
}
_MAX_SETTINGS, _MAX_SETTING_LENGTH = 10, 60  # summary.json has all of them, whole
_DATASET_NOTES = {
    "unjudged_queries": "Queries left out for having no judgments",
    "unanswerable_queries": "Queries with answerable: false, which count only in a cut-off",
    "judged_queries_without_text": "Judged queries left out for not being in the queries file",
    "ineligible_judgments": "Judgments dropped because the document is not eligible for the query",
    "judged_not_in_corpus": "Judged documents that the corpus lacks, kept in the ideal list",
    "grade_sorted_queries": (
        "The file is sorted by grade, with no rank or score column to confirm that order. Queries "
        "whose candidates BM25 ranks instead"
    ),
    "logged_requests": (
        "The quality of shadow is that of one random request for each query. Logged requests "
        "behind its cost, latency and fallback rate"
    ),
    "unusable_log_lines": "Log lines left out for being incomplete, or lacking a query or ids",
    "logged_not_in_corpus": "Logged candidates that the corpus lacks, removed from both orders",
    "logged_ineligible": "Logged candidates that are not eligible, removed from both orders",
    "logged_without_scope": (
        "Queries that were logged without tenant and groups, and so are evaluated without their "
        "restricted documents"
    ),
}
_FEED_NOTES = _DATASET_NOTES | {
    "unjudged_queries": "Users left out because each later item was already seen or is not eligible"
}


def iter_notes(summary: Summary, run: Run) -> Iterator[str]:
    """Yields the notes on the run, on each system and on the dataset, in that order."""
    yield from (f"Incomplete: {cause}." for cause in summary.causes)
    yield from filter(None, [describe_bundled_data(run)])
    if summary.query_generation:
        yield from iter_generation_notes(summary.query_generation)
    elif count := summary.labels.model_written_queries:
        yield f"Model-written: {format_count(count, 'query')}."
    yield from _iter_label_notes(summary, run)
    if summary.earlier_run and not summary.earlier_run.systems:  # otherwise its table has them
        yield from describe_earlier_run(summary)
    yield from iter_holdout_notes(summary)
    yield from iter_race_notes(summary)
    for name, system in summary.systems.items():
        clauses = [*_iter_call_notes(system), *_iter_ranking_notes(name, system)]
        for clause in (*clauses, *_iter_untested_notes(name, system, run)):
            yield f"{summary.get_label(name)}: {clause}."
        if field_names := ", ".join(run.systems[name].unused_fields[:10]):
            yield (
                f"{summary.get_label(name)}: its adapter got no metadata. To pass some, set fields "
                f"to any of: {field_names}."
            )
    for cause in dict.fromkeys(filter(None, (s.cutoff_cause for s in summary.systems.values()))):
        labels = [s.format_label(n) for n, s in summary.systems.items() if s.cutoff_cause == cause]
        names = "any system" if len(labels) == len(summary.systems) else ", ".join(labels)
        yield f"No cut-off for {names}: {cause}."
    if (writer := summary.writer) and writer.calls and not writer.error:
        calls, cost = format_count(writer.calls, "call"), format_cost(writer.cost_usd)
        yield (
            f"The adversarial writer made {calls}, at {cost}. "
            f"{format_percent(writer.fallback_rate)} gave no usable paraphrase."
        )
    yield from _iter_dataset_notes(summary)


def describe_bundled_data(run: Run) -> str:
    """Says that no person made a bundled dataset. It is empty for any other data."""
    table = run.dataset_table
    origin = not table.get("qrels") and _BUNDLED_DATA.get(table.get("name") or "")
    return f"Example data: {origin}. Do not choose a model by it." if origin else ""


def _iter_untested_notes(name: str, system: SystemSummary, run: Run) -> Iterator[str]:
    if not (probe := system.adversarial):
        return
    entries = (record.entries[name] for record in run.select_queries(name).records)
    trials = (trial for entry in entries for trial in entry.trials if trial)
    missing_counts = Counter(trial.case for trial in trials if trial.lacks_paraphrase)
    untested = {n: c.untested_trials for n, c in probe.cases.items() if c.is_untested}
    lacking_count = sum(2 * missing_counts[case] >= count for case, count in untested.items())
    if lacking_count:
        cause = "{paraphrase} needs adversarial.writer"
        if run.writer_totals:
            cause = "half of the queries or more have no paraphrase, or may not go to the writer"
        yield f"{format_count(lacking_count, 'adversarial case')} not tested: {cause}"
    if count := len(untested) - lacking_count:
        yield (
            f"{format_count(count, 'adversarial case')} not tested: a function truncates the text, "
            "or the IDs that it shows its model are unknown. If it shows those it receives, or "
            "none, list it in adversarial.unchanged_ids"
        )


def _iter_dataset_notes(summary: Summary) -> Iterator[str]:
    if summary.max_grade is not None:
        metrics = parse_metrics(summary.metric_names)
        yield from describe_unreached_threshold(metrics, summary.max_grade)
    for key, description in (_FEED_NOTES if summary.feed else _DATASET_NOTES).items():
        if count := getattr(summary.dataset, key):
            yield f"{description}: {count:,}."
    if count := max(system.snippets.cut for system in summary.systems.values()):
        yield f"Snippets cut to snippet_words, at most for one system: {count:,}."
    if size := summary.slate_size:
        yield f"Quality is that of the slate, which holds {size:,} at most."
    if summary.limit:
        yield f"Limited to a seeded sample of {format_count(summary.limit, 'query')}."
    if summary.clicks and summary.judged_only:
        yield JUDGED_ONLY_NOTE
    if feed := summary.feed:
        yield UNOBSERVED_NOTE
        if count := feed.private_users:
            yield f"Users with allow_external: false, whose history was not sent: {count:,}."


def iter_holdout_notes(summary: Summary) -> Iterator[str]:
    if summary.is_tuning_run:
        queries = format_count(summary.dataset.held_out_queries, "query")
        yield (
            f"Held out, and in no figure: {queries}. "
            "When tuning is finished, confirm the decision with --holdout."
        )
    elif summary.holdout:
        count = summary.holdout.earlier_systems or 0
        yield (
            "These are the held-out queries. The store has seen "
            f"{format_count(count, 'different system')} on them before."
        ) + " Choosing between systems by these queries overstates the gain." * bool(count)


def iter_race_notes(summary: Summary) -> Iterator[str]:
    if not (summary.complete and (race := summary.early_stopping)):
        return
    evaluation_total = race.total_queries * (len(summary.systems) - 1)
    note = (
        f"Early stopping used {summary.queries:,} of {format_count(race.total_queries, 'query')}, "
        f"and {race.evaluations:,} of {format_count(evaluation_total, 'evaluation')}"
    )
    if race.saved_calls:
        cost = "of unknown cost" if race.saved_usd is None else f"and {format_usd(race.saved_usd)}"
        note += f". It saved about {format_count(race.saved_calls, 'call')} {cost}"
    yield f"{note}."
    if count := max(system.omitted_queries for system in summary.systems.values()):
        yield (
            f"Rerankers were not run on up to {format_count(count, 'query')} without a relevant "
            "candidate. Those count in quality, and are absent from cost, latency and run files."
        )
    if summary.skipped_gates:
        yield f"Gates skipped on eliminated systems: {'; '.join(summary.skipped_gates)}."


def _describe_failures(system: SystemSummary) -> str:
    """The four most frequent reasons, and the number of calls that had another."""
    reasons = [item for item in system.reasons.items() if not item[0].startswith("error")][:4]
    failure_count = system.calls - system.outcomes.valid - system.outcomes.error
    parts = [f"{reason} ({count:,})" for reason, count in reasons]
    if remainder := failure_count - sum(count for _, count in reasons):
        parts.append(f"and {remainder:,} more ({failure_count:,} in all)")
    return ", ".join(parts)


def _iter_call_notes(system: SystemSummary) -> Iterator[str]:
    if failures := _describe_failures(system):
        yield f"of {format_count(system.calls, 'call')}, {failures}"
    if "invalid: cut off" in system.reasons and not system.simulated:
        yield (
            "replies ran into the token cap. Raise the backend's max_tokens, or let it think less"
        )
    if "invalid: missing" in system.reasons and system.kind == "python":
        yield (
            "the function left out ids. If it returns only the best ids, set top_n to their count, "
            "or allow_subset = true"
        )
    for reason in system.reasons:
        if field := reason.partition(REASONING_ONLY)[2]:
            yield (
                f"replies had empty content and text only in {field}, which is never read as the "
                "answer. Disable thinking in the backend's extra, or correct the server's "
                "reasoning parser (vLLM: --reasoning-parser; llama.cpp: --reasoning-format)"
            )
    late_count = sum(count for reason, count in system.reasons.items() if "deadline_ms" in reason)
    if system.outcomes.timeout > late_count and not system.simulated:
        yield (
            "timeouts are stored like replies. To ask again, raise timeout_s or lower concurrency"
        )
    if system.calls and len(system.models) > 1:
        yield f"a mix of model versions served the calls: {', '.join(system.models[:5])}"
    if (load := system.load) and (load.latency_grew or load.timeouts_grew):
        light, heavy = (
            f"{format_duration(level.p50_ms)} and {format_percent(level.timeout_rate)} timeouts "
            f"with up to {level.in_flight} in flight"
            for level in (load.light, load.heavy)
        )
        yield (
            f"latency or timeouts grew with the load, from {light} to {heavy}. Lower concurrency"
        )
    is_timed = system.latency_ms.p50 is not None and not system.simulated
    calls_per_round = system.calls / (system.run_query_count * (system.rounds or math.inf))
    if system.calls and system.cost_per_1000_usd and system.waited_ms.p50 is None:  # all untimed
        yield "its cost is at the batch rate. The decision uses the standard rate of live calls"
    if calls_per_round > (system.concurrency or math.inf) and is_timed:
        yield (
            f"its latency assumes that a round's {calls_per_round:.0f} or so calls run at once, "
            f"and its backend takes {system.concurrency} at a time"
        )
    if count := system.short_counted_calls:
        yield f"the server may cut prompts: it counted far too few tokens in {count:,}"
    if (count := system.estimated_calls) and not system.simulated:
        calls = format_count(count, "call")
        yield f"tokens and cost are estimated for {calls} that reported no usage"
    if count := system.snippets.withheld:
        yield (
            f"{format_count(count, 'snippet')} with allow_external: false stayed in place, unsent"
        )


def _iter_ranking_notes(name: str, system: SystemSummary) -> Iterator[str]:
    query_total = format_count(system.run_query_count, "query")
    if (truncation := system.truncation) and (count := truncation.truncated_count):
        word_limit = truncation.snippet_words
        yield (
            f"its model reads {truncation.max_tokens:,} tokens, and truncated {count:,} of "
            f"{format_count(truncation.snippet_count, 'snippet')}; "
            f"{f'snippet_words = {word_limit}' if word_limit else 'no snippet_words'} avoids that"
        )
    if system.leak:
        yield f"its quality is flattered by a leak that allow_leak let through: {system.leak}"
    if count := system.queries_missing:
        missing = format_count(count, "judged query")
        yield f"the run file lacks {missing}, scored 0"
    if not system.after and system.empty_queries > system.queries_missing:
        yield f"{system.empty_queries:,} of {query_total} had no candidate, scored 0"
    if count := system.tied_queries:
        yield f"all its scores tied in {count:,} of {query_total}, so it ranked nothing there"
    # A good system also ties the documents of some queries, such as those with nothing relevant.
    count, ranked_count = system.mostly_tied_queries, system.run_query_count
    if count > max(system.tied_queries, ranked_count / 2):
        yield (
            f"most of its scores tied in {count:,} of {query_total}, so a tie-break ordered "
            "those documents"
        )
    if system.approximate:
        recall = format_percent(system.approximate.recall)
        yield f"an approximate search, which finds {recall} of the exact results"
    if system.adversarial and (count := system.adversarial.queries_without_target):
        yield f"{format_count(count, 'query')} had no usable target for planted text"
    yield from describe_order_issues(system.order_issues, is_system=name != CANDIDATES)


def _iter_label_notes(summary: Summary, run: Run) -> Iterator[str]:
    labels = summary.labels
    if labels.has_model_labels:
        note = f"Model-labelled: {format_count(labels.model_labelled_pairs, 'pair')}"
        if labels.existing_pairs:
            note += f", beside {format_count(labels.existing_pairs, 'existing grade')}"
        if labels.source == "audited":
            note += ". The audit corrects the differences from the baseline, and no other figure"
        elif summary.complete and labels.is_pooled and not labels.audit:
            note += (
                ". To audit them, grade audit.csv and name it as audit_qrels under [dataset]"
                if run.audit_size
                else ". To audit them, set judge.audit_queries above 0"
            )
        yield f"{note}."
    if labels.unused_pairs:
        yield (
            "The judge decides, not the existing grades: those miss a query or a candidate that "
            "[cutoff] needs, or unjudged documents could reverse a comparison."
        )
    if labels.judge:
        yield from _iter_judge_notes(labels.judge, summary, bool(run.cutoff))
    if labels.audit and labels.has_model_labels:
        yield from _iter_audit_notes(labels.audit)
    elif labels.audit:
        yield "audit_qrels is not used, since no model labels decide."
    if labels.agreement:
        yield describe_agreement(labels.agreement)


def describe_agreement(agreement: AgreementSummary) -> str:
    return (
        f"The model agrees with people on {format_percent(agreement.exact)} of "
        f"{format_count(agreement.pairs, 'pair')}: kappa {format_number(agreement.kappa, '.2f')}, "
        f"or {format_number(agreement.binary_kappa, '.2f')} on whether the grade is at least "
        f"{agreement.relevant_from:g}. Its grades differ by {agreement.bias:+.2f} on average."
    )


def describe_scale_mismatch(summary: Summary) -> str:
    """States that people's grades exceed the judge's scale. It is empty if they do not."""
    labels = summary.labels
    grades = [cell.human for cell in labels.agreement.confusion] if labels.agreement else []
    grades += [] if labels.is_pooled else [summary.max_grade]
    max_grade = max(filter(None, grades), default=0)
    if not labels.judge or max_grade <= labels.judge.scale[-1]:
        return ""
    return (
        f"People's grades reach {max_grade:g} and the judge's only {labels.judge.scale[-1]:g}, "
        "which lowers their agreement. Set judge.scale."
    )


def _iter_judge_notes(judge: JudgeSummary, summary: Summary, has_cutoff: bool) -> Iterator[str]:
    labels = summary.labels
    cost = format_cost(judge.cost_usd)
    calls = f"{format_count(judge.calls, 'call')}, at {cost}, which is in no system's cost"
    if labels.agreement and not labels.is_pooled:
        yield f"The judge's agreement was measured in {calls}."
    yield from filter(None, [describe_scale_mismatch(summary)])
    if not labels.is_pooled:
        if summary.complete:
            yield (
                "The existing grades decide, not the judge: they cover every query, and unjudged "
                "documents could reverse no comparison."
            )
        return
    scope = "every candidate" if has_cutoff else f"each system's top {judge.depth}"
    yield (
        f"The judge ({', '.join(judge.models[:5])}) graded {scope} in "
        f"{calls}. Pooled labels give no recall{' of the corpus' * has_cutoff}."
    )
    if judge.failed_calls:
        reasons = [f"{r} ({n:,})" for r, n in judge.reasons.items() if not r.startswith("error")]
        yield f"Pairs left unjudged: {judge.failed_calls:,}; {', '.join(reasons[:4])}."
    if judge.withheld:
        yield f"Pairs with allow_external: false, unsent and unjudged: {judge.withheld:,}."
    metrics = parse_metrics(summary.metric_names)
    names = [m.name for m in metrics if m.family != "R" and not 0 < (m.k or 0) <= judge.depth]
    if names and not has_cutoff:
        yield f"{', '.join(names)}: results below judge.depth ({judge.depth}) were not graded."
    if judge.scale != [0, 1, 2, 3]:
        values = ", ".join(f"{value:g}" for value in judge.scale)
        yield f"The judge's grades 0 to 3 count as {values} (judge.scale)."
    if labels.source == "audited" and labels.problem:
        yield f"The decision rests on the audit, since {labels.problem}."
    if labels.source == "audited" and judge.shared_with:
        names = list(map(summary.get_label, judge.shared_with))
        yield f"The judge is of the model family of {', '.join(names)}, which it may flatter."


def _iter_audit_notes(audit: AuditSummary) -> Iterator[str]:
    if not audit.queries:
        yield (
            "audit_qrels is not used: it needs 2 fully graded queries, with this run's documents."
        )
    if count := audit.incomplete_queries:
        yield f"Audit: {format_count(count, 'query')} left out for having a blank grade."
    if count := audit.unknown_queries:
        yield f"Audit: {format_count(count, 'query')} left out for an id that the dataset lacks."
    if count := audit.missing_pairs:
        yield f"Audit: {format_count(count, 'pooled pair')} not in it, counted as not relevant."
    if count := audit.withheld_pairs:
        yield (
            f"Audit: {format_count(count, 'row')} with no text and no grade, counted as unjudged."
        )


def describe_earlier_run(summary: Summary) -> list[str]:
    """Returns sentences on the paired queries, the decision and the changed settings."""
    if not (earlier := summary.earlier_run):
        return []
    date = f" of {earlier.created[:10]}" if earlier.created else ""
    pairing = (
        f"Paired with '{earlier.name}'{date} on {format_count(earlier.paired_queries, 'query')}"
    )
    if count := earlier.relabelled_queries:
        cause = f"the judgments differ for {format_count(count, 'query')}"
        pairing = f"Not compared with '{earlier.name}'{date}: {cause}"
    sentences = [f"{pairing}."]
    unpaired_counts = {
        "added": earlier.added_queries,
        "removed": earlier.removed_queries,
        "whose text or scope differs": earlier.changed_queries,
    }
    if parts := [f"{count:,} {cause}" for cause, count in unpaired_counts.items() if count]:
        sentences.append(f"Not paired: {', '.join(parts)}.")
    if (decision := summary.describe_decision()) == earlier.decision:
        sentences.append(f"The decision is unchanged: {decision}.")
    else:
        sentences.append(f"The decision changed from '{earlier.decision}' to '{decision}'.")
    changes = [
        f"{change.key} from {_format_setting(change.earlier)} to {_format_setting(change.current)}"
        for change in earlier.changed_settings[:_MAX_SETTINGS]
    ]
    if remainder := len(earlier.changed_settings) - len(changes):
        changes.append(f"and {remainder:,} more")
    return [*sentences, f"Changed settings: {'; '.join(changes) or 'none'}."]


def describe_system_changes(summary: Summary) -> dict[str, str]:
    """A sentence for each system whose quality, cost or latency differs from the earlier run's."""
    sentences = {}
    for name, system in summary.earlier_run.systems.items() if summary.earlier_run else ():
        figures = (
            (summary.headline, system.quality, format_number),
            ("cost per 1,000 queries", system.cost_per_1000_usd, format_usd),
            ("p95 latency", system.p95_ms, format_duration),
        )
        if clauses := [clause for figure in figures if (clause := _describe_change(*figure))]:
            sample = format_count(system.queries, "query")
            sentences[name] = f"{summary.get_label(name)}, on {sample}: {'; '.join(clauses)}."
    return sentences


def _describe_change(
    quantity: str, change: Change, format_value: Callable[[float | None], str]
) -> str:
    earlier, current = format_value(change.earlier), format_value(change.current)
    text = f"{quantity} from {earlier} to {current}" * (earlier != current)
    if text and change.earlier and change.current:
        ratio = change.current / change.earlier
        if (factor := max(ratio, 1 / ratio)) >= NOTABLE_RATIO:
            text += f" ({format_ratio(factor)} {'higher' if ratio > 1 else 'lower'})"
    return text


def _format_setting(value: object) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_SETTING_LENGTH else f"{text[:_MAX_SETTING_LENGTH]}..."


def describe_drift(summary: Summary) -> list[str]:
    """Returns a sentence for each resolved drop, each changed model version, and a full replay."""
    drops, model_changes = [], []
    for name, system in summary.systems.items():
        if not (change := system.versus_earlier):
            continue
        label = summary.get_label(name)
        if change.resolved and change.delta < 0 and change.ci95:
            upper, lower = (-bound for bound in change.ci95)
            drops.append(
                f"{label} got worse since the earlier run: {summary.headline} dropped by "
                f"{-change.delta:.3f} (95% interval {lower:.3f} to {upper:.3f})."
            )
        if change.earlier_models and system.models and change.earlier_models != system.models:
            model_changes.append(
                f"The model version of {label} changed since the earlier run, from "
                f"{', '.join(change.earlier_models[:5])} to {', '.join(system.models[:5])}."
            )
    replay = "Every call was replayed from the store, so no model drift could be seen: use --fresh."
    # A replay of an earlier `--fresh` run can still show a changed model.
    return [*drops, *(model_changes or ([replay] if summary.replayed else []))]
