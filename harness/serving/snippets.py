"""Reads one query's snippets, and applies eligibility to them as to a corpus."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from harness._utils.formatting import replace_surrogates
from harness._utils.settings import validate_settings
from harness.core import InputError, Snippet, SnippetWithFields
from harness.data.corpus import DOCUMENTS, Corpus
from harness.data.fields import (
    TEXT_COLUMNS,
    normalize_field_name,
    omit_field,
    strip_metadata_prefix,
    truncate_text,
)
from harness.data.readers import as_text
from harness.data.readers.columns import Columns
from harness.data.settings import DatasetSettings
from harness.rankers.protocols import RankingInput

type Snippets = Mapping[Any, Any] | Iterable[str | Sequence[Any] | Mapping[str, Any]]
_MIN_PREFIX_LENGTH = 10_000  # characters; far longer than an id or a number
_TEXT_KEYS = ("title", *TEXT_COLUMNS.split())


class ParsedQuery(NamedTuple):
    ranking_input: RankingInput
    original_ids: Mapping[str, Any]  # each id as it was given, by its text form

    def restore_ids(self, order: Sequence[str]) -> list[Any]:
        return [self.original_ids[document] for document in order]


class SnippetReader:
    def __init__(self, dataset_table: Mapping[str, Any]) -> None:
        """`dataset_table` holds keys of `[dataset]`."""
        self._settings = validate_settings(DatasetSettings, dataset_table)
        self._prefix_length = max(_MIN_PREFIX_LENGTH, 40 * self._settings.snippet_words)

    def find_id_key(self, keys: Iterable[str]) -> str:
        """Returns the key that holds the id of a record with `keys`, or "id" if none does."""
        columns = Columns(DOCUMENTS, self._settings.columns)
        matches = columns.match_names(omit_field(keys, self._settings.parent_field))
        return matches.get("document_id", ["id"])[0]

    def parse_query(
        self,
        query: str,
        snippets: Snippets,
        tenant: object,
        groups: object,
        query_fields: object = None,
    ) -> ParsedQuery:
        """Drops the snippets that are not eligible for the query.

        Args:
            query: The query's text.
            snippets: As for `harness.rerank`, in baseline order.
            tenant: The query's tenant.
            groups: The query's groups.
            query_fields: The values for an instruction, by name, or None.
        """
        if not isinstance(query_fields, Mapping | None):
            raise InputError(f"query_fields must be a mapping, got {type(query_fields).__name__}")
        parsed = self._parse_snippets(query, snippets, tenant, groups)
        ranking_input, inherited = parsed.ranking_input, _get_inherited_fields(snippets)
        if not (query_fields or inherited):
            return parsed
        fields = {**inherited, **ranking_input.fields}
        ranking_input = replace(ranking_input, fields=fields, query_fields=dict(query_fields or {}))
        return parsed._replace(ranking_input=ranking_input)

    def _parse_snippets(
        self, query: str, snippets: Snippets, tenant: object, groups: object
    ) -> ParsedQuery:
        if not isinstance(query, str):
            raise InputError(f"query must be text, got {type(query).__name__}")
        if isinstance(snippets, str | bytes) or not isinstance(snippets, Iterable):
            raise InputError(f"snippets must be a list or a mapping, got {type(snippets).__name__}")
        query, settings = replace_surrogates(query), self._settings
        is_frame = hasattr(snippets, "columns")
        records: Any = snippets if is_frame else list_records(snippets)
        if not len(records):
            return ParsedQuery(RankingInput("", query, []), {})
        is_plain = not is_frame and all(row.keys() == {"id", "text"} for row in records)
        has_scope = tenant is not None or not isinstance(groups, tuple) or groups
        if is_plain and not (settings.columns or has_scope) and (id_map := _map_clean_ids(records)):
            snippet_list = self._read_plain_snippets(id_map, [row["text"] for row in records])
            return ParsedQuery(RankingInput("", query, snippet_list), id_map)
        records = (
            self._shorten_frame(records) if is_frame else list(map(self._shorten_row, records))
        )
        table = settings.create_table(records, DOCUMENTS)
        text_fields = () if is_plain else settings.text_fields
        # One query's snippets may all lack an optional text field, but not every text field.
        corpus = Corpus(table, settings.build_rules(), text_fields, settings.parent_field)
        corpus.is_partial, corpus.requires_parents = bool(text_fields), False
        corpus.load_documents()
        if text_fields and corpus.texts and not any(corpus.texts.values()):
            seen_keys = corpus.seen_keys
            if "text" in seen_keys and seen_keys.isdisjoint(map(normalize_field_name, text_fields)):
                # The caller has joined the text fields, as for plain snippets.
                corpus.texts = {d: as_text(corpus.fields[d].get("text")) for d in corpus.texts}
            else:
                corpus.check_text_fields(seen_keys, table.name)
        try:
            scope = corpus.rules.parse_scope([("tenant", tenant), ("groups", groups)])
        except ValueError as error:
            raise InputError(str(error)) from None
        ids = [d for d in corpus.texts if scope.allows_document(d, corpus.access[d])]
        eligible = [self._create_snippet(d, corpus.texts[d]) for d in ids]
        private_ids = frozenset(d for d in ids if not corpus.access[d].allow_external)
        rows = (record for _, record in table.iter_records()) if is_frame else records
        original_ids = (row[corpus.resolve_names(row)["document_id"]] for row in rows)
        return ParsedQuery(
            RankingInput("", query, eligible, private_ids, fields=corpus.fields),
            dict(zip(corpus.access, original_ids, strict=True)),
        )

    def _read_plain_snippets(self, ids: Iterable[str], texts: Sequence[str]) -> list[Snippet]:
        if max(map(len, texts)) > self._prefix_length:
            texts = [self._shorten_field("text", text) for text in texts]
        return list(map(self._create_snippet, ids, map(replace_surrogates, texts), strict=True))

    def _shorten_row(self, record: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
        return {key: self._shorten_field(f"{prefix}{key}", value) for key, value in record.items()}

    def _shorten_frame(self, frame: Any) -> Any:
        frame = frame.copy(deep=False)
        for index, (key, column) in enumerate(frame.items()):
            if column.dtype.kind == "O":
                shorten_cell = partial(self._shorten_field, str(key))
                frame.isetitem(index, type(column)(map(shorten_cell, column), frame.index, object))
        return frame

    def _shorten_field(self, key: str, value: Any) -> Any:
        """Replaces a long text with a prefix that gives the same snippet, so that reading a record
        takes bounded time. A value that could hold a restriction stays whole."""
        if key == "metadata" and isinstance(value, Mapping):
            return self._shorten_row(value, f"{key}.")
        if not isinstance(value, str) or len(value) <= self._prefix_length:
            return value
        prefix, settings = value[: self._prefix_length], self._settings
        is_serialized = key not in _TEXT_KEYS and prefix.lstrip().startswith(('"', "{", "["))
        matcher = settings.build_rules().matcher
        if is_serialized or matcher.is_eligibility_key(strip_metadata_prefix(key)):
            return value
        return prefix if truncate_text(prefix, settings.snippet_words)[1] else value

    def _create_snippet(self, document: str, text: str) -> Snippet:
        return Snippet(document, truncate_text(text, self._settings.snippet_words)[0])


def _get_inherited_fields(snippets: Snippets) -> dict[str, dict[str, Any]]:
    """The fields of a `python` system's own snippets, to which eligibility has been applied."""
    return {
        snippet.id: {normalize_field_name(k): v for k, v in snippet.fields.items()}
        for snippet in (snippets if isinstance(snippets, list | tuple) else ())
        if type(snippet) is SnippetWithFields
    }


def _map_clean_ids(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns {} if any record needs the corpus reader, which is several times slower."""
    id_map = {
        text_id: record["id"]
        for record in records
        if type(record["id"]) in (str, int) and type(record["text"]) is str
        if (text_id := str(record["id"]).strip()) and text_id.isascii()
    }
    return id_map if len(id_map) == len(records) else {}


def list_records(snippets: Snippets) -> list[Mapping[str, Any]]:
    """Converts texts and pairs to records with `id` and `text`. A text's id is its index."""
    items = snippets.items() if isinstance(snippets, Mapping) else snippets
    return [_to_record(index, item) for index, item in enumerate(items)]


def _to_record(index: int, item: object) -> Mapping[str, Any]:
    if isinstance(item, str):
        return {"id": str(index), "text": item}
    if isinstance(item, Mapping):
        return item
    if isinstance(item, Sequence) and len(item) == 2:
        return _convert_pair(*item)
    raise InputError("a snippet must be text, an (id, text) pair, or a record with id and text")


def _convert_pair(document_id: object, value: Any) -> Mapping[str, Any]:
    """A value with fields is never converted to text, which would ignore its eligibility."""
    if isinstance(value, str):
        return {"id": document_id, "text": value}
    if hasattr(value, "keys"):  # a mapping, or a row of a DataFrame
        return dict(value) | {"id": document_id}
    has_fields = is_dataclass(value) or hasattr(value, "_fields") or hasattr(value, "__dict__")
    if has_fields and as_text(value):  # pandas' missing values have attributes too
        raise InputError(
            f"a snippet's text must be a string or a dict of fields, got {type(value).__name__}"
        )
    return {"id": document_id, "text": value}
