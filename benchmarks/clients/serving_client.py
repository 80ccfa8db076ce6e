"""One query after another, as a service makes them: a `Reranker` against a bare httpx client."""

import json
import sys
import time
from collections.abc import Callable
from statistics import median

import httpx

import harness

url, round_count = sys.argv[1], int(sys.argv[2])
QUERIES_PER_ROUND = 50
SNIPPETS = {f"d{index}": " ".join(f"word{index + n}" for n in range(60)) for index in range(20)}


def rerank_with_httpx() -> list[str]:
    lines = "\n".join(f"[{name}] {text}" for name, text in SNIPPETS.items())
    body = {"model": "m", "messages": [{"role": "user", "content": f"Rank for: query\n{lines}"}]}
    reply = client.post(f"{url}/chat/completions", json=body).json()
    return list(json.loads(reply["choices"][0]["message"]["content"])["ranking"])


def measure_cpu_ms(rerank_query: Callable[[], list[str]]) -> float:
    start = time.process_time()
    for _ in range(QUERIES_PER_ROUND):
        assert rerank_query() == list(SNIPPETS)[::-1]
    return (time.process_time() - start) * 1000 / QUERIES_PER_ROUND


with (
    httpx.Client(trust_env=False) as client,
    harness.Reranker({"model": "m", "base_url": url}) as reranker,
):
    functions = (lambda: reranker.rerank("query", SNIPPETS).order, rerank_with_httpx)
    rounds = [list(map(measure_cpu_ms, functions)) for _ in range(round_count)]
print(json.dumps([median(column) for column in zip(*rounds, strict=True)]))
