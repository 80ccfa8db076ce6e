"""The built-in BM25 against OpenSearch's `english` analyser, on SciFact.

It reads HARNESS_TEST_DATA and HARNESS_TEST_SERVERS, as the tests do.
"""

import gzip
import json
import os
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import harness
from benchmarks.opensearch_server import index_documents, start_opensearch
from benchmarks.process import ResultRow


def run_benchmark(quick: bool) -> list[ResultRow]:
    with start_opensearch(Path(os.environ["HARNESS_TEST_SERVERS"])) as url:
        return compare_with_opensearch(url, Path(os.environ["HARNESS_TEST_DATA"], "scifact"), quick)


def compare_with_opensearch(url: str, dataset_directory: Path, quick: bool) -> list[ResultRow]:
    """Both rank the title and the text as one field, with OpenSearch's default k1 and b."""
    with gzip.open(dataset_directory / "corpus.jsonl.gz", "rt", encoding="utf-8") as file:
        records = map(json.loads, file)
        documents = [{"_id": r["_id"], "text": f"{r['title']} {r['text']}"} for r in records]
    index_documents(url, "scifact", documents, analyzer="english")
    with TemporaryDirectory() as directory:
        experiment = {
            "dataset": {"path": dataset_directory},
            "candidates": {
                "retriever": "opensearch",
                "url": url,
                "index": "scifact",
                "body": {"query": {"match": {"text": "{query}"}}},
                "snapshot_directory": directory,
            },
            "systems": {
                "k1 1.2, b 0.75": {"kind": "bm25", "scope": "corpus", "k1": 1.2, "b": 0.75},
                "defaults": {"kind": "bm25", "scope": "corpus"},
            },
        }
        store_path = Path(directory, "calls.sqlite")
        result = harness.run(experiment, limit=20 if quick else None, store=store_path)
    ndcg = result.table["nDCG@10"]
    return [
        (
            f"BM25 ({name}) against OpenSearch `english`, SciFact, {len(result.records)} queries",
            "none",
            f"nDCG@10 {ndcg[name]:.4f} against {ndcg['candidates']:.4f}; overlap "
            f"{compute_overlap(result, name, 10):.1%} in the top 10, "
            f"{compute_overlap(result, name, 100):.1%} in the top 100",
        )
        for name in experiment["systems"]
    ]


def compute_overlap(result: harness.Result, system: str, depth: int) -> float:
    """The mean share of OpenSearch's top `depth` that is also in the top `depth` of `system`."""
    order_pairs = [
        [set(record.entries[name].ranking.order[:depth]) for name in ("candidates", system)]
        for record in result.records
    ]
    return fmean(len(engine & builtin) / len(engine) for engine, builtin in order_pairs if engine)
