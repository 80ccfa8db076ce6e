"""Figures that the page repeats agree, and its first screen names what decided the result."""

import re
from math import dist

import pytest

import harness
from harness._utils.formatting import format_duration, format_usd
from harness.report.html import render_page
from harness.report.html.page import build_figures
from harness.report.html.scatter import compute_marker_centers
from harness.report.table import format_interval
from harness.testing import perfect_judge
from helpers import write_data
from page_helpers import extract_text, get_rows, get_section, parse_query_data

MAX_P95_MS = 600


def create_experiment(options_by_system, depths=None, **tables):
    """Each system has its own simulated backend, and `depths` has a system's depth by name."""
    return {
        "dataset": {"name": "portal"},
        "candidates": {"depth": 20},
        "backends": {
            name: {"api": "simulated", "price": {"per_call": 0.001}, "options": options}
            for name, options in options_by_system.items()
        },
        "systems": {
            name: {"kind": "llm", "backend": name, "depth": (depths or {}).get(name, 20)}
            for name in options_by_system
        },
    } | tables


def read_grade(query, text):
    return int(text.split()[-1])


def get_header_text(html):
    return extract_text(html[html.index("<header>") : html.index("</header>")])


def get_system_row(html, section, label):
    return next(row for row in get_rows(html, section) if row.startswith(label))


@pytest.fixture(scope="module")
def early_stopping_run(tmp_path_factory):
    options = {
        "best": {"latency_ms": 200},
        "noisy": {"noise": 3, "latency_ms": 200},
        "slow": {"noise": 1, "latency_ms": 2000},
        "slower": {"noise": 2, "latency_ms": 4000},
    }
    experiment = create_experiment(
        options,
        decision={"early_stopping": True, "max_p95_ms": MAX_P95_MS},
        gates=[{"system": name, "value": "fallback_query_rate", "max": 0.25} for name in options],
        cutoff={"min_recall": 0.8},
    )
    result = harness.run(experiment, store=tmp_path_factory.mktemp("store") / "calls.sqlite")
    assert result.typed_summary.systems["noisy"].queries < result.typed_summary.queries
    return result, render_page(result)


def test_each_gain_has_one_interval(early_stopping_run):
    result, html = early_stopping_run
    for name in result.run.systems.keys() - {"candidates"}:
        label, system = result.typed_summary.get_label(name), result.typed_summary.systems[name]
        for section in ("decision", "systems", "depth"):
            row = get_system_row(html, section, label)
            intervals = set(re.findall(r"[+-]\d\.\d{3} to [+-]\d\.\d{3}", row))
            assert intervals == {format_interval(system.decision.interval)}
    winner = result.typed_summary.systems["best"]
    assert format_interval(winner.decision.interval) in get_header_text(html)


def test_mean_gain_agrees_with_query_data(early_stopping_run):
    result, html = early_stopping_run
    data = parse_query_data(html)
    gains = [query["gains"][data["initialSystem"]] for query in data["queries"]]
    mean = f"{sum(gains) / len(gains):+.3f}"
    assert len(gains) == result.typed_summary.queries
    assert f"estimate {mean}" in get_header_text(html)
    for section in ("decision", "systems", "depth"):
        assert mean in get_system_row(html, section, "best")
    assert f"Won {sum(gain > 0 for gain in gains)}, " in get_section(html, "differences")
    assert f"mean {mean}." in get_section(html, "differences")


def test_cost_and_latency_agree(early_stopping_run):
    result, html = early_stopping_run
    for name, system in list(result.typed_summary.systems.items())[1:]:
        label = result.typed_summary.get_label(name)
        for section in ("systems", "depth"):
            assert format_usd(system.cost_per_1000_usd) in get_system_row(html, section, label)
        for section in ("systems", "depth", "fallbacks"):
            assert format_duration(system.latency_ms.p95) in get_system_row(html, section, label)


def test_eliminated_system_names_its_queries_in_every_table(early_stopping_run):
    result, html = early_stopping_run
    scores = result.per_query.pivot(index="query_id", columns="system", values="nDCG@10")
    leads = (scores["best"] - scores["noisy"]).dropna()
    assert f"ahead by {leads.mean():.3f} on {len(leads)} queries" in extract_text(html)
    for section in ("decision", "systems", "reading", "cut-off", "depth", "fallbacks"):
        assert f"after {len(leads)} queries" in get_system_row(html, section, "noisy")


def test_count_above_limit_includes_eliminated_systems(early_stopping_run):
    _, html = early_stopping_run
    assert sum("above max_p95_ms" in row for row in get_rows(html, "decision")) == 2
    assert "Above the limit of 600 ms: 2 systems, including 2 not" in get_section(html, "cost")


def test_first_screen_has_limits_skipped_gates_cutoff_and_origin_of_labels(early_stopping_run):
    result, html = early_stopping_run
    header, cutoff = get_header_text(html), result.typed_summary.systems["best"].cutoff
    assert "Constraints p95 latency at most 600 ms" in header
    assert "3 gates skipped fallback_query_rate, since early stopping eliminated noisy" in header
    assert header.count("(limit: at most 0.25)") == 2
    assert f"kept {cutoff.kept:.1f} documents a query, at a recall of {cutoff.recall:.2f}" in header
    assert "its judgments model-labelled" in header


def test_slices_by_baseline_score_show_no_gain(early_stopping_run):
    slices = get_section(early_stopping_run[1], "slices")
    for field, has_gains in (("baseline_score", False), ("query_length", True)):
        table = re.search(f"By {field}.*?</table>", slices, re.S)[0]
        assert bool(re.search(r"\+0\.\d{3}", table)) == has_gains


def test_charts_are_available_as_figures(early_stopping_run):
    result, html = early_stopping_run
    figures = build_figures(result)
    assert len(figures) == html.count("<svg")
    assert figures["Quality against cost"]._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(("depths", "is_named"), [(3, True), ([3, 20], False), (20, False)])
def test_verdict_names_depth_whose_ceiling_is_below_winner(depths, is_named):
    experiment = create_experiment({"llm": {"noise": 1}, "rival": {}}, {"llm": depths})
    result = harness.run(experiment)
    summary = result.typed_summary
    [ceiling] = [row.ceiling for row in summary.systems["candidates"].depths if row.depth == 3]
    expected = (
        f"llm (simulated) reranks to a depth of 3, whose ceiling is {ceiling:.3f}, and rival "
        f"(simulated) scores {summary.get_headline_value('rival'):.3f}"
    )
    verdict = " ".join(summary.verdict)
    assert (expected in verdict) == ("Depth decided" in verdict) == is_named


@pytest.mark.parametrize(("depths", "is_named"), [(3, True), ([3, 10], False)])
def test_verdict_names_smaller_depth_under_a_judge(depths, is_named):
    write_data(queries=30)
    dataset = {"corpus": "corpus.jsonl", "queries": "queries.jsonl"}
    tables = {"dataset": dataset, "candidates": {"run": "first.trec", "depth": 10}}
    experiment = create_experiment({"llm": {}, "rival": {}}, {"llm": depths}, **tables)
    experiment["backends"] = dict.fromkeys(("llm", "rival"), perfect_judge(read_grade))
    summary = harness.run(experiment | {"judge": {"backend": "rival"}}).typed_summary
    assert summary.labels.is_pooled and summary.decision.system
    expected = "Depth may have decided this: llm reranks to a depth of 3, and rival to 10."
    verdict = " ".join(summary.verdict).replace(" (simulated)", "")
    assert (expected in verdict) == ("Depth" in verdict) == is_named


def test_failed_gates_are_counted_above_the_verdict():
    write_data()
    tables = {"dataset": {"path": "."}, "candidates": {"run": "first.trec"}}
    gates = [{"system": "llm", "value": "nDCG@10", "min": bound} for bound in (0, 2, 3)]
    html = render_page(harness.run(create_experiment({"llm": {}}, gates=gates, **tables)))
    assert html.index('<a href="#gates">2 gates failed.</a>') < html.index('id="verdict"')


@pytest.mark.parametrize(("relevant_index", "is_named"), [(9, True), (0, False)])
def test_verdict_names_depth_that_allows_no_gain(relevant_index, is_named):
    write_data(grade=lambda query, index: int(index == relevant_index))
    tables = {"dataset": {"path": "."}, "candidates": {"run": "first.trec"}}
    summary = harness.run(create_experiment({"llm": {}}, {"llm": 3}, **tables)).typed_summary
    assert ("Depth decided" in " ".join(summary.verdict)) == is_named
    assert not any(note.startswith("Example data") for note in summary.notes)


@pytest.mark.parametrize("holdout", [False, True])
def test_page_marks_held_out_queries(holdout):
    experiment = {"dataset": {"name": "portal", "holdout": 0.3}}
    header = get_header_text(render_page(harness.run(experiment, holdout=holdout)))
    assert bool(re.search(r"on \d+ held-out queries", header)) == holdout
    assert ("Confirm the decision with --holdout" in header) != holdout


def test_labels_section_states_scale_mismatch():
    write_data(grade=lambda query, index: index % 5)
    tables = {"dataset": {"path": "."}, "candidates": {"run": "first.trec"}, "judge": {}}
    html = render_page(harness.run(create_experiment({"llm": {}}, **tables)))
    expected = "People's grades reach 4 and the judge's only 3"
    assert expected in extract_text(get_section(html, "labels"))


def test_moved_marker_avoids_frontier():
    frontier = [(x, y) for x in range(0, 330, 10) for y in (95, 105)]
    centers = compute_marker_centers([(100, 100), (102, 98)], frontier)
    assert min(dist(center, point) for center in centers for point in frontier) > 16
