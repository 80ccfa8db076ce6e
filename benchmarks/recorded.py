"""Decides among 13 real rerankers, by replaying their recorded scores, costs and latencies.

The recordings are from Aness Belbati's jev-rerank-bench, and are read from `HARNESS_TEST_DATA`.
"""

import argparse
import math
import os
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import harness
from harness.rankers.ranking import Ranking
from harness.report.terminal import format_brief_result, format_result


class RecordedRun(NamedTuple):
    result: harness.Result
    costs: pd.DataFrame  # recorded, in USD, by query and system
    spent_usd: float  # the recorded cost of each call that was made


def run_recorded_rerankers(
    directory: Path, seed: int = 0, *, early_stopping: bool = False, out: Path | None = None
) -> RecordedRun:
    """Runs an experiment whose systems replay the recordings in `directory`."""
    id_types = {"query_id": str, "document_id": str}
    scores = pd.read_csv(directory / "scores.csv.gz", dtype=id_types)
    calls = pd.read_csv(directory / "calls.csv.gz", dtype=id_types)
    qrels = pd.read_csv(directory / "qrels.csv.gz", dtype=id_types)
    document_ids = pd.concat([scores, qrels])["document_id"].unique()
    queries = pd.read_json(directory / "queries.jsonl", lines=True, dtype=False)
    id_by_text = queries.set_index("text")["_id"].to_dict()
    assert len(id_by_text) == len(queries), "a function receives only the text of a query"
    costs = calls.pivot(index="query_id", columns="system", values="cost_usd").drop(columns="bm25")
    scores, spent = scores.sort_values(["query_id", "rank"]), list[float]()

    def create_system(name: str) -> dict[str, object]:
        ranked = scores.sort_values(name, ascending=False, kind="stable")
        orders = ranked.groupby("query_id")["document_id"].agg(list).to_dict()
        call_by_query = calls[calls["system"] == name].set_index("query_id").to_dict("index")

        def replay_ranking(query: str, snippets: list[harness.Snippet]) -> Ranking:
            query_id = id_by_text[query]
            call = call_by_query[query_id]
            spent.append(call["cost_usd"])
            # Without a cost of its own, a query is charged the system's declared mean.
            return Ranking(orders[query_id], latency_ms=call["latency_ms"], cost_usd=None)

        return {"kind": "python", "function": replay_ranking, "cost_usd": costs[name].mean()}

    experiment = {
        "seed": seed,
        "metrics": ["nDCG@10"],
        "dataset": {
            "corpus": [{"id": d, "text": "(not recorded)"} for d in document_ids],
            "queries": directory / "queries.jsonl",
            "qrels": qrels,
            "exclude_self": False,
        },
        "candidates": {"run": scores[["query_id", "document_id", "rank"]], "depth": 30},
        "systems": {name: create_system(name) for name in costs.columns},
        "decision": {"early_stopping": early_stopping},
    }
    return RecordedRun(harness.run(experiment, out), costs, math.fsum(spent))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recorded", description=__doc__)
    parser.add_argument("dataset", nargs="?", default="fiqa", help="or scifact, or trec-covid")
    parser.add_argument("--out", type=Path, default=Path("results/recorded"), metavar="DIR")
    parser.add_argument("--verbose", action="store_true", help="print every table and note")
    arguments = parser.parse_args()
    data_directory = Path(os.environ["HARNESS_TEST_DATA"], "recorded-rerankers", arguments.dataset)
    result = run_recorded_rerankers(data_directory, out=arguments.out).result
    footer = ["No call was paid for.", f"Report: {result.directory}/report.html"]
    if arguments.verbose:
        print(format_result(result.typed_summary), *footer, sep="\n")
    else:
        print(format_brief_result(result, footer))
