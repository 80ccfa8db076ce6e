import os
import pty
import shlex
import sys
import termios
from functools import partial
from pathlib import Path

import pytest

import harness
import helpers
from harness.report.table import get_line_width
from harness.report.terminal import format_brief_result
from helpers import write_data

run_cli = partial(helpers.run_cli, is_verbose=False)
run_toml = partial(helpers.run_toml, is_verbose=False)

BACKEND = '[backends.b]\napi = "simulated"\noptions = { position_bias = 1, error = 0.3 }\n'
SYSTEM = f'{BACKEND}[systems.llm]\nkind = "llm"\n'
BM25 = '[systems.bm25]\nkind = "bm25"\n'
JUDGE = '[judge]\nbackend = "b"\n'
FAILING_GATE = '[[gates]]\nsystem = "llm"\nvalue = "nDCG@10"\nmin = 2\n'


@pytest.fixture(autouse=True)
def skip_page_rendering(monkeypatch):
    """Drawing the charts would take most of each test's time."""
    monkeypatch.setattr("harness.report.html.render_page", lambda *_: "<title>Reranker report")


def run_next_command(output):
    program, *arguments = shlex.split(output.splitlines()[-1].strip("`"))
    assert program == "rerank-harness"
    return run_cli(*arguments)


def count_lines(command_result, width):
    lines = (command_result.out + command_result.err).splitlines()
    return sum(max(1, -(-len(line) // width)) for line in lines)


def test_run_with_every_feature_fits_25_lines_and_keeps_its_qualifications(monkeypatch):
    text = write_data(queries=12) + SYSTEM + f"depth = {list(range(4, 10))}\nwindow = [10, 20]\n"
    Path("qrels.txt").write_text("".join(Path("qrels.txt").read_text().splitlines(True)[:80]))
    text += JUDGE + "[cutoff]\n[order]\nqueries = 4\n" + FAILING_GATE
    text += '[adversarial]\nqueries = 1\ncases = ["plea-first"]\n'
    run_toml(text, out="earlier")
    for width in (80, 120):
        monkeypatch.setenv("COLUMNS", str(width))
        run_result, summary = run_toml(text, "--against", "earlier")
        for command_result in (run_result, run_cli("report", "out")):
            assert count_lines(command_result, width) <= 25
            output = " ".join(command_result.out.lower().split())
            for phrase in ("provisional", "model-labelled", "simulated", "gate failed"):
                assert phrase in output
            assert "failed gates" in output and "notes (see --verbose)" in output
            assert "cut-off of" in output and "judged:" not in output
        assert "Paid during this run: $0." in run_result.out
        assert max(map(len, run_result.out.splitlines())) <= width
    verbose_output = " ".join(run_toml(text, "--against", "earlier", "--verbose")[0].out.split())
    assert all(sentence in verbose_output for sentence in summary["verdict"] + summary["notes"])


def test_a_dozen_systems_all_have_a_row():
    text = write_data(queries=8) + SYSTEM + f"depth = {list(range(4, 10))}\nwindow = [10, 20]\n"
    command_result, summary = run_toml(text)
    row_names = {line.split()[0] for line in command_result.out.splitlines() if line}
    assert summary["systems"].keys() <= row_names
    assert count_lines(command_result, 100) <= 25


def test_early_stopping_and_a_leak_are_stated_among_many_systems():
    text = write_data(queries=40) + SYSTEM + f"depth = {list(range(2, 20))}\n"
    Path("experiment.toml").write_text(text + "[decision]\nearly_stopping = true\n")
    result = harness.run("experiment.toml")
    result.typed_summary.systems["llm-depth2"].leak = "it has the grades"
    output = format_brief_result(result, ["Paid."])
    assert "Early stopping used" in output and "A leak flatters llm-depth2" in output
    assert "systems," in output.splitlines()[-1] and len(output.splitlines()) <= 25


def test_omitted_column_keeps_its_mark_and_legend(monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    text = SYSTEM.replace("position_bias = 1", "position_bias = 9") + "[order]\n"
    output = run_toml(write_data(queries=20) + text)[0].out
    header, *rows = output.split("\n\n")[1].splitlines()
    assert "order" not in header and "Take care with llm" in output
    assert next(row for row in rows if row.startswith("llm")).rstrip().endswith("!")
    assert [row for row in rows if row.startswith("!")] == [
        "! The order sensitivity is significantly above the noise."
    ]


@pytest.mark.parametrize(
    ("tables", "options", "expected_step"),
    [
        (SYSTEM, (), "replace the simulated backend"),
        (SYSTEM, ("--limit", "20"), "without --limit"),
        (SYSTEM + FAILING_GATE, (), "why the gate failed"),
        (BM25, (), "before you ship, read the worst queries of bm25"),
        (SYSTEM + "depth = 2\n", (), "what to improve"),
        ("", (), "add a reranker"),
    ],
    ids=["simulated", "limit", "gate", "ship", "no gain", "no system"],
)
def test_next_command_works_as_printed(tables, options, expected_step):
    output = run_toml(write_data(queries=30) + tables, *options, out="my out")[0].out
    assert expected_step in output
    assert run_next_command(output).status == 0
    assert run_next_command(run_cli("report", "my out").out).status == 0


def test_tuning_run_suggests_holdout_and_does_not_repeat_fresh():
    data = write_data(queries=60).replace('path = "."', 'path = "."\nholdout = 0.3')
    output = run_toml(data + SYSTEM, "--fresh")[0].out
    assert output.endswith("  rerank-harness run experiment.toml --out out --holdout\n")
    assert "These are the held-out queries" in run_next_command(output).out


def test_datasets_share_one_table():
    write_data(queries=20)
    tables = "".join(f'[datasets.{name}]\npath = "."\n' for name in "abcde")
    command_result, _ = run_toml(f'{tables}[candidates]\nrun = "first.trec"\n{SYSTEM}')
    assert command_result.out.startswith("Every dataset: Ship llm (simulated).")
    assert count_lines(command_result, 100) <= 25


@pytest.mark.parametrize("options", [(), ("--verbose",)])
def test_dry_run_ends_with_the_cost_and_prints_a_prompt_on_request(options):
    output = run_toml(write_data() + SYSTEM, "--dry-run", *options)[0].out
    assert output.splitlines()[-1].startswith("3 queries would take 3 new calls, at $0")
    assert ("text q0d0" in output) == bool(options)


@pytest.mark.parametrize(("columns", "expected_width"), [(80, 80), (120, 100), (0, 100)])
def test_line_width_follows_the_terminal(monkeypatch, columns, expected_width):
    monkeypatch.delenv("COLUMNS", raising=False)
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, columns))
    with os.fdopen(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "__stdout__", stream)
        assert get_line_width() == expected_width
    os.close(controller)
