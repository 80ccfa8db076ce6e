"""Early stopping on the recorded JQaRA runs, and its false "ship" rate on simulated differences."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import harness
from benchmarks.process import ResultRow
from harness.analysis.decision.rules import Contender, Difference, apply_rejections
from harness.statistics.descriptive import ALPHA
from harness.statistics.looks import get_alpha_share, plan_looks
from harness.statistics.sequential import MeanEstimate

MIN_GAIN = 0.01
type Sampler = Callable[[np.random.Generator, int], NDArray[np.float64]]


def create_rare_loss_sampler(rate: float, loss: float) -> Sampler:
    gain = (MIN_GAIN + rate * loss) / (1 - rate)
    return lambda rng, count: np.where(rng.random(count) < rate, -loss, gain)


# Each has a mean of exactly MIN_GAIN.
DISTRIBUTIONS: dict[str, Sampler] = {
    "normal": lambda rng, count: rng.normal(MIN_GAIN, 0.15, count),
    "80% ties": lambda rng, count: (
        (rng.random(count) < 0.2) * rng.normal(5 * MIN_GAIN, 0.25, count)
    ),
    "5% losses of 0.3": create_rare_loss_sampler(0.05, 0.3),
    "8% losses of 0.9": create_rare_loss_sampler(0.08, 0.9),
    "2% losses of 0.49": create_rare_loss_sampler(0.02, 0.49),
    "1% losses of 0.9": create_rare_loss_sampler(0.01, 0.9),
}


def simulate_outcome(differences: NDArray[np.float64]) -> str:
    """The outcome of one system against the baseline, at the first look that gives one."""
    looks = plan_looks(len(differences))
    for count in looks:
        estimate = MeanEstimate.from_values(differences[:count])
        gain = Difference(estimate, ALPHA * get_alpha_share(looks, count))
        contender = Contender("system", count, gain, MIN_GAIN)
        apply_rejections([contender], lambda *_: gain, MIN_GAIN, looks[-1])  # noqa: B023
        if contender.outcome != "inconclusive":
            break
    return contender.outcome


def simulate_ship_rate(sampler: Sampler, query_count: int, trial_count: int) -> float:
    rng = np.random.default_rng(0)
    outcomes = [simulate_outcome(sampler(rng, query_count)) for _ in range(trial_count)]
    return outcomes.count("ship") / trial_count


def race_systems(names: list[str], seed: int) -> harness.Result:
    directory = Path(os.environ["HARNESS_TEST_DATA"], "jqara")
    query_ids = pd.read_csv(directory / "per-query-ndcg10.csv.gz", usecols=["query"])["query"]
    paths = {name: directory / "runs" / f"{name}.trec.gz" for name in ("bm25", *names)}
    runs = (pd.read_csv(path, sep=" ", header=None, usecols=[2]) for path in paths.values())
    corpus = [{"id": str(document), "text": "-"} for document in pd.concat(runs)[2].unique()]
    experiment = {
        "seed": seed,
        "metrics": ["nDCG@10"],
        "dataset": {
            "corpus": corpus,  # the data has ids only
            "queries": [{"id": query_id, "text": query_id} for query_id in query_ids],
            "qrels": directory / "qrels.txt",
        },
        "candidates": {"run": paths.pop("bm25")},
        "systems": {name: {"kind": "run", "path": path} for name, path in paths.items()},
        "decision": {"early_stopping": True},
    }
    return harness.run(experiment)


def run_benchmark(is_quick: bool) -> Iterator[ResultRow]:
    table = pd.read_csv(Path(os.environ["HARNESS_TEST_DATA"], "jqara", "per-query-ndcg10.csv.gz"))
    means = table.drop(columns="query").mean()
    seeds, names = range(2 if is_quick else 20), list(means.index)
    for title, target, group in (
        ("all 39 systems", "20x fewer evaluations", names),
        ("the 12 ranked 5 to 16", "3x fewer; within 0.01 in 95%", names[4:16]),
    ):
        savings, regrets = [], []
        for seed in seeds:
            summary = race_systems(group, seed).summary
            total = len(table) * (len(summary["systems"]) - 1)
            savings.append(total / summary["early_stopping"]["evaluations"])
            regrets.append(means[group].max() - means[summary["decision"]["system"]])
        yield (
            f"Early stopping on JQaRA, {title}",
            target,
            f"{1 / mean(1 / saving for saving in savings):.1f}x ({min(savings):.1f}x to "
            f"{max(savings):.1f}x); the best in {sum(r == 0 for r in regrets)} of {len(seeds)} "
            f"seeds, and within 0.01 in {sum(r <= MIN_GAIN for r in regrets)}",
        )
    name = (means - means["bm25"]).loc[lambda gains: gains >= 0.2].idxmin()
    counts = [race_systems([name], seed).summary["queries"] for seed in seeds]
    yield (
        f"One reranker that gains {means[name] - means['bm25']:.3f}",
        "decided within 60 queries",
        f"{mean(counts):.0f} on average, and {max(counts)} at most, over {len(seeds)} seeds",
    )
    for name, sampler in DISTRIBUTIONS.items():
        rate = simulate_ship_rate(sampler, len(table), 200 if is_quick else 2000)
        yield f"Simulated gain of exactly `min_gain`: {name}", '"ship" in 5% at most', f"{rate:.1%}"
