"""Reads CSV, TSV, TREC and Excel files and records as frames, indexed by line number."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
from numpy.typing import NDArray

from harness.data.readers.cells import format_cell, to_text_array
from harness.data.readers.columns import Columns, normalize_name
from harness.data.readers.records import NumberedRecord, Records
from harness.data.readers.text import (
    HEAD_LINE_COUNT,
    LINE_LIMIT,
    MODEL_MARKER,
    Layout,
    LineError,
    TextFile,
    is_comment,
    iter_text_blocks,
    open_file,
    replace_nested_surrogates,
    split_trec_line,
)

_MERGED_ROWS_MESSAGE = (
    'the " that opens a cell here is closed at line {last_line}, but these lines also parse as '
    'separate rows. If they are separate, quote each such cell and write its " as "". If they '
    "are one row, quote every cell, including the header (csv.QUOTE_ALL), or use JSON Lines"
)
# Writers that quote all text leave numbers, flags and missing values unquoted.
_QUOTED_CELL = r' *+(?:"(?:[^"]|"")*+"|(?i:true|false|null|na)|[-+.\deE]*+)'
_DIGITS = re.compile(r"\d+")

Row = tuple[int, list[str]]
CHUNK_ROW_COUNT = 20_000

_THREAD_COUNT = 2
_BLOCKS_PER_FRAME = 6  # each pandas call has a fixed cost, while small blocks fit the CPU cache

_WORKSHEET_ALIASES = {"documents": "corpus", "judgments": "qrels"}  # by schema name


class MergedRowDetector:
    """Detects rows that a stray quotation mark has merged into one multi-line cell.

    A merged row loses its restrictions, and its text is sent as part of another document. So one
    line that parses as a row is an error in a table with an eligibility column. Other tables need
    strong evidence, because correctly quoted multi-line cells are common.
    """

    def __init__(self, layout: Layout, columns: Columns) -> None:
        self._separator = layout.separator or ","
        self._column_count = _count_columns(layout.names)
        self._is_header_quoted = layout.is_header_quoted
        self._is_strict = columns.has_eligibility_column(layout.names)
        id_names = columns.match_names(layout.names).get(columns.schema.required[0])
        self._id_index = layout.names.index(id_names[0]) if id_names else 0

    def has_merged_rows(self, lines: list[str], cells: list[str]) -> bool:
        """Whether the `lines` that parsed as the one record `cells` could be separate rows."""
        quoted_record = rf"{_QUOTED_CELL}(?:{re.escape(self._separator)}{_QUOTED_CELL})*+\n?"
        if self._is_header_quoted and re.fullmatch(quoted_record, "".join(lines)):
            return False  # a writer that quotes unconditionally also escapes quotation marks
        delimiter = self._compile_delimiter(lines)
        if self._is_strict:
            return self._has_complete_row(cells, delimiter)
        return self._has_only_similar_rows(lines, delimiter)

    def _compile_delimiter(self, lines: list[str]) -> re.Pattern[str]:
        """A comma or semicolon before white space, or in 1,000, is punctuation."""
        escaped = re.escape(self._separator)
        is_padded = re.search(f'{escaped} +"(?!")', lines[0]) or re.search(
            f'(?<!")"{escaped} ', lines[-1]
        )
        if is_padded or self._separator not in ",;":
            return re.compile(escaped)
        return re.compile(rf"{escaped}(?!\s|$|(?<=\d,)\d{{3}}\b)")

    def _has_complete_row(self, cells: list[str], delimiter: re.Pattern[str]) -> bool:
        """Whether any line of a multi-line cell, with the cells beside it, fills every column."""
        valid_counts = range(self._column_count, max(self._column_count, len(cells)) + 1)

        def is_complete_row(line: str, outside_count: int) -> bool:
            cell_count = line.count(self._separator) + outside_count + 1
            if self._separator == "\t":
                return cell_count >= self._column_count
            delimited_count = len(delimiter.findall(line)) + outside_count + 1
            return cell_count in valid_counts or delimited_count in valid_counts

        for index, cell in enumerate(cells):
            first_line, *later_lines = cell.split("\n")
            unindented_lines = (first_line, *(line.lstrip() for line in later_lines))
            if not later_lines or not any(map(delimiter.search, unindented_lines)):
                continue
            outside_counts = (index, *[0] * (len(later_lines) - 1), len(cells) - index - 1)
            rows = zip((first_line, *later_lines), outside_counts, strict=True)
            if any(self._separator in line and is_complete_row(line, n) for line, n in rows):
                return True
        return False

    def _has_only_similar_rows(self, lines: list[str], delimiter: re.Pattern[str]) -> bool:
        """Whether every line fills exactly the columns, with an id like that of the first line."""
        data_lines = (line for line in lines if line.strip() and not is_comment(line))
        rows = [delimiter.split(line) for line in data_lines]
        column_count = self._column_count
        if len(rows) < 2 or any(
            len(row) < column_count or "".join(row[column_count:]).strip() for row in rows
        ):
            return False
        first_id, *later_ids = (row[self._id_index].strip().strip('"') for row in rows)
        return all(self._is_similar_id(row_id, first_id) for row_id in later_ids)

    def _is_similar_id(self, row_id: str, first_id: str) -> bool:
        if not row_id or (" " in row_id and " " not in first_id):
            return False
        if self._separator == "\t":  # apart from indentation, tabs are rare in text
            return True
        if _DIGITS.sub("0", row_id) == _DIGITS.sub("0", first_id):
            return True
        has_same_digit_use = bool(_DIGITS.search(row_id)) == bool(_DIGITS.search(first_id))
        has_same_symbols = re.findall(r"\W", row_id) == re.findall(r"\W", first_id)
        return len(row_id) == len(first_id) and has_same_digit_use and has_same_symbols


def read_delimited_frames(
    file: TextFile, layout: Layout, columns: Columns
) -> Iterator[pd.DataFrame]:
    """Logs run to millions of rows, so Arrow parses regular blocks and Python only the rest."""
    block_iterator, detector = iter_text_blocks(file), MergedRowDetector(layout, columns)
    for first_line, block in block_iterator:
        if (
            first_line > layout.first_line
            and (frame := _parse_plain_block(block, layout)) is not None
        ):
            yield frame.set_axis(np.arange(first_line, first_line + len(frame)))
        else:
            yield from _build_frames(
                _iter_csv_rows(first_line, block, block_iterator, layout, detector), layout.names
            )


def _parse_plain_block(block: str, layout: Layout) -> pd.DataFrame | None:
    """Returns the rows if each is one line that needs no normalization, or else None."""
    separator, column_indexes = layout.separator or ",", list(map(str, range(len(layout.names))))
    unquoted, quoted = rf'[^"\n\{separator}]*', r'(?:[^"\n]|"")*"'
    first_cell = rf'(?:\w{unquoted}|"\w{quoted})'
    row = rf'{first_cell}(?:\{separator}(?:[^ "\n\{separator}]{unquoted}|"{quoted})?)*\n'
    if not (layout.names[-1].strip() and pc.match_substring_regex(block, f"^(?:{row})+$").as_py()):
        return None
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(block.encode()),
            arrow_csv.ReadOptions(column_names=column_indexes),
            arrow_csv.ParseOptions(delimiter=separator),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(column_indexes, pa.large_string())),
        )
    except pa.ArrowInvalid:  # a row has too many cells or too few
        return None
    return pd.DataFrame(table.rename_columns(list(layout.names)).to_pandas())


def _iter_csv_rows(
    first_line: int,
    block: str,
    later_blocks: Iterator[tuple[int, str]],
    layout: Layout,
    detector: MergedRowDetector,
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LINE_LIMIT))
    separator = layout.separator or ","
    pending_lines = deque(enumerate(io.StringIO(block), first_line))

    def iter_continuation_lines(record_lines: list[str]) -> Iterator[str]:
        """Yields the remaining lines of a quoted cell, which may continue in later blocks."""
        while True:
            while pending_lines:
                record_lines.append(pending_lines.popleft()[1])
                yield record_lines[-1]
            start, text = next(later_blocks, (0, ""))
            if not text:
                return
            pending_lines.extend(enumerate(io.StringIO(text), start))

    while pending_lines:
        line_number, line = pending_lines.popleft()
        if line_number < layout.first_line:
            continue
        if '"' not in line or (is_comment(line) and separator not in line):
            yield line_number, _split_unquoted(line, separator)
            continue
        # Tab-separated files are often written with no quoting, and those with no header never
        # break a cell over lines. Elsewhere a stray quote must not consume the rows after it.
        record_lines = [line]
        continuation_lines = iter_continuation_lines(record_lines) if layout.has_header else ()
        reader = csv.reader(
            chain([line], continuation_lines),
            delimiter=separator,
            skipinitialspace=True,
            strict=True,
        )
        try:
            cells = next(reader)
        except csv.Error as error:
            if separator != "\t" or reader.line_num > 1:
                reason = f'a quoted cell does not end properly ({error}). Inside it, write " as ""'
                raise LineError(line_number, reason) from None
            cells = _split_unquoted(line, separator)
        if reader.line_num > 1 and detector.has_merged_rows(record_lines, cells):
            last_line = line_number + reader.line_num - 1
            raise LineError(line_number, _MERGED_ROWS_MESSAGE.format(last_line=last_line))
        yield line_number, cells


def _split_unquoted(line: str, separator: str) -> list[str]:
    cells = line.rstrip("\n").split(separator)
    return [cell.lstrip(" ") for cell in cells] if f"{separator} " in line else cells


def _build_frames(rows: Iterator[Row], names: Sequence[str]) -> Iterator[pd.DataFrame]:
    column_count = _count_columns(names)
    data_rows = (
        r
        for r in rows
        if (len(r[1]) == column_count and r[1][0][:1].isalnum()) or _normalize_row(*r, column_count)
    )
    while chunk := list(islice(data_rows, CHUNK_ROW_COUNT)):
        lines, cells = zip(*chunk, strict=True)
        table = pa.table(list(map(pa.array, zip(*cells, strict=True))), list(names[:column_count]))
        yield table.to_pandas().set_axis(np.array(lines))


def _count_columns(names: Sequence[str]) -> int:
    """Counts a header's cells, without the blank ones at its end."""
    return max(index for index, name in enumerate(names, 1) if name.strip())


def _normalize_row(line: int, cells: list[str], column_count: int) -> bool:
    """Removes an irregular row's trailing empty cells, and returns whether it is data."""
    if not "".join(cells).strip():
        return False
    if is_comment(cells[0]) and not (len(cells) == column_count and any(cells[1:])):
        return False
    if len(cells) < column_count or "".join(cells[column_count:]).strip():
        raise LineError(line, f"expected {column_count} cells, found {len(cells)}")
    del cells[column_count:]
    return True


def read_trec_frames(
    source: TextFile, layout: Layout, selected_names: Collection[str]
) -> Iterator[pd.DataFrame]:
    """Yields frames of text, indexed by line number."""
    split_block = partial(_split_block, layout, selected_names)
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:  # NumPy and Arrow release the GIL
        blocks = executor.map(split_block, iter_text_blocks(source), buffersize=_THREAD_COUNT)
        for batch in batched((b for b in blocks if len(b[1])), _BLOCKS_PER_FRAME, strict=False):
            tables, (first_lines, *later_lines) = zip(*batch, strict=True)
            frame = pa.concat_tables(tables, promote_options="default").to_pandas(use_threads=False)
            yield frame.set_axis(first_lines.append(later_lines))


def _split_block(
    layout: Layout, selected_names: Collection[str], numbered_block: tuple[int, str]
) -> tuple[Any, pd.Index[int]]:
    """Returns an Arrow table of the block's rows, and their line numbers."""
    (first_line, block), column_count = numbered_block, len(layout.names)
    data = np.frombuffer(("\n" + block + ("" if block[-1] == "\n" else "\n")).encode(), np.uint8)
    selected_names = dict.fromkeys(selected_names)
    if "%" not in block and ("-" not in block or MODEL_MARKER not in block):
        selected_names.pop("q0", None)  # it marks no line, so it is not copied
    is_gap = data <= ord(" ")
    # The search for one character is far faster than that for two.
    has_comment = any(mark in block and f"\n{mark}" in f"\n{block}" for mark in "#/")
    if first_line >= layout.first_line and not has_comment:
        table = _parse_regular_block(data, is_gap, layout.names, selected_names)
        if table is not None:
            return table, pd.RangeIndex(first_line, first_line + len(table))
    edges = np.flatnonzero(is_gap[1:] != is_gap[:-1])
    if not len(edges):
        return None, pd.RangeIndex(0)
    edges += 1
    segments = _view_segments(data, edges)  # a field, a gap, a field, and so on
    line_breaks = np.flatnonzero(data == ord("\n"))
    bounds = np.searchsorted(edges, line_breaks, side="right")  # the edges before each line break
    starts, counts = bounds[:-1].copy(), np.diff(bounds) // 2
    line_numbers = np.arange(first_line, first_line + len(starts))
    is_data = (counts > 0) & (line_numbers >= layout.first_line)
    first_bytes = data[edges.take(starts, mode="clip")]
    is_irregular = (counts != column_count) | (first_bytes == ord("#")) | (first_bytes == ord("/"))
    reparsed_segments: list[str] = []
    for i in np.flatnonzero(is_data & is_irregular).tolist():
        line = data[line_breaks[i] : line_breaks[i + 1]].tobytes().decode()
        starts[i] = len(segments) + len(reparsed_segments)
        cells = _parse_irregular_line(int(line_numbers[i]), line.strip(), layout.names)
        is_data[i] = bool(cells)
        reparsed_segments += [segment for cell in cells for segment in (cell, "")]
    if reparsed_segments:
        segments = pa.concat_arrays([segments, pa.array(reparsed_segments, pa.large_string())])
    starts, lines = starts[is_data], line_numbers[is_data]
    offsets = {name: 2 * layout.names.index(name) for name in selected_names}
    arrays = {
        name: pc.take(segments, starts + offset, boundscheck=False)
        for name, offset in offsets.items()
    }
    return pa.table(arrays), pd.Index(lines)


def _parse_regular_block(
    data: NDArray[np.uint8],
    is_gap: NDArray[np.bool],
    names: Sequence[str],
    selected_names: Collection[str],
) -> Any:
    """Returns an Arrow table if every line is a row with one character of white space between its
    fields, or else None. `data` starts and ends with a line break. This takes two thirds of the
    time of Arrow's CSV parser."""
    if (is_gap[1:] & is_gap[:-1]).any():
        return None
    gaps, column_count = np.flatnonzero(is_gap), len(names)
    row_count = np.count_nonzero(data == ord("\n")) - 1
    if len(gaps) != row_count * column_count + 1 or (data[gaps[::column_count]] != ord("\n")).any():
        return None
    edges, even_indices = np.empty(2 * row_count, np.int64), np.arange(0, 2 * row_count, 2)
    arrays = {}
    for name in selected_names:
        column = names.index(name)
        edges[::2], edges[1::2] = gaps[column:-1:column_count] + 1, gaps[column + 1 :: column_count]
        arrays[name] = pc.take(_view_segments(data, edges), even_indices, boundscheck=False)
    return pa.table(arrays)


def _view_segments(data: NDArray[np.uint8], edges: NDArray[np.int64]) -> Any:
    """Returns the texts between consecutive `edges` as an Arrow array, with no copy."""
    return pa.LargeStringArray.from_buffers(len(edges) - 1, *map(pa.py_buffer, (edges, data)))


def _parse_irregular_line(line_number: int, line: str, names: tuple[str, ...]) -> list[str]:
    """Returns the cells, or an empty list for a comment."""
    cells = split_trec_line(line, len(names))
    if is_comment(line) or (line.startswith(("#", "//")) and len(cells) != len(names)):
        return []
    if cells and len(cells) != len(names):
        reason = f"expected {len(names)} fields ({' '.join(names)}), found {len(cells)}"
        raise LineError(line_number, reason)
    return cells


def read_excel_frames(path: Path, columns: Columns) -> Iterator[pd.DataFrame]:
    try:
        yield from _read_matching_worksheet(path, columns)
    except BadZipFile, KeyError, ParseError:
        raise ValueError("it is not a readable Excel workbook") from None


def _read_matching_worksheet(path: Path, columns: Columns) -> Iterator[pd.DataFrame]:
    """Reads the one worksheet that has the schema's header."""
    from openpyxl import load_workbook

    with open_file(path) as file:
        workbook = load_workbook(io.BytesIO(file.read()), read_only=True, data_only=True)
    frames_by_title = {}
    for worksheet in workbook.worksheets:
        worksheet.reset_dimensions()  # some writers state a size that would cut the rows short
        rows = enumerate((list(map(format_cell, row)) for row in worksheet.values), 1)
        for _, cells in islice(rows, HEAD_LINE_COUNT):
            if columns.is_header(cells):
                frames_by_title[worksheet.title] = _build_frames(_pad_rows(rows, len(cells)), cells)
                break
    expected_titles = (columns.schema.name, _WORKSHEET_ALIASES.get(columns.schema.name))
    frames_by_title = {
        title: frames_by_title[title]
        for title in frames_by_title
        if normalize_name(title) in expected_titles
    } or frames_by_title
    if len(frames_by_title) > 1:
        raise ValueError(
            f"the sheets {', '.join(frames_by_title)} could all hold the {expected_titles[0]}. "
            f"Rename one to '{expected_titles[0]}'"
        )
    if not frames_by_title:
        raise ValueError(columns.describe_missing_header())
    return next(iter(frames_by_title.values()))


def _pad_rows(rows: Iterable[Row], column_count: int) -> Iterator[Row]:
    return ((line, (cells + [""] * column_count)[:column_count]) for line, cells in rows)


def convert_records_to_frame(chunk: Records, columns: Columns) -> pd.DataFrame:
    lines, records = zip(*chunk, strict=True)
    keys = {str(key): None for names in dict.fromkeys(map(tuple, records)) for key in names}
    spellings = {normalize_name(key): key for key in keys}
    if len(spellings) < len(keys):  # records that spell one name differently
        for line, record in chunk:
            if len(set(map(normalize_name, record))) < len(record):
                raise LineError(
                    line, "two of its keys are equal apart from letter case, spaces, - and _"
                )
        records = tuple({spellings[normalize_name(k)]: v for k, v in r.items()} for r in records)
    names = list(spellings.values())
    selected_names = columns.resolve_names(names).values()
    arrays = {key: to_text_array([r.get(key) for r in records]) for key in selected_names}
    frame = pd.DataFrame({key: pd.array(cells, dtype="str") for key, cells in arrays.items()})
    return frame.set_axis(np.array(lines))


def add_row_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    if any(frame.index.names):
        frame = frame.reset_index(drop=bool(set(frame.index.names) & set(frame.columns)))
    return frame.set_axis(np.arange(1, len(frame) + 1)).rename(columns=str)


def replace_frame_surrogates(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    for index, dtype in enumerate(frame.dtypes):
        value_dtype = dtype.categories.dtype if isinstance(dtype, pd.CategoricalDtype) else dtype
        # Arrow-backed text is valid UTF-8 already.
        if value_dtype == np.dtype(object) or getattr(value_dtype, "storage", None) == "python":
            values = [replace_nested_surrogates(value) for value in frame.iloc[:, index].tolist()]
            frame.isetitem(index, pd.Series(values, frame.index, dtype=object))  # type: ignore[arg-type]
    return frame


def iter_frame_records(frame: pd.DataFrame) -> Iterator[NumberedRecord]:
    names = list(frame.columns)
    if duplicate_names := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"two columns are called '{duplicate_names[0]}'")
    for start in range(0, len(frame), CHUNK_ROW_COUNT):
        chunk = frame.iloc[start : start + CHUNK_ROW_COUNT]
        columns = [_get_python_values(chunk.iloc[:, i]) for i in range(len(names))]
        for line, row in zip(chunk.index.tolist(), zip(*columns, strict=True), strict=True):
            yield line, dict(zip(names, row, strict=True))


def _get_python_values(column: pd.Series[Any]) -> list[Any]:
    """Returns plain Python values, with None for what is missing."""
    values = zip(column.tolist(), column.isna().tolist(), strict=True)
    return [
        None if is_missing else v.tolist() if type(v) is np.ndarray else v
        for v, is_missing in values
    ]
