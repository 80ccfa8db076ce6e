"""Settings under which a judge would mislead."""

import pytest

import harness
from harness.core import InputError
from labeling.scenario import Scenario


def test_descending_scale_is_refused():
    with pytest.raises(InputError, match=r"judge\.scale.*ascending"):
        harness.run(Scenario(2).create_experiment(judge={"scale": [3, 2, 1, 0]}))


@pytest.mark.parametrize(
    ("judge_model", "expected"),
    [("vendor/ranker-2024-08-06", ["llm"]), ("ranker@20240806", ["llm"]), ("ranker-mini", [])],
)
def test_dated_version_counts_as_the_same_model(mock_llm, judge_model, expected):
    mock_llm.judge = lambda messages: "1"
    experiment = Scenario(1).create_experiment(judge={"backend": "grader"}) | {
        "backends": {
            "ranker": mock_llm.backend(model="ranker"),
            "grader": mock_llm.backend(model=judge_model),
        },
        "systems": {"llm": {"kind": "llm", "backend": "ranker", "strategy": "pointwise"}},
    }
    assert harness.run(experiment).summary["labels"]["judge"]["shared_with"] == expected
