"""A user's table, from a file or from Python, as records or as one frame."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

from harness._utils.filesystem import hash_file
from harness._utils.hashing import hash_texts
from harness._utils.values import is_frame
from harness.core import InputError
from harness.data.readers import records as json
from harness.data.readers.columns import Columns, TableSchema
from harness.data.readers.text import (
    LINE_LIMIT,
    LineError,
    TextFile,
    find_layout,
    get_format_suffix,
    iter_text_blocks,
    open_file,
    read_head,
    replace_nested_surrogates,
)

if TYPE_CHECKING:  # records from Python are read without pandas, which is slow to import
    import pandas as pd

type Source = str | Path | pd.DataFrame | Iterable[Mapping[str, Any]] | Mapping[str, Any]
type _Chunk = pd.DataFrame | Iterable[json.NumberedRecord]

# Three digits after the comma could be a group of thousands.
_QUOTED_DECIMAL_COMMA = re.compile(r'"[-+]?[0-9][0-9.]*+,(?![0-9]{3}")[0-9]++"')


class Table:
    def __init__(
        self,
        source: Source,
        schema: TableSchema,
        column_mapping: Mapping[str, str] | None = None,
        encoding: str | Mapping[str, str] | None = None,
    ) -> None:
        """Creates a table without reading it.

        Args:
            source: A path or in-memory records.
            schema: The expected columns.
            column_mapping: The user's name for each column.
            encoding: The encoding of any text file, or encodings by file name.
        """
        self.encoding = encoding
        self.source = Path(source) if isinstance(source, str) else source
        self.column_mapping = column_mapping
        self.columns = Columns(schema, self.column_mapping)
        self.name = str(source) if isinstance(self.source, Path) else f"the {schema.name}"
        self.unit = "row"  # "line" for a text file, once it has been opened
        self.is_typed = True  # False where every cell is text, so that a list is "a; b"
        self.is_localized = False  # True for a text file whose format allows a decimal comma
        self._subtable_records: json.Records | None = None

    def create_subtable(self, schema: TableSchema, records: json.Records) -> Table:
        """Returns a table of `records` from this table, whose errors name this table's lines."""
        subtable = self.with_schema(schema)
        subtable._subtable_records = records
        subtable.columns.implied_names.update(schema.columns)
        return subtable

    def with_schema(self, schema: TableSchema) -> Table:
        """Returns a table that reads the same source with `schema`."""
        table = copy(self)
        table.columns = Columns(schema, self.column_mapping, self.columns.seen)
        return table

    @property
    def is_subtable(self) -> bool:
        return self._subtable_records is not None

    def iter_lines(self) -> Iterator[tuple[int, str]]:
        """Yields the number and the stripped text of each line of a text file."""
        assert isinstance(self.source, Path)
        with self.translate_errors():
            for first_line, block in iter_text_blocks(self._create_text_file(self.source)):
                yield from enumerate(map(str.strip, block.split("\n")), first_line)

    def create_error(self, line: int, reason: str) -> InputError:
        return InputError(f"{self.name}, {self.unit} {line}: {reason}")

    @contextmanager
    def translate_errors(self, line: int | None = None) -> Iterator[None]:
        """Converts a read error to an InputError that names the table, and any `line`."""
        try:
            yield
        except LineError as error:
            raise self.create_error(error.line, str(error)) from None
        except IsADirectoryError:
            raise InputError(f"{self.name} is a directory, expected a file") from None
        except (OSError, ValueError, EOFError, zlib.error, BadZipFile) as error:
            location = self.name if line is None else f"{self.name}, {self.unit} {line}"
            raise InputError(f"{location}: {getattr(error, 'strerror', None) or error}") from None

    def iter_records(self) -> Iterator[json.NumberedRecord]:
        """Yields each line number and record, under the user's keys, without loading the file."""
        with self.translate_errors():
            for chunk in self._iter_chunks():
                if is_frame(chunk):
                    from harness.data.readers.frames import iter_frame_records

                    self.columns.resolve_names(chunk.columns)
                    yield from iter_frame_records(chunk)
                else:
                    yield from chunk

    def iter_distinct_layouts(self) -> Iterator[dict[str, Any]]:
        """Yields the first record with each set of keys, nested ones included."""
        seen_layouts = set()
        for chunk in self._iter_chunks():
            if is_frame(chunk):  # all rows have the same columns
                yield next(self.iter_records())[1]
                return
            for _, record in chunk:
                if (layout := _get_layout(record)) not in seen_layouts:
                    seen_layouts.add(layout)
                    yield record

    def read_frame(self) -> pd.DataFrame:
        """Returns the schema's columns under their canonical names, indexed by line number."""
        import pandas as pd

        return pd.concat(self.iter_frames())

    def iter_frames(self) -> Iterator[pd.DataFrame]:
        """Yields the rows of `read_frame` in chunks, without loading the whole file."""
        with self.translate_errors():
            is_empty = True
            for frame in filter(len, self._iter_raw_frames()):
                raw_names = self.columns.resolve_names(frame.columns)
                canonical_names = {raw_name: name for name, raw_name in raw_names.items()}
                is_empty = False
                yield frame[list(canonical_names)].rename(columns=canonical_names)
            if is_empty:
                raise ValueError(f"there are no {self.columns.schema.name} in it")

    def compute_hash(self) -> str:
        if not isinstance(self.source, Path):
            return hash_texts(repr(record) for _, record in self.iter_records())
        with self.translate_errors():
            return hash_file(self.source)

    def _iter_chunks(self, include_all_columns: bool = True) -> Iterator[_Chunk]:
        if self._subtable_records is not None:
            yield self._subtable_records
        elif is_frame(self.source):
            from harness.data.readers.frames import add_row_numbers, replace_frame_surrogates

            yield replace_frame_surrogates(add_row_numbers(self.source))
        elif isinstance(self.source, Path):
            yield from self._read_file(self.source, include_all_columns)
        elif isinstance(self.source, Mapping):
            yield json.extract_records(replace_nested_surrogates(self.source), self.columns)
        else:
            yield ((n, json.convert_to_record(n, row)) for n, row in enumerate(self.source, 1))

    def _read_file(self, path: Path, include_all_columns: bool) -> Iterable[_Chunk]:
        """Each format imports its own reader, so that JSON is read without pandas."""
        suffix = get_format_suffix(path)
        if suffix == ".parquet":
            import pandas as pd

            from harness.data.readers.frames import add_row_numbers

            with open_file(path) as file:
                return [add_row_numbers(pd.read_parquet(file, dtype_backend="pyarrow"))]
        if suffix in (".xlsx", ".xlsm"):
            from harness.data.readers.frames import read_excel_frames

            self.is_typed = False
            return read_excel_frames(path, self.columns)
        if suffix in (".xls", ".ods"):
            raise ValueError("this spreadsheet format is not read. Save it as .xlsx or CSV")
        if suffix in (".tar", ".tgz", ".7z", ".rar", ".bz2", ".xz", ".zst"):
            raise ValueError("this archive format is not read. Extract the file")
        self.unit = "line"
        text_file = self._create_text_file(path)
        line_limit = json.JSON_LIMIT if suffix == ".json" else LINE_LIMIT
        _, block = next(iter_text_blocks(text_file, line_limit), (1, ""))
        head = read_head(block)
        content = list(head.content.values())
        if not content:
            return []
        if suffix in (".json", ".jsonl", ".ndjson") or content[0].lstrip().startswith(("{", "[{")):
            if json.is_json_lines(content, self.columns):
                return [json.iter_json_lines(text_file)]
            document = json.read_json_document(text_file, self.columns)
            self.unit = "record"
            return [document]
        from harness.data.readers.frames import read_delimited_frames, read_trec_frames

        self.is_typed = False
        layout = find_layout(head, self.columns)
        if not layout.has_header:
            self.columns.implied_names.update(layout.names)
        if layout.separator is not None:
            self.is_localized = layout.separator != "," or bool(_QUOTED_DECIMAL_COMMA.search(block))
            return read_delimited_frames(text_file, layout, self.columns)
        selected_names = (
            layout.names
            if include_all_columns
            else self.columns.resolve_names(layout.names).values()
        )
        return read_trec_frames(text_file, layout, list(selected_names))

    def _create_text_file(self, path: Path) -> TextFile:
        if isinstance(self.encoding, Mapping):
            return TextFile(path, _select_encoding(path, self.encoding))
        return TextFile(path, self.encoding)

    def _iter_raw_frames(self) -> Iterator[pd.DataFrame]:
        from harness.data.readers.frames import CHUNK_ROW_COUNT, convert_records_to_frame

        for chunk in self._iter_chunks(include_all_columns=False):
            if is_frame(chunk):
                yield chunk
                continue
            records = json.expand_ratings(chunk, self.columns)
            while batch := list(islice(records, CHUNK_ROW_COUNT)):
                yield convert_records_to_frame(batch, self.columns)


def _select_encoding(path: Path, encodings: Mapping[str, str]) -> str:
    """Returns the encoding of the longest name that ends `path`: two files can share a name."""
    by_suffix = {tuple(p for p in Path(n).parts if p != ".."): e for n, e in encodings.items()}
    parts = path.absolute().parts
    suffixes = (parts[start:] for start in range(len(parts)))
    return next((by_suffix[suffix] for suffix in suffixes if suffix in by_suffix), "utf-8")


def _get_layout(record: dict[str, Any]) -> tuple[object, ...]:
    return tuple((k, _get_layout(v)) if isinstance(v, dict) else k for k, v in record.items())
