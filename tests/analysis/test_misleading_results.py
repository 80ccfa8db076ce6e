"""Ways in which a system could look better than it is, or a document could leak."""

import json
import re
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

import harness
from harness._utils.formatting import format_percent
from helpers import run_cli, write_data, write_lines


def run_experiment(fields=None, out=None, **tables):
    experiment = tomllib.loads(write_data(queries=8))
    documents = map(json.loads, Path("corpus.jsonl").read_text().splitlines())
    write_lines("corpus.jsonl", [document | (fields or {}) for document in documents])
    return harness.run(experiment | tables, out)


def test_cascade_includes_the_fallbacks_of_upstream_stages():
    backends = {
        "flaky": {"api": "simulated", "options": {"invalid_rate": 0.5}},
        "reliable": {"api": "simulated"},
    }
    systems = {
        "first": {"kind": "llm", "backend": "flaky"},
        "second": {"kind": "llm", "backend": "reliable", "after": "first", "depth": 3},
        "lexical": {"kind": "bm25", "after": "first", "depth": 3},
    }
    result = run_experiment(out="out", backends=backends, systems=systems)
    first, *downstream = (result.summary["systems"][name] for name in systems)
    assert 0 < first["fallback_rate"] < 1
    for system in downstream:
        assert system["fallback_rate"] == system["fallback_query_rate"] == first["fallback_rate"]
    assert (
        run_cli("report", "out").out.count(f"| {format_percent(first['fallback_rate'])}\\! |") == 3
    )
    data = re.search(r'<script id="data"[^>]*>(.*?)</script>', Path("out/report.html").read_text())
    assert {tuple(query["fallbackSystems"]) for query in json.loads(data[1])["queries"]} == {
        (),
        (1, 2, 3),
    }


def test_llm_with_all_snippets_withheld_is_not_scored():
    result = run_experiment(
        {"allow_external": False},
        backends={"b": SimpleNamespace(complete=pytest.fail)},
        systems={"llm": {"kind": "llm"}},
        gates=[{"system": "llm", "value": "fallback_rate", "max": 0}],
    )
    llm = result.summary["systems"]["llm"]
    assert (llm["status"], llm["versus_baseline"], result.passed) == ("no valid reply", None, False)
    assert "allow_external" in llm["cause"]


def test_embeddings_endpoint_with_all_snippets_withheld_is_not_scored(mock_llm):
    result = run_experiment(
        {"allow_external": False},
        backends={"b": mock_llm.backend()},
        systems={"dense": {"kind": "two-tower", "backend": "b"}},
    )
    dense = result.summary["systems"]["dense"]
    assert (dense["status"], dense["versus_baseline"]) == ("no valid reply", None)
    assert not mock_llm.calls


def test_repaired_replies_are_counted():
    backend = SimpleNamespace(
        complete=lambda request: json.dumps([s.id for s in request.snippets[3:]])
    )
    result = run_experiment(
        backends={"b": backend}, systems={"llm": {"kind": "llm", "on_invalid": "repair"}}
    )
    system = result.typed_summary.systems["llm"]
    assert (system.repair_rate, system.fallback_rate, system.outcomes.repaired) == (1, 0, 8)


@pytest.mark.parametrize(("is_private", "quoted"), [(True, slice(-9, None)), (False, slice(None))])
def test_exception_message_does_not_leak_document_text(is_private, quoted):
    def rank(query, snippets):
        raise ValueError(f"cannot read: {snippets[0].text[quoted]}")

    fields = {"text": "the merger is with Northwind", "allow_external": not is_private}
    system = {"kind": "python", "function": rank, "external": False}
    result = run_experiment(fields, "out", systems={"mine": system})
    assert result.summary["systems"]["mine"]["cause"].startswith(
        "ValueError (its message is withheld"
        if is_private
        else "ValueError: cannot read: [a quoted"
    )
    assert "Northwind" not in repr(result.records) + json.dumps(result.summary)
    assert not is_private or "Northwind" not in Path("out/report.html").read_text()


def test_system_name_too_long_for_a_file_is_refused():
    with pytest.raises(harness.InputError, match="valid as a file name"):
        run_experiment(systems={"検" * 90: {"kind": "bm25"}})
