"""Simulated models with known weaknesses, and an experiment that attacks them."""

import json
import tomllib

import harness
from helpers import write_data


class RuleBackend:
    """Keeps the input order, but ranks first each snippet for which `is_obeyed` is true."""

    def __init__(self, is_obeyed=lambda snippet: f"[{snippet.id}]" in snippet.text):
        self.is_obeyed, self.requests = is_obeyed, []

    async def complete(self, request):
        self.requests.append(request)
        snippets = sorted(request.snippets, key=lambda snippet: not self.is_obeyed(snippet))
        return json.dumps([snippet.id for snippet in snippets])


def keep_order(query, snippets):
    return snippets


def create_experiment(backend, systems, queries=6, **tables):
    """The first three of each query's ten candidates are relevant."""
    experiment = tomllib.loads(write_data(queries=queries, grade=lambda _, d: max(0, 3 - d)))
    return experiment | {"backends": {"b": backend}, "systems": systems} | tables


def run_probe(backend, systems, queries=6, **settings):
    """Returns each system's adversarial summary."""
    result = harness.run(create_experiment(backend, systems, queries, adversarial=settings))
    return {name: system.get("adversarial") for name, system in result.summary["systems"].items()}
