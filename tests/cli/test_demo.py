"""The bundled experiments give the LLM terms under which a perfect one wins."""

import tomllib

import pandas as pd
import pytest

import harness
from benchmarks.recorded import run_recorded_rerankers
from harness._utils.imports import get_bundled_path

ORACLE = {"api": "simulated"}  # it returns the true grades, without error


def load_with_oracle(name):
    """The experiment without its probes, and with the oracle as every LLM's backend."""
    path = get_bundled_path("datasets") / "experiments" / f"{name}.toml"
    experiment = tomllib.loads(path.read_text())
    for system in experiment["systems"].values():
        if system["kind"] == "llm":
            system["backend"] = "oracle"
    tables = {key: experiment[key] for key in experiment.keys() - {"order", "adversarial"}}
    return tables | {"backends": {"oracle": ORACLE}}


def replace_rivals(experiment, replacement):
    """Each rival keeps its input and depth, and no model is loaded: BM25 does the corpus search."""
    for system in experiment["systems"].values():
        if system["kind"] != "llm":
            system |= {"kind": "bm25"} if system.get("scope") == "corpus" else replacement
    return experiment


@pytest.mark.parametrize(
    ("name", "rival"), [("demo", "cross-encoder"), ("simulated", "bm25"), ("starter", "bm25")]
)
def test_perfect_llm_ships_and_equals_a_perfect_rival(name, rival):
    summary = harness.run(replace_rivals(load_with_oracle(name), {"kind": "bm25"})).summary
    llm_names = [key for key, system in summary["systems"].items() if system["kind"] == "llm"]
    assert summary["decision"]["outcome"] == "ship"
    assert summary["decision"]["system"] in llm_names
    assert summary["systems"][summary["decision"]["system"]]["cutoff"]["kept"] < 20

    experiment = replace_rivals(load_with_oracle(name), {"kind": "llm", "strategy": "pointwise"})
    per_query = harness.run(experiment | {"decision": {}}).per_query
    scores = per_query.pivot(index="query_id", columns="system", values="nDCG@10")
    for llm_name in llm_names:
        assert list(scores[llm_name]) == pytest.approx(list(scores[rival]))


@pytest.mark.slow
@pytest.mark.requires("sentence_transformers")
def test_perfect_llm_beats_the_demos_real_two_tower_model():
    experiment = load_with_oracle("demo")
    del experiment["systems"]["cross-encoder"]  # it is slow, and cannot beat a perfect rival
    assert harness.run(experiment).summary["decision"]["system"].startswith("flan-t5")


def test_recorded_decision_has_the_recorded_quality_cost_and_latency(public_data):
    directory = public_data / "recorded-rerankers" / "trec-covid"
    systems = run_recorded_rerankers(directory).result.summary["systems"]
    calls = pd.read_csv(directory / "calls.csv.gz").groupby("system")
    for name, expected_ndcg in {"cohere-pro": 0.7918, "deepseek-json": 0.7998}.items():
        system, recorded = systems[name], calls.get_group(name)
        assert system["metrics"]["nDCG@10"] == pytest.approx(expected_ndcg, abs=5e-5)
        assert system["cost_per_1000_usd"] == pytest.approx(1000 * recorded["cost_usd"].mean())
        assert system["latency_ms"]["p50"] == pytest.approx(recorded["latency_ms"].median(), 0.02)
