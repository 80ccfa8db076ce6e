"""The audit: people's grades for a random sample of the queries."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from harness._utils.hashing import Identified, shuffle_by_id
from harness._utils.values import describe_id_mismatch
from harness.core import InputError
from harness.data.dataset import Dataset
from harness.data.qrels import MAX_GRADE, QRELS, Qrels, read_judgments
from harness.data.readers import Table, normalize_name
from harness.data.readers.text import MODEL_MARKER

if TYPE_CHECKING:  # it loads the backends, which `score` does not need
    from harness.labeling.judge import JudgeSettings

MIN_AUDITED_QUERIES = 2  # fewer have no variance
GRADING_COLUMNS = ("query_id", "document_id", "grade", "query", "text")
_GRADING_SCHEMA = replace(QRELS, columns={**QRELS.columns, "text": "text"})


@dataclass
class Audit:
    grades: Qrels  # with those of partly graded queries
    blanks: dict[str, list[str]]  # by query id, the documents whose rows have text and no grade
    is_grading_file: bool = False  # an edited `audit.csv`, which had a row for every pooled pair
    unknown_query_count: int = 0  # in the file, and not in the dataset
    withheld: dict[str, list[str]] = field(default_factory=dict)  # rows with no text and no grade

    @property
    def query_ids(self) -> set[str]:
        return {*self.grades, *self.blanks, *self.withheld}

    @property
    def complete_grades(self) -> Qrels:
        """A blank row is not a 0, so its query is left out, unless the row has no text to grade."""
        return {
            query: self.grades.get(query, {})
            for query in self.grades | self.withheld
            if query not in self.blanks
        }

    def has_row(self, query_id: str, document: str) -> bool:
        parts = self.grades, self.blanks, self.withheld
        return any(document in part.get(query_id, ()) for part in parts)


def load_audit(dataset: Dataset, judge: JudgeSettings | None) -> Audit | None:
    """The rows of `audit_qrels` for the dataset's queries, without ineligible documents."""
    settings = dataset.settings
    if not (tables := [settings.create_table(source, QRELS) for source in settings.audit_qrels]):
        return None
    scale = judge.select_scale(dataset) if judge else [MAX_GRADE]
    existing = (grade for row in dataset.judgments.values() for grade in row.values())
    audit = read_audit(tables, settings.grade_map, max([*scale, *existing]))
    query_ids = audit.query_ids
    queries = [query for query in dataset.queries if query.id in query_ids]
    if dataset.queries and not (queries or dataset.has_hidden_queries):
        sides = (
            (tables[0].name, sorted(query_ids)),
            ("the queries", [q.id for q in dataset.queries]),
        )
        raise InputError(describe_id_mismatch("query", *sides))
    # A judge's audit grades chunks, as the judge does.
    chunks = {} if judge else dataset.corpus.group_chunks()
    grades = {
        query.id: dataset.select_eligible(query, audit.grades[query.id], chunks)
        for query in queries
        if query.id in audit.grades
    }
    blanks, withheld = (
        {query.id: part[query.id] for query in queries if query.id in part}
        for part in (audit.blanks, audit.withheld)
    )
    unknown_count = 0 if dataset.has_hidden_queries else len(query_ids) - len(queries)
    return Audit(grades, blanks, audit.is_grading_file, unknown_count, withheld)


def read_audit(tables: Sequence[Table], grade_map: dict[str, float], max_grade: float) -> Audit:
    """Reads people's grades.

    Args:
        tables: The audit's files.
        grade_map: The grade of each lower-case label.
        max_grade: The highest valid grade, for files with the id columns of `audit.csv`.
    """
    grades, blanks, model_labelled = read_judgments(tables, grade_map, allow_blank=True)
    names = ", ".join(table.name for table in tables)
    if model_labelled:
        raise InputError(
            f"{names}: it has lines marked '{MODEL_MARKER}', and an audit needs people's grades"
        )
    if all(_has_columns(table, GRADING_COLUMNS[:2]) for table in tables):
        _validate_grades(grades, max_grade, names)
    is_grading_file = all(_has_columns(table, GRADING_COLUMNS[3:]) for table in tables)
    audit = Audit(grades, {}, is_grading_file)
    textless_pairs = set(_iter_textless_pairs(tables))
    for query, documents in blanks.items():
        for document in documents:
            part = audit.withheld if (query, document) in textless_pairs else audit.blanks
            part.setdefault(query, []).append(document)
    partial_count = len(grades.keys() & audit.blanks.keys())
    has_zero = any(0 in row.values() for row in grades.values())
    # If blanks stand for 0, the complete queries are those with only relevant results.
    if not has_zero and partial_count > max(1, len(grades) - partial_count):
        raise InputError(
            f"{names}: {partial_count} queries are partly graded, and no grade is 0. Enter 0 for "
            "each document that is not relevant: a blank grade leaves its query out"
        )
    return audit


def _has_columns(table: Table, columns: Sequence[str]) -> bool:
    """Whether the header of `table` has `columns`, in any letter case and spacing."""
    _, first_record = next(table.iter_records())
    header = {normalize_name(name) for name in first_record.keys() - table.columns.implied_names}
    return header >= set(map(normalize_name, columns))


def _validate_grades(grades: Qrels, max_grade: float, file_names: str) -> None:
    for query, row in grades.items():
        for document, grade in row.items():
            if not 0 <= grade <= max_grade:
                raise InputError(
                    f"{file_names}: query '{query}' and document '{document}' have grade "
                    f"{grade:g}, expected 0 to {max_grade:g}. Correct it, or set judge.scale to "
                    "the graders' scale"
                )


def _iter_textless_pairs(tables: Sequence[Table]) -> Iterator[tuple[str, str]]:
    """The query and document ids of the rows whose `text` cell is empty."""
    from harness.data.readers.cells import read_ids, read_texts  # loads pandas

    for table in tables:
        if "text" in (frame := table.with_schema(_GRADING_SCHEMA).read_frame()):
            has_id = read_texts(frame["document_id"]) != ""
            frame = frame[has_id & (read_texts(frame["text"]) == "")]
            yield from zip(read_ids(frame, "query_id"), read_ids(frame, "document_id"), strict=True)


def order_audit_first[T: Identified](
    queries: Iterable[T], audit: Audit | None, seed: int
) -> list[T]:
    """The seeded order, whose prefix is the audit sample, after any queries already in `audit`."""
    query_ids = audit.query_ids if audit else set()
    return sorted(shuffle_by_id(queries, seed), key=lambda query: query.id not in query_ids)
