"""A run without judgments measures everything but quality."""

from pathlib import Path

import pytest

import harness
from harness.core import InputError
from harness.testing import position_biased_judge
from helpers import run_cli, run_toml, write_data
from labeling.scenario import Scenario, write_run

LLM = '[backends.b]\napi = "simulated"\noptions = { noise = 1 }\n[systems.llm]\nkind = "llm"\n'


@pytest.fixture
def dataset_toml():
    text = write_data(queries=4)
    Path("qrels.txt").unlink()
    return text


def test_quality_is_null_in_every_view(dataset_toml):
    probes = "[order]\n[adversarial]\nqueries = 1\n[decision]\nearly_stopping = true\n"
    assert run_toml(dataset_toml + LLM + probes, "--dry-run")[0].status == 0
    command_result, summary = run_toml(dataset_toml + LLM + probes + "[slate]\nsize = 5\n")
    system = summary["systems"]["llm"]
    assert command_result.status == 0
    assert summary["labels"] == {"source": "none"}
    assert (summary["decision"]["outcome"], summary["queries"]) == ("not_measured", 4)
    assert {*system["metrics"].values(), system["versus_baseline"], system["judged"]} == {None}
    assert {system["order"]["given"], system["adversarial"]["metric_change"]} == {None}
    assert system["order"]["sensitivity"] > 0 < system["latency_ms"]["p95"]
    assert "vs baseline" not in command_result.out and "overlap" in command_result.out
    assert harness.load("out").per_query["nDCG@10"].isna().all()
    assert not Path("out/judgments.qrels").exists()
    for arguments in (
        ["report", "out", "--baseline", "llm"],
        ["show", "out", "q0"],
        ["compare", "out"],
    ):
        assert run_cli(*arguments).status == 0
    assert run_toml(dataset_toml + LLM, "--against", "out", out="next")[0].status == 0


def test_overlap_counts_shared_documents_and_changed_queries():
    scenario = Scenario(4)
    permutations = [(0, 1, 2), (0, 2, 1), (3, 1, 2), (3, 4, 5)]
    write_run("x.trec", {f"q{q}": [f"q{q}d{d}" for d in p] for q, p in enumerate(permutations)})
    summary = harness.run(scenario.create_experiment(["x"], judge=None)).summary
    expected = {"shared": (1 + 1 + 2 / 3) / 4, "changed_rate": 0.75, "first_changed_rate": 0.5}
    assert summary["systems"]["x"]["overlap"] == pytest.approx(expected)


def test_order_sensitive_system_renders_without_quality():
    experiment = Scenario(8).create_experiment(judge=None, order={})
    experiment |= {"backends": {"b": position_biased_judge()}, "systems": {"s": {"kind": "llm"}}}
    assert harness.run(experiment, "out").summary["systems"]["s"]["order"]["copy_rate"] == 1


@pytest.mark.parametrize("value", ["nDCG@10", "versus_baseline.delta", "order.reversed"])
def test_quality_gate_is_refused(dataset_toml, value):
    gate = f'[order]\n[[gates]]\nsystem = "llm"\nvalue = "{value}"\nmin = 0\n'
    command_result, _ = run_toml(dataset_toml + LLM + gate)
    assert command_result.status == 2 and "needs qrels" in command_result.err


def test_overlap_gate_is_evaluated(dataset_toml):
    gate = '[[gates]]\nsystem = "llm"\nvalue = "overlap.changed_rate"\nmax = 0.1\n'
    assert run_toml(dataset_toml + LLM + gate)[0].status == 1


def test_learned_ranker_is_refused():
    experiment = Scenario().create_experiment()
    experiment["systems"]["trees"] = {"kind": "lambdamart"}
    with pytest.raises(InputError, match="trains on judgments"):
        harness.run(experiment)
