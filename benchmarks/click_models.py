"""Compares the click models with the raw click rate, on simulated logs with known grades.

`python -m benchmarks.click_models` prints the table in docs/benchmarks.md.
"""

from collections import Counter

import numpy as np
import pandas as pd

import harness
from benchmarks.click_simulator import ResultPages, generate_result_pages, simulate_logs

MODELS = ("auto", "sdbn", "pbm", "ips")
SCENARIOS = ((15_000, 0), (15_000, 0.3), (2_000, 0), (2_000, 0.3))  # requests, shuffled share
SEEDS = range(5)


def compute_mean_tau(labels: pd.DataFrame, column: str, pages: ResultPages) -> float:
    """Returns the mean over queries of Kendall's tau-b between `column` and the true grades."""
    from scipy.stats import kendalltau

    true_grades = {document: grade for page in pages.values() for document, grade in page}
    groups = labels.assign(true_grade=labels["document_id"].map(true_grades)).groupby("query")
    taus = [kendalltau(rows[column], rows["true_grade"]).statistic for _, rows in groups]
    return float(np.nanmean(taus))


def format_scenario_row(user_model: str, request_count: int, shuffled_share: float) -> str:
    taus, selected_models = [], Counter[str]()
    for seed in SEEDS:
        pages = generate_result_pages(30, seed=seed)
        logs = simulate_logs(pages, request_count, seed, user_model, shuffled_share)
        results = [harness.judgments(*logs, model=model) for model in MODELS]
        selected_models[results[0].manifest["rule"]["model"]] += 1
        taus += [
            [compute_mean_tau(result.labels, name, pages) for name in ("estimate", "click_rate")]
            for result in results
        ]
    means = np.reshape(taus, (len(SEEDS), len(MODELS), 2)).mean(axis=0)
    cells = [f"`{user_model}`", f"{request_count:,}", f"{shuffled_share:.0%}"]
    cells.append(", ".join(f"{name} {count}" for name, count in selected_models.most_common()))
    cells += [f"{estimate:.2f} ({click_rate:.2f})" for estimate, click_rate in means]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Users | Requests | Shuffled | Selected |", " | ".join(MODELS), "|")
    for user_model in ("cascade", "position"):
        for scenario in SCENARIOS:
            print(format_scenario_row(user_model, *scenario), flush=True)
