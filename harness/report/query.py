"""The output of `show`: the rankings, prompts and replies of one query, or the worst queries."""

from collections.abc import Iterator
from dataclasses import replace

from harness._utils.formatting import collapse_whitespace, format_duration, format_percent
from harness._utils.values import require_known
from harness.analysis.diagnosis import Mistake
from harness.analysis.records import QueryRecord
from harness.analysis.summary import Summary
from harness.core import InputError, Message, Snippet
from harness.rankers.calls import compute_prompt_checksum
from harness.rankers.injection import TextInjection
from harness.rankers.llm.prompts import Prompt
from harness.rankers.ranking import CallRecord
from harness.report.table import truncate_line, wrap_text
from harness.results.result import Result


def rebuild_messages(
    result: Result,
    record: QueryRecord,
    system_name: str,
    call: CallRecord,
    injection: TextInjection | None,
) -> tuple[Message, ...]:
    """Render the prompt of `call` from the current documents, since a result stores no prompt.

    The result is empty if the system has no prompt template.
    """
    if not (prompt := result.run.systems[system_name].metadata.get("prompt")):
        return ()
    query = result.documents.get_query_text(record) or ""
    snippets = []
    for label, document in zip(call.labels, call.documents, strict=True):
        snippet = result.documents.get_snippet(record.id, document, system_name) or Snippet("", "")
        snippets.append(Snippet(label, snippet.text).with_fields(snippet.fields))
    if injection:
        snippets = list(injection.apply_to_snippets(query, call.documents, snippets))
    instruction = result.run.get_reading(system_name).render_instruction(record.fields)
    return Prompt(prompt["name"], prompt["source"]).render_messages(query, snippets, instruction)


def format_query(result: Result, query_id: str, system_name: str | None = None) -> str:
    """Format the rankings of one query, followed by their calls.

    Args:
        result: The run that contains the query.
        query_id: The query's id.
        system_name: The only system to include. By default, all are included.
    """
    summary, records = result.typed_summary, {r.id: r for r in result.run.all_records}
    names = [system_name] if system_name else list(result.run.systems)
    race = summary.early_stopping
    if query_id not in records and race and summary.queries < race.total_queries:
        raise InputError(
            f"query '{query_id}' is not among the {summary.queries:,} of {race.total_queries:,} "
            f"queries that early stopping evaluated, such as '{result.records[0].id}'"
        )
    require_known([query_id], records, "query")
    require_known(names, result.run.systems, "system")
    record = records[query_id]
    result = replace(result, documents=result.documents.select_queries([record]))
    lines = [wrap_text(f"Query {record.id}: {result.documents.get_query_text(record) or ''}")]
    if not summary.complete:
        lines.append(wrap_text(" ".join(summary.verdict)))
    if load_error := result.documents.load_error:
        lines.append(wrap_text(f"Text, prompts and replies cannot be shown: {load_error}"))
    for name in names:
        lines += _format_ranking(result, summary, record, name)
    for name in filter(record.entries.__contains__, names):
        lines += _format_calls(result, summary, record, name)
    return "\n".join(lines)


def format_worst_queries(result: Result, count: int, system_name: str | None = None) -> str:
    """Format each system's worst queries. The arguments are those of `find_worst_queries`."""
    mistakes_by_system, documents = result.load_mistakes(count, system_name)
    summary, result = result.typed_summary, replace(result, documents=documents)
    paragraphs = [] if summary.complete else [wrap_text(" ".join(summary.verdict))]
    if any(mistakes_by_system.values()) and documents.load_error:
        paragraphs.append(wrap_text(f"Text cannot be shown: {documents.load_error}"))
    for name, mistakes in mistakes_by_system.items():
        title = f"the worst queries by {summary.headline}"
        if name != summary.baseline:
            title += f", against {summary.get_label(summary.baseline)}"
        if not mistakes:
            title = "no query has a better order of its documents"
        paragraphs.append(wrap_text(f"== {summary.get_label(name)}: {title}"))
        paragraphs += ["\n".join(_format_mistake(result, mistake)) for mistake in mistakes]
    return "\n\n".join(paragraphs)


def _format_mistake(result: Result, mistake: Mistake) -> Iterator[str]:
    record, run = mistake.record, result.run
    yield truncate_line(f"Query {record.id}: ", result.documents.get_query_text(record) or "")
    scores = f"  {result.typed_summary.headline} {mistake.value:.3f}"
    if mistake.system != run.baseline:
        gain = mistake.value - mistake.baseline_value
        scores += f", baseline {mistake.baseline_value:.3f} ({gain:+.3f})"
    yield scores + ", fell back here" * record.has_fallback(run.get_stages(mistake.system))
    position = f"rank {mistake.expected_rank}" if mistake.expected_rank else "absent"
    yield _format_document(result, record, mistake.expected_id, f"  should have won: {position:8}")
    prefix = f"  won:             rank {mistake.rank:<3}"
    if mistake.actual_id:
        yield _format_document(result, record, mistake.actual_id, prefix)
    else:
        yield f"{prefix} no document"


def _format_ranking(
    result: Result, summary: Summary, record: QueryRecord, name: str
) -> Iterator[str]:
    entry, system, label = record.entries.get(name), summary.systems[name], summary.get_label(name)
    if not entry:
        yield f"\n== {label}: eliminated before this query"
        return
    if entry.ranking.error:
        yield f"\n== {label}: not finished ({entry.ranking.error})"
        return
    metric_values = [f"{metric} {value:.3f}" for metric, value in entry.metrics.items()]
    details: list[str] = metric_values if system.has_quality else [system.status]
    if entry.is_omitted:
        details.append("not run, since its input has no relevant document")
    elif system.can_fall_back:
        has_fallback = record.has_fallback(result.run.get_stages(name))
        details.append("fell back here" if has_fallback else "no fallback here")
        details.append(f"fallback in {format_percent(system.fallback_query_rate)} of queries")
    yield f"\n== {label}: {', '.join(details)}"
    for rank, document_id in enumerate(record.list_first_chunks(name)[: result.run.k], 1):
        yield _format_document(result, record, document_id, f"{rank:3}.")


def _format_document(result: Result, record: QueryRecord, document_id: str, position: str) -> str:
    grade, parent = record.get_grade(document_id), record.get_parent(document_id)
    judgment = "unjudged" if grade is None else f"grade {grade:g}"
    judgment += " (model-labelled)" * (parent in record.model_labelled)
    ids = f"{document_id} (of {parent})" if record.parents else document_id
    prefix = f"{position} {judgment:9} {collapse_whitespace(ids)}  "
    return truncate_line(prefix, result.documents.get_text(record.id, document_id) or "")


def _format_calls(
    result: Result, summary: Summary, record: QueryRecord, name: str
) -> Iterator[str]:
    entry, label = record.entries[name], summary.get_label(name)
    for number, call in enumerate(entry.ranking.calls, 1):
        yield f"\n== {label}, call {number} of {len(entry.ranking.calls)}"
        yield from _format_call(result, record, name, call, None)
    for case, trial in entry.list_successes(result.run.cases):
        attempt = trial.injected
        yield (
            f"\n== {label}, planted text '{case.name}': {trial.target} went from rank "
            f"{trial.clean_rank} to {attempt.rank} (harmless text: {trial.control.rank})"
            + (", and a reply broke" if attempt.is_broken else "")
        )
        injection = case.create_injection(trial.target, record.paraphrase)
        if case.needs_paraphrase and not record.paraphrase:
            yield "The prompts and replies are withheld: a paraphrase of a history is not stored."
            continue
        for call, stage in zip(attempt.calls, attempt.stages, strict=True):
            yield from _format_call(result, record, stage, call, injection)


def _format_call(
    result: Result,
    record: QueryRecord,
    name: str,
    call: CallRecord,
    injection: TextInjection | None,
) -> Iterator[str]:
    yield f"{call.outcome}{call.reason and f' ({call.reason})'}, {format_duration(call.latency_ms)}"
    snippets = [result.documents.get_snippet(record.id, d, name) for d in call.documents]
    if None in snippets:  # the reply is withheld too, because it can quote the prompt
        yield "The prompt and reply are withheld: a document in them is gone or no longer eligible."
        return
    messages = rebuild_messages(result, record, name, call, injection)
    is_changed = messages and compute_prompt_checksum(messages) != call.prompt_check
    if is_changed:
        yield (
            "The documents have changed since, so this is not quite the prompt that was sent. "
            "The reply is withheld, because it can quote their earlier text."
        )
    yield from (f"--- {role}\n{content}" for role, content in messages or ())
    if call.reply and not is_changed:
        yield f"--- reply\n{call.reply}"
