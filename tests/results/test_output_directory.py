"""What a run may replace in its output directory, and what it may not leave there."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import harness
from harness._utils.filesystem import stage_files
from helpers import run_cli, run_toml, write_data, write_lines

SYSTEM = '[systems.llm]\nkind = "llm"\n[backends.b]\napi = "simulated"\n'
INVALID_REPLIES = "options = { invalid_rate = 1 }\n"
SAVING_PROCESS = """
from pathlib import Path
from harness._utils.filesystem import stage_files
with stage_files(Path("out")) as staging:
    (staging / "unjudged.csv").write_text("withdrawn text")
    print(staging, flush=True)
    input()
"""


def read_files(directory="out"):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_staging_directory_is_removed_only_after_its_process_died():
    experiment = write_data()
    command = [sys.executable, "-c", SAVING_PROCESS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        staging = Path(process.stdout.readline().decode().strip())
        assert run_toml(experiment)[0].status == 0
        assert (staging / "unjudged.csv").exists()
        process.kill()
    Path("out/failed/.writing-abcd1234").mkdir(parents=True)  # as 0.1.0 left it, with no lock file
    assert run_toml(experiment)[0].status == 0
    assert not list(Path("out").rglob(".writing-*"))


def test_nested_saves_keep_each_others_staging_directories():
    with stage_files(Path("out")) as first, stage_files(Path("out")) as second:
        assert first.is_dir() and second.is_dir()
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize("options", [(), ("--limit", 1)])
def test_withdrawn_text_is_removed_from_kept_results(options):
    experiment = write_data() + SYSTEM
    Path("qrels.txt").write_text("".join(f"q{q} 0 q{q}d9 1\n" for q in range(3)))
    run_toml(experiment)
    run_toml(experiment + INVALID_REPLIES)
    assert b"text q0d0" in Path("out/failed/unjudged.csv").read_bytes()
    documents = map(json.loads, Path("corpus.jsonl").read_text().splitlines())
    write_lines("corpus.jsonl", [d | {"permitted": d["id"] != "q0d0"} for d in documents])
    assert run_toml(experiment, *options)[0].status == 0
    assert not [path for path, content in read_files().items() if b"text q0d0" in content]
    assert b"text q0d1" in Path("out/failed/unjudged.csv").read_bytes()
    run_toml(experiment + INVALID_REPLIES)
    assert not list(Path("out").rglob("unjudged-2.csv"))


def test_limited_run_keeps_larger_results():
    experiment = write_data(queries=5) + SYSTEM
    for options in (("--limit", 2), ("--limit", 2), ()):
        assert "was kept" not in run_toml(experiment, *options)[0].out
    expected = read_files()
    for limit in (3, 2):
        command_result, _ = run_toml(experiment, "--limit", limit)
        assert command_result.status == 0
        assert f"The new result is in out/limit-{limit}." in command_result.out
    assert expected.items() <= read_files().items()
    assert [len(harness.load(f"out/limit-{limit}").records) for limit in (3, 2)] == [3, 2]
    run_toml(experiment, "--limit", 5)
    assert not list(Path("out").glob("limit-*"))


def test_run_with_no_valid_reply_keeps_the_result_with_valid_replies():
    experiment = write_data() + SYSTEM
    run_toml(experiment)
    expected = read_files()
    command_result, _ = run_toml(experiment + INVALID_REPLIES)
    assert "The new result is in out/failed." in command_result.out
    assert expected.items() <= read_files().items()
    assert harness.load("out/failed").summary["systems"]["llm"]["status"] == "no valid reply"


@pytest.mark.parametrize(
    "name",
    [
        *("report.html", "runs/llm.trec", "runs/candidates.trec", "per_query.csv", "runs"),
        *("judgments.qrels", "summary.json", "receipt.json", "records.jsonl.gz"),
    ],
)
def test_users_file_is_refused_before_any_call(name, mock_llm):
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    backend = f'base_url = "{mock_llm.url}/v1"\nmodel = "m"'
    command_result, _ = run_toml(write_data() + SYSTEM.replace('api = "simulated"', backend))
    assert (command_result.status, len(mock_llm.calls), read_files()) == (2, 0, {path: b"{}"})
    assert str(path) in command_result.err


@pytest.mark.parametrize(
    "name", ["report.html", "per_query.csv", "runs/llm.trec", "incomplete/report.html"]
)
def test_users_file_inside_a_result_is_refused(name):
    experiment = write_data()
    run_toml(experiment)
    Path("out", name).parent.mkdir(exist_ok=True)
    Path("out", name).write_text("mine")
    expected = read_files()
    assert (run_toml(experiment + SYSTEM)[0].status, read_files()) == (2, expected)
    assert run_cli("report", "out").status == (2 if name == "report.html" else 0)
    assert Path("out", name).read_text() == "mine"


def test_stale_run_file_that_is_an_input_is_kept():
    experiment = write_data()
    run_toml(experiment + SYSTEM)
    run_toml(experiment + '[systems.previous]\nkind = "run"\npath = "out/runs/llm.trec"\n')
    assert Path("out/runs/llm.trec").exists() and Path("out/runs/previous.trec").exists()


def test_damaged_result_of_format_1_is_replaced():
    shutil.copytree(Path(__file__).with_name("format-1"), "out")
    Path("out/records.jsonl.gz").write_text("x")
    assert run_toml(write_data())[0].status == 0
    assert len(harness.load("out").records) == 3
