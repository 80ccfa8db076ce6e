"""How ids and text are written so that other tools read them safely."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote

from harness.data.readers.columns import EXACT_ID_COLUMNS, EXACT_ID_PREFIX

_UNSAFE_TREC_ID = re.compile(r"[\s\x00-\x1f\ufeff]|^[#/{\[]")
_FORMULA = re.compile(r"'*[-=+@\t\r]")
# Text that a spreadsheet does not convert to a formula, a date, a flag or a reformatted number.
_SPREADSHEET_SAFE_ID = re.compile(
    r"0|[1-9][0-9]{0,10}"
    r"|(?!(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*+\W*+\d)[a-z][ -~]*",
    re.IGNORECASE | re.ASCII,
)


def format_trec_ids(query: str, iteration: str, document: str) -> str:
    """Returns the first three fields of a TREC line. White space in an id would shift the
    fields, so such a line is percent-encoded and marked with `%` in the second field, which
    other tools ignore.
    """
    if _UNSAFE_TREC_ID.search(query) or _UNSAFE_TREC_ID.search(document):
        return f"{quote(query, safe='')} {iteration}% {quote(document, safe='')}"
    return f"{query} {iteration} {document}"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Writes a CSV file. Text that a spreadsheet would run as a formula gets a leading `'`.

    A table of pairs is graded in a spreadsheet, which converts 007 to 7. So an id that could be
    converted is repeated in an additional column, in an encoded form.

    Args:
        path: The output file.
        header: The column names.
        rows: The cells of each row.
    """
    if EXACT_ID_COLUMNS.keys() <= set(header):
        rows = list(rows)
        for column, exact_column in EXACT_ID_COLUMNS.items():
            exact_ids = [_encode_exact_id(str(row[header.index(column)])) for row in rows]
            if any(exact_ids):
                header = [*header, exact_column]
                rows = [[*row, cell] for row, cell in zip(rows, exact_ids, strict=True)]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(
            [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
            for row in rows
        )


def _encode_exact_id(name: str) -> str:
    return "" if _SPREADSHEET_SAFE_ID.fullmatch(name) else EXACT_ID_PREFIX + quote(name, safe="")
