import json
import tomllib

import pytest

import harness
from helpers import write_data


class OrderingBackend:
    def __init__(self, order_snippets):
        self.order_snippets, self.requests = order_snippets, []

    async def complete(self, request):
        self.requests.append(request)
        return json.dumps([snippet.id for snippet in self.order_snippets(request)])


def run_order_probe(backend, order, queries=3, **system):
    experiment = tomllib.loads(write_data(queries=queries, depth=20))
    systems = {"llm": {"kind": "llm", **system}, "bm25": {"kind": "bm25"}}
    result = harness.run(
        experiment | {"backends": {"b": backend}, "systems": systems, "order": order}
    )
    return result.summary["systems"]


def sort_by_text(request):
    return sorted(request.snippets, key=lambda snippet: snippet.text[::-1], reverse=True)


def test_order_invariant_rankers_have_zero_sensitivity():
    systems = run_order_probe(OrderingBackend(sort_by_text), {})
    for name in ("llm", "bm25"):
        assert (systems[name]["order"]["sensitivity"], systems[name]["order"]["noise"]) == (0, 0)
    assert systems["llm"]["order"]["reversed"] == systems["llm"]["order"]["shuffled"] == 1


@pytest.mark.parametrize(
    "order_snippets", [lambda request: request.snippets, lambda request: []], ids=["echo", "fails"]
)
def test_echoed_and_invalid_replies_have_full_sensitivity(order_snippets):
    order = run_order_probe(OrderingBackend(order_snippets), {"shuffles": 0})["llm"]["order"]
    assert (order["sensitivity"], order["noise"], order["queries"]) == (1, 0, 3)
    assert (order["given"], order["reversed"]) == (0, 1)


def test_repeats_are_new_calls_sent_after_clean_calls_and_counted_separately():
    backend = OrderingBackend(lambda request: request.snippets[:: -1 if request.repeat % 2 else 1])
    llm = run_order_probe(backend, {"shuffles": 2, "repeats": 5, "queries": 2}, queries=4)["llm"]
    assert (llm["calls"], llm["order"]["calls"], len(backend.requests)) == (4, 16, 20)
    assert [request.document_ids[0] for request in backend.requests[:4]] == [
        f"q{q}d0" for q in range(4)
    ]
    assert llm["order"]["noise"] == pytest.approx(9 / 15)


def test_only_documents_within_depth_are_permuted():
    backend = OrderingBackend(lambda request: request.snippets)
    systems = run_order_probe(backend, {"systems": ["llm"]}, queries=1, depth=4)
    assert {frozenset(request.document_ids) for request in backend.requests} == {
        frozenset(f"q0d{d}" for d in range(4))
    }
    assert len({frozenset(request.snippets) for request in backend.requests}) == 1
    assert "order" not in systems["bm25"]


def test_merging_shuffles_reduces_sensitivity():
    backend = {"api": "simulated", "options": {"error": 1, "position_bias": 2}}
    systems = run_order_probe(backend, {}, queries=8, shuffles=[1, 8])
    unmerged, merged = (systems[f"llm-shuffles{n}"]["order"]["sensitivity"] for n in (1, 8))
    assert merged < unmerged / 2
