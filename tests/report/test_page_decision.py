"""The page's cost chart, and its sections on depth, early stopping and datasets."""

import json
from itertools import combinations, pairwise
from math import dist
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

import harness
from harness._utils.formatting import format_duration
from harness.analysis.diagnosis import find_frontier
from harness.report.html import render_page
from harness.report.html.costs import build_depth_section
from harness.report.html.decision import build_early_stopping_section
from harness.report.html.page import build_overview
from harness.report.html.scatter import CostScale, compute_marker_centers
from harness.report.summary_tables import build_comparison_table
from harness.report.table import format_interval
from harness.testing import perfect_judge
from helpers import run_cli, run_toml, write_data
from page_helpers import get_rows, get_section

BACKEND = {"judge": {"api": "simulated", "price": {"input": 1, "output": 2}}}
DATASET = {"path": "."}
COSTS = st.lists(st.just(0) | st.floats(1e-4, 1e6), min_size=1, max_size=8).filter(any)


def run_depth_grid(**settings):
    systems = {"llm": {"kind": "llm", "backend": "judge", "depth": [10, 5]}}
    experiment = {"dataset": DATASET, "candidates": {"run": "first.trec"}, "backends": BACKEND}
    return harness.run(experiment | {"systems": systems} | settings)


def test_negligible_baseline_does_not_compress_other_points():
    scale = CostScale([0.2, 400, 900, 1400], None)
    assert scale.compute_position(1400) - scale.compute_position(400) > 0.7
    assert next(iter(scale.build_ticks(format_duration).values())) == "≤0.2 ms"


@given(COSTS, st.none() | st.floats(0, 1e6))
def test_scale_is_monotonic_and_contains_every_cost(costs, limit):
    scale = CostScale(costs, limit)
    positions = [scale.compute_position(cost) for cost in sorted(costs)]
    assert all(a <= b for a, b in pairwise([0, *positions, 1]))
    assert scale.build_ticks(str)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=8))
def test_frontier_equals_undominated_points(pairs):
    frontier = find_frontier(dict(enumerate(pairs)))
    expected = {
        a for a in pairs if not any(b != a and b[0] <= a[0] and b[1] >= a[1] for b in pairs)
    }
    assert [pairs[index] for index in frontier] == sorted(expected)


@given(st.lists(st.tuples(st.sampled_from([16, 20, 310]), st.sampled_from([15, 25])), max_size=20))
def test_markers_never_overlap(anchors):
    assert all(dist(*pair) >= 16 for pair in combinations(compute_marker_centers(anchors), 2))


def test_depth_step_shows_gain_and_added_cost():
    write_data()
    result = run_depth_grid()
    shallow, deep = (result.typed_summary.systems[f"llm-depth{depth}"] for depth in (5, 10))
    first_row, row = build_depth_section(result).tables[0].rows
    assert [cell.text for cell in first_row[1:4]] == [
        "0 → 5",
        f"{shallow.versus_baseline.delta:+.3f}",
        f"+${shallow.cost_per_1000_usd:.2f}",
    ]
    assert [cell.text for cell in row[1:4]] == [
        "5 → 10",
        f"+{1 - shallow.metrics['nDCG@10']:.3f}",
        f"+${deep.cost_per_1000_usd - shallow.cost_per_1000_usd:.4f}",
    ]


def test_depth_step_pairs_eliminated_system_on_its_queries():
    write_data(queries=150, grade=lambda query, index: int(index == query % 10))
    gate = {"system": "llm-depth10", "value": "tokens.input", "max": 1e9}  # it needs every query
    result = run_depth_grid(decision={"early_stopping": True}, gates=[gate])
    scores = result.per_query.pivot(index="query_id", columns="system", values="nDCG@10").dropna()
    gains = scores["llm-depth10"] - scores["llm-depth5"]
    assert len(gains) < result.summary["queries"]
    row = build_depth_section(result).tables[0].rows[1]
    assert (row[2].text, row[-1].text) == (f"{gains.mean():+.3f}", str(len(gains)))
    assert "Not shown (eliminated): llm-depth5 (simulated)" in render_page(result)


def test_depth_steps_are_shown_with_a_judge():
    write_data()
    Path("qrels.txt").unlink()  # complete judgments would decide in place of the judge
    section = build_depth_section(run_depth_grid(judge={}))
    assert [row[1].text for row in section.tables[0].rows] == ["0 → 5", "5 → 10"]
    assert "no recall or ceiling" in section.intro


def test_audit_corrects_depth_step_and_other_scores_are_marked():
    write_data(queries=20)
    Path("audit.txt").write_text("".join(f"q{q} 0 q{q}d{q % 3} 1\n" for q in range(12)))
    systems = {"llm": {"kind": "llm"}}
    dataset = DATASET | {"audit_qrels": "audit.txt"}
    result = run_depth_grid(dataset=dataset, systems=systems)
    comparison = result.typed_summary.systems["llm"].versus_baseline
    [row] = build_depth_section(result).tables[0].rows
    assert comparison.delta < 0  # the model's labels alone give a gain
    assert (row[2].text, row[2].note) == (
        f"{comparison.delta:+.3f}",
        format_interval(result.typed_summary.systems["llm"].decision.interval),
    )
    for name in ("cost", "differences", "serving"):
        assert "model-labelled, and not corrected" in get_section(render_page(result), name)


def test_early_stopping_lists_eliminated_systems():
    write_data(queries=90)
    summary = run_depth_grid(decision={"early_stopping": True}).typed_summary
    section = build_early_stopping_section(summary)
    assert [cell.text for cell in section.tables[0].rows[0]] == [
        "look 1",
        str(summary.early_stopping.looks[0].queries),
        "llm-depth5 (simulated)",
        "llm-depth10 (simulated)",
    ]
    assert f"saved an estimated {summary.early_stopping.saved_calls} calls" in section.intro


def test_datasets_section_lists_each_decision():
    write_data()
    datasets = dict.fromkeys(("help", "shop"), DATASET)
    harness.run({"datasets": datasets}, out="out")
    expected_row = '<a href="../shop/report.html">shop</a></td><td>3</td><td>candidates</td>'
    assert expected_row in Path("out/help/report.html").read_text(encoding="utf-8")
    assert run_cli("report", "out").status == 0
    assert expected_row in Path("out/help/report.html").read_text(encoding="utf-8")


def test_page_names_its_dataset_and_reports_different_decisions():
    for name, query_count in (("small", 2), ("large", 40)):
        Path(name).mkdir()
        write_data(name, queries=query_count)
    Path("large/qrels.txt").write_text(
        Path("large/qrels.txt").read_text().replace(" 0 q", " model-labelled q")
    )
    datasets = {
        key: {"path": name, "candidates": {"run": f"{name}/first.trec"}}
        for key, name in (("help", "small"), ("shop", "large"))
    }
    systems = {"llm": {"kind": "llm"}}
    harness.run({"datasets": datasets, "backends": BACKEND, "systems": systems}, "out")
    html = Path("out/help/report.html").read_text(encoding="utf-8")
    assert "<dd>help (small)</dd>" in html
    assert html.index("The decision differs between datasets.") < html.index('id="verdict"')
    expected = "shop provisional: model-labelled 40 candidates ship llm (simulated) +"
    assert any(row.startswith(expected) for row in get_rows(html, "datasets"))


def test_saved_result_shows_date_of_run_and_no_absolute_path():
    run_toml(write_data())
    receipt = json.loads(Path("out/receipt.json").read_text())
    Path("out/receipt.json").write_text(json.dumps(receipt | {"created": "2026-03-04T05:06:07Z"}))
    overview = build_overview(harness.load("out"))
    assert overview.experiment == "experiment.toml"
    assert (overview.date, overview.dataset) == ("4 March 2026 (UTC)", Path.cwd().name)


def test_headline_interval_is_shown_within_the_range_of_the_metric():
    write_data()
    summary = run_depth_grid().typed_summary
    for system in summary.systems.values():
        system.ci95 = [-0.25, 1.25]
    table = build_comparison_table(summary, [summary.headline])
    assert {row[1].note for row in table.rows} == {"0.000 to 1.000"}


def test_overview_names_the_model_of_an_embeddings_endpoint(mock_llm):
    write_data()
    backend = {"api": "openai", "model": "embedder", "base_url": mock_llm.base_url}
    systems = {"dense": {"kind": "two-tower", "backend": "b"}}
    mock_llm.judge = perfect_judge()
    result = harness.run({"dataset": DATASET, "backends": {"b": backend}, "systems": systems})
    result.typed_summary.systems["dense"].models = []  # as from a server that names no model
    details = {system.label: system.details for system in build_overview(result).systems}
    assert "two-tower · embedder" in details["dense"]
