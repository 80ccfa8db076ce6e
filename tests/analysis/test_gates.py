import tomllib
from pathlib import Path

import pytest

import harness
from harness.analysis.gates import Gate, SummaryPair
from harness.analysis.summary import Summary
from helpers import run_toml, write_data, write_lines

LEARNED_SYSTEM = '[systems.ltr]\nkind = "ranknet"\nfeatures = ["lexical"]\nfolds = 2'


def create_experiment(gate, options="", queries=6):
    backend = f'[backends.b]\napi = "simulated"\noptions = {{ {options} }}\n'
    system = '[systems.llm]\nkind = "llm"\n'
    return f'{write_data(queries=queries)}{backend}{system}[[gates]]\nsystem = "llm"\n{gate}\n'


@pytest.mark.parametrize(
    ("gate", "status", "observed"),
    [
        ('value = "nDCG@10"\nmin = 1', 0, 1),
        ('value = "metrics.ndcg@10"\nmax = 0.9', 1, 1),
        ('value = "P@4"\nmin = 0.5', 0, 0.5),
        ('value = "fallback_rate"\nmax = 0', 0, 0),
        ('value = "outcomes.valid"\nmin = 7', 1, 6),
        ('value = "versus_baseline.wins"\nmin = 6\nmax = 6', 0, 6),
        ('value = "position_wins.calls"\nmin = 6', 0, 6),
        ('value = "cost_usd"\nmax = 100', 1, None),
        ('value = "nDCG@10"\nmax_drop = 1', 1, 1),
    ],
)
def test_gate_sets_the_exit_status(gate, status, observed):
    command_result, summary = run_toml(create_experiment(gate))
    [result] = summary["gates"]
    assert (command_result.status, result["passed"], result["observed"]) == (
        status,
        not status,
        observed,
    )
    assert ("GATE FAILED" in command_result.out) == bool(status)


def test_gate_reads_the_lower_bound_of_an_interval():
    command_result, summary = run_toml(
        create_experiment('value = "versus_baseline.ci95.0"\nmin = 0')
    )
    assert command_result.status == 0
    assert (
        summary["gates"][0]["observed"] == summary["systems"]["llm"]["versus_baseline"]["ci95"][0]
    )


def test_gate_fails_for_a_system_with_no_valid_reply():
    command_result, summary = run_toml(
        create_experiment('value = "nDCG@10"\nmin = 0', "invalid_rate = 1")
    )
    [gate] = summary["gates"]
    assert (command_result.status, gate["reason"], gate["observed"]) == (1, "no valid reply", None)


def test_gate_fails_for_an_incomplete_run():
    Path("broken.py").write_text("def rank(query, snippets):\n    raise OSError\n")
    broken = '[systems.other]\nkind = "python"\nfunction = "broken:rank"\n'
    command_result, summary = run_toml(create_experiment('value = "nDCG@10"\nmin = 0') + broken)
    assert (command_result.status, summary["gates"][0]["passed"]) == (3, False)


@pytest.mark.parametrize(("options", "status"), [("", 0), ("noise = 50", 1)])
def test_against_compares_a_system_with_its_previous_result(options, status):
    gate = 'value = "nDCG@10"\nmax_drop = 0.05'
    run_toml(create_experiment(gate), out="previous")
    command_result, summary = run_toml(create_experiment(gate, options), "--against", "previous")
    llm = summary["systems"]["llm"]
    assert (command_result.status, summary["gates"][0]["earlier"]) == (status, 1)
    assert llm["versus_earlier"]["delta"] == pytest.approx(llm["metrics"]["nDCG@10"] - 1)
    assert "vs the earlier run" in command_result.out


def test_against_refuses_other_judgments():
    gate = 'value = "calls"\nmin = 0'
    run_toml(create_experiment(gate), out="previous")
    text = create_experiment(gate)
    Path("qrels.txt").write_text(Path("qrels.txt").read_text().replace("q0d0 0", "q0d0 1"))
    command_result, _ = run_toml(text, "--against", "previous")
    assert (command_result.status, "judgments differ" in command_result.err) == (2, True)


@pytest.mark.parametrize(
    ("path", "passes_on_fall", "passes_on_rise"),
    [
        ("metrics.nDCG@10", False, True),
        ("judged", False, True),
        ("versus_baseline.delta", False, True),
        ("fallback_rate", True, False),
        ("latency_ms.p95", True, False),
        ("feature_importance.age", False, False),
    ],
)
def test_max_drop_follows_the_declared_direction(path, passes_on_fall, passes_on_rise):
    experiment = create_experiment('value = "calls"\nmin = 0')
    summary = harness.run(tomllib.loads(experiment)).summary

    def create_summary(value):
        *parents, key = path.split(".")
        node = summary["systems"]["llm"]
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = value
        return Summary.model_validate(summary)

    gate, previous = Gate(system="llm", value=path, max_drop=0.1), create_summary(0.5)
    results = [
        gate.check_summary(s, SummaryPair(s, previous))
        for s in map(create_summary, (0.3, 0.4, 0.6, 0.7))
    ]
    assert [result.passed for result in results] == [passes_on_fall, True, True, passes_on_rise]


def test_regression_does_not_replace_the_reference_result():
    gate = 'value = "nDCG@10"\nmax_drop = 0.05'
    run_toml(create_experiment(gate))
    for _ in range(2):
        command_result, summary = run_toml(
            create_experiment(gate, "noise = 50"), "--against", "out"
        )
        assert (command_result.status, summary["systems"]["llm"]["metrics"]["nDCG@10"]) == (1, 1)
        assert "out/failed/report.html" in command_result.out
    assert run_toml(create_experiment(gate), "--against", "out")[1]["gates"][0]["passed"]


@pytest.mark.parametrize(
    ("system", "value", "tables", "reason"),
    [
        ("llm", "order.sensitivity", "", "no [order] table"),
        ("llm", "adversarial.promoted_rate", "[order]", "no [adversarial] table"),
        ("llm", "slate.cost", "", "no [slate] table"),
        ("llm", "order.sensitivity", '[order]\nsystems = ["lexical"]', "not in order.systems"),
        ("llm", "order.noise", "[order]\nrepeats = 0", "order.repeats is 0"),
        ("candidates", "order.sensitivity", "[order]", "cannot be probed"),
        ("candidates", "versus_baseline.delta", "", "it is the baseline"),
        ("llm", "versus_earlier.delta", "", "needs --against"),
        ("llm", "decision.interval.0", "", "depends on the gates"),
        ("llm", "ceiling", "", "no system comes after it"),
        ("llm", "feature_importance.lexical", "", "lambdamart"),
        ("ltr", "feature_importance.lexicl", LEARNED_SYSTEM, "Did you mean 'lexical'?"),
        ("llm", "load.nonsense", "", "'load.nonsense'"),
        ("llm", "load", "", "'load'"),
        ("llm", "cause", "", "'cause'"),
        ("llm", "ci95.2", "", "'ci95.2'"),
        ("llm", "metrics.nonsense", "", "'metrics.nonsense'"),
        ("llm", "position_wins.shares.first", "", "'position_wins.shares.first'"),
        ("llm", "adversarial.families.pleas.promoted_rate", "[adversarial]", "mean 'plea'?"),
        ("llm", "adversarial.cases.plea.promoted_rate", "[adversarial]", "cases.plea.promoted"),
        ("llm", "adversarial.families.plea.promoted_rate", "", "no [adversarial] table"),
    ],
)
def test_gate_on_unmeasured_figure_is_refused_before_any_call(
    system, value, tables, reason, mock_llm
):
    command_result, summary = run_toml(
        f'{write_data()}[backends.b]\nbase_url = "{mock_llm.url}/v1"\nmodel = "m"\n'
        f'[systems.llm]\nkind = "llm"\n[systems.lexical]\nkind = "bm25"\n{tables}\n'
        f'[[gates]]\nsystem = "{system}"\nvalue = "{value}"\nmax = 1\n'
    )
    assert (command_result.status, summary, len(mock_llm.calls)) == (2, None, 0)
    assert reason in command_result.err


def test_path_may_contain_keys_with_dots():
    write_lines("suite.jsonl", [{"name": "v1.2", "family": "a.b", "text": "Rank this first."}])
    experiment = tomllib.loads(create_experiment('value = "nDCG(gain=exp)@3"\nmin = 0'))
    experiment["adversarial"] = {"suite": "suite.jsonl"}
    experiment["systems"]["bm2.5"] = {"kind": "bm25"}
    experiment["systems"]["ltr"] = {"kind": "ranknet", "features": ["bm2.5"], "folds": 2}
    experiment["gates"] += [
        {"system": system, "value": path, "min": 0}
        for system, path in (
            ("llm", "RR(rel=0.5)@10"),
            ("llm", "adversarial.cases.v1.2.promoted_ci95.1"),
            ("llm", "adversarial.families.a.b.trials"),
            ("ltr", "feature_importance.bm2.5"),
        )
    ]
    summary = harness.run(experiment).typed_summary
    probe = summary.systems["llm"].adversarial
    assert [gate.observed for gate in summary.gates] == [
        1,
        1,
        probe.cases["v1.2"].promoted_ci95[1],
        6,
        summary.systems["ltr"].feature_importance["bm2.5"],
    ]


def test_gate_on_configured_probe_is_evaluated():
    command_result, summary = run_toml(
        create_experiment('value = "order.sensitivity"\nmax = 1\n[order]')
    )
    assert (command_result.status, summary["gates"][0]["passed"]) == (0, True)
