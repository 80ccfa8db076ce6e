"""The audit: people's grades for a random sample of the queries."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness._utils.hashing import Identified, shuffle_by_id
from harness.core import InputError
from harness.data.qrels import MODEL_MARKER, Qrels, read_judgments
from harness.data.readers import Table

MIN_AUDITED_QUERIES = 2  # fewer have no variance
GRADING_COLUMNS = ("query_id", "document_id", "grade", "query", "text")


@dataclass
class Audit:
    grades: Qrels  # with those of partly graded queries
    blanks: dict[str, list[str]]  # by query id, the documents whose rows have no grade
    is_grading_file: bool = False  # an edited `audit.csv`, which had a row for every pooled pair
    unknown_query_count: int = 0  # in the file, and not in the dataset

    @property
    def query_ids(self) -> set[str]:
        return {*self.grades, *self.blanks}

    @property
    def complete_grades(self) -> Qrels:
        """A blank row is not a 0, so its query is left out."""
        return {query: grades for query, grades in self.grades.items() if query not in self.blanks}

    def has_row(self, query_id: str, document: str) -> bool:
        return document in self.grades.get(query_id, ()) or document in self.blanks.get(
            query_id, ()
        )

    def validate_scale(self, max_grade: float) -> None:
        """Raises InputError if a grading file has a grade outside 0 to `max_grade`."""
        for query, grades in self.grades.items() if self.is_grading_file else ():
            for document, grade in grades.items():
                if not 0 <= grade <= max_grade:
                    raise InputError(
                        f"dataset.audit_qrels: query '{query}' and document '{document}' have "
                        f"grade {grade:g}, expected 0 to {max_grade:g}. Correct it, or set "
                        "judge.scale to the graders' scale"
                    )


def read_audit(
    tables: Sequence[Table], grade_map: dict[str, float], existing_grades: Qrels
) -> Audit:
    """Reads people's grades.

    Args:
        tables: The audit's files.
        grade_map: The grade of each lower-case label.
        existing_grades: The grades with which the files may have been prefilled.
    """
    grades, blanks, model_labelled = read_judgments(tables, grade_map, allow_blank=True)
    names = ", ".join(table.name for table in tables)
    if model_labelled:
        raise InputError(
            f"{names}: it has lines marked '{MODEL_MARKER}', and an audit needs people's grades"
        )
    entered_grades = {
        query: [grade for d, grade in row.items() if d not in existing_grades.get(query, ())]
        for query, row in grades.items()
    }
    partial_count = sum(bool(entered_grades.get(query)) for query in blanks)
    has_zero = any(0 in row for row in entered_grades.values())
    # If blanks stand for 0, the complete queries are those with only relevant results.
    if not has_zero and partial_count > max(1, len(grades.keys() - blanks.keys())):
        raise InputError(
            f"{names}: {partial_count} queries are partly graded, and no grade is 0. Enter 0 for "
            "each document that is not relevant: a blank grade leaves its query out"
        )
    return Audit(grades, blanks, all(map(_is_grading_file, tables)))


def _is_grading_file(table: Table) -> bool:
    if not isinstance(table.source, Path):
        return False
    _, first_record = next(table.iter_records())
    return first_record.keys() >= set(GRADING_COLUMNS)


def order_audit_first[T: Identified](
    queries: Iterable[T], audit: Audit | None, seed: int
) -> list[T]:
    """The seeded order, whose prefix is the audit sample, after any queries already in `audit`."""
    query_ids = audit.query_ids if audit else set()
    return sorted(shuffle_by_id(queries, seed), key=lambda query: query.id not in query_ids)
