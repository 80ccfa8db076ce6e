"""Saves the result directory. A grading file that a person edited is never overwritten."""

import gzip
import json
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path

from harness._utils.filesystem import hash_file, remove_stale_staging, stage_files
from harness._utils.hashing import create_rng
from harness.analysis.records import GeneratedQuery, QueryRecord, select_run_records
from harness.analysis.unjudged import find_unjudged_documents
from harness.core import InputError
from harness.data.escapes import write_csv
from harness.data.qrels import write_qrels
from harness.data.runs import write_run
from harness.labeling.audit import GRADING_COLUMNS, order_audit_first
from harness.results.loading import QUERY_RECORD_SCHEMA, RUN_SCHEMA, load_result
from harness.results.output_directory import (
    FAILED_DIRECTORY,
    GENERATED_QUERIES,
    JUDGMENTS,
    PER_QUERY,
    RECEIPT,
    RECORDS,
    REPORT,
    SUMMARY,
    build_receipt,
    check_report_replaceable,
    list_generated_files,
    list_result_directories,
    read_receipt,
    remove_generated_files,
    select_directory,
)
from harness.results.result import Result

PageRenderer = Callable[[Result], str]
UNJUDGED, AUDIT = GRADING_PREFIXES = "unjudged", "audit"
_MAX_UNJUDGED_ROWS = 10_000


def save_result(
    result: Result,
    out: Path,
    render_page: PageRenderer,
    against: Result | None,
    inputs: Collection[Path],
) -> None:
    """Writes every file to a staging directory, then replaces the previous result's files.

    Args:
        result: The result to save. Its `directory` and `redirect_reason` are set.
        out: The requested output directory.
        render_page: Renders `report.html`.
        against: The `--against` result, which a run that fails a gate does not replace.
        inputs: The resolved paths of the experiment's input files, which are never removed.
    """
    directory, result.redirect_reason = select_directory(result, out, against)
    with stage_files(directory) as staging:
        _write_records(staging / RECORDS, result)
        _write_tables(staging, result)
        for name in list_grading_names(result, directory, inputs) if result.complete else ():
            write_grading_file(staging / name, result)
        _write_json(staging / SUMMARY, result.summary)
        names = sorted(f.relative_to(staging).as_posix() for f in staging.rglob("*") if f.is_file())
        receipt = build_receipt(result, {name: hash_file(staging / name) for name in names})
        _write_json(staging / RECEIPT, receipt.model_dump(mode="json"))
        (staging / REPORT).write_text(render_page(result), encoding="utf-8")
        (directory / "runs").mkdir(exist_ok=True)
        # In this order, a kill leaves no generated file that the receipt does not list.
        derived_names = set(list_generated_files(directory)) - {SUMMARY, RECORDS, RECEIPT}
        remove_generated_files(directory, derived_names, inputs)
        for name in (RECEIPT, *names, REPORT):
            (staging / name).replace(directory / name)
        if result.complete and directory == out:
            _remove_superseded_results(out, inputs)
    result.directory = directory
    for other_directory in list_result_directories(out):
        remove_stale_staging(other_directory)
        if other_directory != directory:
            _refresh_document_text(other_directory, result, render_page)


def _remove_superseded_results(out: Path, inputs: Collection[Path]) -> None:
    """A new complete result in `out` supersedes the incomplete and the limited ones."""
    for directory in reversed(list_result_directories(out)):
        if directory not in (out, out / FAILED_DIRECTORY) and read_receipt(directory):
            remove_stale_staging(directory)
            remove_generated_files(directory, list_generated_files(directory), inputs)
            with suppress(OSError):  # it holds a file of the user's
                (directory / "runs").rmdir()
                directory.rmdir()


def refresh_other_side(out: Path, current: Result, render_page: PageRenderer) -> None:
    """Refreshes the results in `out`, which are on the other side of `holdout`. Only the hash of
    the corpus does not depend on the side."""
    for directory in list_result_directories(out):
        _refresh_document_text(directory, current, render_page, ("corpus",))


def _refresh_document_text(
    directory: Path,
    current: Result,
    render_page: PageRenderer,
    hash_keys: Collection[str] = ("corpus", "hits", "queries", "private_users"),
) -> None:
    """If the data has changed, rewrites the files of a kept result that hold document text,
    since a document may have been withdrawn."""
    previous = read_receipt(directory)
    if not previous or all(
        previous.hashes.get(key) == current.run.hashes.get(key) for key in hash_keys
    ):
        return
    names = [
        n for n in list_generated_files(directory) if n.startswith((REPORT, *GRADING_PREFIXES))
    ]
    with stage_files(directory) as staging:
        try:
            result = load_result(directory)
            result.documents.offline_reason = current.documents.offline_reason
        except InputError:
            remove_generated_files(directory, names, ())
            return
        for name in names:
            if name == REPORT:
                (staging / name).write_text(render_page(result), encoding="utf-8")
            else:
                write_grading_file(staging / name, result)
                previous = previous.with_files({name: hash_file(staging / name)})
        _write_json(staging / RECEIPT, previous.model_dump(mode="json"))
        for name in (*names, RECEIPT):
            (staging / name).replace(directory / name)


def save_report(out: Path, page: str) -> None:
    """Replaces `report.html` in `out` with `page`, unless that file is the user's."""
    check_report_replaceable(out)
    with stage_files(out) as staging:
        (staging / REPORT).write_text(page, encoding="utf-8")
        (staging / REPORT).replace(out / REPORT)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n")


def _write_records(path: Path, result: Result) -> None:
    with gzip.open(path, "wb", compresslevel=1) as file:
        unanswerable = list(map(_remove_replies, result.run.unanswerable_records))
        run = replace(result.run, unanswerable_records=unanswerable)
        file.write(RUN_SCHEMA.dump_json(run, exclude={"records"}) + b"\n")
        for record in result.records:
            if result.documents.has_unchecked_text or not result.documents.is_shareable(record):
                record = _remove_replies(record)
            file.write(QUERY_RECORD_SCHEMA.dump_json(record) + b"\n")


def _remove_replies(record: QueryRecord) -> QueryRecord:
    """Returns a copy without the text of any reply, which could quote the query or a document."""
    record = deepcopy(record)
    for call in record.provenance.calls if record.provenance else ():
        call.reply = ""
    for entry in record.entries.values():
        trials = [*entry.trials, *(trial.confirmation for trial in entry.adaptive_trials)]
        attempts = [a for trial in trials if trial for a in (trial.injected, trial.control)]
        for call in [*entry.ranking.calls, *(call for a in attempts for call in a.calls)]:
            call.reply = ""
    return record


def _write_tables(directory: Path, result: Result) -> None:
    (directory / "runs").mkdir()
    for name, system in result.typed_summary.systems.items():
        if not system.unfinished_queries and system.status != "eliminated":
            records = select_run_records(result.records, name)
            rankings = ((record.id, record.list_final_parents(name)) for record in records)
            write_run(directory / "runs" / f"{name}.trec", "_".join(name.split()), rankings)
    # A copy of click labels would lose the marker that selects judged_only.
    if result.run.has_labels and not result.run.clicks:
        grades = {record.id: record.grades for record in result.records}
        write_qrels(directory / JUDGMENTS, grades, {r.id: r.model_labelled for r in result.records})
    if generation := result.run.generation:
        lines = map(_format_generated_query, generation.queries)
        (directory / GENERATED_QUERIES).write_text("".join(lines), encoding="utf-8")
    header, rows = list(next(result.iter_per_query_rows())), result.iter_per_query_rows()
    write_csv(directory / PER_QUERY, header, (list(row.values()) for row in rows))


def _format_generated_query(query: GeneratedQuery) -> str:
    """A line that `dataset.queries` reads."""
    record = {"id": query.id, "text": query.text, "tenant": query.tenant, "groups": query.groups}
    record["source_document"] = query.source_id
    return json.dumps({key: value for key, value in record.items() if value}) + "\n"


def list_grading_names(result: Result, directory: Path, inputs: Collection[Path]) -> list[str]:
    """The files to write for `result`, each under the first name that is free or unedited."""
    generated_names = set(list_generated_files(directory))

    def select_name(prefix: str, protected: Collection[Path] = ()) -> str:
        names = (f"{prefix}-{n}.csv" if n > 1 else f"{prefix}.csv" for n in count(1))
        return next(
            name
            for name in names
            if (directory / name).resolve() not in protected
            and (name in generated_names or not (directory / name).exists())
        )

    names, audit, audit_name = (
        [] if result.run.feed else [select_name(UNJUDGED)],  # unobserved is not unjudged
        result.run.audit,
        select_name(AUDIT, inputs),
    )
    rows = _iter_audit_rows(result)
    if audit_name != f"{AUDIT}.csv":  # a further file must have something new to grade
        rows = (r for r in rows if audit and r[2] is None and not audit.has_row(r[0].id, r[1]))
    return [*names, audit_name] if any(rows) else names


def write_grading_file(path: Path, result: Result) -> None:
    """Writes the kind of file that the name of `path` starts with."""
    documents = result.documents
    get_text = documents.get_grading_text
    if path.name.startswith(AUDIT):
        audit_rows = (
            (
                r.id,
                document,
                None if grade is None else f"{grade:g}",
                documents.get_grading_query(r),
                get_text(r.id, document),
            )
            for r, document, grade in _iter_audit_rows(result)
            if result.documents.is_shareable(r)
        )
        write_csv(path, GRADING_COLUMNS, audit_rows)
        if not (content := path.read_bytes()).isascii():  # Excel would assume a legacy code page
            path.write_bytes(BOM_UTF8 + content)
        return
    names = result.typed_summary.scored_systems
    unjudged = find_unjudged_documents(names, result.run)

    def get_parent_text(record: QueryRecord, parent: str) -> str | None:
        """Joins the chunks in any top k. One hidden chunk could be the relevant one."""
        pool = record.list_pool(result.run.k, names) if record.parents else [parent]
        texts = [get_text(record.id, d) for d in sorted(pool) if record.get_parent(d) == parent]
        return None if None in texts else "\n\n".join(filter(None, texts))

    rows = (
        (
            r.id,
            document,
            None,
            documents.get_grading_query(r),
            get_parent_text(r, document),
            rank,
            round(weight, 3),
        )
        for weight, r, document, rank in unjudged[:_MAX_UNJUDGED_ROWS]
    )
    write_csv(path, (*GRADING_COLUMNS, "best_rank", "decisiveness"), rows)


def _iter_audit_rows(result: Result) -> Iterator[tuple[QueryRecord, str, float | None]]:
    """The pools of the sample, with the audit's grades so far, shuffled to hide the ranks."""
    run, audit = result.run, result.run.audit
    if not (run.judge and result.typed_summary.labels.has_model_labels):
        return
    records = [
        record
        for record in order_audit_first(result.records, audit, run.seed)
        if len(record.entries) == len(run.systems) and record.list_pool(run.pool_depth)
    ]
    for record in records[: run.audit_size]:
        grades = audit.grades.get(record.id, {}) if audit else {}
        documents = sorted(record.list_pool(run.pool_depth))
        create_rng(run.seed, "audit", record.id).shuffle(documents)
        yield from ((record, document, grades.get(document)) for document in documents)
