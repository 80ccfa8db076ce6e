"""Reads, merges and writes graded judgments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from harness.data.escapes import format_trec_ids
from harness.data.readers import Table, TableSchema
from harness.data.readers.columns import DOCUMENT_ID, QUERY_ID
from harness.data.readers.text import MODEL_MARKER, LineError

if TYPE_CHECKING:
    import pandas as pd

Qrels = dict[str, dict[str, float]]  # query id -> document id -> grade

PAIR_COLUMNS = {
    "query_id": f"{QUERY_ID} | query topic topic_id",
    "document_id": f"{DOCUMENT_ID} | document doc pid passage_id",
    "q0": "q0",
}
QRELS = TableSchema(
    "judgments",
    {**PAIR_COLUMNS, "grade": "grade relevance label rel | score rating judgment"},
    required=("query_id", "document_id", "grade"),
    layouts=(("query_id", "q0", "document_id", "grade"), ("query_id", "document_id", "grade")),
    number="grade",
)
_PAIR = ["query_id", "document_id"]
MAX_GRADE = 3  # of a judge's default scale
_GRADE_LIMIT = 1000  # an exponential gain overflows soon after
_GRADE_MAP_HINT = (
    ". Map each label to a number with grade_map = { Exact = 2, Irrelevant = 0 } under [dataset] "
    "(for score, --grade-map Exact=2,Irrelevant=0)"
)


class Judgments[Grades](NamedTuple):
    grades: Grades
    # Each lists document ids by query id.
    blanks: dict[str, list[str]]  # listed, but graded in no table
    model_labelled: dict[str, list[str]]


def collapse_grades(grades: Mapping[str, float], parents: Mapping[str, str]) -> dict[str, float]:
    """Gives each parent its best chunk's grade. An id that is not in `parents` is kept."""
    collapsed: dict[str, float] = {}
    for document, grade in grades.items():
        parent = parents.get(document, document)
        collapsed[parent] = max(grade, collapsed.get(parent, grade))
    return collapsed


def read_qrels(tables: Sequence[Table], grade_map: Mapping[str, float] | None = None) -> Qrels:
    return read_judgments(tables, grade_map).grades


def read_judgments(
    tables: Sequence[Table], grade_map: Mapping[str, float] | None, *, allow_blank: bool = False
) -> Judgments[Qrels]:
    """Returns the result of `read_judgment_frame`, with grades by query id and document id."""
    if not tables:
        return Judgments({}, {}, {})
    frame, blanks, model_labelled = read_judgment_frame(tables, grade_map, allow_blank=allow_blank)
    grades: Qrels = {}
    for query, document, grade in zip(*(frame[name].tolist() for name in frame), strict=True):
        grades.setdefault(query, {})[document] = grade
    return Judgments(grades, blanks, model_labelled)


def read_judgment_frame(
    tables: Sequence[Table], grade_map: Mapping[str, float] | None, *, allow_blank: bool = False
) -> Judgments[pd.DataFrame]:
    """Reads and merges judgments. `grades` has a row for each pair, with `QRELS.required`.

    Args:
        tables: The sources. All but the first may have blank grades, as `unjudged.csv` does.
        grade_map: The grade of each lower-case label.
        allow_blank: The first table may have blank grades too.
    """
    import pandas as pd

    label_grades = {"true": "1", "false": "0"} | {k: str(v) for k, v in (grade_map or {}).items()}
    rows = pd.concat(
        _read_rows(table, label_grades, allow_blank, is_first=index == 0).assign(table_index=index)
        for index, table in enumerate(tables)
    )
    model_labelled = _group_by_query(rows[rows["is_model_labelled"]])
    is_blank = rows["grade"].isna()
    if rows.duplicated(_PAIR).any():
        first_grades = rows.groupby(_PAIR, sort=False)["grade"].transform("first")  # skips blanks
        if (is_conflict := ~is_blank & (rows["grade"] != first_grades)).any():
            row, first_grade = rows[is_conflict].iloc[0], first_grades[is_conflict].iloc[0]
            pair = f"query '{row['query_id']}' and document '{row['document_id']}'"
            reason = f"{pair} have two grades, {first_grade:g} and {row['grade']:g}"
            raise tables[row["table_index"]].create_error(rows.index[is_conflict][0], reason)
        rows = rows[~is_blank | first_grades.isna()].drop_duplicates(_PAIR)
        is_blank = rows["grade"].isna()
    graded = rows.loc[~is_blank, list(QRELS.required)]
    return Judgments(graded, _group_by_query(rows[is_blank]), model_labelled)


def _read_rows(
    table: Table, label_grades: Mapping[str, str], allow_blank: bool, *, is_first: bool
) -> pd.DataFrame:
    """Returns each row's ids and grade, and whether it has `MODEL_MARKER`, by line number."""
    from harness.data.readers.cells import read_ids, read_numbers, read_texts  # loads pandas

    frame = table.read_frame()
    with table.translate_errors():
        # Quepid exports an unrated query as a row with neither a document nor a grade.
        frame = frame[(read_texts(frame["document_id"]) != "") | (read_texts(frame["grade"]) != "")]
        if frame.empty and is_first:
            raise ValueError("there are no judgments in it")
        queries, documents = read_ids(frame, "query_id"), read_ids(frame, "document_id")
        cells = read_texts(frame["grade"])
        if (is_label := (labels := cells.str.lower()).isin(label_grades)).any():
            cells = cells.mask(is_label, labels.map(label_grades))
        grades = read_numbers(cells, allow_blank=allow_blank or not is_first, hint=_GRADE_MAP_HINT)
        if (is_past_limit := abs(grades) > _GRADE_LIMIT).any():
            reason = f"the grade {grades[is_past_limit][0]:g} is past the limit of {_GRADE_LIMIT}"
            raise LineError(frame.index[is_past_limit][0], reason)
    is_marked = "q0" in frame and frame["q0"].isin([MODEL_MARKER, f"{MODEL_MARKER}%"])
    return queries.to_frame("query_id").assign(
        document_id=documents, grade=grades, is_model_labelled=is_marked
    )


def _group_by_query(rows: pd.DataFrame) -> dict[str, list[str]]:
    documents: dict[str, list[str]] = {}
    for query, document in dict.fromkeys(zip(*(rows[n].tolist() for n in _PAIR), strict=True)):
        documents.setdefault(query, []).append(document)
    return documents


def write_qrels(
    path: Path, judgments: Qrels, model_labelled: Mapping[str, Sequence[str]] | None = None
) -> None:
    """Writes judgments in TREC format.

    Args:
        path: The output file.
        judgments: Grades by query id and document id.
        model_labelled: By query id, the documents whose lines get `MODEL_MARKER`.
    """
    with path.open("w", encoding="utf-8") as file:
        for query, grades in judgments.items():
            markers = dict.fromkeys((model_labelled or {}).get(query, ()), MODEL_MARKER)
            file.writelines(
                f"{format_trec_ids(query, markers.get(d, '0'), d)} {grade:g}\n"
                for d, grade in grades.items()
            )
