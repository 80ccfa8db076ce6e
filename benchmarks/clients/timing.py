"""Helpers for the clients. Standard library only, because rank-llm has a separate environment."""

import json
import time
from collections.abc import Callable
from pathlib import Path

Queries = list[tuple[str, list[tuple[str, str]]]]  # each query, with its (id, text) candidates


def read_candidates(directory: Path) -> Queries:
    def read_texts(name: str) -> dict[str, str]:
        records = map(json.loads, (directory / name).read_text().splitlines())
        return {record["_id"]: record["text"] for record in records}

    corpus, queries = read_texts("corpus.jsonl"), read_texts("queries.jsonl")
    candidates_by_query: dict[str, list[tuple[str, str]]] = {query: [] for query in queries}
    for query, _, document, *_ in map(
        str.split, (directory / "first.trec").read_text().splitlines()
    ):
        candidates_by_query[query].append((document, corpus[document]))
    return [(queries[query], candidates) for query, candidates in candidates_by_query.items()]


def print_timing(rerank_queries: Callable[[int | None], object]) -> None:
    """Times all queries, after a one-query warm-up that excludes imports and initialization."""
    rerank_queries(1)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    rerank_queries(None)
    print(
        json.dumps(
            {"wall": time.perf_counter() - wall_start, "cpu": time.process_time() - cpu_start}
        )
    )
