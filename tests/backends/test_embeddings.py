import json
from pathlib import Path

import pytest

import harness
from backends.wire_samples import SNIPPETS, send_request
from harness.core import InputError, Request
from helpers import write_lines

TEXTS, VECTORS = [text for _, text in SNIPPETS], [[1.0, 0.0], [0.0, 1.0]]
TWO_TOWER = 'kind = "two-tower"'
LLM_SYSTEM = '[systems.llm]\nkind = "llm"\nbackend = "b"\nwindow = 4'


@pytest.mark.parametrize(
    ("settings", "url", "body", "reply", "expected_cost"),
    [
        (
            {"model": "text-embedding-3-small"},
            "https://api.openai.com/v1/embeddings",
            {"model": "text-embedding-3-small", "input": TEXTS, "encoding_format": "float"},
            {
                "data": [{"index": i, "embedding": VECTORS[i]} for i in (1, 0)],
                "usage": {"prompt_tokens": 50, "total_tokens": 50},
            },
            pytest.approx(1e-6),
        ),
        (
            {"api": "ollama", "model": "m"},
            "http://localhost:11434/api/embed",
            {"model": "m", "input": TEXTS, "truncate": False},
            {"embeddings": VECTORS, "prompt_eval_count": 50},
            None,
        ),
        (
            {"api": "tei", "base_url": "http://localhost:3000"},
            "http://localhost:3000/embed",
            {"inputs": TEXTS, "truncate": False},
            VECTORS,
            None,
        ),
    ],
)
def test_request_reply_and_price(settings, url, body, reply, expected_cost, hosted_api_mock):
    hosted_api_mock.post(url).respond(json=reply, headers={"x-compute-tokens": "50"})
    call_result, actual_cost = send_request(Request("", SNIPPETS, job="embed"), **settings)
    assert json.loads(hosted_api_mock.calls.last.request.content) == body
    assert (call_result.reply.vectors, call_result.usage.input, actual_cost) == (
        VECTORS,
        50,
        expected_cost,
    )


def use_dense_first_stage(path):
    dense = 'retriever = "two-tower"\nbackend = "b"'
    path.write_text(path.read_text().replace('run = "first.trec"', dense))
    return path


def update_document(document_id, **fields):
    records = list(map(json.loads, Path("corpus.jsonl").read_text().splitlines()))
    write_lines(
        "corpus.jsonl", [row | fields if row["id"] == document_id else row for row in records]
    )


def test_each_text_is_embedded_once(write_experiment, server):
    second_system = f'[systems.twin]\n{TWO_TOWER}\nbackend = "b"\ndepth = 5\n[order]'
    path = write_experiment("concurrency = 4", system=TWO_TOWER, more=second_system)
    planned_count = sum(part.calls for part in harness.plan(path).parts.values())
    for _ in range(2):
        assert harness.run(path).summary["systems"]["s"]["metrics"]["nDCG@10"] == 1
        documents = [text for text in server.list_embedded_texts() if "grade" in text]
        assert len(documents) == len(set(documents)) == 18
        assert len(server.requests) == planned_count


def test_dry_run_predicts_first_stage_calls_and_finds_them_stored(write_experiment, server):
    path = use_dense_first_stage(write_experiment(system=TWO_TOWER, more=LLM_SYSTEM, queries=1))
    update_document("q0d1", permitted=False)
    assert sum(part.calls for part in harness.plan(path).parts.values()) == 4
    assert harness.run(path).summary["systems"]["candidates"]["metrics"]["nDCG@10"] == 1
    assert len(server.requests) == 4
    assert "q0d1" not in str(server.requests)
    assert sum(part.calls for part in harness.plan(path).parts.values()) == 0
    assert harness.run(path, offline=True).complete


def test_private_document_is_not_sent_and_keeps_its_position(write_experiment, server):
    path = write_experiment(system=TWO_TOWER, queries=1, more="[order]\n[adversarial]")
    update_document("q0d0", allow_external=False)
    assert harness.run(path).records[0].entries["s"].final_order[:3] == ["q0d0", "q0d5", "q0d4"]
    assert "q0d0" not in str(server.requests)


def test_external_first_stage_with_private_documents_is_refused(write_experiment, server):
    path = use_dense_first_stage(write_experiment(system=TWO_TOWER))
    update_document("q0d0", allow_external=False)
    with pytest.raises(InputError, match="allow_external"):
        harness.run(path)
    assert not server.requests
    path.write_text(path.read_text().replace('model = "m"', 'model = "m"\nexternal = false'))
    assert harness.run(path).complete
    assert "q0d0" in str(server.requests)


@pytest.mark.parametrize("vector", [[], [float("nan"), 1], ["a", "b"], None])
@pytest.mark.parametrize("affected_text", ["query 0", "q0d0"])
def test_invalid_vector_is_not_stored(vector, affected_text, write_experiment, server):
    path, get_valid_vector = write_experiment("retries = 0", system=TWO_TOWER), server.embed_text
    server.embed_text = lambda text: vector if affected_text in text else get_valid_vector(text)
    assert not harness.run(path).complete
    server.embed_text = get_valid_vector
    assert harness.run(path).summary["systems"]["s"]["metrics"]["nDCG@10"] == 1


def test_rejected_query_falls_back(write_experiment, server):
    server.script = lambda exchange: (
        "query 0" in exchange.text and exchange.send_api_error(400, "too long")
    )
    result = harness.run(write_experiment(system=TWO_TOWER))
    assert result.complete
    assert result.summary["systems"]["s"]["outcomes"]["rejected"] == 1
    assert result.records[0].entries["s"].final_order[0] == "q0d0"


@pytest.mark.parametrize(("status", "max_texts"), [(400, 10), (413, 10), (422, 1)])
@pytest.mark.parametrize("concurrency", [1, 4])
def test_rejected_batch_is_split(status, max_texts, concurrency, write_experiment, server):
    accepted_texts, rejected_sizes = [], []

    def enforce_batch_limit(exchange):
        texts = exchange.body["input"]
        if len(texts) <= max_texts:
            return accepted_texts.extend(texts)
        rejected_sizes.append(len(texts))
        return exchange.send_api_error(status, f"batch size is invalid, the maximum is {max_texts}")

    server.script = enforce_batch_limit
    result = harness.run(
        write_experiment(f"concurrency = {concurrency}", system=TWO_TOWER, depth=100)
    )
    assert result.complete
    assert result.summary["systems"]["s"]["metrics"]["nDCG@10"] == 1
    assert len(accepted_texts) == len(set(accepted_texts)) == 300 + 3
    assert len(rejected_sizes) <= concurrency * (2 if max_texts == 10 else 5)


def test_rejected_document_ends_batch_splitting(write_experiment, server):
    server.script = lambda exchange: exchange.send_api_error(400, "too long")
    result = harness.run(write_experiment("concurrency = 1", system=TWO_TOWER, depth=100))
    assert "snippet_words" in result.summary["systems"]["s"]["cause"]
    assert len(server.requests) == 6  # of 32, 16, 8, 4, 2 and 1 texts


def test_completed_batches_are_stored_when_another_fails(write_experiment, server):
    path = write_experiment("retries = 0\nconcurrency = 4", system=TWO_TOWER, queries=1, depth=96)
    server.script = lambda exchange: exchange.number == 0 and exchange.send_api_error(500)
    assert not harness.run(path).complete
    server.reset_script()
    assert harness.run(path).complete
    assert len(server.list_embedded_texts()) == 32 + 1


def test_fresh_embeds_documents_again_after_model_change(write_experiment, server):
    path, get_original_vector = write_experiment(system=TWO_TOWER, queries=1), server.embed_text
    harness.run(path)
    server.embed_text = lambda text: [0.0, *get_original_vector(text)]
    path = write_experiment(system=TWO_TOWER, queries=2)
    with pytest.raises(InputError, match="--fresh"):
        harness.run(path)
    for fresh in (True, False):
        server.reset_script()
        assert harness.run(path, fresh=fresh).summary["systems"]["s"]["metrics"]["nDCG@10"] == 1
        assert len(server.list_embedded_texts()) == (14 if fresh else 0)


def test_batch_is_split_if_error_resembles_settings_error(write_experiment, server):
    server.script = lambda exchange: (
        len(exchange.body["input"]) > 4
        and exchange.send_api_error(400, "Batch size is not supported")
    )
    assert harness.run(write_experiment(system='kind = "two-tower"')).complete
