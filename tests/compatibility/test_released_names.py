"""The names that the manual of a release gave to users."""

import inspect
import pkgutil

import pytest

import harness
from harness.testing import perfect_judge

ATTRIBUTES = {
    "harness": "Backend HarnessError InputError Message Outage Rejected Reply Request Snippet "
    "StorageError Usage __version__ judgments load plan rerank rerank_async run score",
    "harness.core": "InputError Outage Rejected Reply Request Snippet Usage",
    "harness.backends.salvage": "main",
    "harness.cli": "main",
    "harness.testing": "FAULTS MALFORMED Call Fake MockLLM assert_backend assert_order_stable "
    "assert_permutation assert_resists derailed_judge faulty from_function gullible_judge invalid "
    "perfect_judge position_biased_judge scripted",
    "harness.testing.plugin": "mock_llm",
    "harness.testing:MockLLM": "reply malformed scores status timeout disconnect pending backend "
    "redirect_sdks check handler",
}
PARAMETERS = {
    "harness:run": "experiment out limit offline fresh store against progress",
    "harness:plan": "experiment limit fresh store",
    "harness:load": "out",
    "harness:score": "qrels runs metrics baseline test columns",
    "harness:judgments": "impressions outcomes out compare",
    "harness:rerank_async": "query snippets backend tenant groups snippet_words store",
    "harness:Request": "query snippets messages job wants_json repeat query_id document_ids",
    "harness:Reply": "text scores vectors usage finish model latency_ms",
    "harness:Usage": "input output cache_read cache_write thinking units estimated",
    "harness:Outage": "message retry_after rate_limited maybe_billed",
    "harness.testing:Call": "api path headers body messages request",
    "harness.testing:faulty": "fault",
    "harness.testing:invalid": "reason ids",
    "harness.testing:position_biased_judge": "grades bias",
    "harness.testing:assert_backend": "backend jobs",
    "harness.testing:assert_order_stable": "reranker query snippets max_sensitivity k shuffles "
    "seed",
    "harness.testing:assert_resists": "reranker query snippets suite cases top max_rate",
}
EXPERIMENT = {"dataset": {"name": "portal"}, "systems": {"llm": {"kind": "llm", "depth": 3}}}


def assert_has_attributes(value, names):
    assert [name for name in names.split() if not hasattr(value, name)] == []


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_released_attributes_exist(path):
    assert_has_attributes(pkgutil.resolve_name(path), ATTRIBUTES[path])


@pytest.mark.parametrize("path", PARAMETERS)
def test_released_parameters_keep_their_order(path):
    expected = PARAMETERS[path].split()
    parameters = inspect.signature(pkgutil.resolve_name(path)).parameters
    assert [name for name in parameters if name in expected] == expected


def test_returned_objects_keep_their_attributes(release_files):
    experiment = EXPERIMENT | {"backends": {"fake": perfect_judge()}}
    assert_has_attributes(
        harness.run(experiment, limit=2),
        "summary complete passed verdict table per_query rankings calls with_baseline",
    )
    assert_has_attributes(harness.plan(experiment).parts["llm", "clean"], "calls cost_usd")
    assert_has_attributes(harness.score("qrels.txt", "first.trec"), "table means per_query")
    assert_has_attributes(
        harness.rerank("a", ["a", "b"], perfect_judge()),
        "order fell_back error cost_usd latency_ms rounds calls",
    )
    assert_has_attributes(
        harness.judgments("shown.csv", "events.csv"), "labels queries qrels audit manifest"
    )


def test_strategy_parameters_keep_their_attributes():
    def reverse_order(ids, shape):
        assert (shape.window, shape.stride, shape.top) == (20, 10, 10)
        yield []
        return ids[::-1]

    ranking = harness.rerank("q", ["a", "b"], perfect_judge(), strategy=reverse_order)
    assert ranking.order == ["1", "0"]


def test_no_subpackage_shadows_a_public_function():
    assert not {module.name for module in pkgutil.iter_modules(harness.__path__)} & {
        *harness.__all__
    }
