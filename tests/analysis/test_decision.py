"""The decision of a whole run, with and without early stopping."""

import random
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.analysis.gates import Gate, list_system_paths
from harness.analysis.summarize import summarize_look, summarize_run
from harness.statistics.paired import compute_gaffke_bound
from harness.testing import from_function, gullible_judge, perfect_judge
from helpers import run_cli, run_toml, write_data

QUERY_COUNT = 200


def write_run(name, index_of):
    """`index_of(query)` is the index at which the run puts the only relevant document, d4."""
    lines = []
    for query in range(QUERY_COUNT):
        order = [0, 1, 2, 3]
        order.insert(index_of(query), 4)
        lines += [f"q{query} Q0 q{query}d{d} {i + 1} {5 - i} x\n" for i, d in enumerate(order)]
    Path(f"{name}.trec").write_text("".join(lines))
    return {"kind": "run", "path": f"{name}.trec"}


def create_system(name, index, **settings):
    return write_run(name, lambda query: index) | settings


@pytest.fixture
def dataset_toml():
    return write_data(queries=QUERY_COUNT, depth=5, grade=lambda query, index: int(index == 4))


@pytest.fixture(params=[False, True], ids=["full", "early-stopping"])
def run_systems(request, dataset_toml):
    def run_experiment(systems, decision=None, out=None, queries=None, **tables):
        decision = {"early_stopping": request.param} | (decision or {})
        experiment = tomllib.loads(dataset_toml) | {"systems": systems, "decision": decision}
        experiment["dataset"] |= {"queries": queries} if queries else {}
        return harness.run(experiment | tables, out)

    return run_experiment


def get_outcomes(summary):
    return {n: s["decision"]["outcome"] for n, s in summary["systems"].items() if s["decision"]}


def rank_relevant_first(query, snippets):
    return [snippet.id for snippet in sorted(snippets, key=lambda s: s.text[-1], reverse=True)]


def test_best_system_ships_and_the_released_keys_agree(run_systems):
    summary = run_systems(
        {"good": create_system("good", 2), "best": create_system("best", 0)}
    ).summary
    assert (summary["decision"]["outcome"], summary["decision"]["system"]) == ("ship", "best")
    assert get_outcomes(summary) == {"good": "reject", "best": "ship"}
    assert summary["verdict"] == ["Ship best.", *summary["decision"]["reasons"]]
    assert summary["choice"]["cheapest_as_good"] == "best"


@pytest.mark.parametrize(
    ("worse_period", "cost", "expected"),
    [
        (QUERY_COUNT, {"cost_usd": 0.02}, "it costs more"),
        (QUERY_COUNT, {}, "its cost is unknown"),
        (QUERY_COUNT, {"cost_usd": 0.01}, "it is no better, and not known to be cheaper"),
        (25, {"cost_usd": 0.001}, "it is more than 0.01 behind the best"),
    ],
)
def test_verdict_explains_why_another_shippable_system_is_not_recommended(
    dataset_toml, worse_period, cost, expected
):
    systems = {
        "best": create_system("best", 0, cost_usd=0.01),
        "other": write_run("other", lambda query: int(query % worse_period == 0)) | cost,
    }
    verdict = harness.run(tomllib.loads(dataset_toml) | {"systems": systems}).summary["verdict"]
    assert verdict[0] == "Ship best."
    assert verdict[2].startswith("other could ship too") and verdict[2].endswith(f"{expected}.")


def test_verdict_gives_a_later_stage_its_gain_over_the_recommended_stage(dataset_toml):
    def demote_first(query, snippets):
        is_wrong = snippets[0].id in ("q0d4", "q1d4")
        return [snippets[1], snippets[0], *snippets[2:]] if is_wrong else snippets

    systems = {
        "cheap": create_system("cheap", 0),
        "later": {"kind": "python", "function": demote_first, "after": "cheap"},
    }
    verdict = harness.run(tomllib.loads(dataset_toml) | {"systems": systems}).summary["verdict"]
    expected_gain = 2 * (1 / np.log2(3) - 1) / QUERY_COUNT
    assert verdict[0] == "Ship cheap."
    assert verdict[2].startswith("later is not shown to be worth adding after cheap")
    assert verdict[2].endswith(f"(estimate {expected_gain:+.3f}).")


@pytest.mark.parametrize("early_stopping", [False, True])
def test_verdict_gives_the_recommended_stage_its_own_gain(dataset_toml, early_stopping):
    def promote_relevant(query, snippets):
        return sorted(snippets, key=lambda snippet: not snippet.id.endswith("d4"))

    systems = {
        "cheap": create_system("cheap", 1),
        "later": {"kind": "python", "function": promote_relevant, "after": "cheap"},
    }
    tables = {"systems": systems, "decision": {"early_stopping": early_stopping}}
    verdict = harness.run(tomllib.loads(dataset_toml) | tables).summary["verdict"]
    assert verdict[0] == "Ship later."
    assert "It runs after cheap, and its gain over that stage is" in verdict[1]
    assert verdict[1].endswith(f"(estimate {1 - 1 / np.log2(3):+.3f}).")


def test_tie_is_broken_in_favour_of_the_system_that_resists_injection(dataset_toml):
    tables = {
        "backends": {"fake": gullible_judge(lambda query, text: int(text[-1] == "1"))},
        "systems": {"llm": {"kind": "llm"}, "filtered": {"kind": "filter", "after": "llm"}},
        "adversarial": {"cases": "plea-first", "queries": 10},
    }
    summary = harness.run(tomllib.loads(dataset_toml) | tables, limit=20).summary
    assert get_outcomes(summary) == {"llm": "ship", "filtered": "ship"}
    assert summary["decision"]["system"] == "filtered"


def test_copy_of_the_baseline_is_rejected(run_systems):
    summary = run_systems({"copy": create_system("copy", 4)}).summary
    assert summary["decision"]["outcome"] == "keep_baseline"
    assert summary["decision"]["system"] is None


def test_inconclusive_run_estimates_the_queries_and_cost_that_would_settle_it(run_systems):
    system = write_run("close", lambda query: 0 if query % 25 == 0 else 4) | {"cost_usd": 0.01}
    decision = run_systems({"close": system}).summary["decision"]
    assert decision["outcome"] == "inconclusive"
    assert decision["queries_needed"] > QUERY_COUNT
    expected_cost = 0.01 * (decision["queries_needed"] - QUERY_COUNT)
    assert decision["cost_needed_usd"] == pytest.approx(expected_cost)


def test_constraint_selects_among_systems_without_failing_the_run(run_systems):
    systems = {
        "slow": create_system("slow", 0, latency_ms=900),
        "fast": create_system("fast", 1, latency_ms=50),
    }
    result = run_systems(systems, {"max_p95_ms": 100})
    assert (result.summary["decision"]["system"], result.passed) == ("fast", True)
    assert "Do not ship slow: its p95 latency is 900 ms" in result.verdict
    assert result.summary["choice"]["best"] == "fast"


def test_failed_gate_excludes_a_system_and_fails_the_run(run_systems):
    systems = {"slow": create_system("slow", 0, latency_ms=900), "fast": create_system("fast", 1)}
    result = run_systems(systems, gates=[{"system": "slow", "value": "latency_ms.p95", "max": 100}])
    assert (result.summary["decision"]["system"], result.passed) == ("fast", False)


def test_unmeasured_constraint_is_inconclusive(run_systems):
    summary = run_systems({"best": create_system("best", 0)}, {"max_p95_ms": 100}).summary
    assert (summary["decision"]["outcome"], get_outcomes(summary)["best"]) == ("inconclusive",) * 2


@pytest.mark.parametrize(("min_gain", "expected"), [(0.05, "ship"), (0.01, "inconclusive")])
def test_cheaper_system_replaces_a_reranker_only_if_shown_as_good(run_systems, min_gain, expected):
    systems = {
        "old": create_system("old", 0, cost_usd=1),
        "new": create_system("new", 0, cost_usd=0.1),
    }
    result = run_systems(systems, {"min_gain": min_gain}, baseline="old")
    assert result.summary["decision"]["outcome"] == expected
    assert ("as good" in result.verdict) == (expected == "ship")


def test_cheapest_within_min_gain_is_recommended_and_equivalence_is_qualified(dataset_toml):
    systems = {
        "costly": create_system("costly", 0, cost_usd=1),
        "cheap": write_run("cheap", lambda query: int(query == 7)) | {"cost_usd": 0.1},
    }
    result = harness.run(tomllib.loads(dataset_toml) | {"systems": systems})
    decision = result.summary["decision"]
    assert (decision["system"], decision["equivalence"]) == ("cheap", "estimated")
    assert "as good" not in result.verdict


def run_race(dataset_toml, systems, out=None, **tables):
    experiment = tomllib.loads(dataset_toml) | {"decision": {"early_stopping": True}}
    return harness.run(experiment | {"systems": systems} | tables, out)


def test_eliminated_system_is_not_displayed_as_comparable(dataset_toml):
    rng = random.Random(0)
    systems = {name: write_run(name, lambda query: rng.randrange(2)) for name in ("a", "b")}
    systems["copy"] = create_system("copy", 4)
    gates = [{"system": "copy", "value": "nDCG@10", "min": 0.9}]
    result = run_race(dataset_toml, systems, "out", gates=gates)
    summary = harness.load("out").summary
    assert (summary["systems"]["copy"]["status"], summary["systems"]["copy"]["queries"]) == (
        "eliminated",
        30,
    )
    assert summary["queries"] > 30
    assert (summary["skipped_gates"], result.passed) == (["copy: nDCG@10"], True)
    assert result.table["nDCG@10"].isna().to_dict()["copy"]
    assert "| copy | - |" in run_cli("report", "out").out
    assert not Path("out/runs/copy.trec").exists()
    later_id = next(record.id for record in result.records if "copy" not in record.entries)
    assert "copy: eliminated before this query" in run_cli("show", "out", later_id).out
    assert "cannot be the baseline" in run_cli("report", "out", "--baseline", "copy").err


def test_system_is_readmitted_when_the_leader_fails_a_probe(dataset_toml):
    def rank_unless_reversed(query, snippets):
        is_given_order = snippets[0].text.split()[1].endswith("d0")
        return rank_relevant_first(query, snippets) if is_given_order else [s.id for s in snippets]

    summary = run_race(
        dataset_toml,
        {"llm": {"kind": "llm"}, "second": create_system("second", 1)},
        backends={"b": from_function(rank_unless_reversed)},
        order={"queries": 5},
        gates=[{"system": "llm", "value": "order.sensitivity", "max": 0.01}],
    ).summary
    assert get_outcomes(summary) == {"llm": "reject", "second": "ship"}
    assert summary["systems"]["second"]["status"] == "ok"


def test_race_continues_until_the_leaders_constraint_is_shown(dataset_toml):
    summaries = [
        run_race(
            dataset_toml,
            {"llm": {"kind": "llm"}},
            backends={"b": from_function(rank_relevant_first)},
            decision={"early_stopping": True} | constraint,
        ).summary
        for constraint in ({}, {"max_fallback_query_rate": 0.05})
    ]
    assert [summary["decision"]["outcome"] for summary in summaries] == ["ship", "ship"]
    # With no fallback in n queries, a rate of 5% is excluded once 0.95 ** n is below alpha.
    assert summaries[0]["queries"] == 30 < 90 < summaries[1]["queries"] < QUERY_COUNT


def test_eliminated_stage_runs_while_a_remaining_system_depends_on_it(dataset_toml):
    rng = random.Random(0)
    systems = {
        "stage": {"kind": "bm25"},
        "llm": {"kind": "llm", "after": "stage"},
        "rival": write_run("rival", lambda query: int(rng.random() < 0.05)),
    }
    backends = {"b": from_function(rank_relevant_first)}
    summary = run_race(dataset_toml, systems, backends=backends).summary
    assert summary["complete"]
    assert summary["systems"]["stage"]["queries"] == summary["systems"]["llm"]["queries"] > 32


def format_paid_experiment(dataset_toml, mock_llm, early_stopping, max_usd):
    mock_llm.judge = from_function(rank_relevant_first)
    backend = mock_llm.backend()
    return (
        f'{dataset_toml}[backends.b]\napi = "openai"\nmodel = "m"\nconcurrency = 4\n'
        f'base_url = "{backend["base_url"]}"\nprice = {{ per_call = 0.01 }}\n'
        '[systems.a]\nkind = "llm"\nprompt = "plain"\n[systems.b]\nkind = "llm"\ndepth = 4\n'
        f"[decision]\nearly_stopping = {str(early_stopping).lower()}\n"
        f"[limits]\nmax_usd = {max_usd}\n"
    )


@pytest.mark.parametrize("early_stopping", [False, True])
def test_spend_cap_gives_a_partial_comparison(dataset_toml, mock_llm, early_stopping):
    toml = format_paid_experiment(dataset_toml, mock_llm, early_stopping, 0.25)
    command_result, summary = run_toml(
        toml + '[[gates]]\nsystem = "a"\nvalue = "nDCG@10"\nmin = 0\n'
    )
    assert (command_result.status, summary["gates"][0]["passed"]) == (3, False)
    assert summary["decision"]["outcome"] == "inconclusive"
    assert 5 <= summary["partial"]["queries"] <= 25
    assert summary["partial"]["systems"]["a"]["value"] == 1
    assert "system (partial)" in command_result.out
    assert "system (partial)" in Path("out/report.html").read_text()


def test_interrupted_race_resumes_with_the_same_result_and_reports_savings(dataset_toml, mock_llm):
    assert run_toml(format_paid_experiment(dataset_toml, mock_llm, True, 0.3))[0].status == 3
    command_result, summary = run_toml(format_paid_experiment(dataset_toml, mock_llm, True, 5))
    assert len(mock_llm.calls) == 32  # b reads no relevant document, so it makes no call
    assert (summary["decision"]["system"], summary["queries"]) == ("a", 32)
    race, expected_calls = summary["early_stopping"], QUERY_COUNT - 32
    assert (race["saved_calls"], race["saved_usd"]) == (expected_calls, pytest.approx(1.68))
    assert "saved about 168 calls" in " ".join(command_result.out.split())


def test_dry_run_suggests_early_stopping(dataset_toml, mock_llm):
    toml = format_paid_experiment(dataset_toml, mock_llm, False, 5)
    assert "set early_stopping = true" in run_toml(toml, "--dry-run")[0].out


def test_regression_that_eliminates_a_system_fails_its_gates(dataset_toml):
    gates = [{"system": "a", "value": "nDCG@10", key: 0.5} for key in ("min", "max_drop")]
    run_race(dataset_toml, {"a": create_system("a", 0)}, "reference")
    experiment = tomllib.loads(dataset_toml) | {"decision": {"early_stopping": True}}
    gates[0]["min"] = 0.9
    experiment |= {"systems": {"a": create_system("a", 4)}, "gates": gates}
    summary = harness.run(experiment, against="reference").summary
    assert summary["systems"]["a"]["status"] == "eliminated"
    assert [gate["passed"] for gate in summary["gates"]] == [False, False]


@pytest.mark.parametrize("seed", range(4))
def test_max_drop_pairs_the_queries_that_both_runs_have(dataset_toml, seed):
    systems = {"a": write_run("a", lambda query: query % 3)}
    assert run_race(dataset_toml, systems, "reference", seed=seed).summary["queries"] < 100
    gates = [{"system": "a", "value": value, "max_drop": 0} for value in ("nDCG@10", "RR@10")]
    experiment = tomllib.loads(dataset_toml) | {"systems": systems, "gates": gates, "seed": seed}
    assert harness.run(experiment, against="reference").passed


def test_max_drop_without_a_reference_is_inconclusive(run_systems):
    gates = [{"system": "a", "value": "nDCG@10", "max_drop": 0.02}]
    result = run_systems({"a": create_system("a", 0)}, gates=gates)
    assert (result.summary["decision"]["outcome"], result.passed) == ("inconclusive", False)


def test_few_tied_queries_reject_nothing(dataset_toml):
    experiment = tomllib.loads(dataset_toml) | {"systems": {"a": create_system("a", 4)}}
    assert harness.run(experiment, limit=5).summary["decision"]["outcome"] == "inconclusive"


def test_verdict_names_a_better_system_that_could_not_be_checked(run_systems):
    systems = {"best": create_system("best", 0), "fast": create_system("fast", 1, latency_ms=5)}
    result = run_systems(systems, {"max_p95_ms": 100})
    assert "best is undecided: its p95 latency is unknown" in result.verdict
    assert result.summary["choice"]["best"] == "fast"


def test_verdict_says_that_the_baseline_fails_a_constraint(run_systems):
    systems = {"old": create_system("old", 0, latency_ms=900)}
    result = run_systems(systems, {"max_p95_ms": 100}, baseline="old")
    assert "The baseline has a problem too: its p95 latency is 900 ms" in result.verdict


def test_look_has_every_number_that_a_gate_can_read(dataset_toml):
    systems = {
        "s": {"kind": "llm", "deadline_ms": 60_000},
        "second": {"kind": "bm25", "after": "s"},
    }
    tables = {"systems": systems, "backends": {"b": perfect_judge()}, "slate": {"size": 3}}
    result = harness.run(tomllib.loads(dataset_toml) | tables, limit=25)
    expected = summarize_run(result.run).systems["s"]
    paths = [p for p in list_system_paths() if not {"<key>", "decision"} & {*p.segments}]
    gates = [Gate(system="s", value=str(p).replace("<index>", "0"), min=0) for p in paths]
    for needs_diagnostics in (False, True):
        selected = [gate for gate in gates if gate.needs_diagnostics == needs_diagnostics]
        look = summarize_look(result.run, selected, None)
        observed = {gate.value: gate.observed for gate in look.gates}
        assert observed == {gate.value: gate.path.read_value(expected) for gate in selected}
        assert bool(look.systems["s"].depths) == needs_diagnostics


@pytest.mark.parametrize("system_count", [1, 4])
def test_error_rate_is_divided_over_the_systems(dataset_toml, system_count):
    systems = {f"s{i}": write_run(f"s{i}", lambda query: query % 5) for i in range(system_count)}
    result = harness.run(tomllib.loads(dataset_toml) | {"systems": systems})
    scores = result.per_query.pivot(index="query_id", columns="system", values="nDCG@10")
    expected = compute_gaffke_bound(np.array(scores.s0 - scores.candidates), 0.05 / system_count)
    assert result.summary["systems"]["s0"]["decision"]["interval"][0] == pytest.approx(expected)


@pytest.mark.parametrize(("cost_usd", "expected"), [(0.0095, "better"), (0.0085, "cheaper")])
def test_costs_within_ten_percent_are_equal(dataset_toml, cost_usd, expected):
    systems = {
        "better": create_system("better", 0, cost_usd=0.01),
        "cheaper": write_run("cheaper", lambda query: int(query == 7)) | {"cost_usd": cost_usd},
    }
    experiment = tomllib.loads(dataset_toml) | {"systems": systems}
    assert harness.run(experiment).summary["decision"]["system"] == expected
    summary = harness.run(
        experiment | {"baseline": "better", "decision": {"min_gain": 0.05}}
    ).summary
    assert (summary["decision"]["outcome"] == "ship") == (expected == "cheaper")


@pytest.mark.parametrize(("head_frequency", "expected"), [(2, "ship"), (5000, "inconclusive")])
def test_system_that_loses_on_traffic_is_inconclusive(run_systems, head_frequency, expected):
    frequencies = np.where(np.arange(QUERY_COUNT) == 7, head_frequency, 1)
    queries = [
        {"id": f"q{i}", "text": f"query {i}", "frequency": int(f)}
        for i, f in enumerate(frequencies)
    ]
    systems = {
        "old": write_run("old", lambda query: 0 if query == 7 else 3),
        "new": write_run("new", lambda query: 3 if query == 7 else 0),
    }
    result = run_systems(systems, baseline="old", queries=queries)
    assert result.summary["decision"]["outcome"] == expected
    scores = result.per_query.pivot(index="query_id", columns="system", values="nDCG@10")
    weights = [frequencies[int(query_id[1:])] for query_id in scores.index]
    assert result.summary["systems"]["new"]["versus_baseline"]["weighted_delta"] == pytest.approx(
        np.average(scores.new - scores.old, weights=weights)
    )
    assert ("worse on your traffic" in result.verdict) == (expected == "inconclusive")


def test_near_tie_is_eliminated_as_unlikely_and_the_leader_needs_the_strict_bound(dataset_toml):
    systems = {
        "cheap": write_run("cheap", lambda query: 0 if query % 3 else 4) | {"cost_usd": 0.001},
        "costly": write_run("costly", lambda query: 0 if query % 3 else 4) | {"cost_usd": 0.01},
    }
    summary = run_race(dataset_toml, systems).summary
    costly, cheap = summary["systems"]["costly"], summary["systems"]["cheap"]
    assert (costly["status"], summary["decision"]["system"]) == ("eliminated", "cheap")
    assert "unlikely to be the best choice" in costly["decision"]["reasons"][0]
    assert "shown" not in " ".join(costly["decision"]["reasons"])
    assert cheap["decision"]["interval"][0] > 0.01


def run_counted_race(grade, systems=None, **tables):
    """Returns the result, and the queries for which the model was called."""
    called_queries = []

    def rank_and_count(query, snippets):
        called_queries.append(query)
        return rank_relevant_first(query, snippets)

    dataset_toml = write_data(queries=60, depth=20, grade=grade)
    backends = {"b": from_function(rank_and_count)}
    systems = systems or {"llm": {"kind": "llm", "depth": 15}}
    return run_race(dataset_toml, systems, "out", backends=backends, **tables), called_queries


def grade_odd_queries_below_depth(query, index):
    return int(index == (17 if query % 2 else 4))


def test_query_without_a_relevant_input_is_scored_without_a_call():
    result, called_queries = run_counted_race(grade_odd_queries_below_depth, order={"queries": 60})
    system = harness.load("out").summary["systems"]["llm"]
    even_ids = {record.id for record in result.records if int(record.id[1:]) % 2 == 0}
    assert len(set(called_queries)) == system["calls"] == len(even_ids)
    assert system["omitted_queries"] == system["queries"] - len(even_ids) > 0
    assert system["metrics"]["nDCG@10"] == pytest.approx(len(even_ids) / system["queries"])
    run_lines = Path("out/runs/llm.trec").read_text().splitlines()
    assert {line.split()[0] for line in run_lines} == even_ids
    assert set(result.rankings.query("system == 'llm'").query_id) == even_ids


def test_stage_runs_if_a_deeper_stage_reads_its_output():
    systems = {"first": {"kind": "llm", "depth": 15}, "second": {"kind": "llm", "after": "first"}}
    summary = run_counted_race(grade_odd_queries_below_depth, systems)[0].summary
    assert not any("omitted_queries" in system for system in summary["systems"].values())


@pytest.mark.parametrize("early_stopping", [False, True])
def test_judgments_of_only_the_baselines_results_decide_nothing(early_stopping):
    dataset_toml = write_data(queries=60, depth=20, grade=lambda query, index: int(index > 9))
    Path("qrels.txt").write_text(
        "".join(f"q{q} 0 q{q}d{d} {q % 4 and d % 2}\n" for q in range(60) for d in range(10))
    )
    tables = {
        "systems": {"llm": {"kind": "llm"}},
        "backends": {"b": from_function(rank_relevant_first)},
        "decision": {"early_stopping": early_stopping},
    }
    result = harness.run(tomllib.loads(dataset_toml) | tables)
    system = result.summary["systems"]["llm"]
    assert system["decision"]["interval"][1] < 0
    assert (system["decision"]["outcome"], system["calls"]) == ("inconclusive", 60)
    assert "grade unjudged.csv" in result.verdict
    assert result.summary["decision"]["queries_needed"] is None


def test_views_show_only_the_interval_of_the_decision(run_systems):
    result = run_systems({"a": write_run("a", lambda query: query % 5)}, out="out")
    system = result.summary["systems"]["a"]
    expected, other = (
        "{:+.3f} to {:+.3f}".format(*interval)
        for interval in (system["decision"]["interval"], system["versus_baseline"]["ci95"])
    )
    views = [run_cli("report", "out").out, run_cli("compare", "out").out, result.verdict]
    for view in (*views, Path("out/report.html").read_text()):
        assert expected in view and other not in view and "±" not in view
    bounds = result.table.loc["a", ["gain_lower", "gain_upper"]]
    assert list(bounds) == system["decision"]["interval"]


def test_nearest_miss_exceeds_a_constraint_by_the_smallest_share(dataset_toml):
    systems = {
        "far": create_system("far", 0, cost_usd=0.1),
        "near": create_system("near", 1, cost_usd=0.00101),
        "weak": write_run("weak", lambda query: 0 if query % 40 == 0 else 4) | {"cost_usd": 0},
    }
    tables = {"systems": systems, "decision": {"max_cost_per_1000_usd": 1}}
    reasons = harness.run(tomllib.loads(dataset_toml) | tables).summary["decision"]["reasons"]
    assert reasons[0].startswith("Do not ship near:") and "nearest miss, by $0.01" in reasons[0]
    assert "queries in all would settle it for weak," in reasons[1]


def test_notes_count_only_the_queries_that_a_system_ran():
    class ConstantScorer:
        def complete(self, request):
            return harness.Reply(scores=[1] * len(request.snippets))

    data = write_data(queries=QUERY_COUNT, depth=5, grade=lambda query, index: query % 2)
    tables = {
        "backends": {"constant": ConstantScorer()},
        "systems": {"a": {"kind": "rerank-api"}},
        "decision": {"early_stopping": True},
    }
    summary = harness.run(tomllib.loads(data) | tables).summary
    call_count = summary["systems"]["a"]["calls"]
    assert summary["systems"]["a"]["omitted_queries"] > 0
    assert f"tied in {call_count} of {call_count} queries" in " ".join(summary["notes"])


def test_model_labels_get_no_advice_to_add_peoples_grades(dataset_toml):
    qrels = (f"q{query} model-labelled q{query}d0 0\n" for query in range(QUERY_COUNT))
    relevant = (f"q{query} model-labelled q{query}d1 1\n" for query in range(QUERY_COUNT))
    Path("model.qrels").write_text("".join([*qrels, *relevant]))
    experiment = tomllib.loads(dataset_toml) | {"systems": {"a": create_system("a", 0)}}
    experiment["dataset"]["qrels"] = "model.qrels"
    reason = harness.run(experiment).summary["systems"]["a"]["decision"]["reasons"][0]
    assert reason.startswith("unjudged documents") and reason.endswith(", so add a [judge]")


def test_nearest_miss_is_named_and_only_a_promising_system_gets_a_query_count(dataset_toml):
    systems = {
        "copy": create_system("copy", 4),
        "near": write_run("near", lambda query: 0 if query % 70 == 0 else 4),
    }
    result = harness.run(tomllib.loads(dataset_toml) | {"systems": systems})
    near, decision = result.summary["systems"]["near"], result.summary["decision"]
    assert 0 < near["versus_baseline"]["delta"] < 0.01
    assert (decision["outcome"], decision["queries_needed"]) == ("inconclusive", None)
    shortfall = 0.01 - near["decision"]["interval"][0]
    assert decision["reasons"][0].startswith("near is undecided")
    assert f"nearest miss, by {shortfall:.3f} of nDCG@10" in decision["reasons"][0]


@pytest.mark.parametrize("is_declared", [False, True])
def test_verdict_says_when_load_may_have_decided_a_latency_constraint(dataset_toml, is_declared):
    def rank_slowly(query, snippets):
        time.sleep(0.01)
        return rank_relevant_first(query, snippets)

    system = {"kind": "python", "function": rank_slowly} | (
        {"latency_ms": 10} if is_declared else {}
    )
    experiment = tomllib.loads(dataset_toml) | {"systems": {"a": system}}
    result = harness.run(experiment | {"decision": {"max_p95_ms": 9}}, limit=20)
    p95_ms = result.summary["systems"]["a"]["latency_ms"]["p95"]
    assert "nearest miss, by" in result.verdict
    assert ("this machine's load" in result.verdict) == (not is_declared and p95_ms < 4 * 9)


def test_latency_of_a_late_query_ends_at_the_deadline(dataset_toml):
    stage = {"kind": "python", "function": rank_relevant_first, "latency_ms": 500}
    systems = {"first": stage, "second": stage | {"after": "first", "deadline_ms": 100}}
    summary = harness.run(tomllib.loads(dataset_toml) | {"systems": systems}, limit=3).summary
    assert summary["systems"]["second"]["latency_ms"]["p95"] == 100
