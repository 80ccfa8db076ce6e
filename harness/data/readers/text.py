"""Reads a text file as valid Unicode, and finds its separator and header from its first lines."""

import csv
import gzip
import io
import re
import shlex
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from harness._utils.formatting import replace_surrogates
from harness._utils.values import is_array
from harness.data.readers.columns import Columns, TableSchema, quote_name

LINE_LIMIT = 32_000_000  # characters
_BLOCK_SIZE = 2_000_000
_NUMBER_TYPES = frozenset({int, float, bool})
_COMMENT = re.compile(r"\s*+(#++|//++)(\s|$)")

NESTING_LIMIT = 200  # the limit of pydantic_core's JSON parser
# The first two alternatives consume an escaped backslash and a valid pair, which are kept.
_JSON_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)

HEAD_LINE_COUNT = 100
_SEPARATORS = ("\t", ",", ";", "|")
_NUMBER = re.compile(r"[-+−]?(\d[\d.,]*+|[.,]\d++)(e[-+]?\d+)?|[-+]?(inf|nan)", re.IGNORECASE)
MODEL_MARKER = "model-labelled"  # in the second field of a TREC line, which other tools ignore
_TREC_MARKER = re.compile(rf"(Q0|0|{MODEL_MARKER})%?", re.IGNORECASE)
_MAX_SNIFF_LENGTH = 100_000  # characters of a line, to tell its layout
_UNSUPPORTED_FORMATS = {
    r"<top>|<topics?[ >]|<num>": "TREC SGML or XML topics, which are not read. Convert each topic "
    "to a line with its number, a tab and its title, or set dataset.name to the ir_datasets name",
    r"<doc>|<docno>": "TREC SGML documents, which are not read. Convert them to JSON Lines with "
    "doc_id and text, or set dataset.name to the ir_datasets name",
    r"<\?xml|<webtrack": "XML, which is not read. Convert it to CSV or JSON Lines",
    r"[-+]?[\d.]+\s+qid:": "RankLib (SVMlight, LETOR) lines, which are not read. For judgments, "
    "convert them to a table with the columns query_id, document_id and grade",
}


class LineError(ValueError):
    """An error at one line of a file. The table adds the file name."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


class TextFile(NamedTuple):
    path: Path
    encoding: str | None = None  # None: UTF-8, and no setting can change it

    def describe_decoding_error(self) -> str:
        message = f"the text is not {(self.encoding or 'utf-8').upper()}. Save the file as UTF-8"
        if self.encoding is None:
            return message
        name = self.path.name
        return (
            f'{message}, or set encoding = {{ {quote_name(name)} = "cp1252" }} with its '
            f"encoding, such as cp1252 or utf-16 (for score and judgments, "
            f"--encoding {shlex.quote(name)}=cp1252)"
        )


def open_file(path: Path) -> IO[bytes]:
    """Opens a file for reading, and decompresses it according to its suffix."""
    if path.suffix.lower() != ".zip":
        open_function: Any = gzip.open if path.suffix.lower() == ".gz" else open
        file: IO[bytes] = open_function(path, "rb")
        return file
    with zipfile.ZipFile(path) as archive:  # an open member outlives the archive object
        try:
            return archive.open(_get_only_member(archive))
        except RuntimeError as error:  # a password, or an unknown compression method
            raise ValueError(f"{error}. Extract the archive") from None


def get_format_suffix(path: Path) -> str:
    """Returns the lower-case suffix of the file once it is decompressed."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            return Path(_get_only_member(archive)).suffix.lower()
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _get_only_member(archive: zipfile.ZipFile) -> str:
    """Ignores directories, and the hidden files that macOS adds."""
    names = [n for n in archive.namelist() if not n.endswith("/") and Path(n).name[:1] != "."]
    if len(names) != 1:
        raise ValueError(
            f"the ZIP archive has {len(names)} files, expected one. Extract it, and name the "
            "extracted file or directory"
        )
    return names[0]


def iter_text_blocks(source: TextFile, line_limit: int = LINE_LIMIT) -> Iterator[tuple[int, str]]:
    """Yields the first line number and the text of each block."""
    line = 1
    # Bad bytes pass the decoder as surrogates, so that the message can name their line.
    encoding = source.encoding or "utf-8"
    with (
        open_file(source.path) as binary_file,
        io.TextIOWrapper(binary_file, encoding, errors="surrogateescape") as file,
    ):
        while True:
            try:
                block = file.read(_BLOCK_SIZE)
                start = block.rfind("\n") + 1
                block += file.readline(line_limit + 1)
            except UnicodeError:  # surrogateescape does not cover multi-byte encodings
                raise ValueError(source.describe_decoding_error()) from None
            if not block:
                return
            if line == 1 and "\0" in block[:2]:  # UTF-16 without a byte-order mark
                raise LineError(line, source.describe_decoding_error())
            if len(block) - block.endswith("\n") - start > line_limit:
                reason = f"the line is longer than the limit of {line_limit:,} characters"
                raise LineError(line + block.count("\n", 0, start), reason)
            try:
                if not block.isascii():
                    block.encode()
            except UnicodeEncodeError as error:
                reason = source.describe_decoding_error()
                raise LineError(line + block.count("\n", 0, error.start), reason) from None
            # Concatenated files keep their byte-order marks.
            if text := block.removeprefix("\ufeff").replace("\n\ufeff", "\n"):
                yield line, text
            line += block.count("\n")


def is_comment(line: str) -> bool:
    """Returns true for `# a note`, and false for a row whose id is `#12`."""
    return bool(_COMMENT.match(line))


def replace_surrogate_escapes(json_text: str) -> str:
    return _JSON_ESCAPE.sub(lambda match: r"\ufffd" if match[1] else match[0], json_text)


def replace_nested_surrogates(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Recurses into containers, which are copied. The caller's objects are not modified."""
    if isinstance(value, str):
        return replace_surrogates(value)
    if type(value) in _NUMBER_TYPES:
        return value
    if type(value) is list and _NUMBER_TYPES.issuperset(map(type, value)):
        return value.copy()  # such as an embedding
    if not (isinstance(value, list | tuple | set | frozenset | Mapping) or is_array(value)):
        return value
    if id(value) in ancestor_ids or len(ancestor_ids) > NESTING_LIMIT:
        return value  # the nesting limit is reported where the record is flattened
    path = (*ancestor_ids, id(value))
    if isinstance(value, Mapping):
        return {
            replace_nested_surrogates(k): replace_nested_surrogates(v, path)
            for k, v in value.items()
        }
    if is_array(value):
        return (
            replace_nested_surrogates(value.tolist(), path) if value.dtype.kind in "OU" else value
        )
    items = [replace_nested_surrogates(item, path) for item in value]
    if hasattr(value, "_make"):  # a named tuple, whose repr is part of an ir_datasets corpus hash
        return value._make(items)
    return type(value)(items) if type(value) in (tuple, set, frozenset) else items


class FileHead(NamedTuple):
    """A file's first lines, by line number."""

    content: dict[int, str]
    comments: dict[int, str]  # those above the content, the last of which may be the header


@dataclass(frozen=True)
class Layout:
    separator: str | None  # None: any white space, as in TREC files
    names: tuple[str, ...]
    first_line: int  # of the data
    has_header: bool = True
    is_header_quoted: bool = False


class _Parse(NamedTuple):
    """The first lines of a file without a header, under one possible layout."""

    separator: str | None
    names: tuple[str, ...]
    cells_by_line: dict[int, list[str]]
    valid_rows: list[list[str]]


def read_head(block: str) -> FileHead:
    head = FileHead({}, {})
    for line_number, line in enumerate(io.StringIO(block), 1):
        if line.strip() and not is_comment(line):
            head.content[line_number] = line.rstrip("\n")
        elif line.strip() and not head.content:
            head.comments[line_number] = line.rstrip("\n")
        if len(head.content) == HEAD_LINE_COUNT:
            break
    return head


def find_layout(head: FileHead, columns: Columns) -> Layout:
    lines = {line_number: line[:_MAX_SNIFF_LENGTH] for line_number, line in head.content.items()}
    # In a TREC file any text can be an id, including `<DOC>` and a column's name.
    for names in columns.schema.layouts:
        if "q0" in names and all(_is_trec_row(line, names) for line in lines.values()):
            return Layout(None, names, min(lines), has_header=False)
    first_number = next((n for n, line in lines.items() if line[0] != "#"), min(lines))
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, lines[first_number].lstrip(), re.IGNORECASE):
            raise LineError(first_number, f"the file contains {description}")
    for line_number, line in (*lines.items(), *list(head.comments.items())[-1:]):
        for separator in _get_header_separators(line):
            cells = _split_line(line[:_MAX_SNIFF_LENGTH].removeprefix("# "), separator)
            if len(cells) < 2 or not columns.is_header(cells):
                continue
            # Prose can mention the column names too, so the rows below must confirm it.
            is_plain = separator is not None and line_number in lines
            later_rows = (
                _split_line(row, separator) for n, row in lines.items() if n > line_number
            )
            if is_plain or any(_matches_header(row, cells, separator) for row in later_rows):
                is_quoted = all(f'"{cell}"' in line for cell in cells if cell)
                return Layout(separator, tuple(cells), line_number + 1, is_header_quoted=is_quoted)
    return _infer_headerless_layout(lines, columns)


def split_trec_line(line: str, column_count: int) -> list[str]:
    """Splits a line. As in trec_eval, tab-separated ids may contain spaces, and text may follow
    a run's tag.
    """
    cells = line.split()
    if len(cells) > column_count:
        if len(tab_cells := line.strip().split("\t")) == column_count:
            return [cell.strip() for cell in tab_cells]
        is_run = column_count == 6 and _TREC_MARKER.fullmatch(cells[1]) and cells[3].isdigit()
        if is_run and not _NUMBER.fullmatch(cells[5]):  # or a space in an id moved the score there
            return cells[:column_count]
    return cells


def _is_trec_row(line: str, names: tuple[str, ...]) -> bool:
    cells = line.split()
    return (
        len(cells) == len(names)
        and bool(_TREC_MARKER.fullmatch(cells[1]))
        and bool(_NUMBER.fullmatch(cells[3]))  # the grade or the rank
    )


def _get_header_separators(line: str) -> tuple[str | None, ...]:
    """Returns possible separators. Between tabs a comma is text, as in "Boise, ID, USA"."""
    return ("\t", None) if "\t" in line.strip() else (*_SEPARATORS, None)


def _split_line(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return line.split()
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _matches_header(cells: list[str], header: list[str], separator: str | None) -> bool:
    return len(cells) == len(header) and bool(separator or any(map(_NUMBER.fullmatch, cells)))


def _infer_headerless_layout(lines: dict[int, str], columns: Columns) -> Layout:
    """Returns the schema's column order that is valid for the most lines."""
    schema = columns.schema
    # A row with a column's name in it is a header that lacks one, not data.
    first_line = lines[min(lines)]
    first_line_splits = [
        cells
        for s in _get_header_separators(first_line)
        if s and len(cells := _split_line(first_line, s)) > 1
    ]
    header_cells = max(
        first_line_splits, key=lambda cells: len(columns.match_names(cells)), default=[]
    )
    parses = [
        _parse_lines(lines, separator, names, schema)
        for names in schema.layouts
        for separator in _get_data_separators(names, schema)
    ]
    parses = [parse for parse in parses if parse.valid_rows]
    if not parses or (columns.match_names(header_cells) and not schema.number):
        raise LineError(min(lines), columns.describe_missing_header(header_cells))
    separator, names, cells_by_line, valid_rows = max(
        parses, key=lambda p: (len(p.valid_rows), _has_trec_markers(p.valid_rows, p.names))
    )
    is_trec = all(_TREC_MARKER.fullmatch(cells[1]) for cells in valid_rows)
    query_ids = {cells[0] for cells in valid_rows}
    for line_number, cells in cells_by_line.items():
        # A title is skipped. A broken first row is not: reading it gives its error.
        is_marked = any(map(_TREC_MARKER.fullmatch, cells[1:2]))
        if cells[0] in query_ids or is_marked or (not schema.number and len(cells) > 1):
            return Layout(separator, names, line_number, has_header=False)
        if len(cells) == len(names) and not is_trec:
            raise LineError(line_number, columns.describe_missing_header(cells))
    raise AssertionError("no valid row was reached")


def _get_data_separators(names: tuple[str, ...], schema: TableSchema) -> tuple[str | None, ...]:
    """Lists separators, likeliest first. Without a numeric column, only a tab is reliable."""
    if not schema.number:
        return ("\t",)
    return (None, *_SEPARATORS) if "q0" in names else (*_SEPARATORS, None)


def _has_trec_markers(rows: list[list[str]], names: tuple[str, ...]) -> bool:
    """Whether TREC's second field looks like one, and not like the second word of a query's id."""
    return "q0" not in names or all(_TREC_MARKER.fullmatch(cells[1]) for cells in rows)


def _parse_lines(
    lines: dict[int, str], separator: str | None, names: tuple[str, ...], schema: TableSchema
) -> _Parse:
    rows = {number: _split_row(line, separator, names) for number, line in lines.items()}
    valid = [cells for cells in rows.values() if _is_row(cells, names, schema)]
    if "q0" in names and any(_TREC_MARKER.fullmatch(cells[1]) for cells in valid):
        # The title "Judgments of round 2" has four fields and a number too.
        valid = [c for c in valid if _TREC_MARKER.fullmatch(c[1]) or _NUMBER.fullmatch(c[1])]
    return _Parse(separator, names, rows, valid)


def _split_row(line: str, separator: str | None, names: tuple[str, ...]) -> list[str]:
    if separator is None:
        return split_trec_line(line, len(names))
    return _split_line(line.rstrip(separator), separator) or [""]


def _is_row(cells: list[str], names: tuple[str, ...], schema: TableSchema) -> bool:
    if len(cells) != len(names):
        return False
    if schema.number == "grade" and "q0" in names and _TREC_MARKER.fullmatch(cells[1]):
        return True  # the grade may be a word from grade_map
    return not schema.number or bool(_NUMBER.fullmatch(cells[names.index(schema.number)].strip()))
