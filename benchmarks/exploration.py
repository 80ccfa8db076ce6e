"""A closed-loop simulation of exploration: serve, log clicks, derive labels, refit, and repeat.

The old ranker sorts by a `text` feature. Relevance also depends on a `quality` feature that it
ignores, so some relevant documents are never displayed. Simulated users examine position p with
probability 1 / sqrt(p). After each round, every policy re-sorts by its own click labels.

`python -m benchmarks.exploration` prints the table of docs/benchmarks.md.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

import harness
from benchmarks.click_simulator import ATTRACTION

POLICIES = ("none", "uniform", "gaussian-process")
FEATURES = ["text", "quality", "noise"]
CANDIDATE_COUNT, PAGE_SIZE = 100, 10
EXAMINATION = np.arange(1, PAGE_SIZE + 1) ** -0.5
_PRIOR_WEIGHT = 50  # the inverse variance of the old ranker's opinion


class SimulationResult(NamedTuple):
    recovered_share: float  # of hidden documents of grade 2 or 3, on the final first page
    ndcg: float  # nDCG@10 of the final ranking, by the true grades
    clicks_per_request: float  # over all rounds


def simulate_exploration(policy, seed=0, query_count=30, round_count=5, request_count=6000):
    """Runs one policy. `request_count` is per round; `seed` fixes the documents for all."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(query_count * CANDIDATE_COUNT, len(FEATURES)))
    text = values[:, 0].copy()
    relevance = 0.5 * text + values[:, 1] + rng.normal(0, 0.5, len(values))
    grades = np.digitize(relevance, (1, 1.6, 2.2))
    records = {d: dict(zip(FEATURES, row, strict=True)) for d, row in enumerate(values.tolist())}
    prior = 0.1 + 0.05 * text
    rankings = _sort_documents(prior)
    is_hidden = grades >= 2
    is_hidden[rankings[:, :PAGE_SIZE]] = False

    model, query_log, page_log, click_log = None, [], [], []
    for round_index in range(round_count):
        explorer = harness.Explorer(
            model, share=0 if policy == "none" else 0.1, seed=seed * round_count + round_index
        )
        queries, ranking_lists = rng.integers(0, query_count, request_count), rankings.tolist()
        pages = np.array(
            [explorer.build_page(f"q{q}", ranking_lists[q], records).order for q in queries]
        )
        query_log.append(queries)
        page_log.append(pages)
        click_log.append(rng.random(pages.shape) < ATTRACTION[grades[pages]] * EXAMINATION)
        judgments = _derive_labels(*map(np.concatenate, (query_log, page_log, click_log)), values)
        labels, scores = judgments.labels, prior.copy()
        ids, weights = labels["document_id"].astype(int).to_numpy(), labels["weight"].to_numpy()
        scores[ids] += (labels["estimate"] - prior[ids]) * weights / (weights + _PRIOR_WEIGHT)
        rankings = _sort_documents(scores)
        if policy == "gaussian-process" and round_index < round_count - 1:
            model = harness.fit_explorer(judgments, FEATURES)

    pages, discounts = rankings[:, :PAGE_SIZE], 1 / np.log2(np.arange(2, PAGE_SIZE + 2))
    ideal_pages = _sort_documents(grades)[:, :PAGE_SIZE]
    return SimulationResult(
        recovered_share=is_hidden[pages].sum() / is_hidden.sum(),
        ndcg=np.mean((grades[pages] @ discounts) / (grades[ideal_pages] @ discounts)),
        clicks_per_request=np.concatenate(click_log).sum(axis=1).mean(),
    )


def _sort_documents(scores):
    """Returns each query's document IDs, best first."""
    order = np.argsort(-scores.reshape(-1, CANDIDATE_COUNT), axis=1)
    return order + np.arange(len(order))[:, None] * CANDIDATE_COUNT


def _derive_labels(queries, pages, clicks, feature_values):
    request, position_index = np.divmod(np.arange(pages.size), PAGE_SIZE)
    impressions = pd.DataFrame(feature_values[pages.ravel()], columns=FEATURES).assign(
        request_id=request,
        shown_at=1_800_000_000,
        query=pd.array([f"q{q}" for q in queries], "str").take(request),
        document_id=pages.ravel(),
        position=position_index + 1,
    )
    events = impressions.loc[clicks.ravel(), ["request_id", "document_id"]]
    events = events.assign(event_id=events.index, occurred_at=1_800_000_005, event="click")
    return harness.judgments(
        impressions, events, model="ips", propensity=EXAMINATION.tolist(), features=FEATURES
    )


def format_row(policy):
    results = np.array([simulate_exploration(policy, seed) for seed in range(5)])
    cells = [
        f"{column.mean():{spec}} ({column.min():{spec}} to {column.max():{spec}})"
        for column, spec in zip(results.T, (".0%", ".3f", ".2f"), strict=True)
    ]
    return f"| {policy} | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("Simulated: the mean of 5 seeds, and the range.\n")
    print("| Exploration | Hidden documents recovered | nDCG@10 | Clicks per request |")
    print("|---|---|---|---|")
    for policy_name in POLICIES:
        print(format_row(policy_name), flush=True)
