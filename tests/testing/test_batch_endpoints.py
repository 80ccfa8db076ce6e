"""The mock's batch endpoints, through the vendors' SDKs."""

import json

import pytest

import harness
from harness.testing import perfect_judge

BODY = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "hello"}]}


@pytest.mark.requires("openai")
def test_openai_sdk_runs_a_batch(mock_llm):
    import openai

    mock_llm.reply("first").status(500).timeout().hold_batches().redirect_sdks()
    lines = [json.dumps({"custom_id": key, "body": BODY}) for key in "abc"]
    with openai.OpenAI(_strict_response_validation=True) as client:
        file = client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
        job = client.batches.create(
            input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
        assert client.batches.retrieve(job.id).status == "in_progress"
        mock_llm.hold_batches(False)
        (job,) = client.batches.list()
        output = json.loads(client.files.content(job.output_file_id).text)
        expired, failed = map(json.loads, client.files.content(job.error_file_id).iter_lines())
    assert output["response"]["body"]["choices"][0]["message"]["content"] == "first"
    assert (failed["response"]["status_code"], expired["error"]["code"]) == (500, "batch_expired")


@pytest.mark.requires("anthropic")
def test_anthropic_sdk_runs_a_batch(mock_llm):
    import anthropic

    mock_llm.reply("first").status(429).timeout().disconnect().redirect_sdks()
    with anthropic.Anthropic(_strict_response_validation=True) as client:
        batches = client.messages.batches
        batches.create(requests=[{"custom_id": key, "params": BODY} for key in "abcd"])
        (job,) = batches.list()
        results = {line.custom_id: line.result for line in batches.results(job.id)}
    assert list(results) == ["c", "b", "a"]
    assert results["a"].message.content[0].text == "first"
    assert results["b"].error.error.type == "rate_limit_error"
    assert results["c"].type == "expired"


def test_rerank_uses_the_batch_endpoints(mock_llm):
    mock_llm.judge = perfect_judge()
    ranking = harness.rerank("a", ["b", "a"], mock_llm.backend("gemini", batch=True))
    assert (ranking.order, ranking.latency_ms) == (["1", "0"], None)
    assert [len(batch.requests) for batch in mock_llm.batches] == [1]
