"""Follows the guide without-judgments.md, with a real OpenSearch and `mock_llm` as both models."""

import json
import random
import re
import shlex
import textwrap
from pathlib import Path

import pytest

from benchmarks.opensearch_server import index_documents
from harness.core import Reply
from harness.testing import perfect_judge
from helpers import run_cli
from labeling.scenario import read_rows, write_rows
from servers import get_opensearch_url

GUIDE = Path(__file__).parents[2] / "docs/guides/without-judgments.md"


class NoisyModels:
    """The reranker and the judge see the true grades, each with errors of its own."""

    def __init__(self, grades):
        self._grades, self._reranker = grades, perfect_judge(grades, error=0.7)
        self.call_count = 0

    async def complete(self, request):
        self.call_count += 1
        if request.job == "rank":
            return Reply((await self._reranker.complete(request)).text)
        text = request.snippets[0].text
        return str(min(3, self._grades[text] + (random.Random(text).random() < 0.3)))


@pytest.mark.slow
@pytest.mark.requires()
def test_guide_leads_to_a_provisional_decision_and_then_an_audited_one(mock_llm):
    rng, queries = random.Random(0), [f"topic{index}" for index in range(70)]
    grades = {f"{q} page{d}": rng.choice((0, 0, 0, 1, 2, 3)) for q in queries for d in range(12)}
    url = get_opensearch_url()
    documents = ({"_id": f"{index:04}", "text": text} for index, text in enumerate(grades))
    index_documents(url, "guide-products", documents)
    Path("queries.txt").write_text("\n".join(queries + queries[:5]))
    mock_llm.judge = models = NoisyModels(grades)
    experiment_path, output, decisions, call_counts = Path("experiment.toml"), "", [], []

    for language, block in re.findall(r"```(\w+)\n(.*?)^ *```", GUIDE.read_text(), re.S | re.M):
        source = textwrap.dedent(block)
        if language == "text":
            assert source in output
            decisions.append(json.loads(Path("results/summary.json").read_text())["decision"])
            call_counts.append(models.call_count)
        elif language == "sh":
            for line in source.splitlines():
                status, output, error = run_cli(*shlex.split(line)[1:])
                assert status == 0, error
        elif experiment_path.exists():
            rows = read_rows("results/audit.csv")
            write_rows("results/audit.csv", [row | {"grade": grades[row["text"]]} for row in rows])
            edited = experiment_path.read_text().replace("[dataset]\n", f"[dataset]\n{source}")
            experiment_path.write_text(edited)
        else:
            source = re.sub(r"http://127\.0\.0\.1:800\d", mock_llm.url, source)
            source = source.replace("http://127.0.0.1:9200", url)
            experiment_path.write_text(source.replace('"products"', '"guide-products"'))

    assert [(d["system"], d["provisional"]) for d in decisions] == [("llm", True), ("llm", False)]
    assert call_counts[0] == call_counts[1]
