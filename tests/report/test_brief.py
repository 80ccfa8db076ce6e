import os
import pty
import re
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
from harness.testing import perfect_judge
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
            assert "the judge uses the same model" in output and "judged:" not in output
        row_count = len(re.findall(r"(?m)^(llm|candidates).* \d\.\d{3} ", run_result.out))
        assert row_count >= {80: 2, 120: 4}[width]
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


def run_python_experiment(backend, systems=None, **options):
    """Returns the result of `llm` and `systems`, and its default output on one line."""
    experiment = {
        "dataset": {"path": "."},
        "candidates": {"run": "first.trec", "depth": 10},
        "backends": {"b": backend},
        "systems": {"llm": {"kind": "llm"}, **(systems or {})},
        "cutoff": {"min_recall": 0.9},
    }
    result = harness.run(experiment, **options)
    return result, " ".join(format_brief_result(result, ["Paid."]).split())


def test_trailing_llm_has_its_change_and_cutoff_and_is_no_near_miss():
    write_data(queries=30, grade=lambda query, index: int(index == 1))
    run_python_experiment(perfect_judge(lambda _, text: int(text[-1])), out="earlier")
    backend = perfect_judge(lambda _, text: 1 - int(text[-1]))
    _, output = run_python_experiment(backend, against="earlier", fresh=True)
    output = output.replace(" (simulated)", "")
    assert "llm vs the earlier run: nDCG@10 -0.711" in output and "candidates vs" not in output
    assert "The decision changed from 'ship llm' to 'keep candidates'." in output
    assert "Cut-off of candidates: top 2." in output and "Cut-off of llm: top 10." in output
    assert "Do not ship llm" in output and "nearest miss" not in output


def test_warnings_and_the_llms_row_displace_other_rows(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    write_data(queries=30)
    bm25_systems = {"bm25": {"kind": "bm25", "depth": list(range(2, 22))}}
    result, _ = run_python_experiment(perfect_judge(lambda *_: 0), bm25_systems)
    summary = result.typed_summary
    sentences = ["Do not ship llm (the LLM): it is slow.", "Take care with it: it is flaky."]
    summary.verdict[2:] = sentences
    summary.notes.append("candidates: the run file lacks 9 judged queries, scored 0.")
    output = format_brief_result(result, ["Paid."])
    assert all(sentence in output for sentence in [*sentences, summary.notes[-1]])
    assert "\nllm " in output and "systems," in output and len(output.splitlines()) <= 25


def test_warning_about_the_recommended_system_is_shown_at_any_length():
    write_data(queries=30)
    result, _ = run_python_experiment(perfect_judge(lambda _, text: int(text[-1])))
    assert result.typed_summary.decision.system == "llm"
    result.typed_summary.verdict.append(f"Take care with llm: {'it is flaky; ' * 200}")
    assert "Take care with llm: it is flaky" in format_brief_result(result, ["Paid."])


def test_unlabelled_run_explains_its_columns():
    files = 'corpus = "corpus.jsonl"\nqueries = "queries.jsonl"'
    output = run_toml(write_data().replace('path = "."', files) + BM25)[0].out
    assert "overlap: the share of the top 10" in output


def test_omitted_column_keeps_its_mark_and_legend(monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    text = SYSTEM.replace("position_bias = 1", "position_bias = 9") + "[order]\n"
    output = run_toml(write_data(queries=20) + text)[0].out
    header, *rows = output.split("\n\n")[1].splitlines()
    assert "order" not in header and "Take care with llm" in output
    assert next(row for row in rows if row.startswith("llm")).rstrip().endswith("~")
    assert [row for row in rows if row.startswith("~")] == [
        "~ The order sensitivity is significantly above the noise."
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


def test_tuning_run_without_a_valid_reply_does_not_suggest_holdout():
    data = write_data(queries=20).replace('path = "."', 'path = "."\nholdout = 0.3')
    output = run_toml(data + SYSTEM.replace("error = 0.3", "invalid_rate = 1"))[0].out
    assert "to find why llm gave no valid reply" in output
    assert "--- user" in run_next_command(output).out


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
