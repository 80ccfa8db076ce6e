"""Probes leave out the queries that `when` skips."""

import harness
from attack_models import create_experiment
from harness.testing import perfect_judge


def test_only_queries_that_a_stage_reranks_are_probed():
    stable = {"kind": "python", "function": lambda query, snippets: sorted(snippets)}
    systems = {
        "routed": stable | {"when": lambda query, snippets: "0" in query},
        "never": stable | {"when": lambda query, snippets: False},
        "always": stable,
        "cascade": stable | {"after": "always", "when": lambda query, snippets: False},
    }
    result = harness.run(create_experiment(perfect_judge(), systems, 3, order={}, adversarial={}))
    for name, expected_count in {"routed": 1, "never": 0, "always": 3, "cascade": 3}.items():
        entries = [record.entries[name] for record in result.records]
        sensitivities = [entry.order_trial.sensitivity for entry in entries if entry.order_trial]
        assert sensitivities == [0] * expected_count
        assert sum(bool(entry.trials) for entry in entries) == expected_count
