"""Coverage and width of audited intervals, on TREC DL19's human and model labels.

Each trial draws two runs, and 500 of the 43 queries with replacement, of which 50 are audited.
The true difference is the human-labelled mean over all 43.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import harness
from benchmarks.process import ResultRow
from harness.statistics.control_variates import estimate_corrected_mean
from harness.statistics.sequential import MeanEstimate

JUDGES = ("gpt-4o", "llama3.2")
QUERY_COUNT, AUDITED_COUNT = 500, 50


class IntervalQuality(NamedTuple):
    coverage: float
    model_only_coverage: float
    width_ratio: float  # the mean width, over that of the intervals from the audited queries alone


def load_scores(directory: Path, labeller: str) -> np.ndarray:
    """Returns nDCG@10 with one row for each run, and one column for each query."""
    runs = sorted(directory.glob("runs/*"))
    frame = harness.score(directory / f"qrels.{labeller}.txt", runs, "nDCG@10").per_query
    return frame.pivot(index="run", columns="query_id", values="nDCG@10").to_numpy()


def simulate_audits(human: np.ndarray, model: np.ndarray, trial_count: int) -> IntervalQuality:
    rng, hits, widths = np.random.default_rng(0), [], []
    for _ in range(trial_count):
        first, second = rng.choice(len(human), 2, replace=False)
        differences = human[first] - human[second]
        queries = rng.integers(len(differences), size=QUERY_COUNT)
        values = differences[queries[:AUDITED_COUNT]]
        predictions = (model[first] - model[second])[queries]
        estimates = (
            estimate_corrected_mean(values, *np.split(predictions, [AUDITED_COUNT])),
            MeanEstimate.from_values(predictions),
            MeanEstimate.from_values(values),
        )
        bounds = [(e.compute_bound(-1, 0.05), e.compute_bound(1, 0.05)) for e in estimates]
        hits.append([lower <= differences.mean() <= upper for lower, upper in bounds])
        widths.append([upper - lower for lower, upper in bounds])
    coverages, mean_widths = np.mean(hits, axis=0), np.mean(widths, axis=0)
    return IntervalQuality(coverages[0], coverages[1], mean_widths[0] / mean_widths[2])


def run_benchmark(is_quick: bool) -> Iterator[ResultRow]:
    directory = Path(os.environ["HARNESS_TEST_DATA"], "llm-labels", "dl19")
    human = load_scores(directory, "human")
    for judge in JUDGES:
        quality = simulate_audits(human, load_scores(directory, judge), 200 if is_quick else 10_000)
        yield (
            f"Audited 95% interval, {AUDITED_COUNT} of {QUERY_COUNT} queries, labels of {judge}",
            "coverage of 92%" + (", width of 0.75" if judge == "gpt-4o" else ""),
            f"coverage {quality.coverage:.1%} (model labels alone: "
            f"{quality.model_only_coverage:.1%}), width {quality.width_ratio:.2f}",
        )
