"""Builds a dataset by splitting an interaction log at a time."""

from collections.abc import Collection
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

from harness._utils.imports import get_bundled_path
from harness._utils.values import describe_id_mismatch, require_known, suggest_name
from harness.core import InputError
from harness.data.corpus import DOCUMENTS, Corpus
from harness.data.dataset import Dataset
from harness.data.eligibility.rules import Access, EligibilityRules
from harness.data.feeds import USER_FIELD, Feed
from harness.data.feeds.log import (
    INTERACTIONS,
    Interactions,
    check_id_spellings,
    check_privacy_names,
    read_log,
)
from harness.data.fields import flatten_fields, normalize_field_name, truncate_text
from harness.data.queries import Query, create_query
from harness.data.readers import Columns, Table, TableSchema, parse_scalar
from harness.data.readers.cells import read_texts
from harness.data.readers.columns import DOCUMENT_FIELDS, ITEM_ID, QUERY_FIELDS, USER_ID
from harness.data.readers.text import LineError
from harness.data.runs import RUN
from harness.data.settings import BUNDLED_FEED, DatasetSettings
from harness.data.timestamps import format_timestamp, parse_timestamp, read_timestamps

_ITEM_FIELDS = TableSchema(
    "items",
    {
        "available_from": "available_from available_at available_since | published_at "
        "published_date publish_date publication_date released_at release_date "
        "| publish_time published_on release_time | launch_date launched_at | added_at date_added "
        "| release_year | created_at"
    },
    required=(),
)
_BLOCKED = Access(blocked=True)

USERS = TableSchema("users", {"user_id": f"{USER_ID} | id"}, required=("user_id",))
_FLAG = ("allow_external",)

_ITEMS = replace(
    DOCUMENTS,
    columns={**DOCUMENTS.columns, "document_id": f"{DOCUMENTS.columns['document_id']} | {ITEM_ID}"},
)
_VALID_COLUMNS = sorted(
    {*_ITEMS.columns, *INTERACTIONS.columns, *RUN.columns, *DOCUMENT_FIELDS, *QUERY_FIELDS}
    | {"available_from"}
)
_HISTORY_SEPARATOR = " | "
_TRAINING_QUANTILE = 0.8  # of the events before `split_time`
_BUNDLED_SPLIT_TIME = "2026-03-01T00:00:00Z"


def _read_availability(corpus: Corpus, settings: DatasetSettings) -> dict[str, int]:
    """Returns the time from which each item is available. An item without one always was."""
    keys = _list_field_keys(corpus)
    if (name := settings.columns.get("available_from")) and normalize_field_name(name) not in keys:
        raise InputError(
            f"{corpus.table.name}: no item has '{name}', which columns.available_from names. "
            f"{suggest_name(name, keys)}"
        )
    with corpus.table.translate_errors():
        key = Columns(_ITEM_FIELDS, settings.columns).resolve_names(keys).get("available_from")
    item_ids = list(corpus.fields) if key else []
    values = [corpus.fields[item_id].get(key or "") for item_id in item_ids]
    cells = read_texts(pd.Series(values, name="available_from", dtype=object))
    # A year alone would be read as seconds since 1970.
    cells = cells[cells != ""].str.replace(r"^((?:18|19|20)[0-9]{2})$", r"\1-01-01", regex=True)
    try:
        times = read_timestamps(cells, settings).seconds.tolist()
    except LineError as error:
        raise InputError(f"{corpus.table.name}, item '{item_ids[error.line]}': {error}") from None
    return dict(zip((item_ids[index] for index in cells.index), times, strict=True))


def _list_field_keys(corpus: Corpus) -> list[str]:
    return sorted({key for fields in corpus.fields.values() for key in fields})


def _select_available(corpus: Corpus, availability: dict[str, int], time: int) -> Corpus:
    """Returns a corpus in which later items are blocked, so that no index or statistic has them."""
    later_ids = {item_id for item_id, start in availability.items() if start > time}
    return replace(
        corpus,
        access=corpus.access | dict.fromkeys(later_ids, _BLOCKED),
        texts={d: text for d, text in corpus.texts.items() if d not in later_ids},
        fields={d: fields for d, fields in corpus.fields.items() if d not in later_ids},
    )


def _read_users(
    table: Table, rules: EligibilityRules, log_ids: Collection[str]
) -> dict[str, Query]:
    """Returns a query without text for each user, by id.

    Args:
        table: A table with the `USERS` schema.
        rules: The rules that parse each user's restrictions.
        log_ids: The ids of the users in the interaction log.
    """
    users: dict[str, Query] = {}
    is_allow_list = False
    for line, record in table.iter_records():
        with table.translate_errors(line):
            id_key = table.columns.resolve_names(record)["user_id"]
            user_id = parse_scalar("user_id", record[id_key])
            if not user_id or user_id in users:
                raise ValueError(f"the user_id '{user_id}' is empty or is used twice")
            fields = list(flatten_fields(item for item in record.items() if item[0] != id_key))
            flags = rules.matcher.find_fields(fields, _FLAG, _FLAG)
            if not flags:
                check_privacy_names(dict(fields), rules.matcher)
            is_private = not rules.parse_access(flags).allow_external
            is_allow_list |= bool(flags) and not is_private
            fields = [item for item in fields if not rules.matcher.find_fields([item], _FLAG, ())]
            query = create_query(user_id, "", fields, table, rules)
        users[user_id] = replace(query, is_private=is_private)
    check_id_spellings("user_id", users, log_ids, f"{table.name} and the interactions")
    if users.keys().isdisjoint(log_ids):
        raise InputError(f"{table.name}: it has no user_id in common with the interactions")
    unlisted_ids = [user_id for user_id in log_ids if user_id not in users]
    if is_allow_list and unlisted_ids:
        try:
            rules.parse_external_flag("")
        except ValueError as error:
            raise InputError(
                f"{table.name}: it lacks the user '{unlisted_ids[0]}', which counts as a row in "
                f"which {error}"
            ) from None
    return users


def load_feed(settings: DatasetSettings, limit: int | None, seed: int, holdout: bool) -> Dataset:
    """Reads a feed. Each user with an unseen, eligible item from `split_time` on is a query.

    Args:
        settings: The `[dataset]` table.
        limit: The size of a random sample of those users.
        seed: The seed of that sample.
        holdout: Load the held-out users instead of the others.
    """
    require_known(settings.columns, _VALID_COLUMNS, "column")
    if settings.name == BUNDLED_FEED:
        settings = _resolve_bundled_files(settings)
    assert settings.interactions is not None and settings.corpus is not None
    rules = settings.build_rules()
    table = settings.create_table(settings.interactions, INTERACTIONS)
    events, split_time, private_user_ids = read_log(table, settings, rules)
    user_tables = [] if settings.users is None else [settings.create_table(settings.users, USERS)]
    users = _read_users(user_tables[0], rules, events.user_ids) if user_tables else {}
    for user_id in private_user_ids:
        users[user_id] = replace(users.get(user_id) or Query(user_id, ""), is_private=True)
    corpus = Corpus(settings.create_table(settings.corpus, _ITEMS), rules, settings.text_fields)
    _check_items(corpus.load_documents(), events, table.name, settings)
    feed = Feed(
        split_time, events, users, _read_availability(corpus, settings), events.compute_hash()
    )
    dataset = _split_feed(Dataset(settings, corpus, [], qrels=[table]), feed, limit, seed, holdout)
    dataset.other_tables = user_tables
    return dataset


def create_training_dataset(dataset: Dataset, seed: int) -> Dataset:
    """Splits the events before `split_time` again, so that its labels precede that time too."""
    settings, feed = dataset.settings, dataset.require_feed()
    times = feed.history.times
    if settings.training_split_time is None:
        split_time = int(np.quantile(times, _TRAINING_QUANTILE, method="higher"))
    else:
        split_time = parse_timestamp(
            "dataset.training_split_time", settings.training_split_time, settings
        )
    if not times.min() < split_time <= times.max():
        raise InputError(
            f"dataset.training_split_time: {format_timestamp(split_time)} must lie within the "
            "events before split_time, since learned rankers need events on both sides of it"
        )
    earlier_feed = replace(feed, split_time=split_time)
    return _split_feed(dataset, earlier_feed, settings.training_users, seed)


def _split_feed(
    source: Dataset, feed: Feed, limit: int | None, seed: int, holdout: bool = False
) -> Dataset:
    """Moves the events of `feed` from its `split_time` on out of its history, into judgments."""
    is_earlier = feed.history.times < feed.split_time
    later = feed.history.select_events(~is_earlier)
    feed = replace(feed, history=feed.history.select_events(is_earlier))
    corpus = _select_available(source.corpus, feed.availability, feed.split_time)
    dataset = Dataset(
        source.settings, corpus, [], qrels=source.qrels, feed=feed, is_holdout=holdout
    )
    users = _list_scorable_users(dataset, feed, later)
    dataset.counts["unjudged_queries"] = len(later.user_ids) - len(users)
    dataset.select_queries(users, limit, seed)
    dataset.queries = [_create_query(user, dataset, feed) for user in dataset.queries]
    dataset.set_judgments(
        {q.id: dict.fromkeys(sorted(later.list_items(q.id)), 1.0) for q in dataset.queries}
    )
    return dataset


def _list_scorable_users(dataset: Dataset, feed: Feed, later: Interactions) -> list[Query]:
    """Returns the users with a later item that is unseen and eligible. The others could only
    score 0.
    """
    users: dict[str, Query] = {}
    for user_id, item_id in later.iter_pairs_not_in(feed.history):
        if user_id not in users:
            user = feed.users.get(user_id) or Query(user_id, "")
            if dataset.is_eligible(user, item_id):
                users[user_id] = user
    if not users:
        raise InputError(
            f"no user has an event from {format_timestamp(feed.split_time)} on with an item that "
            "is eligible, available and new to that user. Choose an earlier split time"
        )
    return list(users.values())


def _create_query(user: Query, dataset: Dataset, feed: Feed) -> Query:
    """The text omits items that the user may not see or that may not leave the machine."""
    seen_ids, corpus, settings = feed.history.list_items(user.id), dataset.corpus, dataset.settings
    texts = (
        truncate_text(corpus.texts[item], settings.history_words)[0]
        for item in seen_ids
        if corpus.texts.get(item)
        and corpus.access[item].allow_external
        and corpus.access[item].admits_scope(user.scope)
    )
    return replace(
        user.exclude_documents(seen_ids),
        text=_HISTORY_SEPARATOR.join(islice(texts, settings.history_items)),
        fields=user.fields | {USER_FIELD: "returning" if seen_ids else "new"},
    )


def _check_items(
    corpus: Corpus, events: Interactions, log_name: str, settings: DatasetSettings
) -> None:
    item_ids, corpus_name = events.item_ids.tolist(), corpus.table.name
    check_id_spellings("document_id", item_ids, corpus.access, f"{log_name} and {corpus_name}")
    if corpus.access.keys().isdisjoint(item_ids):
        sides = (log_name, item_ids), (corpus_name, corpus.access)
        raise InputError(describe_id_mismatch("document", *sides))
    name = settings.diversity_field
    if name and normalize_field_name(name) not in (keys := _list_field_keys(corpus)):
        raise InputError(
            f"dataset.diversity_field: no item has the field '{name}' outside its text. "
            f"{suggest_name(name, keys)}"
        )


def _resolve_bundled_files(settings: DatasetSettings) -> DatasetSettings:
    directory = get_bundled_path("datasets") / BUNDLED_FEED
    defaults = {
        "corpus": directory / "items.csv",
        "interactions": directory / "simulated-events.csv",
        "users": directory / "simulated-users.csv",
        "split_time": _BUNDLED_SPLIT_TIME,
    }
    return settings.model_copy(
        update={key: value for key, value in defaults.items() if getattr(settings, key) is None}
    )
