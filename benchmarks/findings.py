"""The error rates of findings in simulations, and the findings on recorded real rerankers."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import harness
from benchmarks.process import ResultRow
from harness.analysis.findings import list_findings
from harness.analysis.length_bias import measure_length_bias
from harness.analysis.records import QueryRecord, Run, SystemQueryRecord, score_entries
from harness.analysis.slices import Finding, slice_queries, summarize_slices
from harness.rankers.ranking import Ranking
from harness.rankers.settings import CANDIDATES
from harness.results.result import Result

SYSTEMS = ("a", "b", "c")
IDS = np.array([f"d{index}" for index in range(30)])


@dataclass(frozen=True)
class Scenario:
    """A score is a weighted sum of the grade, the standardized length and unit Gaussian noise."""

    grade_weight: float = 1  # the first stage's is 1
    length_weight: float = 0  # of the system "a" only
    first_stage_length_weight: float = 0
    input_weight: float = 0  # of the first stage's score
    relevant_length_shift: float = 0  # in standard deviations for each grade
    has_integer_scores: bool = False
    labels: str = "all"  # or "pool": each system's top 10; or "relevant": half of the relevant ones
    fails_on: str = ""  # "long" or "easy": the queries on which "a" ignores the grade


UNBIASED = {
    "as good as the baseline, and independent": Scenario(),
    "better than the baseline": Scenario(grade_weight=2),
    "slightly better": Scenario(grade_weight=1.2),
    "nearly perfect": Scenario(grade_weight=6),
    "random": Scenario(grade_weight=0),
    "partly following a first stage that prefers long documents": Scenario(
        first_stage_length_weight=1, input_weight=1
    ),
    "with tied scores, after that first stage": Scenario(
        first_stage_length_weight=1, has_integer_scores=True
    ),
    "longer relevant documents, half of them unjudged": Scenario(
        grade_weight=2, relevant_length_shift=0.5, labels="relevant"
    ),
    "a pool of top 10s, which a biased system shares": Scenario(length_weight=2, labels="pool"),
}
BIASED = {
    "length weight 0.25": Scenario(length_weight=0.25),
    "length weight 0.5": Scenario(length_weight=0.5),
    "length weight 0.5, with a pool of top 10s": Scenario(length_weight=0.5, labels="pool"),
    "length weight 0.5, with longer relevant documents, half of them unjudged": Scenario(
        length_weight=0.5, relevant_length_shift=0.2, labels="relevant"
    ),
    "length weight 1, as in its first stage": Scenario(
        length_weight=1, first_stage_length_weight=1
    ),
    "random on long queries": Scenario(grade_weight=2, fails_on="long"),
    "random on the baseline's easy queries": Scenario(grade_weight=2, fails_on="easy"),
}


@cache
def create_template() -> Result:
    """A real result with the simulated systems' names, whose records a simulation replaces."""
    dataset = {
        "corpus": [{"id": "d", "text": "text"}],
        "queries": [{"id": "q", "text": "text"}],
        "qrels": [{"query_id": "q", "document_id": "d", "grade": 1}],
    }
    result = harness.run({"dataset": dataset, "systems": {n: {"kind": "bm25"} for n in SYSTEMS}})
    assert isinstance(result, Result)
    return result


def simulate_record(scenario: Scenario, run: Run, generator: np.random.Generator) -> QueryRecord:
    size, word_count = len(IDS), int(generator.integers(2, 12))
    grades = generator.binomial(2, generator.uniform(0.02, 0.2), size)
    lengths = generator.normal(size=size) + scenario.relevant_length_shift * grades
    is_easy = scenario.fails_on == "easy" and generator.random() < 1 / 3
    is_failed = is_easy or (scenario.fails_on == "long" and word_count > 8)
    first_scores = (4 if is_easy else 1) * grades + generator.normal(size=size)
    first_scores += scenario.first_stage_length_weight * lengths
    indices = np.argsort(-first_scores)
    grades, lengths, first_scores = grades[indices], lengths[indices], first_scores[indices]
    word_counts = np.round(100 * np.exp(lengths / 2)).astype(int).tolist()
    entries = {CANDIDATES: SystemQueryRecord(Ranking(IDS.tolist()))}
    for name in SYSTEMS:
        scores = generator.normal(size=size) + scenario.input_weight * first_scores
        scores += (0 if is_failed and name == "a" else scenario.grade_weight) * grades
        scores += (name == "a") * scenario.length_weight * lengths
        scores = np.round(scores / 2) if scenario.has_integer_scores else scores
        order = np.argsort(-scores, kind="stable")
        ranking = Ranking(IDS[order].tolist(), scores=scores[order].tolist())
        entries[name] = SystemQueryRecord(ranking, input_lengths=word_counts)
    judgments = dict(zip(IDS.tolist(), grades.tolist(), strict=True))
    record = QueryRecord("q", "word " * word_count, {}, judgments, entries)
    if scenario.labels == "pool":
        record.grades = {document: judgments[document] for document in record.list_pool(10)}
    elif scenario.labels == "relevant":
        record.grades = {d: g for d, g in judgments.items() if g and generator.random() < 0.5}
    score_entries([(record, entry) for entry in entries.values()], [run.headline])
    return record


def simulate_run(scenario: Scenario, query_count: int, generator: np.random.Generator) -> Run:
    run = create_template().run
    records = [simulate_record(scenario, run, generator) for _ in range(query_count)]
    return replace(run, records=records)


def compute_findings(run: Run) -> list[Finding]:
    summary = create_template().typed_summary.copy_figures()
    for name in SYSTEMS:
        summary.systems[name].length_bias = measure_length_bias(name, run)
    return list_findings(summary, run, slice_queries(run.systems, run), run.systems)


def measure_false_rate(scenario: Scenario, query_count: int, trial_count: int) -> float:
    """The share of runs with any finding about a system that has no length weight."""
    generator, exempt_name = np.random.default_rng(0), "a" if scenario.length_weight else None
    runs = (simulate_run(scenario, query_count, generator) for _ in range(trial_count))
    return (
        sum(any(f.system != exempt_name for f in compute_findings(r)) for r in runs) / trial_count
    )


def measure_power(scenario: Scenario, query_count: int, trial_count: int) -> float:
    """The share of runs that state the weakness of the system "a"."""
    generator = np.random.default_rng(0)
    expected = {"long": "query_length", "easy": "baseline_score", "": "favours_long"}
    runs = (simulate_run(scenario, query_count, generator) for _ in range(trial_count))
    stated = ({(f.system, f.field or f.kind) for f in compute_findings(run)} for run in runs)
    return sum(("a", expected[scenario.fails_on]) in keys for keys in stated) / trial_count


def run_recorded_rerankers(data_directory: Path, name: str) -> Result:
    """Only SciFact has its documents' text. The others get a placeholder, and no length bias."""
    directory = data_directory / "recorded-rerankers" / name
    table = pd.read_csv(directory / "scores.csv.gz", dtype={"query_id": str, "document_id": str})
    ids = table[["query_id", "document_id"]]
    corpus = pd.DataFrame({"id": ids["document_id"].unique(), "text": "text"})
    dataset = {
        "corpus": data_directory / name / "corpus.jsonl.gz" if name == "scifact" else corpus,
        "queries": directory / "queries.jsonl",
        "qrels": directory / "qrels.csv.gz",
    }
    systems = {
        system: {"kind": "run", "path": ids.assign(score=table[system].fillna(-1e9))}
        for system in table.columns[3:].drop("bm25")
    }
    candidates = {"run": ids.assign(score=-table["rank"]), "depth": len(IDS)}
    result = harness.run({"dataset": dataset, "candidates": candidates, "systems": systems})
    assert isinstance(result, Result)
    return result


def run_benchmark(quick: bool) -> Iterator[ResultRow]:
    for scenarios, measure, trial_count, title, target in (
        (UNBIASED, measure_false_rate, 100, "Simulated runs with a false finding", "at most 5%"),
        (BIASED, measure_power, 20, "Simulated runs with the true finding", ""),
    ):
        for label, scenario in scenarios.items():
            rate = measure(scenario, 100, 2 if quick else trial_count)
            yield f"{title}: {label}", target, f"{rate:.0%}"
    run = simulate_run(Scenario(), 100 if quick else 1000, np.random.default_rng(0))
    start_time = time.process_time()
    compute_findings(run)
    summarize_slices(slice_queries(run.systems, run), run.systems, run)
    duration = f"{time.process_time() - start_time:.2f} s"
    yield f"Slices and findings of 3 systems on {len(run.records):,} queries", "", duration
    data_directory = Path(os.environ.get("HARNESS_TEST_DATA", ""))
    if quick or not (data_directory / "recorded-rerankers").is_dir():
        return
    for name in ("scifact", "fiqa", "trec-covid"):
        summary = run_recorded_rerankers(data_directory, name).typed_summary
        texts = [finding.text for finding in summary.findings]
        yield f"Findings on {name}", "", " ".join(texts) or "none"
