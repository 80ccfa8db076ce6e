"""Public collections give their reference metrics."""

import pandas as pd
import pytest

import harness


def compute_metrics(**dataset):
    result = harness.run({"dataset": dataset, "metrics": ["nDCG@10", "R@100"]})
    return list(result.summary["systems"]["candidates"]["metrics"].values())


@pytest.mark.parametrize(
    ("name", "expected"),
    [("scifact", [0.6814, 0.9220]), ("cranfield", [0.3518, 0.7207]), ("acord", [0.1107, 0.2728])],
)
def test_bm25_matches_reference_metrics(name, expected, public_data):
    assert compute_metrics(path=public_data / name) == pytest.approx(expected, abs=5e-5)


def test_acord_within_each_querys_pool(public_data):
    directory = public_data / "acord"
    judged = pd.read_csv(directory / "qrels/test.tsv", sep="\t", dtype=str)
    queries = pd.read_json(directory / "queries.jsonl", lines=True, dtype=False)
    queries["pool"] = queries["_id"].map(judged.groupby("query-id")["corpus-id"].agg(list))
    assert compute_metrics(path=directory, queries=queries) == pytest.approx(
        [0.4843, 0.6857], abs=5e-5
    )


def test_scores_match_trec_eval_test_files(public_data):
    directory = public_data / "trec_eval"
    scores = harness.score(
        directory / "qrels.test", directory / "results.test", ["AP", "RR", "nDCG@10"]
    )
    expected = [0.1785, 0.4064, 0.3016]
    assert list(scores.means["results.test"].values()) == pytest.approx(expected, abs=5e-5)
