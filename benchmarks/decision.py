"""The decision's error rates, and what early stopping saves on recorded rerankers."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from numpy.typing import NDArray

import harness
from benchmarks.labels import load_scores
from benchmarks.process import ResultRow
from benchmarks.recorded import RecordedRun, run_recorded_rerankers
from harness._utils.hashing import shuffle_by_id
from harness.analysis.decision.rules import (
    Contender,
    apply_rejections,
    is_settled,
    select_recommendation,
)
from harness.statistics.descriptive import ALPHA, get_alpha_share, plan_looks
from harness.statistics.paired import Difference, estimate_corrected_mean

MIN_GAIN, AUDITED_COUNT = 0.01, 50
type Floats = NDArray[np.float64]
type Sampler = Callable[[np.random.Generator, tuple[int, int]], Floats]  # systems by queries


def create_rare_loss_sampler(rate: float, loss: float) -> Sampler:
    gain = (MIN_GAIN + rate * loss) / (1 - rate)
    return lambda rng, shape: np.where(rng.random(shape) < rate, -loss, gain)


def create_resampler(gains: Floats) -> Sampler:
    """Draws rows of `gains`, and for each of them columns, with replacement."""
    return lambda rng, shape: gains[
        rng.integers(len(gains), size=(shape[0], 1)), rng.integers(gains.shape[1], size=shape)
    ]


# Each has a mean of exactly MIN_GAIN. The loss rates are near the worst cases: those at which a
# sample of 100 or 50 queries without a loss just ships.
DISTRIBUTIONS: dict[str, Sampler] = {
    "normal": lambda rng, shape: rng.normal(MIN_GAIN, 0.15, shape),
    "80% ties": lambda rng, shape: (
        (rng.random(shape) < 0.2) * rng.normal(5 * MIN_GAIN, 0.25, shape)
    ),
    **{
        f"{rate:.1%} total losses": create_rare_loss_sampler(rate, 1)
        for rate in (0.03, 0.052, 0.085)
    },
}


def simulate_decision(
    gains: Floats, early_stopping: bool, costs: Sequence[float] = ()
) -> tuple[int | None, NDArray[np.int64]]:
    """Applies the decision rules to each system's per-query gain over the baseline.

    Returns the index of the recommended system, and each system's number of queries.
    """
    system_count, total = gains.shape
    looks = plan_looks(total) if early_stopping else [total]
    counts = np.full(system_count, looks[0])

    def create_difference(values: Floats, count: int) -> Difference:
        return Difference(values[:count], ALPHA * get_alpha_share(looks, count) / system_count)

    def compare_systems(first: str, second: str) -> Difference:
        i, j = int(first), int(second)
        return create_difference(gains[i] - gains[j], min(counts[i], counts[j]))

    while True:
        contenders = [
            Contender(str(i), count, create_difference(gains[i], count), MIN_GAIN, cost)
            for i, (count, cost) in enumerate(
                zip(counts, costs or [math.inf] * system_count, strict=True)
            )
        ]
        apply_rejections(contenders, compare_systems, MIN_GAIN, total)
        is_remaining = np.array([item.outcome != "reject" for item in contenders])
        size = counts.max()
        if (counts[is_remaining] == size).all():  # otherwise a re-admitted system catches up
            if size == total or is_settled(contenders):
                recommendation = select_recommendation(contenders, MIN_GAIN)
                return int(recommendation[0].name) if recommendation else None, counts
            size = looks[looks.index(size) + 1]
        counts[is_remaining] = size


def simulate_ship_rate(
    sampler: Sampler, shape: tuple[int, int], trial_count: int, *, early_stopping: bool = False
) -> float:
    rng = np.random.default_rng(0)
    trials = (simulate_decision(sampler(rng, shape), early_stopping) for _ in range(trial_count))
    return mean(index is not None for index, _ in trials)


def simulate_audited_ship_rate(sampler: Sampler, system_count: int, trial_count: int) -> float:
    """Of 500 queries, people grade 50. The judge sees half of each difference, with a bias in the
    system's favour and noise."""
    rng, ship_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        gains = sampler(rng, (system_count, 500))
        predictions = gains / 2 + rng.normal(0.1, 0.05, gains.shape)
        ship_count += any(
            Difference(
                values,
                ALPHA / system_count,
                estimate_corrected_mean(values, *np.split(row, [AUDITED_COUNT])),
            ).is_shown_above(MIN_GAIN)
            for values, row in zip(gains[:, :AUDITED_COUNT], predictions, strict=True)
        )
    return ship_count / trial_count


def iter_error_rates(directory: Path, trial_count: int) -> Iterator[ResultRow]:
    scores = load_scores(directory / "llm-labels" / "dl19", "human")
    gains = (scores[:, None] - scores[None, :])[~np.eye(len(scores), dtype=bool)]
    means = gains.mean(axis=1)
    sampler = create_resampler(gains[(means >= 0.03) & (means <= 0.1)])
    for count, target in ((50, "20%"), (100, "55%"), (300, "")):
        power = simulate_ship_rate(sampler, (1, count), 4 * trial_count)
        yield f"Power for a gain of 0.03 to 0.10, {count} queries", target, f"{power:.1%}"
    centred = (gains - means[:, None] + MIN_GAIN)[np.abs(means) < 0.1]
    for name, sampler in {"DL19": create_resampler(centred), **DISTRIBUTIONS}.items():
        rates = {
            "100 queries": [simulate_ship_rate(sampler, (k, 100), trial_count) for k in (1, 4, 10)],
            "300, early stopping": [
                simulate_ship_rate(sampler, (k, 300), trial_count // 4, early_stopping=True)
                for k in (1, 4, 10)
            ],
            "audit": [simulate_audited_ship_rate(sampler, k, trial_count) for k in (1, 4, 10)],
        }
        cells = (f"{key}: {' / '.join(f'{r:.1%}' for r in row)}" for key, row in rates.items())
        yield f"False ship of 1 / 4 / 10 systems, {name}", "5% at most", "; ".join(cells)


def get_gains(full: RecordedRun) -> pd.DataFrame:
    """The gain in nDCG@10 over the first stage, by query and system."""
    scores = full.result.per_query.pivot(index="query_id", columns="system", values="nDCG@10")
    return scores[full.costs.columns].sub(scores["candidates"], axis=0)


def simulate_costlier_rate(full: RecordedRun, trial_count: int) -> float:
    """How often early stopping chooses a system that costs over 1.5 times a full run's choice.

    Queries are drawn with replacement, so that the full run's choice varies too.
    """
    gains, costs = get_gains(full).to_numpy().T, [*full.costs.mean()]
    rng, costlier_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        sample = rng.choice(gains, gains.shape[1], axis=1)
        early, late = (simulate_decision(sample, is_early, costs)[0] for is_early in (True, False))
        if early is not None and late is not None:
            costlier_count += costs[early] > 1.5 * costs[late]
    return costlier_count / trial_count


def simulate_orders(full: RecordedRun, order_count: int) -> Iterator[tuple[float, float]]:
    """For the query order of each seed, the dollars that early stopping spends, and the nDCG@10 by
    which its choice trails that of `full`. It is much faster than whole experiments."""
    result, names, gains = full.result, list(full.costs.columns), get_gains(full)
    full_name = result.summary["decision"]["system"]
    for seed in range(order_count):
        records = shuffle_by_id(result.records, seed)
        ids = [record.id for record in records]
        index, counts = simulate_decision(gains.loc[ids].to_numpy().T, True, [*full.costs.mean()])
        is_run = [[any(map(r.grades.get, r.entries["candidates"].final_order))] for r in records]
        spent = (full.costs.loc[ids].to_numpy() * is_run).cumsum(axis=0)
        gain = 0 if index is None else gains[names[index]].mean()
        yield spent[counts - 1, range(len(names))].sum(), gains[full_name].mean() - gain


def iter_recorded_savings(directory: Path, order_count: int) -> Iterator[ResultRow]:
    for dataset in ("scifact", "fiqa", "trec-covid"):
        path = directory / "recorded-rerankers" / dataset
        full = run_recorded_rerankers(path, 0, early_stopping=False)
        spent, losses = np.array(list(simulate_orders(full, order_count))).T
        billed = [run_recorded_rerankers(path, s, early_stopping=True).spent_usd for s in range(2)]
        yield (
            f"Early stopping among 13 rerankers, {dataset}",
            "from 300 queries: 4x fewer dollars, and 0.003 below a full run's choice",
            f"{full.spent_usd / spent.mean():.1f}x ({full.spent_usd / spent.max():.1f}x to "
            f"{full.spent_usd / spent.min():.1f}x); {losses.mean():.4f} below on average, and "
            f"{losses.max():.4f} at most; whole experiments spent "
            f"{sum(billed) / spent[:2].sum():.3f} times the simulated dollars; a choice over 1.5 "
            f"times costlier in {simulate_costlier_rate(full, order_count):.0%}",
        )


def race_systems(directory: Path, names: list[str], seed: int) -> harness.Result:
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


def iter_jqara_savings(directory: Path, seeds: range) -> Iterator[ResultRow]:
    table = pd.read_csv(directory / "per-query-ndcg10.csv.gz")
    means = table.drop(columns="query").mean()
    names = list(means.index)
    for title, target, group in (
        ("all 39 systems", "20x fewer evaluations", names),
        ("the 12 ranked 5 to 16", "3x fewer; within 0.01 in 95%", names[4:16]),
    ):
        savings, regrets = [], []
        for seed in seeds:
            summary = race_systems(directory, group, seed).summary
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
    counts = [race_systems(directory, [name], seed).summary["queries"] for seed in seeds]
    yield (
        f"One reranker that gains {means[name] - means['bm25']:.3f}",
        "decided within 60 queries",
        f"{mean(counts):.0f} on average, and {max(counts)} at most, over {len(seeds)} seeds",
    )


def run_benchmark(is_quick: bool) -> Iterator[ResultRow]:
    directory, seeds = Path(os.environ["HARNESS_TEST_DATA"]), range(2 if is_quick else 10)
    yield from iter_recorded_savings(directory, 2 if is_quick else 200)
    yield from iter_jqara_savings(directory / "jqara", seeds)
    yield from iter_error_rates(directory, 20 if is_quick else 1000)
