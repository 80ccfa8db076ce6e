"""Compares the learned rankers, at their defaults, for the tables in docs/benchmarks.md.

`python -m benchmarks.learned cranfield DIRECTORY` needs Cranfield in BEIR's layout, and
`python -m benchmarks.learned feed DIRECTORY` needs MovieTweetings' items.csv.gz and events.csv.gz.
"""

import sys
from pathlib import Path

import harness

MODELS = {
    "ranknet": {"kind": "ranknet"},
    "lambdamart": {"kind": "lambdamart"},
    "dcn-v1": {"kind": "dcn", "version": 1},
    "dcn-v2": {"kind": "dcn", "version": 2},
}
FEED_USER_COUNT = 1000


def create_learned_systems(*features: str) -> dict[str, dict]:
    return {name: table | {"features": ["candidates", *features]} for name, table in MODELS.items()}


def run_cranfield(directory: Path) -> harness.Result:
    systems = {"dense": {"kind": "two-tower"}, **create_learned_systems("dense")}
    return harness.run({"dataset": {"path": directory}, "systems": systems})


def run_feed(directory: Path) -> harness.Result:
    dataset = {
        "corpus": directory / "items.csv.gz",
        "interactions": directory / "events.csv.gz",
        "split_time": 1375229568,
    }
    features = {"all-time": {"kind": "popularity"}, "svd": {"kind": "matrix-factorization"}}
    tables = {
        "dataset": dataset,
        "candidates": {"retriever": "popularity", "window_days": 7},
        "systems": features | create_learned_systems(*features),
    }
    return harness.run(tables, limit=FEED_USER_COUNT)


def print_table(result: harness.Result) -> None:
    print("| System | nDCG@10 | Over the first stage | Over `lambdamart` | Importance |")
    summaries = [result.summary, result.with_baseline("lambdamart").summary]
    for name, system in result.summary["systems"].items():
        cells = [f"`{name}`", f"{system['metrics']['nDCG@10']:.3f}"]
        for summary in summaries:
            comparison = summary["systems"][name].get("versus_baseline")
            template = "{delta:+.3f} ({ci95[0]:.3f} to {ci95[1]:.3f})"
            cells.append(template.format_map(comparison) if comparison else "")
        cells.append(", ".join(f"{v:.2f}" for v in system.get("feature_importance", {}).values()))
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    print_table({"cranfield": run_cranfield, "feed": run_feed}[sys.argv[1]](Path(sys.argv[2])))
