"""A live first stage, against a real OpenSearch."""

import re

import httpx
import pytest

import harness
from benchmarks.opensearch import compare_with_opensearch
from benchmarks.opensearch_server import index_documents
from harness.core import InputError
from servers import get_opensearch_url

pytestmark = [pytest.mark.slow, pytest.mark.requires()]


@pytest.fixture(scope="module")
def url():
    documents = [
        {"_id": "a", "text": "red shoes"},
        {"_id": "b", "text": "shoes for a long walk"},
        {"_id": "c", "text": "red shoes, red laces", "permitted": False},
        {"_id": "d", "text": "a hat"},
    ]
    index_documents(get_opensearch_url(), "products", documents)
    return get_opensearch_url()


def create_experiment(url, index="products", field="text"):
    return {
        "dataset": {
            "queries": [{"id": "q", "text": 'red "shoes" [}'}],
            "qrels": [{"query_id": "q", "document_id": "a", "grade": 1}],
        },
        "candidates": {
            "retriever": "opensearch",
            "url": url,
            "index": index,
            "body": {"query": {"match": {field: "{query}"}}},
        },
    }


def test_search_returns_eligible_hits_in_engine_order(url):
    assert list(harness.run(create_experiment(url)).rankings["document_id"]) == ["a", "b"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"index": "absent"}, "no such index"),
        ({"index": "absent-*"}, "index was not found"),
        ({"field": "txet"}, "matches nothing for any query"),
    ],
)
def test_misspelt_name_is_refused(url, keys, message):
    with pytest.raises(InputError, match=message):
        harness.run(create_experiment(url, **keys))


def test_failed_shard_is_an_outage(url):
    """A text query fails on the index whose field is numeric, and succeeds on the other."""
    mappings = {"properties": {"text": {"type": "integer"}}}
    httpx.put(f"{url}/numbers", json={"mappings": mappings}, trust_env=False).raise_for_status()
    result = harness.run(create_experiment(url, index="products,numbers"))
    assert "partial" in result.records[0].entries["candidates"].ranking.error


def test_builtin_bm25_agrees_with_the_english_analyser(url, public_data):
    (_, _, measured), _ = compare_with_opensearch(url, public_data / "scifact", quick=True)
    assert float(re.search(r"overlap ([\d.]+)%", measured)[1]) > 90
