"""Computed slices, length bias, findings and the worst queries. Error rates are simulated."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import harness
from benchmarks.findings import (
    BIASED,
    UNBIASED,
    Scenario,
    compute_findings,
    measure_false_rate,
    measure_power,
    run_recorded_rerankers,
    simulate_run,
)
from harness.analysis.length_bias import measure_length_bias
from harness.analysis.slices import slice_queries, summarize_slices
from harness.rankers.tokenizer import count_words
from tests.helpers import run_cli, run_toml, write_data, write_lines

FUNCTIONS = """
import random

def score_documents(query, snippets, length_weight):
    rng = random.Random(query)
    scores = {
        id: 3 * int(text.split()[1]) + length_weight * len(text.split()) + rng.gauss(0, 1)
        for id, text in snippets
    }
    return sorted(scores, key=scores.get, reverse=True)

def prefer_long(query, snippets):
    return score_documents(query, snippets, 0.05)

def prefer_short(query, snippets):
    return score_documents(query, snippets, -0.05)

def ignore_length(query, snippets):
    return score_documents(query, snippets, 0)

def keep_order(query, snippets):
    return [snippet.id for snippet in snippets]

def reverse_order(query, snippets):
    return keep_order(query, snippets)[::-1]
"""


def define_systems(*names):
    Path("finding_functions.py").write_text(FUNCTIONS)
    table = '[systems.{0}]\nkind = "python"\nfunction = "finding_functions:{0}"\n'
    return "".join(map(table.format, names))


def write_varied_lengths(query_count=40, is_sorted=False):
    """Every fifth query has no relevant candidate. With `is_sorted`, the longest come first."""
    rng, documents = random.Random(0), []

    def get_grade(query, index):
        return int(query % 5 > 0 and index == query % 10)

    experiment = write_data(queries=query_count, grade=get_grade)
    for query in range(query_count):
        lengths = [rng.randrange(5, 80) for _ in range(10)]
        for index, length in enumerate(sorted(lengths, reverse=True) if is_sorted else lengths):
            text = f"grade {get_grade(query, index)}{' word' * length}"
            documents.append({"id": f"q{query}d{index}", "text": text})
    write_lines("corpus.jsonl", documents)
    return experiment


def list_kinds(summary):
    return {(finding["system"], finding["kind"]) for finding in summary["findings"]}


@pytest.mark.parametrize("label", UNBIASED)
def test_simulated_unbiased_systems_rarely_have_a_finding(label):
    assert measure_false_rate(UNBIASED[label], 40, 20) <= 0.1


@pytest.mark.parametrize("label", BIASED)
def test_simulated_weakness_is_stated(label):
    assert measure_power(BIASED[label], 150, 2) == 1


def test_regression_to_the_mean_is_in_the_table_but_is_no_finding():
    run = simulate_run(Scenario(), 600, np.random.default_rng(0))
    slices = summarize_slices(slice_queries(run.systems, run), run.systems, run)
    low, _, high = (group.systems["a"] for group in slices["baseline_score"].values())
    assert low.ci95[0] > 0 > high.ci95[1]
    assert compute_findings(run) == []


def list_findings_of_scores(baseline_scores, scores):
    run = simulate_run(Scenario(), len(scores), np.random.default_rng(0))
    for record, baseline_score, score in zip(run.records, baseline_scores, scores, strict=True):
        for name, entry in record.entries.items():
            entry.metrics[run.headline.name] = score if name == "a" else baseline_score
    return [finding.text for finding in compute_findings(run) if finding.field == "baseline_score"]


def test_retrieval_misses_do_not_make_the_middle_range_a_finding():
    """Both systems score 0 on a miss, and their other scores have one distribution."""
    scores = np.random.default_rng(0).choice([0.6, 1], (2, 400))
    scores[:, :130] = 0
    assert list_findings_of_scores(*scores) == []


def test_loss_only_where_the_baseline_is_good_is_stated_without_a_gain():
    texts = list_findings_of_scores([0.4, 0.6, 1] * 30, [0.4, 0.6, 0.1] * 30)
    assert texts == ["a scores 0.100 where the baseline scores 1, and 0.500 elsewhere."]


def test_length_bias_is_stated_in_every_view():
    systems = define_systems("prefer_long", "prefer_short", "ignore_length")
    command, summary = run_toml(write_varied_lengths() + systems)
    expected = {("prefer_long", "favours_long"), ("prefer_short", "favours_short")}
    assert list_kinds(summary) == expected
    views = command.out, run_cli("report", "out").out, Path("out/report.html").read_text()
    assert all(finding["text"] in view for finding in summary["findings"] for view in views)
    assert list_kinds(harness.load("out").with_baseline("candidates").summary) == expected
    for field in ("baseline_score", "query_length", "relevant_documents"):
        assert sum(group["queries"] for group in summary["slices"][field].values()) == 40


def test_preference_of_the_input_order_is_not_attributed_to_a_system():
    _, summary = run_toml(write_varied_lengths(is_sorted=True) + define_systems("keep_order"))
    assert summary["systems"]["keep_order"]["length_bias"]["longer_first_rate"] == 1
    assert summary["findings"] == []


def test_lengths_end_at_the_word_limit():
    systems = define_systems("prefer_long") + "snippet_words = 5\n"
    _, summary = run_toml(write_varied_lengths() + systems)
    assert "length_bias" not in summary["systems"]["prefer_long"]


def test_early_stopping_uses_only_the_queries_that_a_system_ranked():
    systems = define_systems("prefer_long", "keep_order", "reverse_order")
    _, summary = run_toml(f"{write_varied_lengths(150)}{systems}[decision]\nearly_stopping = true")
    assert ("prefer_long", "favours_long") in list_kinds(summary)
    system = summary["systems"]["prefer_long"]
    assert system["length_bias"]["queries"] == system["queries"] - system["omitted_queries"]
    assert summary["systems"]["reverse_order"]["status"] == "eliminated"
    assert len(harness.load("out").find_worst_queries(3, "reverse_order")) == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [("reset a password", 3), ("如何重置密码", 3), ("iPhone 15 的价格。", 4), ("où est - il", 4)],
)
def test_words_are_counted_in_any_script(text, expected):
    assert count_words(text) == expected


def test_query_field_keeps_its_name_beside_a_computed_slice():
    experiment = write_data()
    write_lines("queries.jsonl", [{"id": "q0", "text": "a b", "query_length": "short"}])
    slices = run_toml(experiment)[1]["slices"]
    assert (*slices["query_length"], *slices["query_length (computed)"]) == ("short", "2")


def test_worst_queries_name_the_expected_and_the_actual_document():
    experiment = write_data(queries=10, grade=lambda query, index: int(query == index))
    run_toml(experiment + define_systems("reverse_order"))
    frame = harness.load("out").find_worst_queries(20)
    assert list(frame["query_id"]) == [f"q{index}" for index in range(9)]  # q9 has no mistake
    assert list(frame["expected_id"]) == [f"q{index}d{index}" for index in range(9)]
    assert list(frame["actual_id"]) == [f"q{index}d9" for index in range(9)]
    assert list(frame["expected_rank"]) == list(range(10, 1, -1))
    output = run_cli("show", "out", "--worst", 2, "--system", "reverse_order").out
    assert output.count("Query ") == 2
    assert "should have won: rank 10  grade 1   q0d0  text q0d0" in output
    assert "won:             rank 1   grade 0   q0d9  text q0d9" in output

    documents = list(map(json.loads, Path("corpus.jsonl").read_text().splitlines()))
    write_lines("corpus.jsonl", [{**documents[0], "groups": ["admins"]}, *documents[1:]])
    output = run_cli("show", "out", "--worst", 1).out
    assert "text q0d0" not in output
    assert "text q0d9" in output
    assert harness.load("out").find_worst_queries(1)["expected_text"].isna().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "exactly one of"),
        (("q0", "--worst", 1), "exactly one of"),
        (("--worst", 0), "at least 1"),
        (("--worst", 1, "--system", "absent"), "no system"),
    ],
)
def test_show_refuses_bad_arguments(arguments, message):
    run_toml(write_data())
    command = run_cli("show", "out", *arguments)
    assert command.status == 2
    assert message in command.err


def test_worst_queries_of_a_released_result():
    directory = Path(__file__).parents[1] / "compatibility" / "release-dd2afc2" / "learned"
    frame = harness.load(directory).find_worst_queries(2, "candidates")
    assert list(frame["expected_grade"] > frame["actual_grade"].fillna(0)) == [True, True]


def test_one_irrelevant_judgment_does_not_exclude_the_unjudged_documents():
    run = simulate_run(Scenario(length_weight=0.5, labels="relevant"), 40, np.random.default_rng(0))
    expected = measure_length_bias("a", run)
    run.records[0].grades["absent"] = 0
    assert measure_length_bias("a", run) == expected
    assert expected.queries == 40


@pytest.mark.slow
def test_one_recorded_reranker_favours_long_documents_on_scifact(public_data):
    summary = run_recorded_rerankers(public_data, "scifact").summary
    assert list_kinds(summary) == {("bge-reranker-v2-m3", "favours_long")}
