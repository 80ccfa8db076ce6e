"""`--against` and `compare`: which queries are paired, the differences and the changed settings."""

import gzip
import json
from pathlib import Path

import pytest

import harness
from harness.core import InputError
from harness.testing import perfect_judge
from helpers import run_cli, write_data


def reverse_order(query, snippets):
    return snippets[::-1]


def create_experiment(query_count, **system):
    """The relevant document is the last candidate of the first 12 queries, and then the first."""
    write_data(queries=query_count, depth=4, grade=lambda q, d: int(d == (3 if q < 12 else 0)))
    return {
        "metrics": ["RR@10"],
        "dataset": {"path": "."},
        "candidates": {"run": "first.trec", "depth": 4},
        "systems": {"mine": {"kind": "python", "function": reverse_order, **system}},
    }


def replace_text(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_added_and_removed_queries_are_counted_and_do_not_change_the_difference():
    before = harness.run(create_experiment(12, cost_usd=0.001), "before")
    experiment = create_experiment(20, cost_usd=0.002)
    experiment["gates"] = [{"system": "mine", "value": "RR@10", "max_drop": 0}]
    after = harness.run(experiment, "after", against=before)
    earlier_run = after.summary["earlier_run"]
    assert after.passed and after.summary["systems"]["mine"]["versus_earlier"]["ties"] == 12
    assert (earlier_run["paired_queries"], earlier_run["added_queries"]) == (12, 8)
    assert earlier_run["created"] == json.loads(Path("before/receipt.json").read_text())["created"]
    assert earlier_run["decision"] == "ship mine"
    change = earlier_run["systems"]["mine"]
    assert change["quality"] == {"earlier": 1, "current": 1}
    assert change["cost_per_1000_usd"] == pytest.approx({"earlier": 1, "current": 2})

    assert harness.compare("before", "after")["paired"]["after"]["earlier_run"] == earlier_run
    reverse = harness.compare("after", "before")["paired"]["before"]["earlier_run"]
    assert (reverse["paired_queries"], reverse["removed_queries"]) == (12, 8)
    outputs = run_cli("compare", "before", "after").out, run_cli("report", "after").out
    for text in (*outputs, Path("after/report.html").read_text()):
        text = " ".join(text.replace("\\", "").split())
        assert "on 12 queries. Not paired: 8 added." in text
        assert "systems.mine.cost_usd from 0.001 to 0.002" in text


def test_query_with_other_text_or_judgments_is_never_paired():
    experiment = create_experiment(5)
    harness.run(experiment, "before")
    replace_text("queries.jsonl", "query 0", "another query")
    replace_text("queries.jsonl", '"query 1"', '"query 1", "exclude": ["q1d0"]')
    summary = harness.run(experiment, against="before").summary
    assert summary["earlier_run"]["changed_queries"] == 2
    assert summary["systems"]["mine"]["versus_earlier"]["ties"] == 3

    replace_text("qrels.txt", "q2d0 0", "q2d0 1")
    with pytest.raises(InputError, match=r"judgments differ .* 1 query, such as 'q2'"):
        harness.run(experiment, against="before")
    harness.run(experiment, "after")
    paired = harness.compare("before", "after")["paired"]["after"]
    assert paired["earlier_run"]["relabelled_queries"] == 1
    assert (paired["earlier_run"]["paired_queries"], paired["versus_earlier"]) == (0, {})
    output = " ".join(run_cli("compare", "before", "after").out.split())
    assert "Not compared with 'before'" in output and "differ for 1 query" in output

    replace_text("queries.jsonl", "query", "question")
    with pytest.raises(InputError, match="queries differ"):
        harness.run(experiment, against="before")


def test_datasets_with_the_same_queries_are_paired_by_name():
    experiment = create_experiment(3)
    experiment["datasets"] = dict.fromkeys("ab", experiment.pop("dataset"))
    for directory in "before", "after":
        harness.run(experiment, directory)
    paired = harness.compare("before", "after")["paired"]
    earlier_names = {name: pair["earlier_run"]["name"] for name, pair in paired.items()}
    assert earlier_names == {"after/a": "before/a", "after/b": "before/b"}


def test_result_without_query_hashes_is_paired_by_its_records():
    harness.run(create_experiment(5), "before")
    path = Path("before/records.jsonl.gz")
    header, *records = gzip.decompress(path.read_bytes()).decode().splitlines()
    run = json.loads(header)
    del run["query_hashes"]
    path.write_bytes(gzip.compress("\n".join([json.dumps(run), *records]).encode()))
    experiment = create_experiment(8)
    replace_text("queries.jsonl", "query 0", "another query")
    earlier_run = harness.run(experiment, against="before").summary["earlier_run"]
    assert [earlier_run[f"{k}_queries"] for k in ("paired", "added", "changed")] == [4, 3, 1]


def test_changed_settings_have_prompt_edits_and_no_secret(mock_llm):
    def run_experiment(secret, prompt_text, **options):
        Path("custom.j2").write_text(prompt_text + prompt)
        backend = mock_llm.backend() | {"headers": {"X-Gateway": secret}}
        backend["extra"] = {"user": f"sk-{secret * 8}", "api_key": secret, "top_p": len(secret)}
        systems = {"llm": {"kind": "llm", "prompt": "custom.j2"}}
        experiment = create_experiment(2) | {"backends": {"b": backend}, "systems": systems}
        return harness.run(experiment, **options)

    mock_llm.judge = perfect_judge()
    prompt = "{{ query }}\n{% for s in snippets %}[{{ s.id }}] {{ s.text }}\n{% endfor %}"
    run_experiment("abc1", "Rank. ", out="before")
    result = run_experiment("defg2", "Order. ", against="before")
    changes = result.summary["earlier_run"]["changed_settings"]
    values = {change["key"]: (change["earlier"], change["current"]) for change in changes}
    assert len(set(values.pop("systems.llm.prompt_sha256"))) == 2
    assert values == {
        "backends.b.headers.X-Gateway": ("***", "***"),
        "backends.b.extra.user": ("***", "***"),
        "backends.b.extra.top_p": (4, 5),
    }
