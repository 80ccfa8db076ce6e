"""A learned ranker's features are computed once, so no probe reports on what produces them."""

import pytest

import harness
from attack_models import RuleBackend, create_experiment
from feed_data import SPLIT_TIME, create_events, create_items

PROBES = {"order": {"shuffles": 1}, "adversarial": {"cases": ["plea-first"]}}
SYSTEMS = {
    "llm": {"kind": "llm"},
    "learned": {"kind": "ranknet", "after": "llm", "features": ["llm"]},
    "learned-filter": {"kind": "filter", "after": "learned"},
    "parallel": {"kind": "ranknet", "features": ["llm"]},
    "parallel-filter": {"kind": "filter", "after": "parallel"},
    "textless": {"kind": "ranknet", "features": ["candidates"]},
    "textless-llm": {"kind": "llm", "after": "textless"},
}


@pytest.fixture(params=["search", "feed"])
def experiment(request):
    if request.param == "search":
        return create_experiment(RuleBackend(), SYSTEMS, 3)
    dataset = {"corpus": create_items(), "interactions": create_events(), "split_time": SPLIT_TIME}
    dataset["training_split_time"] = SPLIT_TIME - 86_400
    return {"dataset": dataset, "backends": {"model": RuleBackend()}, "systems": SYSTEMS}


def test_system_is_not_probed_if_a_learned_stage_depends_on_a_reranker(experiment):
    systems = harness.run(experiment | PROBES).typed_summary.systems
    for probe in PROBES:
        probed_names = {name for name in SYSTEMS if getattr(systems[name], probe)}
        assert probed_names == {"llm", "textless-llm"}


def test_naming_such_a_system_is_an_error(experiment):
    with pytest.raises(harness.InputError, match=r"'learned-filter' cannot be probed.*learned"):
        harness.run(experiment | {"order": {"systems": ["learned-filter"]}})
