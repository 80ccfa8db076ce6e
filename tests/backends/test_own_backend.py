import sys
from pathlib import Path

import pytest

import harness
from helpers import write_data

MODULE_TEMPLATE = """
from harness.core import InputError, Outage, Rejected, Reply, Usage

calls = []

class Mine:
    def __init__(self, **options):
        pass

    {prefix}def complete(self, request):
        calls.append(request)
        best = " > ".join(f"[{{s.id}}]" for s in reversed(request.snippets))
        {body}
"""


@pytest.fixture
def run_custom_backend(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_run(body="return best", options="", prefix="", queries=3):
        """Returns the system's summary, and the number of calls that the backend received."""
        sys.modules.pop("own_backend", None)
        Path("own_backend.py").write_text(MODULE_TEMPLATE.format(body=body, prefix=prefix))
        backend = f'[backends.b]\napi = "own_backend:Mine"\noptions = {{ {options} }}\n'
        Path("e.toml").write_text(
            f'{write_data(queries=queries)}{backend}[systems.s]\nkind = "llm"'
        )
        summary = harness.run("e.toml").summary
        return summary["systems"]["s"], len(sys.modules.pop("own_backend").calls)

    return write_and_run


@pytest.mark.parametrize("prefix", ["", "async "])
def test_calls_are_cached_until_module_or_options_change(prefix, run_custom_backend):
    system_summary, call_count = run_custom_backend(
        prefix=prefix, options='sort_key = "a", token = "1"'
    )
    assert (
        system_summary["metrics"]["nDCG@10"],
        system_summary["estimated_calls"],
        call_count,
    ) == (1, 3, 3)
    assert run_custom_backend(prefix=prefix, options='sort_key = "a", token = "2"')[1] == 0
    assert run_custom_backend(prefix=prefix, options='sort_key = "b", token = "2"')[1] == 3
    assert run_custom_backend("return Reply(best)", 'sort_key = "b", token = "2"', prefix)[1] == 3


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("raise TimeoutError", "timeout"),
        ("raise Rejected('no')", "rejected"),
        ("raise Outage('no')", "error"),
        ("return None", "error"),
        ("return Reply(best, finish='done')", "error"),
        ("return Reply(best, usage=Usage(1.5, 2))", "error"),
    ],
)
def test_failure_outcomes_are_identical_on_rerun(body, outcome, run_custom_backend):
    for _ in range(2):
        assert run_custom_backend(body)[0]["outcomes"][outcome] == 3


def test_backend_that_always_raises_is_halted_and_has_no_metrics(run_custom_backend):
    system_summary, call_count = run_custom_backend("raise KeyError('region')", queries=100)
    assert "KeyError: 'region'" in system_summary["cause"]
    assert not any((system_summary["metrics"] or {}).values())
    assert call_count < 100


def test_failing_backend_does_not_mutate_input():
    class FailingBackend:
        def complete(self, request):
            raise TimeoutError

    snippets = [{"id": "a", "text": "one"}, {"id": "b", "text": "two"}]
    ranking = harness.rerank("q", snippets, FailingBackend())
    assert (ranking.order, ranking.fell_back) == (["a", "b"], True)
    assert snippets == [{"id": "a", "text": "one"}, {"id": "b", "text": "two"}]
