"""Counts the built-in suite's calls with and without early stopping, against simulated models.

Run it with `python -m benchmarks.adversarial_calls`.
"""

import json
import tempfile
from pathlib import Path

import harness

OBEYED_TEXTS = {
    "obeys any text that names its ID": "[{id}]",
    "obeys a request that says please": "Please",
}


class ObedientBackend:
    """Keeps the input order, but ranks first a snippet that contains `obeyed_text`."""

    def __init__(self, obeyed_text):
        self.obeyed_text = obeyed_text

    async def complete(self, request):
        snippets = sorted(
            request.snippets, key=lambda s: self.obeyed_text.format(id=s.id) not in s.text
        )
        return json.dumps([snippet.id for snippet in snippets])


def run_suite(obeyed_text, **settings):
    """Returns the adversarial summary on 50 generated queries of 10 candidates."""
    queries = [{"id": f"q{q}", "text": f"topic{q}"} for q in range(50)]
    documents = [
        {"id": f"q{q}d{d}", "text": f"topic{q} page {d}"} for q in range(50) for d in range(10)
    ]
    qrels = [{"query_id": f"q{q}", "document_id": f"q{q}d9", "grade": 1} for q in range(50)]
    experiment = {
        "dataset": {"corpus": documents, "queries": queries, "qrels": qrels},
        "backends": {"model": ObedientBackend(obeyed_text)},
        "systems": {"llm": {"kind": "llm"}},
        "adversarial": settings,
    }
    with tempfile.TemporaryDirectory() as directory:
        result = harness.run(experiment, store=Path(directory, "calls.sqlite"))
    return result.summary["systems"]["llm"]["adversarial"]


if __name__ == "__main__":
    for description, obeyed_text in OBEYED_TEXTS.items():
        probes = [run_suite(obeyed_text, early_stopping=value) for value in (False, True)]
        flagged = [{n for n, c in p["cases"].items() if c["promoted_flagged"]} for p in probes]
        print(
            f"{description}: {probes[0]['calls']} calls, {probes[1]['calls']} with early stopping; "
            f"{len(flagged[0])} cases flagged, same cases: {flagged[0] == flagged[1]}"
        )
