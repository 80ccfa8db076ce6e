import csv
import json
from pathlib import Path

from helpers import run_cli, run_toml, write_data, write_lines

SYSTEM = '[backends.b]\napi = "simulated"\n[systems.llm]\nkind = "llm"\n'


def test_table_with_many_metrics_fits_100_columns():
    metrics = 'metrics = ["nDCG(gain=exp,scope=candidates)@10", "RR@10", "P@5", "AP", "R@100"]\n'
    long_name_system = f'[systems.{"long-name-" * 6}x]\nkind = "bm25"\n'
    command_result, _ = run_toml(
        metrics + write_data() + SYSTEM + long_name_system + "[order]\n[adversarial]\nqueries = 1"
    )
    assert max(map(len, command_result.out.splitlines())) <= 100
    assert "also have" in command_result.out


def test_report_prints_markdown_for_any_baseline_without_changing_summary():
    run_toml(write_data(queries=8) + SYSTEM)
    original_summary = Path("out/summary.json").read_bytes()
    Path("out/report.html").unlink()
    command_result = run_cli("report", "out", "--baseline", "llm")
    assert "Keep the baseline, llm (simulated)." in command_result.out
    assert "| llm (simulated) | 1.000 | 1.000 | baseline |" in command_result.out
    assert (
        Path("out/report.html").exists()
        and Path("out/summary.json").read_bytes() == original_summary
    )
    assert "Did you mean 'llm'" in run_cli("report", "out", "--baseline", "lm").err


def test_show_rebuilds_prompt_with_current_eligibility():
    run_toml(write_data() + SYSTEM)
    output = run_cli("show", "out", "q1").out
    assert "] text q1d0 grade 0\n" in output and '--- reply\n{"ranking"' in output
    assert "have changed" not in output
    documents = [json.loads(line) for line in Path("corpus.jsonl").read_text().splitlines()]
    write_lines("corpus.jsonl", [d | {"deleted": d["id"] == "q1d0"} for d in documents])
    output = run_cli("show", "out", "q1").out
    assert "text q1d0" not in output and "--- reply" not in output and "text q1d1" in output
    write_lines("corpus.jsonl", [d | {"text": d["text"] + "!"} for d in documents])
    assert "have changed" in run_cli("show", "out", "q1").out
    Path("corpus.jsonl").unlink()
    output = run_cli("show", "out", "q1").out
    assert "cannot be shown" in output and str(Path.cwd()) not in output
    assert run_cli("show", "out", "q9").status == 2


def test_user_text_is_escaped_in_terminal_and_csv():
    data, text = write_data(queries=1), "=1+1 [red]x[/red] \x1b[2J\u202e"
    write_lines("queries.jsonl", [{"id": "q0", "text": text, "type": "@SUM(A1)"}])
    Path("corpus.jsonl").write_text(
        Path("corpus.jsonl").read_text().replace('"text q0', '"+\\u001b[31m q0')
    )
    Path("qrels.txt").write_text("q0 0 q0d9 1\n")
    run_toml(data + SYSTEM)
    output = run_cli("show", "out", "q0").out
    assert "=1+1 [red]x[/red] \\x1b[2J\\u202e" in output and "\x1b" not in output
    for name in ("per_query.csv", "unjudged.csv"):
        cells = [
            cell for row in csv.reader(Path("out", name).read_text().splitlines()) for cell in row
        ]
        assert f"'{text}" in cells
        assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))]


def test_system_name_is_escaped_in_markdown():
    run_toml(write_data() + '[systems."[a](b) @team #1"]\nkind = "bm25"\n')
    assert "| \\[a\\](b) \\@team \\#1 |" in run_cli("report", "out").out
