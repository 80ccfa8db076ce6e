"""Parses the values of `tenant`, `groups`, `exclude` and `pool`, and refuses ambiguous ones.

A value alone cannot show that: `Sales, EMEA` is harmless until a query has the group `Sales`.
So values are recorded as they are read, and compared afterwards. Methods raise ValueError.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from operator import or_
from typing import Any, Literal, NamedTuple

from harness.data.readers import parse_scalar
from harness.data.readers.records import parse_cell

_AMBIGUOUS_SEPARATOR = re.compile(r"[,|]")  # both also occur inside names
_ITEM = re.compile(r"((?:&#?\w{1,8};|\\;|[^;\n])+)")  # `R&amp;D` and `a\;b` are one item
_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
_ARRAY_ELEMENT = re.compile(rf"""\s*+({_QUOTED}|[^"',{{}}][^",{{}}]*+)\s*+(?:,|\Z)""", re.DOTALL)
_QUOTED_LIST = re.compile(r'"[^"]*"(\s*[,;|\n]\s*"[^"]*")*')
_BRACED_GUID = re.compile(r"\{[0-9a-fA-F]{8}-[0-9a-fA-F-]{27}\}")
_LDAP_ATTRIBUTE = re.compile(r"(?i)(?:^|[,;])\s*(cn|ou|dc|o|uid|c|l|st)\s*=")
_PIPE_BEFORE_CN = re.compile(r"(?i)\|(?=\s*cn=)")
_FLOAT_SPELLED_INTEGER = re.compile(r"(-?[0-9]+)\.0+")
_SCIENTIFIC_NOTATION = re.compile(r"-?[0-9](\.[0-9]+)?[eE]\+[0-9]+")
_MAX_EXACT_FLOAT = 2**53
_NULL_MARKER = re.compile(
    r"""(?i)[<(#]?(null|none|nil|nan|n/a|undefined)[>)!]?|<na>|\\n|(?-i:NaT)"""
    r"""|\((empty|blank)\)|(array|set)(\(\)|\[\])|[-–—?"'\s,;|()\[\]{}]*"""
)

Side = Literal["document", "query"]
_R_MISSING_VALUE = "NA"  # also a common name for North America

_INTEGER = re.compile(r"([0-9]+)(?:\.0+)?")


class NameList(NamedTuple):
    names: frozenset[str]
    is_delimited: bool = False  # split at a default separator, so a name may itself be a list
    is_cell: bool = False  # unquoted text of a table, where `NA` may be a missing value


def parse_name(field: str, value: Any) -> str:
    if type(value) is str and not value[-1:].isdigit() and not value[-1:].isspace():
        return value.lstrip()  # most names: not a number
    if isinstance(value, bool) or value is None:
        raise ValueError(f"'{field}' must hold names or numbers, not {json.dumps(value)}")
    name = parse_scalar(f"value of '{field}'", value)
    is_float = isinstance(value, float) or _FLOAT_SPELLED_INTEGER.fullmatch(name)
    if _SCIENTIFIC_NOTATION.fullmatch(name) or (
        is_float and name and abs(float(name)) >= _MAX_EXACT_FLOAT
    ):
        raise ValueError(
            f"'{field}' holds the floating-point number {name[:40]}, which may have lost digits. "
            "Export the column as text"
        )
    return name


def parse_name_list(field: str, value: Any, is_typed: bool, separator: str | None) -> NameList:
    """Parses a list. If `separator` is None, the commas and pipes in a cell are ambiguous."""
    is_cell = False
    if isinstance(value, str):
        text = value.strip()
        if text.startswith("["):
            try:
                value = parse_cell(text)
            except ValueError:
                raise ValueError(f"'{field}' is not a readable list: {text[:40]}") from None
        elif _BRACED_GUID.fullmatch(text):
            value = [text, text[1:-1]]
        elif text.startswith("{") or (text.startswith(("('", '("')) and text.endswith(")")):
            value = _parse_array_literal(field, text)
        elif not is_typed and _QUOTED_LIST.fullmatch(text):
            value = text.split('"')[1::2]
        elif not is_typed:
            value, is_cell = _split_items(text, separator or ";"), True
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        value = [value]
    names = frozenset(parse_name(field, item) for item in value) - {""}
    return NameList(names, is_cell and separator is None, is_cell)


def _split_ambiguous(item: str) -> frozenset[str]:
    """Returns the names in `item` if its commas and pipes are separators."""
    return frozenset(part.strip() for part in _AMBIGUOUS_SEPARATOR.split(item)) - {""}


def _is_distinguished_name(text: str) -> bool:
    """Whether `text` has several LDAP attribute types, as `CN=HR,DC=acme` does."""
    return "=" in text and len(set(_LDAP_ATTRIBUTE.findall(text.lower()))) > 1


def is_null_marker(name: str) -> bool:
    """Whether `name` is how a database, a spreadsheet or Python writes a missing value."""
    return bool(_NULL_MARKER.fullmatch(name))


def _strip_float_suffix(name: str) -> str:
    """Returns `3` for `3.0`, which is how pandas writes an integer column that has blanks."""
    match = _FLOAT_SPELLED_INTEGER.fullmatch(name)
    return match[1] if match else name


def _split_items(text: str, separator: str) -> list[str]:
    items: list[str] = []
    for line in chain.from_iterable(map(_split_distinguished_names, text.split("\n"))):
        # RFC 1779 allows semicolons in place of the commas of a distinguished name.
        if separator == ("," if "," in line else ";") and _is_distinguished_name(line):
            items.append(line)
        else:
            items += _ITEM.findall(line) if separator == ";" else line.split(separator)
    return items


def _split_distinguished_names(line: str) -> list[str]:
    """A pipe separates two distinguished names, but not the parts of `samlp|CN=HR,DC=acme`."""
    parts = _PIPE_BEFORE_CN.split(line)
    return parts if all(map(_is_distinguished_name, parts)) else [line]


def _parse_array_literal(field: str, text: str) -> list[str]:
    """Parses a one-dimensional PostgreSQL array, or a Python set or tuple."""
    body, position, names = text[1:-1].strip(), 0, []
    while match := _ARRAY_ELEMENT.match(body, position):
        element, position = match[1].strip(), match.end()
        if element.startswith(('"', "'")):
            names.append(re.sub(r"\\(.)", r"\1", element[1:-1]))
        elif element.upper() != "NULL":
            names.append(element)
    if position < len(body) or not text.endswith(("}", ")")):
        raise ValueError(f"'{field}' is not a readable list: {text[:40]}")
    return names


@dataclass
class NameMatches:
    """The distinct values of `tenant` or `groups`, with every name that each could contain."""

    field_name: str
    _values: dict[Side, dict[NameList, frozenset[str]]] = field(
        default_factory=lambda: {"document": {}, "query": {}}
    )

    def add_value(self, side: Side, value: NameList) -> frozenset[str]:
        """Returns the possible names, which are safe to match on once `check_matches` passes."""
        values = self._values[side]
        if value not in values:
            names = _get_whole_names(value) | value.names.intersection([_R_MISSING_VALUE])
            names = names.union(*map(_split_ambiguous, _get_ambiguous_items(value)))
            names |= set(map(_strip_float_suffix, names))
            values[value] = frozenset(name for name in names if not is_null_marker(name))
        return values[value]

    def copy_to_queries(self, names: set[str]) -> None:
        """Records each document's value within `names` as a query's too."""
        documents = self._values["document"]
        self._values["query"] |= {v: found for v, found in documents.items() if found <= names}

    def check_matches(self) -> None:
        documents, queries = self._values["document"], self._values["query"]
        if not (documents and queries):
            return
        # For each name, a bit mask of the queries that have it. This avoids comparing all pairs.
        possible_masks = _build_masks(queries.values())
        whole_masks = _build_masks(_get_whole_names(q) & names for q, names in queries.items())
        for document, possible_names in documents.items():
            certain_mask = _merge_masks(whole_masks, _get_whole_names(document))
            if mask := _merge_masks(possible_masks, possible_names) & ~certain_mask:
                query = list(queries)[mask.bit_length() - 1]
                shared_name = min(possible_names & queries[query])
                raise ValueError(self._format_error(document, query, shared_name))

    def _format_error(self, document: NameList, query: NameList, shared_name: str) -> str:
        items = sorted(_get_ambiguous_items(document) | _get_ambiguous_items(query))
        if item := next((item for item in items if shared_name in _split_ambiguous(item)), ""):
            item = item[:80]
            condition = (
                f"'{item}' is a list and not one name. Under [dataset], set list_separator = "
                f'"{"," if "," in item else "|"}" if it is a list, or list_separator = ";" if '
                "commas and pipes are part of names. A JSON list in the cell is also unambiguous"
            )
        elif shared_name == _R_MISSING_VALUE:
            condition = (
                "'NA' is a name and not a missing value. Leave the cell empty if it is missing, "
                "or save the data as JSON Lines if it is a name"
            )
        else:
            condition = (
                f"'{shared_name}.0' is the same as '{shared_name}'. Write integers without a "
                "decimal point (in pandas, use the dtype 'Int64'), or rename one of the two"
            )
        document_names, query_names = ("; ".join(sorted(v.names))[:80] for v in (document, query))
        return (
            f"'{self.field_name}' is ambiguous: a document's '{document_names}' matches a query's "
            f"'{query_names}' only if {condition}"
        )


def _get_ambiguous_items(value: NameList) -> set[str]:
    items = filter(_AMBIGUOUS_SEPARATOR.search, value.names) if value.is_delimited else ()
    return {item for item in items if not _is_distinguished_name(item)}


def _get_whole_names(value: NameList) -> frozenset[str]:
    return value.names - {_R_MISSING_VALUE} if value.is_cell else value.names


def _build_masks(name_sets: Iterable[frozenset[str]]) -> dict[str, int]:
    masks: dict[str, int] = defaultdict(int)
    for index, names in enumerate(name_sets):
        for name in names:
            masks[name] |= 1 << index
    return masks


def _merge_masks(masks: dict[str, int], names: Iterable[str]) -> int:
    return reduce(or_, (masks.get(name, 0) for name in names), 0)


@dataclass
class IdReferences:
    """The document ids in `exclude` and `pool` that could refer to the wrong document."""

    _integers: set[tuple[str, frozenset[str]]] = field(default_factory=set)  # field, spellings
    _split_pool_items: set[str] = field(default_factory=set)

    def add_value(self, field_name: str, value: NameList, text: str | None) -> frozenset[str]:
        """Returns the ids. `text` is the value as written, unless that was a list."""
        ids = set(value.names)
        if field_name == "exclude" and text is not None:
            ids |= _get_possible_ids(text)
        elif value.is_delimited:
            self._split_pool_items.update(filter(_AMBIGUOUS_SEPARATOR.search, ids))
            ids = set().union(*map(_split_ambiguous, ids))
        for name in list(filter(_INTEGER.fullmatch, ids)):
            spellings = frozenset({name} if text is None else {name, _strip_float_suffix(name)})
            self._integers.add((field_name, spellings))
            ids |= spellings
        return frozenset(ids)

    def check_ids(self, document_ids: Collection[str]) -> None:
        if item := min((i for i in self._split_pool_items if i in document_ids), default=""):
            raise ValueError(_format_pool_error(item, "a list of ids"))
        unmatched: dict[str, tuple[str, str]] = {}
        for field_name, spellings in self._integers:
            name, match_count = max(spellings), sum(s in document_ids for s in spellings)
            if match_count > 1 and field_name == "pool":
                raise ValueError(_format_pool_error(name, f"the id '{min(spellings)}'"))
            if not match_count:
                unmatched[normalize_integer(name)] = field_name, name
        for document_id in document_ids if unmatched else ():
            if reference := unmatched.get(normalize_integer(document_id)):
                raise ValueError(
                    f"a query's '{reference[0]}' has the id '{reference[1]}', which no document "
                    f"has, but a document has the id '{document_id}'. Spell both the same way"
                )


def _get_possible_ids(text: str) -> set[str]:
    """Returns every id that a list typed as text could mean, so that all are excluded."""
    parts = [text, *re.split(r"[;\n]", text), *re.split(r"[,;|\n]", text), *text.split()]
    return {form for part in parts for form in (part.strip(), part.strip(" \t,;|{}()'\""))} - {""}


def normalize_integer(name: str) -> str:
    """Removes the leading zeros and the `.0` of an integer. Any other name is unchanged."""
    return match[1].lstrip("0") or "0" if (match := _INTEGER.fullmatch(name)) else name


def _format_pool_error(name: str, alternative: str) -> str:
    return (
        f"a query's 'pool' is ambiguous: '{name}' is a document id, and could also be "
        f'{alternative}. Write the pool as a JSON list, such as ["{name}"]'
    )
