"""The `[dataset]` table."""

from collections.abc import Collection, Iterable, Mapping
from datetime import date, datetime
from typing import Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import (
    Field,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from harness._utils.settings import Encoding, Location, Locations, Names, Settings
from harness._utils.values import describe_id_mismatch, suggest_name
from harness.core import InputError
from harness.data.eligibility.field_names import FieldMatcher
from harness.data.eligibility.rules import EligibilityRules
from harness.data.readers import Source, Table, TableSchema

Timestamp = float | str | datetime | date
DateOrder = Literal["dmy", "mdy", "ymd"]

BUNDLED_FEED = "feed"  # as `name`
DEFAULT_SPLIT = "test"
_SEARCH_KEYS = (
    "path",
    "shadow_log",
    "queries",
    "qrels",
    "more_qrels",
    "exclude_self",
    "parent_field",
)


class TimeSettings(Settings):
    timezone: str | None = None
    """The time zone of the log's timestamps that name none. The default is UTC."""
    dates: DateOrder | None = None
    """The order of day, month and year. It is required for a two-digit year, as in `26-03-05`, and
    for a date such as `03/04/2026` if no date in the column shows the order."""

    @model_validator(mode="after")
    def _check_timezone(self) -> Self:
        if self.timezone and self.timezone not in (zones := available_timezones()):
            raise ValueError(
                f"unknown timezone '{self.timezone}'. {suggest_name(self.timezone, zones)}"
            )
        return self


class ReaderSettings(Settings):
    """The keys that `score` shares with `[dataset]`."""

    columns: dict[str, str] = Field(default_factory=dict)
    """Your own column names, as in `{ document_id = "SKU", grade = "Stars" }`. They take precedence
    over the built-in names. A name that no table has is an error if a header has that column under
    a built-in name."""
    encoding: Encoding = "utf-8"
    """The encoding of every text file, run files included, or a table by file name, as in `{
    "corpus.csv" = "cp1252" }`. It is never detected."""
    grade_map: dict[str, float] = Field(default_factory=dict, exclude_if=lambda value: not value)
    """The number for each textual grade, in any letter case, as in `{ Exact = 2, Irrelevant = 0
    }`."""

    @field_validator("grade_map")
    @classmethod
    def _normalize_labels(cls, grade_map: dict[str, float]) -> dict[str, float]:
        normalized: dict[str, float] = {}
        for label, grade in grade_map.items():
            if normalized.setdefault(label.strip().lower(), grade) != grade:
                raise ValueError(f"'{label}' has two grades; labels are case-insensitive")
        return normalized

    def create_table(self, source: Source, schema: TableSchema) -> Table:
        """Returns a table that applies `columns` and `encoding`.

        Args:
            source: A path or in-memory records.
            schema: The expected columns.
        """
        return Table(source, schema, self.columns, self.encoding)


class FeedSettings(TimeSettings):
    """The keys of a dataset that is built from an interaction log."""

    interactions: Location | None = None
    """A feed's log, with `user_id`, `document_id` (or `item_id`) and `timestamp`. Every row counts
    as a positive interaction."""
    users: Location | None = None
    """A feed's table of `user_id`, with `allow_external`, the eligibility fields of a query, and
    any field to slice by."""
    split_time: int | Timestamp | None = None
    """The date, time or Unix time that splits a feed's log. Earlier events are the history, and the
    others are the judgments."""
    history_items: PositiveInt = 10
    """The number of a user's latest distinct items that form the query text in a feed."""
    history_words: PositiveInt = 20
    """The number of words of each item in that text."""
    diversity_field: str | None = None
    """The item field, such as `genres`, on which a feed's diversity is measured. Its values are
    separated by commas, semicolons or pipes; by default the items' words are used."""
    training_split_time: int | Timestamp | None = None
    """The earlier split on which a feed's learned rankers train. The default is the time that 80%
    of the events before `split_time` precede."""
    training_users: PositiveInt = 2000
    """The size of the seeded sample of users on which a feed's learned rankers train."""


class DatasetSettings(ReaderSettings, FeedSettings):
    """The documents, queries and judgments. From Python, a DataFrame or a list of records can
    replace any file.

    **Tables.** A JSON file holds a list of objects, `{id: text}` or `{query: {document:
    number}}`. The separator of a delimited file is a comma, a tab, a semicolon or a pipe, and
    its header is in the first 100 lines. A multi-line cell that looks like several rows is an
    error, unless every cell of the file is quoted. An Excel workbook needs one sheet with the
    header, or a sheet named `corpus`, `queries` or `qrels`. A list in a cell is JSON, or `['a',
    'b']` as pandas writes it.

    **Numbers.** A column has one decimal separator, so `1.250` is 1250 beside `912,5`, and 1.25
    beside `912.5`. If no cell shows the separator, an ambiguous number is an error, except that
    a point in a grade is decimal.

    **Limits.** A line may have 32 million characters, or 512 million in a `.json` file. JSON may
    nest 200 levels, a dotted name may have 1,000 characters, and grades range from -1,000 to
    1,000.

    **One file.** A query without an id uses its text, and a document without one gets a hash.
    Lists such as `positive`, `pos`, `positive_ctxs` and `hard_negatives` reveal the grades, so
    BM25 orders their passages, and hashes replace the ids. A file that is sorted by grade is
    ordered by its `rank` or `score` column, or else by BM25. It counts as sorted if at least 95%
    of its queries with unequal grades, and at least two, are sorted in one direction. In a Ragas
    export, the `retrieved_contexts` are the candidates, and each of the `reference_contexts` has
    grade 1 and matches by equal text. Without `retrieved_contexts`, the first stage searches the
    `reference_contexts` of all queries.

    **Chunks.** With `parent_field`, every chunk needs a parent. A judge grades each system's
    chunks down to its `judge.depth`-th parent, and a parent has its best chunk's grade.
    Eligibility applies to each chunk, `exclude` and `pool` match its id or its parent's, and a
    parent with no eligible chunk leaves the judgments. The saved run files, `judgments.qrels`
    and `unjudged.csv` name parents.

    **Run files.** In the first stage and in `score`, ties are broken by descending document id,
    as in trec_eval. Without a corpus, only the queries' `exclude` and `pool` restrict documents.

    **Eligibility values.** A list may be a JSON list or a PostgreSQL array, or `a; b` in CSV and
    Excel. An LDAP distinguished name is one name, and a null marker such as `NULL` matches
    nothing. A flag may be `yes` and `no`, or `1` and `0`. A value that matches only as a number,
    such as `3.0` and `3`, is an error. A dotted name in `columns` reaches a nested field, in
    every item of a list. In a one-file dataset with a row for each pair, the query's fields are
    `query_tenant` and `query_groups`.

    **Feeds.** A user with no eligible later item is left out. Input that could put an event on
    the wrong side of the split or on the wrong user, such as mixed time zones or rounded ids, is
    refused. If `users` sets `allow_external` to true for anyone, it must list every user.
    Without that column, a field such as `opt_out` or `consent` is refused. No history includes
    an item that the user may not see, or that has `allow_external: false`.

    **Shadow logs.** Another tenant, group, query field or letter case makes a new query only if
    its first 10 documents are all new for that text. One random request supplies both orders and
    the eligibility. A query's id is its first request's text, with a hash of any tenant, groups
    and fields. `qrels` use those ids or the texts, or the ids of a queries file. A line without
    `tenant` and `groups` is evaluated only on unrestricted documents, and a log whose documents
    are mostly missing is refused. A fallback is scored on the order that it returned and, if its
    cost is unknown, is charged the highest cost in the log. The judge reads the current text,
    without the reranker's instruction. `report` and `show` need the log to show document text.

    **Holdout.** Another `seed`, id or added query moves no query across the split. `--limit`
    samples from one side. With `--holdout`, a learned ranker trains on the other side. Its count
    of earlier systems includes runs from before `holdout` was set, and omits other stores. Of
    runs by releases without `holdout`, it detects only one whose replies it reuses.
    """

    path: Location | None = None
    """A directory with `corpus.*`, `queries.*`, and `qrels/test.*` or `qrels.*`, as in BEIR; or one
    file with the queries, their candidates and the grades."""
    name: str | None = None
    """A bundled dataset (`portal`, `feed`), or a name in ir_datasets such as `beir/scifact/test`,
    which needs the extra `ir-datasets`."""
    corpus: Location | None = None
    """The documents, or the items of a feed. It replaces the file under `path`."""
    queries: Location | None = None
    """The queries, or a query log. It replaces the file under `path`."""
    shadow_log: Locations = Field(default=(), exclude_if=lambda value: not value)
    """One or more logs of shadow mode. They supply the queries with their frequencies, the first
    stage, and a system named `shadow`. Any queries file then only links `qrels` to query texts."""
    qrels: Locations = ()
    """One or more files of judgments, which replace the file under `path`. Without judgments or a
    `[judge]`, quality is not measured."""
    more_qrels: Locations = ()
    """Judgments to add, such as a filled-in `unjudged.csv`. Blank grades are skipped."""
    audit_qrels: Locations = Field(default=(), exclude_if=lambda value: not value)
    """Human grades for a random sample of the queries, such as a filled-in `audit.csv`. They
    correct the judge's labels or, without a `[judge]`, those in `qrels`."""
    split: str = DEFAULT_SPLIT
    """The file to read in the `qrels/` directory under `path`. With any other source of judgments,
    a value other than the default is an error."""
    holdout: float = Field(default=0, ge=0, lt=1, exclude_if=lambda value: not value)
    """The share of the queries that only `run --holdout` evaluates, selected by a hash of the
    case-folded text, or of a feed's user id. A decision on the other queries is provisional."""
    text_fields: Names = ()
    """The fields that rankers read; by default the title and the text. A dotted name refers to a
    nested field."""
    parent_field: str | None = Field(default=None, min_length=1, exclude_if=lambda value: not value)
    """The field with the id of the document that a chunk was cut from. The judgments then name
    these parents, and metrics count each parent once, at the rank of its first chunk."""
    snippet_words: PositiveInt = 300
    """The number of words at which documents are truncated, unless a system has its own. A snippet
    also has at most 20 characters for each of these words."""
    exclude_self: bool = False
    """Whether a query never gets the document that has the query's id."""
    archive: bool = False
    """Whether documents with `current: false` are eligible. It changes no other rule."""
    ordinary_fields: Names = ()
    """Fields that look like access restrictions, such as `is_private`, but are not."""
    blank_is_open: Names = ()
    """The eligibility fields in which an empty value means unrestricted. In any other, it is an
    error."""
    list_separator: Literal[",", ";", "|"] | None = Field(
        default=None, exclude_if=lambda value: not value
    )
    """The only separator, besides line breaks, in `groups` and `pool` cells of CSV and Excel files.
    It is required where a match depends on splitting a cell at a comma or a pipe."""

    @property
    def is_feed(self) -> bool:
        return self.interactions is not None or self.name == BUNDLED_FEED

    @classmethod
    def list_feed_keys(cls, data: Mapping[str, Any]) -> Collection[str]:
        is_feed = "interactions" in data or data.get("name") == BUNDLED_FEED
        return () if is_feed else list(FeedSettings.model_fields)

    @model_validator(mode="after")
    def _validate_feed_keys(self) -> Self:
        for key in _SEARCH_KEYS if self.is_feed else FeedSettings.model_fields:
            value, default = getattr(self, key), type(self).model_fields[key].default
            if type(value) is not type(default) or value != default:
                relation = "cannot be combined with" if self.is_feed else "needs"
                raise ValueError(f"{key} {relation} interactions")
        if self.is_feed and self.name != BUNDLED_FEED:
            if self.name:
                raise ValueError(f"name '{self.name}' cannot be combined with interactions")
            for key in ("corpus", "split_time"):
                if getattr(self, key) is None:
                    raise ValueError(f"'{key}' is missing, which interactions needs")
        return self

    @model_serializer(mode="wrap")
    def _omit_feed_keys(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Any other dataset keeps its configuration hash and its search snapshots."""
        omitted_keys = () if self.is_feed else FeedSettings.model_fields
        return {key: value for key, value in serialize(self).items() if key not in omitted_keys}

    def create_missing_table_error(self, key: str) -> InputError:
        reason = f"{self.path} has no {key} file" if self.path else f"there is no {key}"
        hint = ", or have a model write them with [query_generation]" * (key == "queries")
        return InputError(f'dataset: {reason}. Name it with {key} = "..." under [dataset]{hint}')

    def create_id_mismatch_error(self, *sides: tuple[str, Iterable[str]]) -> InputError:
        """Each of `sides` is a name with its ids: first the judgments, and then the documents."""
        hint = (
            f"With parent_field, judgments name the values of '{self.parent_field}'"
            if self.parent_field
            else "If the judgments name the parents of chunks, set parent_field under [dataset]"
        )
        return InputError(f"{describe_id_mismatch('document', *sides)}. {hint}")

    def build_rules(self) -> EligibilityRules:
        return EligibilityRules(
            FieldMatcher(self.columns, self.ordinary_fields),
            self.blank_is_open,
            self.archive,
            self.list_separator,
        )
