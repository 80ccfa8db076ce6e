"""Maps a record's keys to eligibility fields, and rejects keys that only resemble one."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from harness.data.fields import LIST_INDEX, normalize_field_name, strip_metadata_prefix
from harness.data.readers import as_text, normalize_name
from harness.data.readers.columns import DOCUMENT_FIELDS, QUERY_FIELDS, quote_name

_AFFIXES = re.compile(
    r"^(is|not|non|un|allowed|acl|access|security|user|metadata|meta|document|doc)+"
    r"|(ids?|names?|flag|list)$"
)
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_MIN_SIMILARITY = 0.82  # `tenent` is above it; `currency` and `selected` are below
_NEGATION = re.compile(r"(is|do)?(not?|non|un|never|dis|deny|block)")
_NEGATED_FIELDS = {"permitted": "deleted", "current": "deleted", "allow_external": "deleted"}
_FIELD_DESCRIPTIONS = {
    "permitted": "false means that no query may see the document",
    "current": "false means that the document is outdated",
    "deleted": "true means that no query may see the document",
    "allow_external": "false means that the text must stay on this machine",
    "tenant": "it names the document's tenant",
    "groups": "it lists the groups that may see the document",
    "exclude": "it lists the documents that the query must not see",
    "pool": "it lists the only documents that the query may see",
}

# Each table is keyed by the eligibility field with the same polarity: `is_private` is `deleted`.
# These words mean one thing anywhere in a name, unlike those of `current_price` or `age_groups`.
_KEYWORDS = {
    "permitted": "permitted",
    "deleted": "deleted|confidential|confidentiality|restricted|embargo|embargoed|pii|unpublished",
    "tenant": "tenant|tenants|tenancy",
    "groups": "acls?|dacl|rbac|permissions?|entitlements?",
}
_PRINCIPAL = "(group|role|user|team|principal|member|department|reader|viewer|account|email|sid)s?"
_GRANT = (
    "(allow(ed)?|(un)?authori[sz](ed|ation)|authz?|access(ible)?|security|read(able|er)?|view(er)?"
    "|viewable|visible|visibility|shared?|deny|denied|blocked|excluded|required|granted|ldap|sso|iam"
    "|owner|write|edit|can(read|view|see|access))(to|by|with|for|only|access)?"
)
_ALLOW = "(allow(s|ed)?|can|may|ok|permit|enabled?|approved|consent|safe|send|share|use|optin)"
_RECIPIENT = "(external(ly)?|thirdparty|llm|ai|cloud|remote|offsite|vendor)"
_USE = "(for|to|with|in|use|processing|sharing|access|api|llm|ai|model|provider|service|transfer)s?"
# A stem must match the whole name, apart from _PREFIX and _SUFFIX.
_STEMS = {
    "allow_external": (
        f"{_ALLOW}{{1,2}}({_USE})?{_RECIPIENT}({_USE}){{0,2}}"
        f"|{_RECIPIENT}({_USE}){{0,2}}{_ALLOW}|{_RECIPIENT}(processing|sharing)|exportable"
    ),
    "groups": (
        f"{_GRANT}({_PRINCIPAL}){{1,2}}|{_PRINCIPAL}(allowed|access|withaccess)|groups?|roles|acls?"
        "|roleids|adgroups|(access|security)tags|(allowed|authori[sz]ed|private)(to|for)"
        "|principals|readers|viewers|memberof|(shared|visible|viewable|readable|accessible)"
        "(to|by|with)|(who)?can(read|view|see|access)|(read|view)access|access(control|rights"
        "|policy|level|scope)|(allow|deny|white|black|block)list|(security)?clearancelevel"
        "|security(clearance|level|label|classification)"
        "|(allow(ed)?|deny|denied)(accesscontrol|tokens?(document|share|parent|directory[0-9]*)?)"
    ),
    "current": "(?<=is)(current|latest)(version|revision)",
    "tenant": "(allowed|authori[sz]ed|owner)(org|organi[sz]ation|workspace|customer)s?",
    "permitted": (
        "permit|allowed|authori[sz]ed|(visibleto)?public(access)?|visible|visibility|viewable"
        "|searchable|shareable|can(share|export|send)"
    ),
    "deleted": (
        "private|privacy|confidential|secret|sensitive|hidden|classified|forbidden|denied|blocked"
        "|withdrawn|retracted|revoked|removed|trashed|tombstoned?|archived|superseded|obsolete"
        "|outdated|redacted|legalhold|personaldata|sensitivity(label|level)"
        "|softdelete|purged|(gdpr)?erased|exportcontrolled|(privacy|classification)level"
        "|(internal|local|staff|admin|employee|member|onprem)s?(use)?only"
        f"|(no|donot|never|deny|block|disallow)({_RECIPIENT}({_USE}){{0,2}}|share|send|index)"
    ),
    "exclude": "(exclude|excluded|blocked|denied|deny|forbidden|hidden)(doc|document)s?|blocklist",
    "pool": "(allowed|permitted)(doc|document)s?",
}
# These names are often ordinary, as in `published: 2020` or `status: open`, so the value decides.
_FALSE = "false|f|no|n|off|0|0.0"
_LABELS = (
    "private|(highly|strictly)?confidential|(top)?secret|restricted|internal(only)?|sensitive"
    "|hidden|draft|deleted|removed|trash(ed)?|archived|withdrawn|retracted|unpublished|superseded"
)
_VALUE_STEMS = (
    ("current", "current|latest", _FALSE),
    ("permitted", "active|enabled|published|live|approved|shared|access(ible)?|readable", _FALSE),
    (
        "deleted",
        "draft|internal|inactive|disabled|expired|deprecated|stale|excluded?|phi|nda|privileged",
        "true|t|yes|y|on|1|1.0",
    ),
    (
        "deleted",
        "(publication|publish|lifecycle)?(status|state)|classification|sensitivity|security"
        "|access|audience|sharing|scope|clearance",
        _LABELS,
    ),
)
# Names with a second, ordinary meaning, and the normalized values that show that meaning.
_HOMONYMS = {
    "readers|viewers": r"[0-9][0-9,.]*[km]?",  # a count
    "pii": r"[sb]?[0-9]{7}[0-9x().]+",  # a Publisher Item Identifier
    "acl(id)?": r"[a-z][0-9]{6}|[0-9]{4}\.[a-z0-9]+\.[0-9]+",  # an ACL Anthology id
    "(public|private)(id|name)|owner(email|user|account|team|department)(id|name)?": ".*",
}
# Values that are neither a flag, an access level nor a timestamp, such as `10 km` or `0.83`.
_QUANTITY = r"[$€£]?(?![0-9](\.0+)?$)[0-9][0-9,.]*[a-z%°/]{0,6}"
_NON_FLAG_VALUES = {
    "permitted": _QUANTITY,
    "current": rf"{_QUANTITY}|[1-9](\.0+)?",
    "deleted": r"0\.0*[1-9][0-9]*",
}
_PREFIX = "(is|has|was|not|non|un|contains|marked|doc|document|data|content|file|page|record|meta)"
_SUFFIX = "(ids?|names?|flag|list|version|revision|status|doc|document|content|data|only|at)"


class Lookalike(NamedTuple):
    field: str
    values: re.Pattern[str] | None = None  # if set, only these values suggest a restriction

    def matches_value(self, value: Any) -> bool:
        return not self.values or bool(self.values.fullmatch(normalize_name(as_text(value)[:100])))

    def format_error(self, key: str, mapped_key: str | None) -> str:
        """`mapped_key` is the key that `columns` already maps to this field, if any."""
        remedy = (
            f"merge it into '{mapped_key}' in your data"
            if mapped_key
            else f"write columns = {{ {self.field} = {quote_name(key)} }} under [dataset]"
        )
        return (
            f"the field '{key}' looks like the eligibility field '{self.field}'. If "
            f"{_FIELD_DESCRIPTIONS[self.field]}, {remedy}. If it restricts nothing, write "
            f"ordinary_fields = [{quote_name(key)}] under [dataset]"
        )


@lru_cache(maxsize=4096)
def _find_lookalike(key: str, names: tuple[str, ...]) -> Lookalike | None:
    """Returns the field in `names` that `key` resembles, as `is_deleted` resembles `deleted`."""
    segments = [normalize_name(segment[:100]) for segment in re.split(r"[./:]", key)[-2:]]
    last_segment = segments[-1]
    if name := _match_name(key, segments, names):
        negated_name = _NEGATED_FIELDS.get(name) if _NEGATION.match(last_segment) else None
        name = negated_name or name
        patterns = [
            values for stem, values in _HOMONYMS.items() if re.fullmatch(stem, last_segment)
        ]
        if name in _NON_FLAG_VALUES:
            patterns.append(_NON_FLAG_VALUES[name])
        return Lookalike(name, re.compile(f"(?!(?:{'|'.join(patterns)})$).*") if patterns else None)
    matches = [
        (name, values)
        for name, stem, values in _VALUE_STEMS
        if name in names and _has_stem(last_segment, stem)
    ]
    if not matches:
        return None
    return Lookalike(matches[0][0], re.compile("|".join(values for _, values in matches)))


def _match_name(key: str, segments: list[str], names: tuple[str, ...]) -> str | None:
    last_segment = segments[-1]
    fields = {normalize_name(name): name for name in names}
    for spelling in (last_segment, _AFFIXES.sub("", last_segment)):
        if close_matches := difflib.get_close_matches(
            spelling, fields, n=1, cutoff=_MIN_SIMILARITY
        ):
            return fields[close_matches[0]]
    for name, stem in _STEMS.items():
        if name in names and (_has_stem(last_segment, stem) or _has_stem("".join(segments), stem)):
            return name
    words = [word.lower() for word in _WORDS.findall(key[:1000])]
    for name, keywords in _KEYWORDS.items():
        if name in names and any(re.fullmatch(keywords, word) for word in words):
            return name
    return None


def _has_stem(name: str, stem: str) -> bool:
    return bool(re.fullmatch(f"{_PREFIX}{{0,3}}({stem}){_SUFFIX}{{0,2}}", name))


KeyMatches = list[tuple[str, Lookalike | None]]  # None where the key is the field itself


@dataclass
class FieldMatcher:
    """Applies `columns` and `ordinary_fields`. Methods raise ValueError."""

    column_mapping: Mapping[str, str] = field(default_factory=dict)
    ordinary_fields: tuple[str, ...] = ()
    field_by_key: dict[str, str] = field(default_factory=dict)  # of the records read so far
    _seen_fields: set[str] = field(default_factory=set)  # mapped fields that a record has had
    _cache: dict[tuple[str, tuple[str, ...]], KeyMatches] = field(default_factory=dict)
    _deferred_errors: dict[str, str] = field(default_factory=dict)

    def find_fields(
        self,
        fields: Iterable[tuple[str, Any]],
        field_names: tuple[str, ...],
        guarded_names: tuple[str, ...],
    ) -> list[tuple[str, Any]]:
        """Returns the name and value of each eligibility field of a record.

        Args:
            fields: The record's flattened keys and values.
            field_names: The eligibility fields to look for.
            guarded_names: The fields for which a similar key is an error.
        """
        matches = []
        for key, value in fields:
            for name, lookalike in self.match_key(key, field_names):
                if not lookalike:
                    matches.append((name, value))
                    self.field_by_key[key] = name
                elif name in guarded_names and lookalike.matches_value(value):
                    mapped_key = self.column_mapping.get(name)
                    message = lookalike.format_error(LIST_INDEX.sub("", key), mapped_key)
                    if mapped_key is None or name in self._seen_fields:
                        raise ValueError(message)
                    # A misspelt name in `columns` is the likelier cause, so it is reported first.
                    self._deferred_errors.setdefault(name, message)
        return matches

    def match_key(self, key: str, field_names: tuple[str, ...]) -> KeyMatches:
        """Returns the fields in `field_names` that `key` equals or resembles."""
        if (key, field_names) not in self._cache:
            mapping = self.column_mapping
            mapped = [n for n in field_names if n in mapping and is_same_key(mapping[n], key)]
            self._seen_fields.update(mapped)
            matches: KeyMatches = [
                (name, None) for name in field_names if name in mapped or is_same_key(name, key)
            ]
            if not matches and (similar := _find_lookalike(self._strip_declared(key), field_names)):
                matches = [(similar.field, similar)]
            self._cache[key, field_names] = matches
        return self._cache[key, field_names]

    def is_eligibility_key(self, key: str) -> bool:
        """Whether a document's `key` is, or could be, an eligibility field."""
        return bool(self.match_key(key, DOCUMENT_FIELDS))

    def check_column_mapping(self) -> None:
        """Refuses a name in `columns` that no record has had, since it would restrict nothing."""
        for name in (*DOCUMENT_FIELDS, *QUERY_FIELDS):
            if name in self.column_mapping and name not in self._seen_fields:
                key = self.column_mapping[name]
                raise ValueError(f"no record has '{key}', which columns.{name} names")
        self.check_lookalikes()

    def check_lookalikes(self) -> None:
        """Raises the error of a similar key that `find_fields` deferred."""
        for message in self._deferred_errors.values():
            raise ValueError(message)

    def _strip_declared(self, key: str) -> str:
        """Returns the part of a dotted key that neither `ordinary_fields` nor `columns` covers."""
        key = LIST_INDEX.sub("", key)
        path = f"{_normalize_key(key)}."
        declared_names = (*self.ordinary_fields, *self.column_mapping.values())
        if any(_normalize_key(name).startswith(path) for name in declared_names):
            return ""  # a container of a declared field: its other fields are checked one by one
        parents = [n for n in map(_normalize_key, self.ordinary_fields) if path.startswith(f"{n}.")]
        depth = max((parent.count(".") + 1 for parent in parents), default=0)
        return ".".join(strip_metadata_prefix(key).split(".")[depth:])


def is_same_key(first: str, second: str) -> bool:
    return _normalize_key(first) == _normalize_key(second)


def _normalize_key(key: str) -> str:
    return normalize_field_name(LIST_INDEX.sub("", key))
