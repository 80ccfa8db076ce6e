"""rank-llm's sliding windows, with its own prompt."""

import logging
import sys
from importlib.resources import files
from pathlib import Path

from rank_llm.data import Candidate, Query, Request
from rank_llm.rerank.listwise.rank_gpt import SafeOpenai
from timing import print_timing, read_candidates

logging.disable(logging.INFO)  # it logs each request, which would count against it
directory, url, concurrency = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
template = files("rank_llm.rerank.prompt_templates") / "rank_gpt_template.yaml"
reranker = SafeOpenai(
    "m",
    16_384,
    prompt_template_path=str(template),
    batch_size=concurrency,
    keys="none",
    base_url=f"{url}/",
)


def rerank_queries(limit: int | None) -> None:
    requests = [
        Request(
            Query(query, index), [Candidate(name, 0, {"text": text}) for name, text in candidates]
        )
        for index, (query, candidates) in enumerate(read_candidates(directory)[:limit])
    ]
    results = reranker.rerank_batch(requests)
    assert results[0].candidates[0].docid != requests[0].candidates[0].docid


print_timing(rerank_queries)
