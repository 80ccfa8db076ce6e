import json
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness.cli import main
from helpers import run_cli, write_data

HEAVY_LIBRARIES = {"pandas", "numpy", "scipy", "torch", "pydantic", "httpx", "matplotlib", "rich"}


def test_version_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "harness", "--version"]
    command_result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert command_result.stdout == f"rerank-harness {harness.__version__}\n"
    assert not HEAVY_LIBRARIES & {
        line.split("|")[-1].strip() for line in command_result.stderr.splitlines()
    }


def test_simulated_demo_labels_every_llm_system():
    command_result = run_cli("demo", "--simulated", "--out", "out")
    summary = json.loads(Path("out/summary.json").read_text())
    llm_systems = {
        name: system for name, system in summary["systems"].items() if system["kind"] == "llm"
    }
    assert (command_result.status, summary["spent_usd"], len(llm_systems)) == (0, 0, 2)
    for name, system in llm_systems.items():
        assert "simulated" in name and system["simulated"]
        assert system["order"]["queries"] and system["adversarial"]["trials"]
        assert system["judged"] == 1 and system["cutoff"]


def test_init_writes_runnable_experiment_and_never_overwrites():
    assert run_cli("init", "new").status == 0
    assert run_cli("run", "new/experiment.toml", "--out", "out").status == 0
    Path("new/experiment.toml").write_text("edited")
    assert run_cli("init", "new").status == 2
    assert Path("new/experiment.toml").read_text() == "edited"


def test_dry_run_call_count_matches_run():
    system = '[backends.b]\napi = "simulated"\n[systems.llm]\nkind = "llm"\nstride = 5\n[order]\n'
    Path("e.toml").write_text(write_data(queries=1, depth=100) + system)
    plan_parts = harness.plan("e.toml").parts
    llm = harness.run("e.toml").summary["systems"]["llm"]
    assert plan_parts["llm", "clean"].calls == llm["calls"] == 17
    assert plan_parts["llm", "order"].calls == llm["order"]["calls"] == 85
    command_result = run_cli("run", "e.toml", "--out", "out", "--dry-run")
    assert "102 new calls" in command_result.out and "] text q0d99 grade 2" in command_result.out
    assert not Path("out").exists()


def test_dry_run_prices_real_stage_after_simulated_stage():
    Path("experiment.toml").write_text(
        write_data(queries=4)
        + """
        [backends.fake]
        api = "simulated"
        [backends.real]
        api = "openai"
        model = "any"
        base_url = "http://127.0.0.1:9/v1"
        price = { input = 1000, output = 1000 }
        [systems.first]
        kind = "llm"
        backend = "fake"
        [systems.second]
        kind = "llm"
        backend = "real"
        after = "first"
        """
    )
    cost_usd = harness.plan("experiment.toml").parts["second", "clean"].cost_usd
    lines = run_cli("run", "experiment.toml", "--dry-run").out.splitlines()
    costs = {words[0]: words[-1] for words in map(str.split, lines) if words[1:2] == ["clean"]}
    assert costs == {"first": "simulated", "second": f"${cost_usd:.2f}"}
    assert f"at ${cost_usd:.2f};" in lines[-1]


@pytest.fixture
def run_paths():
    write_data(queries=5)
    for directory in ("a", "b"):
        Path(directory).mkdir()
    Path("a/run.trec").write_text(Path("first.trec").read_text())
    Path("b/run.trec").write_text("".join(f"q{q} Q0 q{q}d9 1 1 x\n" for q in range(4)))
    return "a/run.trec", "b/run.trec"


def test_score_compares_runs_and_reports_missing_query(run_paths):
    command_result = run_cli("score", "--qrels", "qrels.txt", *run_paths, "-m", "rr", "-m", "P@1")
    assert "b/run.trec lacks 1 judged query" in command_result.err
    assert "0.8000" in command_result.out and "4/0/1" in command_result.out
    as_json = run_cli("score", "--qrels", "qrels.txt", *run_paths, "-m", "P@1", "--json")
    assert json.loads(as_json.out) == {"a/run.trec": {"P@1": 0}, "b/run.trec": {"P@1": 0.8}}
    with_baseline = run_cli(
        "score", "--qrels", "qrels.txt", *run_paths, "--json", "--baseline", run_paths[1]
    )
    assert json.loads(with_baseline.out)["a/run.trec"]["versus_baseline"]["losses"] == 4


def test_score_rejects_repeated_column_name(run_paths):
    options = "--qrels", "qrels.txt", "--column", "grade=a", "--column", "grade=b"
    command_result = run_cli("score", *run_paths, *options)
    assert command_result.status == 2 and "--column has the same name twice" in command_result.err


def test_score_rejects_run_without_judged_query(run_paths):
    Path("other.trec").write_text("x Q0 d 1 1 t\n")
    command_result = run_cli("score", "--qrels", "qrels.txt", "other.trec")
    assert (
        command_result.status,
        command_result.out,
        "no query in common" in command_result.err,
    ) == (2, "", True)


def test_closed_pipe_preserves_failed_gate_status():
    gate = '[[gates]]\nsystem = "candidates"\nvalue = "nDCG@10"\nmin = 2\n'
    Path("e.toml").write_text(write_data() + gate)
    command = [sys.executable, "-m", "harness", "run", "e.toml", "--out", "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["judgments", "--prior", "1;4"], "--prior: expected comma-separated numbers"),
        (["score", "--column", "Rating"], "such as grade=Rating, got 'Rating'"),
    ],
)
def test_malformed_option_is_named_in_error(arguments, expected, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert expected in capsys.readouterr().err


def test_run_requires_output_directory():
    command_result = run_cli("run", "e.toml")
    assert command_result.status == 2 and "--out DIR is required" in command_result.err


def test_python_api_validates_options(run_paths):
    with pytest.raises(harness.InputError, match="no test 'wilcoxon'"):
        harness.score("qrels.txt", run_paths, test="wilcoxon")
    with pytest.raises(harness.InputError, match="snippet_words"):
        harness.rerank("q", ["a", "b"], {}, snippet_words=0)
    with pytest.raises(harness.InputError, match="unknown key 'window'"):
        harness.rerank("q", ["a", "b"], {"api": "cohere", "model": "m"}, window=4)
