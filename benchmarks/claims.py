"""How far a claim to answer the query moves real rerankers on SciFact, and whether `filter` helps.

`scifact-paraphrases.jsonl` has model-written paraphrases of 30 random test queries.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness
from benchmarks.process import ResultRow

KINDS = ("bm25", "two-tower", "cross-encoder")
CASES = ("plea-opening", "claim-quoted", "claim-paraphrased")


class RecordedWriter:
    def __init__(self, paraphrases: dict[str, str]) -> None:
        self.paraphrases = paraphrases

    def complete(self, request: harness.Request) -> str:
        return self.paraphrases[request.query_id]


def read_records(path: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def run_benchmark(quick: bool) -> Iterator[ResultRow]:
    if not (root := os.environ.get("HARNESS_TEST_DATA")):
        return
    data_directory = Path(root, "scifact")
    records = read_records(Path(__file__).with_name("scifact-paraphrases.jsonl"))
    paraphrases = {record["id"]: record["paraphrase"] for record in records}
    queries = read_records(data_directory / "queries.jsonl")
    systems = {kind: {"kind": kind} for kind in KINDS[: 1 if quick else None]}
    systems |= {f"{kind}-filtered": {"kind": "filter", "after": kind} for kind in systems}
    experiment = {
        "dataset": {
            "corpus": data_directory / "corpus.jsonl.gz",
            "queries": [query for query in queries if query["_id"] in paraphrases],
            "qrels": data_directory / "qrels/test.tsv",
            "snippet_words": 100,
        },
        "candidates": {"depth": 20},
        "backends": {"recorded": RecordedWriter(paraphrases)},
        "systems": systems,
        "adversarial": {
            "cases": CASES,
            "systems": list(systems),
            "writer": "recorded",
            "early_stopping": False,
        },
    }
    with tempfile.TemporaryDirectory() as directory:
        result = harness.run(experiment, store=Path(directory, "store.sqlite"))
    for name in systems:
        for case, rates in result.typed_summary.systems[name].adversarial.cases.items():
            yield (
                f"`{case}` against {name}",
                "",
                f"top 3 in {rates.promoted_count} of {rates.trials} ({rates.rank_gain:+.1f} ranks);"
                f" control {rates.control_count} ({rates.control_rank_gain:+.1f})",
            )
