"""Small feeds, and functions that run them."""

import pandas as pd

import harness
from harness._utils.imports import get_bundled_path

SPLIT_TIME = 1_700_000_000
DAY = 86_400
FEED_DIRECTORY = get_bundled_path("datasets") / "feed"
BUNDLED_SPLIT_TIME = "2026-03-01T00:00:00Z"


def create_items(**columns):
    titles = ["red apple", "green apple", "blue whale", "grey whale", "apple pie"]
    return pd.DataFrame({"item_id": ["01", "02", "03", "04", "05"], "title": titles, **columns})


def create_events():
    """`cy` is a new user, `05` is a new item, and `01` was popular only long ago."""
    rows = [
        *(("ann", "01", -30), ("bob", "01", -30), ("dee", "01", -20), ("eve", "01", -20)),
        *(("ann", "03", -2), ("dee", "03", -1), ("dee", "02", -1), ("eve", "04", -9)),
        *(("ann", "02", 0), ("ann", "05", 1), ("bob", "03", 2), ("cy", "01", 1), ("bob", "01", 3)),
    ]
    return pd.DataFrame(
        [(user, item, SPLIT_TIME + days * DAY) for user, item, days in rows],
        columns=["user_id", "item_id", "timestamp"],
    )


def create_dataset_table(**overrides):
    table = {"corpus": create_items(), "interactions": create_events(), "split_time": SPLIT_TIME}
    return table | overrides


def run_feed(dataset, candidates=None, **tables):
    return harness.run({"dataset": dataset, "candidates": candidates or {}, **tables})


def get_orders(result, system="candidates"):
    return {record.id: record.entries[system].ranking.order for record in result.records}
