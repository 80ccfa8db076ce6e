"""The table model, and its layout as plain text. Widths are in terminal columns."""

import re
import shutil
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from rich.align import Align
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from harness._utils.formatting import escape_control_characters

_MAX_LINE_WIDTH, _MIN_LINE_WIDTH = 100, 40
_RESERVED_NAME_WIDTH = 24  # the name column's limit where the other columns compete for width
_COLUMN_GAP = 2
# Used for layout only: the caller prints the plain text, so no style reaches the output.
_CONSOLE = Console(color_system=None, legacy_windows=False)


# The page's CSS classes. The last three are for text that wraps, which is left-aligned.
type Style = Literal[
    "",
    "good",
    "bad",
    "baseline",
    "recommended",
    "headline",
    "indented",
    "wrap",
    "wrap prose",
    "wrap command",
]


class Mark(NamedTuple):
    symbol: str
    meaning: str  # a sentence for the legend


class Cell(NamedTuple):
    """A table's value. Text views show its text and marks, and the note of a row's first cell."""

    text: str
    note: str = ""
    style: Style = ""
    bar_fraction: float | None = None  # from 0 to 1
    marks: Sequence[Mark] = ()
    link: str = ""  # a relative URL, which only the page uses

    @property
    def symbols(self) -> str:
        return "".join(mark.symbol for mark in self.marks)

    @property
    def marked_text(self) -> str:
        return self.text + self.symbols


type Row = Sequence[Cell | str]


class Table:
    """A table for any renderer. Views omit a table that has no rows.

    Args:
        header: The column titles.
        rows: The first cell of each row is its name. A string is a cell with only text.
        legend: An explanation of the columns. The meaning of each mark in `rows` is appended.
        title: A heading, which only the page shows.
        is_collapsed: Whether the page shows only `title` until it is selected.
    """

    def __init__(
        self,
        header: Sequence[str],
        rows: Iterable[Row],
        legend: str = "",
        title: str = "",
        is_collapsed: bool = False,
    ) -> None:
        self.header, self.title, self.is_collapsed = list(header), title, is_collapsed
        self.rows = [[Cell(c) if isinstance(c, str) else c for c in row] for row in rows]
        self.columns = list(zip(*self.rows, strict=True))
        marks = dict.fromkeys(m for column in self.columns for cell in column for m in cell.marks)
        self.legend = " ".join([legend, *(f"{m.symbol} {m.meaning}" for m in marks)]).strip()

    def is_text_column(self, index: int) -> bool:
        return self.rows[0][index].style.startswith("wrap")


def format_interval(ci95: Sequence[float] | None, format_spec: str = "+.3f") -> str:
    return " to ".join(format(bound, format_spec) for bound in ci95 or ())


def get_line_width() -> int:
    """Return the terminal's width, within limits. A pipe or a file gets the maximum."""
    columns = shutil.get_terminal_size((_MAX_LINE_WIDTH, 0)).columns
    return max(_MIN_LINE_WIDTH, min(columns, _MAX_LINE_WIDTH))


def fits_line_width(table: Table, max_name_width: int = _RESERVED_NAME_WIDTH) -> bool:
    """Whether `table` fits the line width, with names cut to `max_name_width`."""
    name_width, *value_widths = _measure_columns(_pad_cells(table))
    return min(name_width, max_name_width) + sum(value_widths) <= get_line_width()


def format_table(table: Table, is_compact: bool = False) -> str:
    """Lay out a table without truncating or wrapping any cell.

    A row name that would exceed the line width is printed on a separate line, above its values.

    Args:
        table: The first column is left-aligned, and the others are right-aligned.
        is_compact: Whether to omit the rule below the header, and the blank line above the legend.
    """
    if not table.rows:
        return ""
    rows = _pad_cells(table)
    names, value_widths = [row[0] for row in rows], _measure_columns(rows)[1:]
    max_name_width = get_line_width() - sum(value_widths)
    if max_name_width < names[0].cell_len:  # the table is too wide even without its names
        max_name_width = _RESERVED_NAME_WIDTH
    name_width = max((n.cell_len for n in names if n.cell_len <= max_name_width), default=0)
    widths = [max(name_width, 1), *value_widths]
    grid = RichTable.grid(*(Column(width=width, no_wrap=True) for width in widths))
    for name, *values in rows:
        # Unlike justify="right", Align keeps the trailing spaces that line up decimal points.
        grid.add_row(name if name.cell_len <= name_width else "", *map(Align.right, values))
    grid_lines = _CONSOLE.render_lines(grid, _CONSOLE.options.update_width(sum(widths)))

    # rich has no cell that spans columns, so long names and notes are inserted between its lines.
    lines, notes = [], ["", *(row[0].note for row in table.rows)]
    for name, note, segments in zip(names, notes, grid_lines, strict=True):
        if name.cell_len > name_width:
            lines.append(name.plain)
        lines.append("".join(segment.text for segment in segments))
        if name is names[0] and not is_compact:
            lines.append("-" * sum(widths))
        if note:
            lines.append(wrap_text(note, "  "))
    if table.legend:
        lines += [*[""] * (not is_compact), wrap_text(table.legend)]
    return "\n".join(lines)


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def wrap_text(text: str, prefix: str = "") -> str:
    """Wrap a paragraph to the line width.

    Args:
        text: Plain text. Its control characters are escaped.
        prefix: ASCII text that starts the first line. Later lines are indented by its length.
    """
    lines = _to_text(text).wrap(_CONSOLE, get_line_width() - len(prefix))
    return prefix + f"\n{' ' * len(prefix)}".join(line.plain.rstrip() for line in lines)


def format_list(items: Iterable[str]) -> str:
    return "\n".join(wrap_text(item, "- ") for item in items)


def truncate_line(prefix: str, text: str) -> str:
    """Join two parts of a line, within the line width where possible.

    Args:
        prefix: The part that is never truncated.
        text: The part that is truncated to the remaining width.
    """
    head, tail = _to_text(prefix), _to_text(text)
    tail.truncate(max(0, get_line_width() - head.cell_len), overflow="crop")
    return head.plain + tail.plain


def _pad_cells(table: Table) -> list[list[Text]]:
    """Return the header and the rows. Marks are padded, so that a column's values stay aligned."""
    widths = [max(len(cell.symbols) for cell in column) for column in table.columns]
    rows = (
        [cell.text + cell.symbols.ljust(width) for cell, width in zip(row, widths, strict=True)]
        for row in table.rows
    )
    return [list(map(_to_text, row)) for row in (table.header, *rows)]


def _measure_columns(rows: list[list[Text]]) -> list[int]:
    """Return each column's width, including the gap before it."""
    widths = [max(text.cell_len for text in column) for column in zip(*rows, strict=True)]
    return [widths[0], *(_COLUMN_GAP + width for width in widths[1:])]


def _to_text(value: str) -> Text:
    """Convert `value` to a `Text`, in which rich parses no markup or emoji codes."""
    return Text(re.sub("[\t\n]", " ", escape_control_characters(value)))
