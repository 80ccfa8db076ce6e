"""Experiments for the tests of learned rankers."""

import random

import pandas as pd
import pytest

from helpers import write_lines

REQUIRES_LIGHTGBM = pytest.mark.requires("lightgbm")
FOR_EACH_LEARNED_KIND = pytest.mark.parametrize(
    "kind",
    [
        pytest.param("lambdamart", marks=REQUIRES_LIGHTGBM),
        "ranknet",
        pytest.param("dcn", marks=pytest.mark.requires("torch")),
    ],
)


def create_experiment(pages, fields=lambda document, grade: {}, ids=None, **systems):
    """Uses the documents in `pages` as candidates, and their grades as judgments."""
    ids = ids or {query: query.replace(" ", "") for query in pages}
    rows = [(ids[q], d, g, rank) for q in ids for rank, (d, g) in enumerate(pages[q], 1)]
    table = pd.DataFrame(rows, columns=["query_id", "document_id", "grade", "rank"])
    write_lines("corpus.jsonl", [{"id": d, "text": d, **fields(d, g)} for _, d, g, _ in rows])
    queries = [{"id": name, "text": query} for query, name in ids.items()]
    dataset = {"corpus": "corpus.jsonl", "queries": queries, "qrels": table}
    return {"dataset": dataset, "candidates": {"run": table}, "systems": systems}


def get_final_orders(result, system):
    return {record.text: record.entries[system].final_order for record in result.records}


def generate_fields(document, grade):
    rng = random.Random(document)
    return {"quality": grade + rng.gauss(0, 0.5), "noise": rng.random(), "clicks_30d": grade}
