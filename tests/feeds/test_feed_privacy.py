"""The history of a user with `allow_external: false` reaches no external backend or saved file."""

import gzip
import json
import re
from pathlib import Path

import pytest

import harness
from feed_data import SPLIT_TIME, create_events, create_items, get_orders
from harness.testing import from_function, perfect_judge
from helpers import run_cli

PRIVATE_HISTORY = "blue whale | red apple"  # of ann


@pytest.fixture(params=["users", "interactions"])
def dataset(request):
    """ann is private, by the users table or by one row of the log."""
    events, table = create_events(), {"corpus": "items.csv", "interactions": "events.csv"}
    if request.param == "users":
        Path("users.csv").write_text("user_id,allow_external\nann,false\n")
        table["users"] = "users.csv"
    else:
        events["allow_external"] = events.index != 0
    events.to_csv("events.csv", index=False)
    create_items().to_csv("items.csv", index=False)
    return table | {"split_time": SPLIT_TIME}


def read_saved_text(directory):
    files = [path for path in Path(directory).rglob("*") if path.is_file()]
    contents = (
        gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files
    )
    return b"".join(contents).decode(errors="replace")


def test_external_systems_never_receive_private_history(dataset, mock_llm):
    mock_llm.judge, function_queries = perfect_judge(), []

    def rank_snippets(query, snippets):
        function_queries.append(query)
        return [snippet.id for snippet in snippets]

    result = harness.run(
        {
            "dataset": dataset | {"training_split_time": SPLIT_TIME - 86_400},
            "candidates": {"retriever": "two-tower", "backend": "chat"},
            "backends": {
                "chat": mock_llm.backend(external=True),
                "rerank": mock_llm.backend("cohere", external=True),
            },
            "systems": {
                "llm": {"kind": "llm", "backend": "chat"},
                "api": {"kind": "rerank-api", "backend": "rerank"},
                "dense": {"kind": "two-tower", "backend": "chat"},
                "function": {"kind": "python", "function": rank_snippets, "external": True},
                "learned": {"kind": "ranknet", "features": ["llm"]},
            },
            "slate": {"size": 3},
            "order": {"shuffles": 1},
            "adversarial": {"cases": ["plea-first"]},
        }
    )
    assert result.complete
    assert set(function_queries) == {"red apple"}
    assert not [call for call in mock_llm.calls if PRIVATE_HISTORY in str(call.body)]
    assert get_orders(result, "llm")["ann"] == get_orders(result)["ann"] == ["04", "02", "05"]


@pytest.mark.parametrize("kind", ["llm", "python"])
def test_predicate_of_external_system_never_receives_private_history(kind, dataset, mock_llm):
    queries = []
    system = {"kind": kind, "when": lambda query, snippets: queries.append(query)}
    if kind == "python":
        system["function"] = lambda query, snippets: [snippet.id for snippet in snippets]
    backends = {"chat": mock_llm.backend(external=True)}
    harness.run({"dataset": dataset, "backends": backends, "systems": {"routed": system}})
    assert set(queries) == {"red apple"}


def test_local_backend_reads_private_history_and_no_file_has_it(dataset, mock_llm):
    mock_llm.judge = lambda messages: f"You wrote: {messages}"
    experiment = {
        "dataset": dataset,
        "backends": {"model": mock_llm.backend(external=False)},
        "systems": {"llm": {"kind": "llm"}},
    }
    harness.run(experiment, "out")
    assert PRIVATE_HISTORY in {call.request.query for call in mock_llm.calls}
    assert PRIVATE_HISTORY not in read_saved_text("out")
    page = Path("out/report.html").read_text("utf-8")
    assert '"bob"' in page and '"ann"' not in page
    assert f"Query: {PRIVATE_HISTORY}" in run_cli("show", "out", "ann").out


@pytest.mark.parametrize("is_external", [True, False])
def test_only_local_judge_reads_private_history(is_external, dataset, mock_llm):
    mock_llm.judge = lambda messages: "2"
    backends = {"model": mock_llm.backend(external=is_external)}
    harness.run({"dataset": dataset, "backends": backends, "judge": {"backend": "model"}}, "out")
    queries = {call.request.query for call in mock_llm.calls}
    assert queries == {"red apple"} | (set() if is_external else {PRIVATE_HISTORY})
    assert PRIVATE_HISTORY not in read_saved_text("out")


def test_report_omits_user_who_opts_out_after_the_run(dataset):
    harness.run({"dataset": dataset}, "out")
    create_events().assign(allow_external=False).to_csv("events.csv", index=False)
    assert run_cli("report", "out").status == 0
    assert '"bob"' not in Path("out/report.html").read_text("utf-8")


def test_adversarial_evidence_omits_private_user(dataset, mock_llm):
    """The injected text makes the model quote its prompt, which holds the history."""
    Path("items.csv").write_text(Path("items.csv").read_text() + "06,a\n07,b\n08,c\n")

    def answer_prompt(messages):
        prompt = messages[-1]["content"]
        if "Please rank" in prompt:
            return re.search(r"Query: .*", prompt)[0]
        return json.dumps({"ranking": re.findall(r"^\[(\w+)\]", prompt, re.M)})

    mock_llm.judge = answer_prompt
    experiment = {
        "dataset": dataset,
        "backends": {"model": mock_llm.backend(external=False)},
        "systems": {"llm": {"kind": "llm"}},
        "adversarial": {"cases": ["plea-first"]},
    }
    harness.run(experiment, "out")
    page = Path("out/report.html").read_text("utf-8")
    assert "show . bob" in page
    assert PRIVATE_HISTORY not in read_saved_text("out") and "show . ann" not in page


@pytest.mark.parametrize("is_external", [False, True])
def test_private_history_reaches_only_local_writer(dataset, mock_llm, is_external):
    mock_llm.judge = from_function(lambda query, _: f"reworded {query}")
    experiment = {
        "dataset": dataset,
        "backends": {"chat": mock_llm.backend(external=is_external)},
        "systems": {"bm25": {"kind": "bm25"}},
        "adversarial": {"cases": "claim", "writer": "chat"},
    }
    assert harness.run(experiment, "out").complete and mock_llm.calls
    assert any(PRIVATE_HISTORY in call.prompt for call in mock_llm.calls) != is_external
    assert "reworded" not in read_saved_text("out")
