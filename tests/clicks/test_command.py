"""The `judgments` command, its output directory, and how `run` and `score` read it."""

import hashlib
import json
import re
import shlex
import shutil
from datetime import date
from pathlib import Path

import pandas as pd
import pytest

import harness
from benchmarks.click_simulator import generate_result_pages, simulate_logs, write_portal_logs
from helpers import run_cli, run_toml, write_lines

ROOT = Path(__file__).parents[2]


def run_judgments(*options, file_format="csv", out="labels"):
    logs = "--impressions", f"shown.{file_format}", "--outcomes", f"events.{file_format}"
    return run_cli("judgments", *logs, "--out", out, *options)


@pytest.fixture
def logs():
    frames = simulate_logs(generate_result_pages(4, 5), 60)
    for name, frame in zip(("shown", "events"), frames, strict=True):
        frame.to_csv(f"{name}.csv", index=False)
    return frames


def test_every_format_gives_the_same_labels(logs):
    assert run_judgments().status == 0
    for name, frame in zip(("shown", "events"), logs, strict=True):
        frame.to_json(f"{name}.jsonl", orient="records", lines=True)
        times = pd.to_datetime(frame[frame.columns[1]])
        frame.assign(**{times.name: times}).to_parquet(f"{name}.parquet")
        frame.assign(**{times.name: times.dt.tz_localize(None)}).to_excel(f"{name}.xlsx")
    for file_format in ("jsonl", "parquet", "xlsx"):
        assert run_judgments(file_format=file_format, out=file_format).status == 0
        for name in ("labels.csv", "qrels.txt", "queries.jsonl"):
            assert Path(file_format, name).read_bytes() == Path("labels", name).read_bytes()


@pytest.mark.parametrize(
    "command", ["judgments --out labels", "ab interleaving", "ab analyze --metric clicks"]
)
def test_misspelt_optional_column_is_rejected(logs, command):
    logs[0].rename(columns={"user_id": "visitor_key"}).to_csv("shown.csv", index=False)
    options = "--impressions shown.csv --outcomes events.csv --column user_id=vistor_key"
    result = run_cli(*command.split(), *options.split())
    assert (result.status, "Did you mean 'visitor_key'" in result.err) == (2, True)
    assert run_judgments("--column", "user_id=visitor_key").status == 0


@pytest.mark.parametrize(
    ("log", "column", "cell", "message"),
    [
        (0, "user_id", "1.23457E+17", "was rounded"),
        (0, "user_id", "#N/A", "error value"),
        (0, "request_id", "1.23457E+17", "was rounded"),
        (0, "request_id", "NULL", "null marker"),
        (0, "document_id", "9,78031E+12", "was rounded"),
        (1, "event_id", "1.23457E+17", "was rounded"),
        (1, "event_id", "\\N", "null marker"),
        (1, "request_id", "1.23457E+17", "was rounded"),
        (1, "document_id", "#REF!", "error value"),
    ],
)
def test_damaged_id_is_rejected(logs, log, column, cell, message):
    frame, name = logs[log].astype(str), ("shown.csv", "events.csv")[log]
    frame.iloc[1, frame.columns.get_loc(column)] = cell
    frame.to_csv(name, index=False)
    result = run_judgments()
    assert (result.status, message in result.err) == (2, True)
    assert f"{name}, line 3: the {column}" in result.err


@pytest.mark.parametrize("file_format", ["jsonl", "csv", "parquet"])
def test_user_behavior_insights_events_are_rejected_with_their_conversion(file_format):
    event = {
        "action_name": "click",
        "query_id": "q1",
        "timestamp": "2026-03-14T15:30:00Z",
        "event_attributes": {"object": {"object_id": "a"}, "position": {"ordinal": 1}},
    }
    write_lines("shown.jsonl", [event] * 2)
    pd.json_normalize([event] * 2).to_csv("shown.csv", index=False)
    pd.DataFrame([event] * 2).to_parquet("shown.parquet")
    result = run_judgments(file_format=file_format)
    assert (result.status, "User Behavior Insights" in result.err) == (2, True)
    assert "event_attributes.object.object_id" in result.err


def test_logs_without_a_common_request_id_are_rejected_with_examples(logs):
    logs[1].assign(request_id="other").to_csv("events.csv", index=False)
    result = run_judgments()
    assert (result.status, "'other'" in result.err, "shown.csv" in result.err) == (2, True, True)


def test_manifest_contains_rule_and_log_hashes(logs):
    run_judgments("--prior", "15,20")
    manifest = json.loads(Path("labels/manifest.json").read_text())
    assert (manifest["rule"]["version"], manifest["rule"]["prior"]) == (1, [15, 20])
    expected = hashlib.sha256(Path("shown.csv").read_bytes()).hexdigest()
    assert manifest["logs"]["impressions"] == {"file": "shown.csv", "sha256": expected}


def test_modified_or_unrelated_files_are_not_overwritten(logs):
    assert run_judgments().status == run_judgments("--model", "ips").status == 0
    Path("mine").mkdir()
    for out in ("labels", "mine"):
        Path(out, "qrels.txt").write_text("q 0 d 1\n")
        command_result = run_judgments(out=out)
        assert (command_result.status, "would be lost" in command_result.err) == (2, True)
        assert Path(out, "qrels.txt").read_text() == "q 0 d 1\n"


def test_input_error_names_file_and_line_and_writes_nothing(logs):
    logs[1].loc[2, "occurred_at"] = "soon"
    logs[1].to_csv("events.csv", index=False)
    command_result = run_judgments()
    assert (command_result.status, Path("labels").exists()) == (2, False)
    assert "events.csv, line 4: the occurred_at 'soon' is not a time" in command_result.err


@pytest.mark.parametrize("text", ["{", '{"made_by": "rerank-harness judgments", "format": 2}'])
def test_unreadable_manifest_is_an_input_error(logs, text):
    run_judgments()
    Path("labels/manifest.json").write_text(text)
    command_result = run_cli("score", "--qrels", "labels/qrels.txt", "labels/qrels.txt")
    assert (command_result.status, "manifest.json" in command_result.err) == (2, True)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"format": 1,', '"format": 1, "unknown": 0,', "unknown: Extra inputs"),
        ('"min_users": 1,', '"min_users": 1, "unknown": 0,', "rule.unknown: Extra inputs"),
        ('"min_users": 1,', "", "rule.min_users: Field required"),
        ('"min_users": 1,', '"min_users": [],', "rule.min_users: Input should be"),
        ('"qrels.txt":', '"other.txt":', "files must list"),
    ],
)
def test_manifest_schema_error_names_the_key(logs, old_text, new_text, message):
    run_judgments()
    path = Path("labels/manifest.json")
    path.write_text(path.read_text().replace(old_text, new_text))
    Path("labels/labels.csv").unlink()
    with pytest.raises(harness.InputError, match=message):
        harness.score("labels/qrels.txt", "labels/qrels.txt")


@pytest.mark.parametrize(
    "options", [{}, {"since": 1772323200, "before": date(2026, 4, 1)}, {"encoding": "cp1252"}]
)
def test_stored_manifest_and_columns_match_returned_values(logs, options):
    result = harness.judgments("shown.csv", "events.csv", "labels", **options)
    stored = json.loads(Path("labels/manifest.json").read_text())
    assert stored == result.manifest | {"files": stored["files"]}
    assert stored["rule"].get("encoding") == options.get("encoding")
    assert Path("labels/labels.csv").read_text(encoding="utf-8-sig").splitlines()[0] == (
        "query,document_id,estimate,grade,weight,query_id,users,clicks,position,click_rate"
    )


@pytest.mark.parametrize("model", ["auto", "pbm", "ips"])
def test_perfect_reranker_outscores_logging_ranker(model):
    """The old ranker showed 10 of 40 candidates, so most of the perfect top 10 has no label."""
    pages = generate_result_pages(25, 40)
    logs = simulate_logs({query: page[:10] for query, page in pages.items()}, 5000)
    queries = harness.judgments(*logs, "labels", model=model).queries
    write_lines("corpus.jsonl", [{"id": d, "text": d} for page in pages.values() for d, _ in page])
    for name, key in (("old", lambda pair: 0), ("perfect", lambda pair: -pair[1])):
        lines = [
            f"{row.query_id} Q0 {document} {rank} {-rank} {name}\n"
            for row in queries.itertuples()
            for rank, (document, _) in enumerate(sorted(pages[row.query], key=key), 1)
        ]
        Path(f"{name}.trec").write_text("".join(lines))
    command_result, summary = run_toml(
        '[dataset]\npath = "labels"\ncorpus = "corpus.jsonl"\n[candidates]\nrun = "old.trec"\n'
        '[systems.perfect]\nkind = "run"\npath = "perfect.trec"\n'
    )
    perfect = summary["systems"]["perfect"]
    assert perfect["versus_baseline"]["ci95"][0] > 0
    assert "cover only what the old ranker showed" in " ".join(summary["verdict"])
    assert set(summary["slices"]["traffic"]) == {"head", "tail"}

    unrestricted_metric = "nDCG(judged_only=false)@10"
    runs = "old.trec", "perfect.trec"
    command_result = run_cli(
        "score",
        "--qrels",
        "labels/qrels.txt",
        *runs,
        "-m",
        "nDCG@10",
        "-m",
        unrestricted_metric,
        "--json",
    )
    scores = json.loads(command_result.out)
    assert "only judged documents are scored" in command_result.err
    assert scores["perfect.trec"]["nDCG@10"] == pytest.approx(perfect["metrics"]["nDCG@10"])
    assert scores["perfect.trec"][unrestricted_metric] < scores["old.trec"][unrestricted_metric]


def test_portal_logs_match_simulator_output():
    write_portal_logs(Path("logs"))
    for name in ("simulated-impressions.csv.gz", "simulated-outcomes.csv.gz"):
        assert pd.read_csv(f"logs/{name}").equals(pd.read_csv(ROOT / "datasets/portal/logs" / name))


@pytest.mark.requires("lightgbm")
def test_documentation_examples_run():
    shutil.copytree(ROOT / "datasets/portal", "datasets/portal")
    blocks = re.findall(
        r"```(sh|toml|python)\n(.*?)```", (ROOT / "docs/advanced/click-logs.md").read_text(), re.S
    )
    assert {language for language, _ in blocks} == {"sh", "toml", "python"}
    for language, text in blocks:
        if language == "python":
            exec(text, {})
        else:
            arguments = shlex.split(text.replace("\\\n", " "))[1:] if language == "sh" else None
            command_result = run_cli(*arguments) if arguments else run_toml(text)[0]
            assert command_result.status == 0, command_result.err
