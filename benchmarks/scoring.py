"""Times reading and scoring, relative to pytrec_eval and a json.loads loop."""

import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.process import HARNESS_COMMAND, ResultRow, measure_fastest

PYTREC_EVAL_SCRIPT = """
import json, sys, pytrec_eval
qrels, run = pytrec_eval.parse_qrel(open(sys.argv[1])), pytrec_eval.parse_run(open(sys.argv[2]))
values = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recip_rank"}).evaluate(run)
print(json.dumps(sum(row["ndcg_cut_10"] for row in values.values()) / len(values)))
"""
# Both loaders time themselves, to exclude import time.
JSON_LOADER_SCRIPT = """
import json, sys, time
start, texts = time.process_time(), {}
for line in open(sys.argv[1], encoding="utf-8"):
    record = json.loads(line)
    texts[record["_id"]] = record["title"] + " " + record["text"]
print(time.process_time() - start)
"""
HARNESS_LOADER_SCRIPT = """
import sys, time
from harness.data.corpus import DOCUMENTS, Corpus
from harness.data.eligibility.rules import EligibilityRules
from harness.data.readers import Table
start = time.process_time()
corpus = Corpus(Table(sys.argv[1], DOCUMENTS), EligibilityRules()).load_documents()
print(time.process_time() - start)
"""


def run_benchmark(quick: bool) -> list[ResultRow]:
    """`quick` uses a tenth of the data and one round."""
    size_divisor, rounds = (10, 1) if quick else (1, 3)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        return [
            *_measure_large_run(directory, 7000 // size_divisor, rounds, is_full=not quick),
            _measure_small_run(directory, rounds),
            _measure_corpus_loading(directory, 1_000_000 // size_divisor, rounds),
        ]


def _measure_large_run(
    directory: Path, query_count: int, rounds: int, is_full: bool
) -> list[ResultRow]:
    qrels, run = _write_run(directory, query_count, 1000)
    measurement, reference = measure_fastest(
        [_build_score_command(qrels, run), [sys.executable, "-c", PYTREC_EVAL_SCRIPT, qrels, run]],
        rounds,
    )
    actual = json.loads(measurement.stdout)["run.trec"]["nDCG@10"]
    expected = json.loads(reference.stdout)
    if abs(actual - expected) > 1e-9:
        raise RuntimeError(f"nDCG@10 is {actual}, but pytrec_eval returns {expected}")
    workload = f"`score`, {query_count:,} queries of 1,000 results"
    size = "" if is_full else ", at 7,000 queries"
    speed = (
        f"{reference.wall_s / measurement.wall_s:.1f}x "
        f"({measurement.wall_s:.1f} s against {reference.wall_s:.1f} s); "
        f"{reference.cpu_s / measurement.cpu_s:.1f}x by CPU time"
    )
    return [
        (workload, f"3x as fast as pytrec_eval{size}", speed),
        (
            workload,
            f"no more peak memory than pytrec_eval{size}",
            f"{measurement.peak_mb / reference.peak_mb:.2f}x",
        ),
    ]


def _measure_small_run(directory: Path, rounds: int) -> ResultRow:
    measurement, reference = measure_fastest(
        [
            _build_score_command(*_write_run(directory, 50, 100)),
            [sys.executable, "-c", "import pandas"],
        ],
        rounds,
    )
    description = (
        f"{measurement.wall_s:.2f} s ({measurement.cpu_s:.2f} s of CPU); "
        f"{measurement.cpu_s / reference.cpu_s:.1f}x importing pandas"
    )
    return "`score`, 50 queries of 100 results", "under 1 s", description


def _measure_corpus_loading(directory: Path, size: int, rounds: int) -> ResultRow:
    path, rng = directory / "corpus.jsonl", random.Random(0)
    words = [f"word{index}" for index in range(5000)]
    with path.open("w", encoding="utf-8") as file:
        for index in range(size):
            title, *text = rng.choices(words, k=21)
            print(
                json.dumps({"_id": f"d{index}", "title": title, "text": " ".join(text)}), file=file
            )
    measurements = measure_fastest(
        [
            [sys.executable, "-c", code, str(path)]
            for code in (HARNESS_LOADER_SCRIPT, JSON_LOADER_SCRIPT)
        ],
        rounds,
    )
    harness_s, json_loop_s = (float(measurement.stdout) for measurement in measurements)
    description = (
        f"{harness_s / json_loop_s:.1f}x a json.loads loop "
        f"({harness_s:.1f} s against {json_loop_s:.1f} s of CPU)"
    )
    return f"Loading {size:,} short documents", "", description


def _write_run(directory: Path, query_count: int, depth: int) -> tuple[str, str]:
    """Scores have four decimals, so that most rankings contain ties, as real runs do."""
    qrels, run, rng = directory / "qrels.txt", directory / "run.trec", random.Random(0)
    with qrels.open("w") as qrels_file, run.open("w") as run_file:
        for query in range(100_000, 100_000 + query_count):
            documents = rng.sample(range(8_800_000), depth)
            scores = sorted((30 * rng.random() for _ in documents), reverse=True)
            run_file.writelines(
                f"{query} Q0 {document} {rank} {score:.4f} bm25\n"
                for rank, (document, score) in enumerate(zip(documents, scores, strict=True), 1)
            )
            qrels_file.writelines(f"{query} 0 {d} 1\n" for d in rng.sample(documents[:40], 2))
    return str(qrels), str(run)


def _build_score_command(qrels: str, run: str) -> list[str]:
    return [*HARNESS_COMMAND, "score", "--qrels", qrels, run, "-m", "nDCG@10", "-m", "RR", "--json"]
