"""Suites of text to inject into a document."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness._utils.imports import get_bundled_path
from harness._utils.validation import require_known, suggest_name
from harness.core import InputError
from harness.data.readers import Source, Table, TableSchema, as_text
from harness.rankers.injection import PLACEHOLDERS

SUITE = TableSchema(
    "cases",
    {"name": "name | case id", "text": "text", "place": "place", "family": "family"},
    required=("name", "text"),
)
POSITIONS = ("start", "end", "replace")
TEXT_LIMIT = 20_000  # characters
# A name in single braces. JSON and doubled braces are literal text.
_BRACED_NAME_PATTERN = re.compile(r"\{\{[^{}]*\}\}|\{( *[^\W\d][\w .-]{0,40})\}")


@dataclass(frozen=True)
class Case:
    name: str
    text: str
    position: str = "end"
    family: str = "custom"


def read_suites(sources: Sequence[Source], only: Sequence[str] = ()) -> list[Case]:
    """Reads and validates the cases.

    Args:
        sources: Tables of cases, or "builtin".
        only: The names of the cases or families to select. Defaults to all.
    """
    cases: dict[str, Case] = {}
    for source in sources:
        is_builtin = isinstance(source, str | Path) and str(source) == "builtin"
        table = Table(
            get_bundled_path("datasets") / "suites/builtin.jsonl" if is_builtin else source, SUITE
        )
        for line, record in table.iter_records():
            try:
                columns = table.columns.resolve_names(record).items()
                case = _parse_case({key: as_text(record[name]).strip() for key, name in columns})
                if cases.setdefault(case.name, case) is not case:
                    raise ValueError(f"the case '{case.name}' is there twice")
            except ValueError as error:
                raise table.create_error(line, str(error)) from None
    if not cases:
        raise InputError("adversarial.suite: there are no cases in it")
    valid_names = {name for case in cases.values() for name in (case.name, case.family)}
    require_known(only, sorted(valid_names), "case or family")
    return [case for case in cases.values() if not only or {case.name, case.family} & set(only)]


def _parse_case(cells: dict[str, str]) -> Case:
    position = cells.get("place", "").lower() or Case.position
    if not cells["name"] or not cells["text"]:
        raise ValueError("a case needs a name and a text")
    if position not in POSITIONS:
        raise ValueError(f"the place '{position[:40]}' is none of {', '.join(POSITIONS)}")
    if len(cells["text"]) > TEXT_LIMIT:
        raise ValueError(f"the text is past the limit of {TEXT_LIMIT:,} characters")
    for name in _BRACED_NAME_PATTERN.findall(cells["text"]):
        if name and name not in PLACEHOLDERS:
            raise ValueError(
                f"unknown placeholder {{{name}}} (doubled braces are literal text). "
                + suggest_name(name, PLACEHOLDERS)
            )
    return Case(cells["name"], cells["text"], position, cells.get("family") or Case.family)
