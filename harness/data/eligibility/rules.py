"""Access rules for documents. Every restriction must hold, and an ambiguous one is an error."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from harness.data.eligibility.field_names import FieldMatcher, is_same_key
from harness.data.eligibility.values import (
    IdReferences,
    NameList,
    NameMatches,
    Side,
    is_null_marker,
    parse_name,
    parse_name_list,
)
from harness.data.fields import LIST_INDEX
from harness.data.readers import as_text
from harness.data.readers.columns import DOCUMENT_FIELDS, QUERY_FIELDS

_UNRESTRICTED_VALUES = {
    "permitted": True,
    "current": True,
    "deleted": False,
    "allow_external": True,
}
FLAG_BY_TEXT = dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0", "0.0"), False
)


class Access(NamedTuple):
    """A document's restrictions."""

    blocked: bool = False
    tenants: frozenset[str] = frozenset()
    groups: tuple[frozenset[str], ...] = ()  # the query must share one of each
    allow_external: bool = True

    def admits_scope(self, scope: Scope) -> bool:
        return (
            not self.blocked
            and self.tenants <= {scope.tenant}
            and all(groups & scope.groups for groups in self.groups)
        )

    def derive_scope(self) -> Scope | None:
        """The scope with this tenant and these groups, or None if no query is eligible."""
        tenant = next((name for name in self.tenants if not is_null_marker(name)), None)
        scope = Scope(tenant, frozenset().union(*self.groups))
        return scope if self.admits_scope(scope) else None

    def merge_with(self, other: Access) -> Access:
        """Returns the access under which the restrictions of both hold."""
        merged = Access(
            self.blocked or other.blocked,
            self.tenants | other.tenants,
            tuple(dict.fromkeys((*self.groups, *other.groups))),
            self.allow_external and other.allow_external,
        )
        return _get_interned_access(merged)


OPEN = Access()


class Scope(NamedTuple):
    """A query's tenant, groups and document filters."""

    tenant: str | None = None
    groups: frozenset[str] = frozenset()
    exclude: frozenset[str] = frozenset()
    pool: frozenset[str] | None = None

    def allows_document(self, document_id: str, access: Access, parent: str | None = None) -> bool:
        """`exclude` and `pool` match a chunk by its own id or by that of its `parent`."""
        return (
            document_id not in self.exclude
            and parent not in self.exclude
            and (self.pool is None or document_id in self.pool or parent in self.pool)
            and (access is OPEN or access.admits_scope(self))
        )

    def as_json(self) -> list[object]:
        """Returns a canonical form, for hashing."""
        return [sorted(part) if isinstance(part, frozenset) else part for part in self]


@dataclass
class EligibilityRules:
    """How a dataset's eligibility fields are read. Its methods raise ValueError."""

    matcher: FieldMatcher = field(default_factory=FieldMatcher)
    blank_is_open: tuple[str, ...] = ()
    archive: bool = False  # outdated documents are eligible
    list_separator: str | None = None
    _tenants: NameMatches = field(default_factory=lambda: NameMatches("tenant"))
    _groups: NameMatches = field(default_factory=lambda: NameMatches("groups"))
    _ids: IdReferences = field(default_factory=IdReferences)
    _is_checked: bool = False

    def parse_access(self, fields: Iterable[tuple[str, Any]], is_typed: bool = True) -> Access:
        """Returns a document's restrictions.

        Args:
            fields: The document's flattened keys and values.
            is_typed: False for CSV and Excel, where every value is text.
        """
        access = OPEN
        for name, value in self.matcher.find_fields(fields, DOCUMENT_FIELDS, DOCUMENT_FIELDS):
            if self._is_blank(name, value):
                continue
            if name == "tenant":
                tenant = self._read_tenant("document", value, is_typed)
                access = access._replace(tenants=access.tenants | {tenant})
            elif name == "groups":
                names = parse_name_list(name, value, is_typed, self.list_separator)
                groups = self._groups.add_value("document", names)
                access = access._replace(groups=(*access.groups, groups))
            elif name == "allow_external":
                access = access._replace(
                    allow_external=parse_flag(name, value) and access.allow_external
                )
            elif parse_flag(name, value) != _UNRESTRICTED_VALUES[name] and not (
                name == "current" and self.archive
            ):
                access = access._replace(blocked=True)
        return _get_interned_access(access)

    def parse_external_flag(self, value: Any) -> bool:
        """Parses one value of `allow_external`, which `blank_is_open` may allow to be blank."""
        return self.parse_access([("allow_external", value)]).allow_external

    def parse_scope(self, fields: Iterable[tuple[str, Any]], is_typed: bool = True) -> Scope:
        """Returns a query's scope.

        Args:
            fields: The query's flattened keys and values.
            is_typed: False for CSV and Excel, where every value is text.
        """
        values: dict[str, Any] = {}
        fields = list(fields)
        for key, value in fields:
            for name, lookalike in self.matcher.match_key(key, tuple(_UNRESTRICTED_VALUES)):
                is_restricting = FLAG_BY_TEXT.get(as_text(value).strip().lower()) == (
                    not _UNRESTRICTED_VALUES[name]
                )
                if is_restricting and (not lookalike or key.startswith("file.")):
                    raise ValueError(f"'{key}' restricts nothing on a query. Put it on documents")
        for name, value in self.matcher.find_fields(fields, QUERY_FIELDS, ("exclude", "pool")):
            # A query without a tenant or groups matches fewer documents, so a blank is safe.
            if self._is_blank(name, value, is_safe=name != "pool"):
                continue
            parsed_value = self._read_query_value(name, value, is_typed)
            if values.setdefault(name, parsed_value) != parsed_value:
                raise ValueError(f"'{name}' is given twice, with different values")
        if self._is_checked:  # a query that is read after the corpus
            self._check_matches()
        return Scope(**values)

    def check_ambiguity(self, document_ids: Collection[str]) -> None:
        """Call after all records are read, and before any text is used."""
        self._check_matches()
        self._ids.check_ids(document_ids)
        self._is_checked = True

    def check_derived_scopes(self, accesses: Collection[Access]) -> None:
        """Refuses the ambiguous matches of queries with the values of these documents."""
        self._tenants.copy_to_queries({name for access in accesses for name in access.tenants})
        self._groups.copy_to_queries({n for a in accesses for names in a.groups for n in names})
        self._check_matches()

    def list_restricting_fields(self) -> list[str]:
        """Returns the eligibility fields of the records read so far, with any mapped key."""
        return sorted(
            {
                name if is_same_key(key, name) else f"{LIST_INDEX.sub('', key)} (as {name})"
                for key, name in self.matcher.field_by_key.items()
                if not (name == "current" and self.archive)
            }
        )

    def _check_matches(self) -> None:
        self._tenants.check_matches()
        self._groups.check_matches()

    def _read_tenant(self, side: Side, value: Any, is_typed: bool) -> str:
        tenant = parse_name("tenant", value)
        self._tenants.add_value(side, NameList(frozenset([tenant]), is_cell=not is_typed))
        return tenant

    def _read_query_value(self, name: str, value: Any, is_typed: bool) -> Any:
        if name == "tenant":
            tenant = self._read_tenant("query", value, is_typed)
            return None if is_null_marker(tenant) else tenant
        names = parse_name_list(name, value, is_typed, self.list_separator)
        if name == "groups":
            return self._groups.add_value("query", names)
        is_text = isinstance(value, str) and not value.lstrip().startswith("[")
        return self._ids.add_value(name, names, value if is_text else None)

    def _is_blank(self, name: str, value: Any, is_safe: bool = False) -> bool:
        if type(value) is list or as_text(value).strip():
            return False
        spellings = (name, self.matcher.column_mapping.get(name, name))
        if is_safe or any(is_same_key(a, b) for a in spellings for b in self.blank_is_open):
            return True
        raise ValueError(
            f"'{name}' is present but empty. Fill it in, or, if empty means unrestricted, "
            f'write blank_is_open = ["{name}"] under [dataset]'
        )


def parse_flag(name: str, value: Any) -> bool:
    """Parses a boolean, or raises ValueError.

    Args:
        name: The field name for the error message.
        value: A boolean, a number or text such as `yes`.
    """
    if (parsed_value := FLAG_BY_TEXT.get(as_text(value).strip().lower())) is None:
        raise ValueError(f"'{name}' must be true or false, got '{as_text(value)[:40]}'")
    return parsed_value


@lru_cache(maxsize=4096)
def _get_interned_access(access: Access) -> Access:
    """Equal restrictions share one object."""
    return OPEN if access == OPEN else access
