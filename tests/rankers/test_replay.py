"""End-to-end runs on replies recorded from real models."""

import json

import pytest

import harness


class ReplayBackend:
    def __init__(self, get_reply):
        self.get_reply = get_reply

    async def complete(self, request):
        return self.get_reply(request)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_on_dl19(public_data, backend, **system):
    directory = public_data / "trec-dl19"
    run_path = directory / "runs/bm25.trec"
    ids = {line.split()[2] for line in run_path.read_text().splitlines()}
    corpus = [{"id": name, "text": f"passage {name}"} for name in sorted(ids)]
    dataset = {
        "corpus": corpus,
        "queries": directory / "queries.tsv",
        "qrels": directory / "qrels.txt",
    }
    return harness.run(
        {
            "dataset": dataset,
            "candidates": {"run": run_path},
            "backends": {"judge": backend},
            "systems": {"llm": {"kind": "llm", **system}},
        }
    ).summary["systems"]


def test_rankvicuna_replies_reproduce_published_ndcg(public_data):
    recorded_calls = read_json_lines(public_data / "llm-replies/rankvicuna-dl19.jsonl")
    replies_by_request = {
        (call["qid"], tuple(call["doc_ids"])): call["response"] for call in recorded_calls
    }
    backend = ReplayBackend(
        lambda request: replies_by_request[request.query_id, request.document_ids]
    )
    systems = run_on_dl19(public_data, backend, ids="position")
    assert systems["candidates"]["metrics"]["nDCG@10"] == pytest.approx(0.5058, abs=5e-5)
    assert systems["llm"]["metrics"]["nDCG@10"] == pytest.approx(0.6682, abs=5e-5)
    assert (systems["llm"]["outcomes"]["valid"], systems["llm"]["rounds"]) == (387, 9)


@pytest.mark.parametrize("on_invalid", ["fallback", "repair"])
def test_recorded_malformed_replies_yield_permutations(public_data, on_invalid):
    replies = [
        case["response"] for case in read_json_lines(public_data / "llm-replies/malformed.jsonl")
    ]
    documents = [f"d{n}" for n in range(20)]
    cases = [
        {
            "query_id": str(n),
            "query": f"case {n}",
            "candidates": [{"id": d, "text": d, "grade": 1} for d in documents],
        }
        for n in range(len(replies))
    ]
    result = harness.run(
        {
            "dataset": {"path": cases},
            "backends": {"judge": ReplayBackend(lambda request: replies[int(request.query_id)])},
            "systems": {"llm": {"kind": "llm", "ids": "position", "on_invalid": on_invalid}},
        }
    )
    assert result.summary["systems"]["llm"]["calls"] == 1864
    for record in result.records:
        ranking = record.entries["llm"].ranking
        assert sorted(ranking.order) == sorted(documents)
        assert ranking.calls[0].outcome != "invalid" or ranking.order == documents


def test_heats_matches_sliding_quality_with_fewer_snippets_and_lower_simulated_latency(public_data):
    """One seed's difference has a standard deviation of about 0.007, so 20 are averaged."""
    losses = []
    for seed in range(20):
        options = {"error": 0.7, "noise": 0.3, "position_bias": 0.3, "seed": seed}
        backend = {"api": "simulated", "options": options}
        _, sliding, heats = run_on_dl19(
            public_data, backend, strategy=["sliding", "heats"]
        ).values()
        assert heats["snippets"]["sent"] * 3 <= sliding["snippets"]["sent"] * 2
        assert heats["latency_ms"]["p50"] * 3 <= sliding["latency_ms"]["p50"]
        losses.append(sliding["metrics"]["nDCG@10"] - heats["metrics"]["nDCG@10"])
    assert sum(losses) / len(losses) < 0.01
