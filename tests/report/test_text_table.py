"""Terminal layout, checked against the Unicode East Asian Width property."""

import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.report.table import Cell, Mark, Table, format_table, truncate_line, wrap_text
from helpers import run_cli, run_toml, write_data
from page_helpers import format_simulated_system

LONG_NAMES = ["long-name-" * 9, "long-name-" * 30, "检索模型" * 12]


def measure_width(text):
    return sum(
        2 if unicodedata.east_asian_width(character) in "WF" else 1
        for character in text
        if not unicodedata.combining(character)
    )


def format_names(*names):
    rows = [[name, "0.500", "1,234"] for name in names]
    return format_table(Table(["system", "nDCG@10", "calls"], rows)).splitlines()


def test_columns_align_with_wide_and_combining_characters():
    assert format_names("bm25", "中文检索", "cafe\u0301") == [
        "system    nDCG@10  calls",
        "------------------------",
        "bm25        0.500  1,234",
        "中文检索    0.500  1,234",
        "cafe\u0301        0.500  1,234",
    ]


@pytest.mark.parametrize("name", LONG_NAMES)
def test_long_name_gets_separate_line_and_does_not_widen_table(name):
    assert format_names("bm25", name) == [
        "system  nDCG@10  calls",
        "----------------------",
        "bm25      0.500  1,234",
        name,
        "          0.500  1,234",
    ]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.text("a-检ｱ한", min_size=1, max_size=120), min_size=1, max_size=4))
def test_names_are_complete_and_rows_have_equal_width(names):
    lines = format_names(*names)
    assert all(any(line.startswith(name) for line in lines) for name in names)
    [width] = {measure_width(line) for line in lines if line not in names}
    assert width <= 100


def test_table_wider_than_100_columns_keeps_every_value():
    header = ["run", *(f"P@{k}" for k in range(30))]
    cells = ["bm25", *(f"0.{k:04}" for k in range(30))]
    lines = format_table(Table(header, [cells])).splitlines()
    assert [line.split() for line in (lines[0], lines[2])] == [header, cells]
    assert len(lines) == 3 and len(set(map(len, lines))) == 1


def test_marks_keep_decimal_points_aligned_and_are_explained_once():
    resolved, unjudged = Mark("*", "Resolved."), Mark("?", "Unjudged.")
    rows = [
        ["a", Cell("+0.100", marks=[resolved])],
        ["b", "-0.200"],
        ["c", Cell("+0.300", marks=[resolved, unjudged])],
    ]
    assert format_table(Table(["run", "gain"], rows, "Means.")).splitlines()[2:] == [
        "a    +0.100* ",
        "b    -0.200  ",
        "c    +0.300*?",
        "",
        "Means. * Resolved. ? Unjudged.",
    ]


def test_legend_explains_only_marks_of_its_table():
    system = format_simulated_system("llm", "position_bias = 50")
    run_toml(write_data() + system + "[order]\n")
    for view in (run_cli("report", "out").out, Path("out/report.html").read_text("utf-8")):
        assert "~ The order sensitivity is significantly above the noise." in view
        assert "The fallback rate is significantly" not in view
        assert "could reverse" not in view


def test_user_text_is_not_interpreted(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    text = "[red]x[/red] [/] :smile: https://a.example 12 \x1b[2J\r\n\tend"
    expected = "[red]x[/red] [/] :smile: https://a.example 12 \\x1b[2J\\r  end"
    output = format_table(Table(["run", "value"], [[Cell(text, text), "1"]], text))
    assert output.count(expected) == 3 and "\x1b" not in output


def test_wide_text_is_wrapped_and_truncated_by_columns():
    lines = wrap_text("检索" * 60, "- ").splitlines()
    assert [measure_width(line) for line in lines] == [100, 100, 46]
    assert truncate_line("1.  ", "检索" * 60) == "1.  " + "检索" * 24
    assert truncate_line("x" * 120, "text") == "x" * 120


def test_run_and_score_align_chinese_names():
    command_result, _ = run_toml(write_data() + '[systems."中文检索"]\nkind = "bm25"\n')
    scores = run_cli("score", "--qrels", "qrels.txt", "first.trec", "out/runs/中文检索.trec")
    for output in (command_result.out, scores.out):
        lines = [line for line in output.splitlines() if line.startswith(("---", "中文检索"))]
        separator, row = lines[-2:]
        assert measure_width(row) == len(separator)
