"""Converts columns to text or numbers."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from harness.data.readers.columns import EXACT_ID_COLUMNS, EXACT_ID_PREFIX, as_text
from harness.data.readers.text import LineError

_GROUPED_NUMBERS = {  # by group separator
    ",": r"[-+]?[1-9][0-9]{0,2}(,[0-9]{2,3})*,[0-9]{3}(\.[0-9]*)?",
    ".": r"[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]*)?",
    " ": r"[-+]?[1-9][0-9]{0,2}([ '’][0-9]{3})+([.,][0-9]*)?",
}
_AMBIGUOUS_NUMBER = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"


def format_cell(value: object) -> str:
    """Converts a cell to text. Unlike in `as_text`, a float too large to be an exact integer
    keeps its scientific notation, which `check_ids` refuses."""
    is_inexact = isinstance(value, float) and 2**53 <= abs(value) < float("inf")
    return f"{value:.16E}" if is_inexact else as_text(value)


def to_text_array(values: Any) -> Any:
    """Converts a list or a Series to an Arrow array of text, with "" for a missing value."""
    try:
        array = pa.array(values, from_pandas=True)
        if not pa.types.is_floating(array.type):  # Arrow writes a large integral float as 1e+16
            array = array.cast(pa.large_string())
            return pc.fill_null(array, "") if array.null_count else array
    except pa.ArrowException, OverflowError:
        pass  # values of mixed types
    return pa.array(list(map(format_cell, values)), pa.large_string())


def read_texts(column: pd.Series[Any]) -> pd.Series[str]:
    """Returns stripped text, with "" for missing values.

    Args:
        column: Values of any type.
    """
    array = to_text_array(column)
    if _may_have_whitespace(array):
        array = pc.utf8_trim_whitespace(array)
    return pd.Series(array, index=column.index, name=column.name, dtype="str")


def _may_have_whitespace(array: Any) -> bool:
    """This check is far faster than trimming. A non-ASCII byte is negative, so it counts too."""
    buffers = (chunk.buffers()[2] for chunk in pa.chunked_array(array).chunks)
    return any(np.frombuffer(data, np.int8).min() <= ord(" ") for data in buffers if data)


def read_required_texts(column: pd.Series[Any]) -> pd.Series[str]:
    """Returns stripped text, or raises LineError for a blank cell.

    Args:
        column: Values indexed by line number.
    """
    cells = read_texts(column)
    if pc.any(pc.equal(pa.array(cells), "")).as_py():
        raise LineError(_get_first_line(cells == ""), f"the {column.name} is empty")
    return cells


def read_ids(frame: pd.DataFrame, column: str) -> pd.Series[str]:
    """Returns a column of ids with the escapes of `data/escapes.py` decoded.

    Args:
        frame: A frame from `Table.read_frame`.
        column: The canonical name of the id column.
    """
    ids = read_required_texts(frame[column])
    if "q0" in frame and (is_encoded := frame["q0"].astype("str").str.endswith("%")).any():
        ids = ids.mask(is_encoded, ids[is_encoded].map(unquote))
    if EXACT_ID_COLUMNS.get(column) in frame:
        exact_ids = read_texts(frame[EXACT_ID_COLUMNS[column]]).str.removeprefix(EXACT_ID_PREFIX)
        ids = ids.mask(exact_ids != "", exact_ids.map(unquote))
    return ids


def check_ids(column: pd.Series[Any]) -> None:
    """Raises LineError for an id that a spreadsheet or a float column has replaced or rounded.

    Args:
        column: Ids of any type, indexed by line number.
    """
    cells = read_texts(column)
    is_error = cells.str.fullmatch(r"#(N/A|NV|NAME\?|[A-Z/0]{3,7}!|#+)")
    reject_rows(
        cells, is_error, "is a spreadsheet's error value. Restore the id, or remove the row"
    )
    is_rounded = cells.str.fullmatch(r"-?([0-9]([.,][0-9]+)?[eE]\+[0-9]+|[0-9]{17,}\.0)")
    reject_rows(cells, is_rounded, "was rounded, so distinct ids merge. Export the column as text")


def read_numbers(
    column: pd.Series[Any], *, allow_blank: bool = False, is_localized: bool = False, hint: str = ""
) -> NDArray[np.float64]:
    """Parses numbers, or raises LineError.

    Args:
        column: Values indexed by line number.
        allow_blank: Whether a blank cell is NaN instead of an error.
        is_localized: The `Table.is_localized` of the column. If true, 1.250 beside an integer is
            ambiguous.
        hint: The end of the error message for a non-numeric cell.
    """
    try:
        array = pa.array(column)
        values = array.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if not np.isnan(values).any() and not (is_localized and _may_be_grouped(array, values)):
            return np.asarray(values)
    except pa.ArrowException, OverflowError:
        pass  # locale-formatted numbers, or non-numeric text
    cells = read_texts(column).str.normalize("NFKC").str.replace("−", "-")
    cells_with_points = _normalize_separators(cells, is_localized)
    is_valid = cells_with_points.str.fullmatch(
        r"(?i)[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf)"
    )
    if (is_invalid := ~is_valid & ((cells != "") | (not allow_blank))).any():
        cell = cells[is_invalid].iloc[0][:40]
        reason = f"'{cell}' is not a number{hint}" if cell else "is empty"
        raise LineError(_get_first_line(is_invalid), f"the {column.name} {reason}")
    return np.asarray(pa.array(cells_with_points.where(is_valid)).cast(pa.float64()))


def parse_cells[T](column: pd.Series[Any], parse: Callable[[str], T]) -> list[T]:
    """Applies `parse` to the text of each cell, and converts its ValueError to a LineError."""
    values = []
    for line, cell in zip(column.index, read_texts(column), strict=True):
        try:
            values.append(parse(cell))
        except ValueError as error:
            raise LineError(line, str(error)) from None
    return values


def reject_rows(column: pd.Series[Any], mask: Any, reason: str) -> None:
    """Raises LineError for the first row in `mask`, if there is one."""
    if len(invalid_cells := column[np.asarray(mask)]):
        raise LineError(
            invalid_cells.index[0],
            f"the {column.name} '{str(invalid_cells.iloc[0])[:60]}' {reason}",
        )


def _may_be_grouped(array: Any, values: NDArray[np.float64]) -> bool:
    """Whether text that parsed as `values` has a cell such as 1.250. Most columns of scores are
    ruled out by their values, which is faster than matching the text."""
    if not (pa.types.is_string(array.type) or pa.types.is_large_string(array.type)):
        return False
    if not (np.abs(values) < 1000).all() or (values.round(3) != values).any():
        return False
    return bool(pc.any(pc.match_substring_regex(array, f"^{_AMBIGUOUS_NUMBER}$")).as_py())


def _normalize_separators(cells: pd.Series[str], is_localized: bool) -> pd.Series[str]:
    """Removes digit grouping, and writes the decimal separator as a point.

    A column has one decimal separator, so its other cells decide what 1,250 and 1.250 mean.
    """
    is_ambiguous = cells.str.fullmatch(_AMBIGUOUS_NUMBER)
    is_grouped = {mark: cells.str.fullmatch(pattern) for mark, pattern in _GROUPED_NUMBERS.items()}
    if is_ambiguous.any():
        decimal_marks = {
            mark
            for mark, other_mark in (",.", ".,")
            if (is_grouped[other_mark] & ~is_ambiguous).any()
            or (cells.str.contains(mark, regex=False) & ~is_grouped[mark]).any()
        }
        # A fixed precision of three decimals writes neither a comma nor an integer.
        conflict_pattern = ".*,.*|[-+]?[0-9]+" if is_localized else ".*,.*"
        if not (decimal_marks or cells.str.fullmatch(conflict_pattern).any()):
            decimal_marks = {"."}
        if len(decimal_marks) != 1:
            reason = (
                f"the separator in the {cells.name} '{cells[is_ambiguous].iloc[0]}' could mark "
                "decimals or thousands. Write the column without thousands separators, and any "
                "decimals with a point and four digits, as in 1250 or 1.2500"
            )
            raise LineError(_get_first_line(is_ambiguous), reason)
        is_grouped[decimal_marks.pop()] &= ~is_ambiguous
    for mark, pattern in ((",", ","), (".", r"\."), (" ", "[ '’]")):
        cells = cells.mask(is_grouped[mark], cells.str.replace(pattern, "", regex=True))
    return cells.str.replace(",", ".")


def _get_first_line(mask: pd.Series[bool]) -> int:
    """Returns the line number of the first true value."""
    return int(mask.index[mask][0])
