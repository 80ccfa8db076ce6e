import hashlib
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import harness
from harness.results import storage
from helpers import run_cli, run_toml, write_data

SYSTEM = '[backends.b]\napi = "simulated"\n[systems.llm]\nkind = "llm"\n'


def read_files(out="out"):
    return {path: path.read_bytes() for path in Path(out).rglob("*") if path.is_file()}


def read_receipt(out="out"):
    return json.loads(Path(out, "receipt.json").read_text())


def test_saved_result_round_trips():
    Path("e.toml").write_text(write_data() + SYSTEM + "[order]\n[adversarial]\n[slate]\n")
    result, loaded = harness.run("e.toml", "out"), harness.load("out")
    assert loaded.summary == result.summary == json.loads(Path("out/summary.json").read_text())
    assert loaded.with_baseline("candidates").summary == loaded.summary
    assert loaded.per_query.equals(result.per_query)
    assert loaded.rankings.equals(result.rankings)


def test_receipt_hashes_inputs_files_and_itself():
    text = write_data() + SYSTEM
    run_toml(text)
    first = read_receipt()
    canonical = json.dumps(
        {k: v for k, v in first.items() if k != "sha256"}, sort_keys=True, separators=(",", ":")
    )
    assert first["sha256"] == hashlib.sha256(canonical.encode()).hexdigest()
    assert (
        first["files"]["summary.json"]
        == hashlib.sha256(Path("out/summary.json").read_bytes()).hexdigest()
    )
    assert (first["simulated"], first["seed"], first["models"]) == (True, 0, {"llm": ["simulated"]})
    Path("corpus.jsonl").write_text(Path("corpus.jsonl").read_text().replace("text q0d0", "new"))
    run_toml(text + 'prompt = "plain"')
    changed = {
        key for key, value in read_receipt()["hashes"].items() if value != first["hashes"][key]
    }
    assert changed == {"corpus", "configuration", "prompts"}


def test_edited_summary_is_detected():
    _, summary = run_toml(write_data())
    Path("out/summary.json").write_text(json.dumps(summary | {"spent_usd": 1}))
    assert "fails its receipt" in run_cli("report", "out").out


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("summary.json", '{"format": 99}', "upgrade"), ("records.jsonl.gz", "x", "damaged")],
)
def test_unreadable_result_reports_the_cause(name, content, cause):
    run_toml(write_data())
    Path("out", name).write_text(content)
    command_result = run_cli("report", "out")
    assert (command_result.status, cause in command_result.err) == (2, True)


def test_failed_run_keeps_the_previous_result():
    data = write_data()
    run_toml(data + SYSTEM)
    previous_files = read_files()
    Path("raises.py").write_text("def rank(query, snippets):\n    raise OSError\n")
    command_result, _ = run_toml(
        data + '[systems.llm]\nkind = "python"\nfunction = "raises:rank"\n'
    )
    assert command_result.status == 3 and "out/incomplete" in command_result.out
    assert previous_files.items() <= read_files().items()
    assert not harness.load("out/incomplete").complete
    run_toml(data + SYSTEM)
    assert read_files().keys() == previous_files.keys()


def test_full_disk_keeps_the_previous_result(monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(28, "No space left on device")

    text = write_data() + SYSTEM
    run_toml(text)
    previous_files = read_files()
    monkeypatch.setattr(storage, "write_csv", raise_disk_full)
    command_result, _ = run_toml(text + "window = 4")
    assert (command_result.status, "No space left" in command_result.err, read_files()) == (
        3,
        True,
        previous_files,
    )


def test_rerun_removes_only_stale_generated_files():
    data = write_data()
    run_toml(data + SYSTEM)
    Path("out/runs/mine.trec").write_text("kept")
    run_toml(data)
    assert sorted(path.name for path in Path("out/runs").iterdir()) == [
        "candidates.trec",
        "mine.trec",
    ]


def test_result_does_not_overwrite_an_input():
    data = write_data()
    run_toml(data)
    command_result, _ = run_toml(data.replace("first.trec", "out/runs/candidates.trec"))
    assert (command_result.status, "overwrite the input" in command_result.err) == (2, True)


def test_unjudged_documents_are_listed_and_read_back():
    data = write_data(queries=4, depth=20)
    Path("qrels.txt").write_text("".join(f"q{q} 0 q{q}d0 1\n" for q in range(4)))
    Path("flip.py").write_text("def rank(query, snippets):\n    return snippets[::-1]\n")
    system = '[systems.flip]\nkind = "python"\nfunction = "flip:rank"\n'
    _, summary = run_toml(data + system)
    flip = summary["systems"]["flip"]
    assert flip["judged"] == 0
    unjudged = pd.read_csv("out/unjudged.csv")
    assert len(unjudged) == 4 * 19 and unjudged.grade.isna().all()
    assert list(unjudged.iloc[0][["document_id", "text"]]) == ["q0d19", "text q0d19 grade 2"]
    unjudged.loc[:3, "grade"] = 3
    unjudged.to_csv("out/unjudged.csv", index=False)
    edited_content = Path("out/unjudged.csv").read_bytes()
    for _ in range(2):
        _, summary = run_toml(
            data.replace("[cand", 'more_qrels = "out/unjudged.csv"\n[cand') + system
        )
    assert summary["systems"]["flip"]["versus_baseline"]["wins"] == 4
    assert Path("out/unjudged.csv").read_bytes() == edited_content
    assert sorted(path.name for path in Path("out").glob("unj*")) == [
        "unjudged-2.csv",
        "unjudged.csv",
    ]


def test_complete_judgments_cannot_reverse_a_comparison():
    _, summary = run_toml(write_data() + SYSTEM)
    assert not summary["systems"]["llm"]["versus_baseline"]["unjudged_could_reverse"]
    assert pd.read_csv("out/unjudged.csv").empty


def test_result_of_format_1_loads():
    """If this fails, users lose their results. Fix the code, not the files."""
    shutil.copytree(Path(__file__).with_name("format-1"), "old")
    result = harness.load("old")
    assert result.summary == json.loads(Path("old/summary.json").read_text())
    assert result.table.loc["llm", "nDCG@10"] == pytest.approx(0.402, abs=5e-4)
    assert (len(result.calls), len(result.per_query)) == (6, 6)
    report = run_cli("report", "old", "--baseline", "llm")
    assert (report.status, "| 100%" in report.out) == (0, True)
    assert "plea-first" in Path("old/report.html").read_text()
    show_result = run_cli("show", "old", result.records[0].id)
    assert (show_result.status, "plea-first" in show_result.out) == (0, True)


def test_saved_judgments_and_run_files_reproduce_the_metrics():
    _, summary = run_toml('dataset.name = "portal"\n' + SYSTEM, "--limit", 9)
    assert summary["dataset"]["ineligible_judgments"]
    scores = harness.score("out/judgments.qrels", "out/runs/llm.trec")
    assert scores.means["llm.trec"] == pytest.approx(summary["systems"]["llm"]["metrics"])
