"""Exports a system's scores as training data for sentence-transformers' listwise losses."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from harness._utils.filesystem import check_writable, stage_files
from harness._utils.formatting import format_count
from harness._utils.values import require_known
from harness.analysis.records import QueryRecord, Run
from harness.core import InputError
from harness.results.documents import DocumentLookup
from harness.results.loading import load_result
from harness.results.output_directory import HOLDOUT_DIRECTORY, has_result
from harness.results.result import Result


class TrainingExample(TypedDict):
    """One line of the file. The trainer reads its inputs by position, so the order matters."""

    query: str
    documents: list[str]
    scores: list[float]


@dataclass
class ExportSummary:
    query_count: int = 0
    """The number of lines in the file."""
    document_count: int = 0
    """The number of documents in all lines."""
    ranked_query_count: int = 0
    """The number of lines whose scores were derived from ranks."""
    omitted_queries: Counter[str] = field(default_factory=Counter)
    """The number of queries that were left out, by reason."""
    omitted_documents: Counter[str] = field(default_factory=Counter)
    """The number of documents that were left out of a query's list, by reason."""
    is_simulated: bool = False
    """Whether the scores are from a simulated model."""
    has_generated_queries: bool = False
    """Whether the queries are model-written."""

    def describe_omissions(self) -> Iterator[str]:
        for reason, count in self.omitted_queries.items():
            yield f"Left out {format_count(count, 'query')}: {reason}."
        for reason, count in self.omitted_documents.items():
            yield f"Left out {format_count(count, 'document')}: {reason}."


def export_scores(result: Result, name: str, out: Path) -> ExportSummary:
    """Writes a line for each query that the system `name` ranked, or raises InputError."""
    run, documents = result.run, result.documents.reload_documents()
    require_known([name], run.systems, "system")
    _check_holdout(result)
    _check_replaceable(out)
    if error := documents.load_error:
        raise InputError(f"cannot export without the documents' text: {error}")
    documents.check_verifiable()
    summary = ExportSummary(
        is_simulated=run.systems[name].simulated,
        has_generated_queries=bool(result.typed_summary.labels.model_written_queries),
    )
    target = out.resolve()  # a symbolic link is kept
    check_writable(target.parent)
    with stage_files(target.parent) as staging:
        with (staging / target.name).open("w", encoding="utf-8") as file:
            for example in _iter_examples(run, documents, name, summary):
                print(json.dumps(example), file=file)
        if not summary.query_count:
            reasons = " ".join(summary.describe_omissions())
            raise InputError(f"system '{name}' has no query to export. {reasons}")
        (staging / target.name).replace(target)
    return summary


def _check_holdout(result: Result) -> None:
    """Raises InputError if `result` has held-out queries."""
    if result.run.is_holdout:
        raise InputError(
            "held-out queries are never exported. Export the result of a run without --holdout"
        )
    if result.directory and has_result(directory := result.directory / HOLDOUT_DIRECTORY):
        share = load_result(directory).run.dataset_table.get("holdout", 0)
        if result.run.dataset_table.get("holdout", 0) < share:
            raise InputError(
                f"the result includes queries that {directory} holds out. Run the experiment "
                f"again with holdout = {share:g}"
            )


def _check_replaceable(out: Path) -> None:
    """Only an earlier export is replaced, so no input or file of a result can be."""
    try:
        if not out.exists():
            return
        if out.is_file():
            with out.open("rb") as file:
                if all(
                    json.loads(line).keys() == TrainingExample.__required_keys__ for line in file
                ):
                    return
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None
    except ValueError, AttributeError:
        pass
    raise InputError(f"{out} exists, and is not an earlier export. Choose another --out")


def _iter_examples(
    run: Run, documents: DocumentLookup, name: str, summary: ExportSummary
) -> Iterator[TrainingExample]:
    """Counts in `summary` what it yields and what it omits."""
    reading = run.get_reading(name)
    for record in run.all_records:
        if reason := _explain_query_omission(run, documents, record, name):
            summary.omitted_queries[reason] += 1
            continue
        query, ranking = documents.get_query_text(record) or "", record.entries[name].ranking
        ids = ranking.order[: run.get_depth(name)]  # the system never read the others
        score_by_id = ranking.get_scores_by_id() or _score_ranks(run, documents, record, name)
        texts, scores = [], []
        for document in ids:
            reason = documents.explain_text_omission(record.id, document)
            if reason or not math.isfinite(score := score_by_id.get(document, math.nan)):
                summary.omitted_documents[reason or "no score"] += 1
                continue
            texts.append(documents.get_scored_text(record, document, name))
            scores.append(float(score))
        if len(texts) < 2:
            summary.omitted_queries["fewer than two documents to export"] += 1
            continue
        summary.query_count += 1
        summary.document_count += len(texts)
        summary.ranked_query_count += not ranking.scores
        if instruction := reading.render_instruction(record.fields):
            query = f"{instruction}\n{query}"
        yield TrainingExample(query=query, documents=texts, scores=scores)


def _explain_query_omission(
    run: Run, documents: DocumentLookup, record: QueryRecord, name: str
) -> str | None:
    entry = record.entries.get(name)
    if not entry or entry.is_omitted:
        return "early stopping did not run the system"
    stages = [record.entries[stage].ranking for stage in run.get_stages(name)]
    if any(ranking.has_failed for ranking in stages):
        return "not finished"
    if any(ranking.fell_back for ranking in stages):
        return "a stage fell back"
    if entry.ranking.is_skipped:
        return "skipped by when"
    input_count = min(len(entry.ranking.order), run.get_depth(name))
    is_withheld = 0 < entry.ranking.withheld == input_count  # as for a user who was private then
    if is_withheld or not documents.is_shareable(record):
        return "restricted by allow_external: false"
    if documents.has_restricted_source(record):
        return "generated from a document that is now removed or restricted"
    return None if documents.get_query_text(record) else "no query text"


def _score_ranks(
    run: Run, documents: DocumentLookup, record: QueryRecord, name: str
) -> dict[str, float]:
    """Linear from 1 for the first document to 0 for the last. The documents that the system did
    not return tie at 0, since their order is only the input's."""
    ranking = record.entries[name].ranking
    ids = ranking.order[: run.get_depth(name)]
    returned_ids = [] if ranking.is_tied else ids[: ranking.returned_count]
    if ranking.withheld:  # those documents kept their positions, and do not count in `top_n`
        returned_ids = list(filter(documents.was_shareable, returned_ids))
    returned_ids = returned_ids[: run.tables[name].get("top_n")]
    last_index = max(1, min(len(returned_ids), len(ids) - 1))
    scores = {document: 1 - index / last_index for index, document in enumerate(returned_ids)}
    return dict.fromkeys(ids, 0.0) | scores
