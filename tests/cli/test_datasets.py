"""Several datasets in one experiment, and `compare`."""

import json
import shutil
from pathlib import Path

import pytest

import harness
from harness.testing import MockLLM, perfect_judge
from helpers import run_cli, run_toml, write_data

FLIP = '[systems.flip]\nkind = "python"\nfunction = "reverse_order:rank"\n'


@pytest.fixture
def datasets():
    """The relevant documents are last in `tail` and first in `head`. No prompt is in both."""
    Path("reverse_order.py").write_text("def rank(query, snippets):\n    return snippets[::-1]\n")
    toml = ""
    for name, grade in (("tail", None), ("head", lambda query, index: int(index < 2))):
        Path(name).mkdir()
        write_data(name, queries=40, grade=grade)
        toml += f'[datasets.{name}]\npath = "{name}"\ncandidates.run = "{name}/first.trec"\n'
    return toml


@pytest.fixture
def server():
    with MockLLM(perfect_judge()) as mock:
        yield mock


@pytest.fixture
def llm(server):
    return (
        f'[backends.b]\nmodel = "m"\nbase_url = "{server.base_url}"\nprice.per_call = 0.01\n'
        '[systems.llm]\nkind = "llm"\n'
    )


def test_each_result_equals_that_of_its_own_experiment(datasets):
    Path("experiment.toml").write_text(datasets + FLIP)
    results = harness.run("experiment.toml", "out", limit=5)
    assert results.complete and results.passed
    assert list(results.table.index)[1:3] == [("tail", "flip"), ("head", "candidates")]
    for name in results:
        toml = f'dataset.path = "{name}"\ncandidates.run = "{name}/first.trec"\n'
        _, expected = run_toml(toml + FLIP, "--limit", 5, out=f"single-{name}")
        saved_summary = harness.load(f"out/{name}").summary
        assert saved_summary["queries"] == 5
        assert saved_summary["systems"]["flip"]["metrics"] == expected["systems"]["flip"]["metrics"]
    with pytest.raises(harness.InputError, match="a result for each dataset"):
        harness.load("out")


def test_spend_cap_is_shared_and_a_fresh_run_resumes(datasets, llm, server):
    toml = datasets + llm + "[limits]\nmax_usd = 0.1\n"
    options = ("--limit", 8, "--fresh")
    plan_text = " ".join(run_toml(toml, *options, "--dry-run")[0].out.split())
    assert "16 new calls" in plan_text and "would stop the run" in plan_text and not server.calls
    assert (run_toml(toml, *options)[0].status, len(server.calls)) == (3, 10)
    spent = [harness.load(f"out/{name}").summary["spent_usd"] for name in ("tail", "head")]
    assert spent == pytest.approx([0.08, 0.02])
    assert (run_toml(toml, *options)[0].status, len(server.calls)) == (0, 16)
    replay, _ = run_toml(toml, "--limit", 8, "--offline", "--against", "out", out="replay")
    assert (replay.status, replay.out.count("Every call was replayed")) == (0, 2)
    assert (run_toml(toml, *options)[0].status, len(server.calls)) == (3, 26)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ('[datasets.bad]\npath = "missing"', "datasets.bad: "),
        ('[datasets.bad]\npth = "head"', "datasets.bad: unknown key 'pth'"),
        ('[datasets.bad]\npath = "head"\ncandidates.depth = 0', "datasets.bad.candidates.depth"),
        ('[datasets.bad]\npath = "head"\ncandidates.run = "empty.trec"', "datasets.bad: "),
        ('[datasets.edited]\npath = "head"', "would be overwritten"),
        ('[datasets."../up"]\npath = "head"', "valid as a file name"),
        ('[datasets.HEAD]\npath = "head"', "is taken"),
        ('[datasets.failed]\npath = "head"', "is reserved"),
        ('[dataset]\npath = "head"', "not both"),
        ('[datasets]\npath = "head"', "[datasets.NAME]"),
    ],
)
def test_invalid_last_dataset_is_refused_before_any_call(datasets, llm, server, table, expected):
    Path("empty.trec").write_text("other Q0 q0d0 1 1 run\n")
    Path("out/edited").mkdir(parents=True)
    Path("out/edited/per_query.csv").write_text("user data")
    command_result, _ = run_toml(datasets + llm + table)
    assert (command_result.status, server.calls) == (2, [])
    assert expected in command_result.err


def test_gate_failure_on_one_dataset_and_differing_recommendation(datasets):
    gate = '[[gates]]\nsystem = "flip"\nvalue = "nDCG@10"\nmin = 0.9\n'
    command_result, _ = run_toml(datasets + FLIP + gate)
    assert (command_result.status, command_result.out.count("GATE FAILED")) == (1, 1)
    for output in (command_result.out, run_cli("compare", "out").out, run_cli("report", "out").out):
        assert "The recommendation differs" in output
        assert "ship flip on tail" in output and "keep candidates on head" in output
    assert harness.compare("out")["decisions"]["tail"] == {"outcome": "ship", "system": "flip"}


def test_mean_covers_only_systems_scored_in_every_result(datasets):
    garbled = (
        '[backends.g]\napi = "simulated"\noptions.invalid_rate = 1\n[systems.g]\nkind = "llm"\n'
    )
    run_toml(datasets + FLIP + garbled, "--limit", 4)
    single = (
        'metrics = ["ndcg_cut.10"]\ndataset.path = "head"\ncandidates.run = "head/first.trec"\n'
    )
    run_toml(single, out="other/head")
    comparison = harness.compare("out")
    assert comparison == json.loads(run_cli("compare", "out", "out/head", "--json").out)
    values = [comparison["results"][name]["flip"]["nDCG@10"] for name in ("head", "tail")]
    assert comparison["mean"]["flip"]["nDCG@10"] == pytest.approx(sum(values) / 2)
    assert comparison.table.loc[("mean", "flip"), "nDCG@10"] == pytest.approx(sum(values) / 2)
    assert "g" not in comparison["mean"] and comparison["results"]["head"]["g"]["nDCG@10"] is None
    comparison = harness.compare(["out", "other"])
    assert list(comparison["results"]) == ["out/head", "tail", "other/head"]
    assert {name: list(means) for name, means in comparison["mean"].items()} == {
        "candidates": ["nDCG@10"]
    }


def test_compare_reads_a_released_result_and_refuses_a_missing_one():
    shutil.copytree(Path(__file__).parents[1] / "results" / "format-1", "old")
    assert harness.compare("old")["decisions"] == {"old": None}
    assert "none saved" in run_cli("compare", "old").out
    assert run_cli("compare", "old", "missing").status == 2
